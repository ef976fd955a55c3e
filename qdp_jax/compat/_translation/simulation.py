"""A circuit's structure and readouts, as a hashable JAX function of its parameters."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits import readout
from qdp_jax._circuits.circuit import Circuit
from qdp_jax._encodings.families.base import Encoding
from qdp_jax._encodings.spec import EncoderSpec
from qdp_jax.compat._translation import angles
from qdp_jax.compat._translation.layers import Layer


class Start(NamedTuple):
    """The state of the first `qubits` wires: an array, encoded unless `encoding` is None."""

    encoding: Encoding | None
    qubits: int


class Gates(NamedTuple):
    layer: Layer
    has_angles: bool


class Matrix(NamedTuple):
    """A matrix on `wires`. It acts only where each (wire, value) of `controls` is met.

    A matrix of one column prepares a state, on wires that are at |0⟩.
    """

    wires: tuple[int, ...]
    controls: tuple[tuple[int, bool], ...] = ()
    normalises: bool = False


Stage = Start | Gates | Matrix


class Readouts(NamedTuple):
    """The results, in this order, as far as they are asked for.

    Attributes:
        words: Pauli strings, whose expectations come as one array.
        marginals: For each array of probabilities, its wires.
        sampled: The wires that are sampled, `shots` times. The last argument is then a random key.
        state: Whether the state is wanted.
    """

    words: tuple[str, ...] = ()
    marginals: tuple[tuple[int, ...], ...] = ()
    sampled: tuple[int, ...] = ()
    shots: int = 0
    state: bool = False

    @property
    def result_count(self) -> int:
        return len(self.marginals) + sum(map(bool, (self.words, self.shots, self.state)))


@dataclasses.dataclass(frozen=True)
class Simulation:
    """Takes an array for each stage that has one, with a batch axis or without."""

    qubits: int
    dtype: np.dtype
    stages: tuple[Stage, ...]
    readouts: Readouts

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        wanted, source = self.readouts, self._evolved(iter(arrays))
        if wanted.result_count > 1:
            # Each readout of a circuit would run it again.
            source = _state(source)
        results = []
        if wanted.words:
            results.append(readout.expectation(source, list(wanted.words), order="big"))
        for wires in wanted.marginals:
            results.append(readout.probabilities(source, list(wires), order="big"))
        if wanted.shots:
            sampled, key = list(wanted.sampled), arrays[-1]
            results.append(readout.sample(key, source, wanted.shots, sampled, order="big"))
        return [*results, _state(source)] if wanted.state else results

    def _evolved(self, arrays: Iterator[jax.Array]) -> Circuit | jax.Array:
        source: Circuit | jax.Array = Circuit(self.qubits, order="big", dtype=self.dtype)
        for stage in self.stages:
            if isinstance(stage, Start):
                source = self._started(stage, next(arrays))
            elif isinstance(stage, Matrix):
                source = self._multiplied(stage, next(arrays).astype(self.dtype), _state(source))
            else:
                if not isinstance(source, Circuit):
                    source = Circuit(self.qubits, initial=source, order="big", dtype=self.dtype)
                values = angles.real(next(arrays)) if stage.has_angles else None
                source = stage.layer.after(source, values)
        return source

    def _started(self, start: Start, x: jax.Array) -> jax.Array:
        if start.encoding is not None:
            x = EncoderSpec(start.encoding, self.dtype)(x)
        # The other wires are the low bits, and 0.
        spare = (1 << (self.qubits - start.qubits)) - 1
        padding = [(0, 0, 0)] * (x.ndim - 1) + [(0, spare, spare)]
        return jax.lax.pad(x.astype(self.dtype), np.zeros((), self.dtype), padding)

    def _multiplied(self, stage: Matrix, matrix: jax.Array, states: jax.Array) -> jax.Array:
        axes = [wire - self.qubits for wire in stage.wires]
        last, bits = list(range(-len(axes), 0)), (2,) * self.qubits
        moved = jnp.moveaxis(states.reshape(*states.shape[:-1], *bits), axes, last)
        columns = moved.reshape(*states.shape[:-1], -1, 1 << len(axes))[..., : matrix.shape[-1]]
        with jax.numpy_rank_promotion("allow"):
            product = jnp.einsum("...ij,...rj->...ri", matrix, columns, precision="highest")
            batch = product.shape[:-2]
            result = jnp.moveaxis(product.reshape(*batch, *bits), last, axes).reshape(*batch, -1)
            index = jnp.arange(1 << self.qubits, dtype=np.int32)
            for wire, value in stage.controls:
                bit = (index >> (self.qubits - 1 - wire)) & 1
                result = jnp.where(bit == int(value), result, states)
        if not stage.normalises:
            return result
        norm = jnp.linalg.norm(result, axis=-1, keepdims=True)
        # An impossible outcome leaves only rounding errors, which must not be taken for a state.
        return result / jnp.where(norm > 64 * jnp.finfo(norm.dtype).eps, norm, np.nan)


def _state(source: Circuit | jax.Array) -> jax.Array:
    return source.state() if isinstance(source, Circuit) else source
