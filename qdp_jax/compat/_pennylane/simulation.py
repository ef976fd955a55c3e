"""A tape's structure and readouts, as a hashable JAX function of a few arrays."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits import readout
from qdp_jax._circuits.engines.interface import Wanted
from qdp_jax._circuits.engines.native import NativeExpectations
from qdp_jax._circuits.gates import Gate
from qdp_jax._circuits.observables import pauli
from qdp_jax._circuits.recipe import Recipe
from qdp_jax._circuits.schedule import Phases
from qdp_jax._circuits.states import Contents, JoinedContents, Options
from qdp_jax._core import cpu_engine
from qdp_jax._encodings.families.base import Encoding
from qdp_jax._encodings.spec import EncoderSpec

# A larger batch takes long enough to pay for idle wires to be left out, and for chunks.
_MOST_SHORTCUT_AMPLITUDES = 1 << 18


class Start(NamedTuple):
    """The state of the first `qubits` wires: an array, encoded unless `encoding` is None."""

    encoding: Encoding | None
    qubits: int


class Gates(NamedTuple):
    """`first_columns` says where the angles are, for each gate that has some."""

    gates: tuple[Gate, ...]
    first_columns: tuple[int, ...]


class Product(NamedTuple):
    """A product with a matrix that is too large for `Circuit`, or is not unitary, in plain XLA.

    It acts only where each (wire, value) of `controls` is met. A matrix of one column prepares a
    state, on wires that are at |0⟩.
    """

    wires: tuple[int, ...]
    controls: tuple[tuple[int, bool], ...] = ()
    normalises: bool = False


Stage = Start | Gates | Product


class Readouts(NamedTuple):
    """The results, in this order, as far as they are asked for.

    Attributes:
        words: Pauli strings, whose expectations come as one array.
        marginals: For each array of probabilities, its wires.
        variances: For each, the strings of a sum. Its weights are one of the arguments.
        sampled: The wires that are sampled, `shots` times.
        state: Whether the state is wanted.
        trajectories: How many runs of a noisy tape to average, if not one for each shot.

    With shots or trajectories, the last argument is a random key.
    """

    words: tuple[str, ...] = ()
    marginals: tuple[tuple[int, ...], ...] = ()
    variances: tuple[tuple[str, ...], ...] = ()
    sampled: tuple[int, ...] = ()
    shots: int = 0
    state: bool = False
    trajectories: int | None = None

    @property
    def result_count(self) -> int:
        others = sum(map(bool, (self.words, self.shots, self.state)))
        return len(self.marginals) + len(self.variances) + others


@dataclasses.dataclass(frozen=True)
class Simulation:
    """Takes own and shared angles, and then the arrays of the other stages and the readouts."""

    qubits: int
    dtype: np.dtype
    stages: tuple[Stage, ...]
    readouts: Readouts

    @property
    def compiles_itself(self) -> bool:
        """Whether it has only operations whose compiled code serves other circuits too."""
        has_products = any(isinstance(stage, Product) for stage in self.stages)
        return not has_products and not self.readouts.variances

    @property
    def gate_count(self) -> int:
        runs = (stage.gates for stage in self.stages if isinstance(stage, Gates))
        return sum(len(gate.places) for gates in runs for gate in gates)

    def shortcut(self, arrays: Sequence[np.ndarray], wanted: tuple[int, ...]) -> Any:
        """What `derivatives.run_and_save` returns, for a small circuit on a CPU, or else None."""
        readouts = self.readouts
        needs_states = bool(readouts.marginals or readouts.state)
        is_small = math.prod(arrays[0].shape[:-1]) << self.qubits <= _MOST_SHORTCUT_AMPLITUDES
        has_only_angles = len(arrays) == 2 and arrays[1].ndim == 1
        if not (is_small and has_only_angles) or (wanted and needs_states) or cpu_engine.obstacle():
            return None
        native = _native_expectations(self)
        values, states = native.forward(*arrays)
        results = [values] if readouts.words else []
        results += [_marginal(np.asarray(states), wires) for wires in readouts.marginals]
        if readouts.state:
            results.append(np.array(states))

        def pull_back(gradients: Sequence[Any]) -> list[jax.Array]:
            flags = Wanted(0 in wanted, 1 in wanted, False)
            found = native.backward(arrays[0], arrays[1], flags, states, gradients[0])
            return [x for x in found if x is not None]

        return results, pull_back

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        wanted, others = self.readouts, iter(arrays[2:])
        source = self._evolved(arrays[:2], others)
        options: dict[str, Any] = {"order": "big", "trajectories": wanted.trajectories}
        key = arrays[-1] if wanted.trajectories else None
        if (wanted.result_count > 1 or wanted.variances) and key is None:
            # Each readout of a circuit would run it again.
            source = _state(source)
        results = []
        if wanted.words:
            results.append(readout.expectation(source, wanted.words, key=key, **options))
        for wires in wanted.marginals:
            results.append(readout.probabilities(source, wires, key=key, **options))
        for words in wanted.variances:
            results.append(_variance(source, words, next(others)))
        if wanted.shots:
            results.append(
                readout.sample(arrays[-1], source, wanted.shots, wanted.sampled, **options)
            )
        return [*results, _state(source)] if wanted.state else results

    def _evolved(self, angles: tuple[jax.Array, ...], others: Iterator[jax.Array]) -> Any:
        """The states, or the contents that give them."""
        options = Options(self.qubits, "big", self.dtype.name, "nan", None)
        source: Any = None
        for stage in self.stages:
            if isinstance(stage, Start):
                source = self._started(stage, next(others))
            elif isinstance(stage, Product):
                source = self._multiplied(stage, next(others).astype(self.dtype), _state(source))
            else:
                initial = None if source is None else _state(source)
                batch = max((x.shape[:-1] for x in (*angles, initial) if x is not None), key=len)
                source = JoinedContents(
                    options, stage.gates, angles, initial, batch, stage.first_columns
                )
        return source

    def _started(self, start: Start, x: jax.Array) -> jax.Array:
        if start.encoding is not None:
            x = EncoderSpec(start.encoding, self.dtype)(x)
        # The other wires are the low bits, and 0.
        spare = (1 << (self.qubits - start.qubits)) - 1
        padding = [(0, 0, 0)] * (x.ndim - 1) + [(0, spare, spare)]
        x = jnp.asarray(x, self.dtype)
        return jax.lax.pad(x, np.zeros((), self.dtype), padding) if spare else x

    def _multiplied(self, stage: Product, matrix: jax.Array, states: jax.Array) -> jax.Array:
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


@functools.lru_cache(128)
def _native_expectations(simulation: Simulation) -> NativeExpectations:
    (stage,), qubits = simulation.stages, simulation.qubits
    assert isinstance(stage, Gates)
    wires = tuple(reversed(range(qubits)))
    paulis: list[Any] = [pauli(word, qubits, wires) for word in simulation.readouts.words or "I"]
    schedule = Recipe(*stage, wires, True, Phases.ALL).schedule(rotates_directly=True)
    return NativeExpectations(schedule, paulis, simulation.dtype)


def _marginal(states: np.ndarray, wires: tuple[int, ...]) -> np.ndarray:
    batch, qubits = states.shape[:-1], states.shape[-1].bit_length() - 1
    squares = (states.real**2 + states.imag**2).reshape(*batch, *(2,) * qubits)
    measured_last = np.moveaxis(squares, [w - qubits for w in wires], range(-len(wires), 0))
    return measured_last.reshape(*batch, 1 << qubits - len(wires), 1 << len(wires)).sum(-2)


def _state(source: Contents | jax.Array) -> jax.Array:
    return source.states() if isinstance(source, Contents) else source


def _variance(states: jax.Array, words: tuple[str, ...], weights: jax.Array) -> jax.Array:
    """‖(H − ⟨H⟩) ψ‖², in time that is linear in the terms. The cotangent of ⟨H⟩ is 2 conj(H ψ)."""
    values, pull_back = jax.vjp(lambda x: readout.expectation(x, words, order="big"), states)
    weights = jnp.broadcast_to(weights.astype(values.dtype), values.shape)
    mean = (values * weights).sum(-1, keepdims=True)
    rest = pull_back(weights)[0].conj() / 2 - mean * states
    return (rest.real**2 + rest.imag**2).sum(-1)
