"""The engine for CPUs: the XLA FFI handlers of ffi/circuits/.

The schedule is an operand. Outside `jit` it is padded to a few sizes, so that one compiled call
serves many circuits. The arrays may have any batch axes.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.engines.interface import Cotangents, Engine, Inputs, Wanted
from qdp_jax._circuits.observables import Pauli
from qdp_jax._circuits.schedule import Schedule
from qdp_jax._core import checks, cpu_engine, programs

_LEAST_NUMBERS = 8192
_NOTHING = Wanted(False, False, False)


@dataclasses.dataclass(frozen=True)
class NativeEngine(Engine):
    """Angles may also be unsigned integers, as ffi/circuits/schedule.h describes.

    With `starts_uniform`, a schedule that is not from |0⟩ starts from H|0⟩ on every qubit, and
    takes no initial states.
    """

    starts_uniform: bool = False
    rotates_directly = True

    def states(self, schedule: Schedule, inputs: Inputs, dtype: np.dtype, fill: float) -> jax.Array:
        packed = self._packed(schedule, schedule.sources, fill, _NOTHING, _is_eager(inputs))
        arrays = [x for x in inputs if x is not None]
        return programs.run(_states, (schedule.qubits, dtype), packed, *arrays)

    def pull_back(
        self,
        schedule: Schedule,
        inputs: Inputs,
        wanted: Wanted,
        fill: float,
        states: jax.Array,
        cotangents: jax.Array,
    ) -> Cotangents:
        packed = self._packed(schedule, schedule.destinations, fill, wanted, _is_eager(inputs))
        return programs.run(
            _pull_back, (wanted,), packed, inputs.own, inputs.shared, states, cotangents
        )

    def expectations(self, paulis: Sequence[Pauli], states: jax.Array) -> jax.Array:
        return programs.run(_expectations, (), np.array(paulis, np.int32), states)

    def pull_back_expectations(
        self, paulis: Sequence[Pauli], states: jax.Array, cotangents: jax.Array
    ) -> jax.Array:
        masks = np.array(paulis, np.int32)
        return programs.run(_pull_back_expectations, (), masks, states, cotangents)

    def _packed(
        self, schedule: Schedule, images: Sequence[int], fill: float, wanted: Wanted, pads: bool
    ) -> np.ndarray:
        """The operand that ffi/circuits/schedule.cc reads."""
        unused_images = [0] * (checks.MAX_QUBITS_PER_DEVICE - len(images))
        counts = len(schedule.terms.step), len(schedule.direct_gates)
        header = [self.starts_uniform, np.isnan(fill), *wanted, *counts, *images, *unused_images]
        gates: list[int] = []
        for gate in schedule.direct_gates:
            gates += gate.step, gate.column, gate.multiple, gate.inverted, gate.values
            gates += len(gate.flips), len(gate.controls), *gate.flips, *gate.reads, *gate.controls
        pieces = header, np.stack(schedule.terms, 1).ravel(), gates
        packed = np.concatenate([np.array(piece, np.int32) for piece in pieces])
        if not pads:
            return packed
        padded = np.zeros(max(1 << len(packed).bit_length(), _LEAST_NUMBERS), np.int32)
        padded[: len(packed)] = packed
        return padded


class NativeExpectations:
    """Expectations of a circuit from |0⟩, and their gradient in the angles, by one call each way.

    Outside `jit`, JAX takes longer to differentiate two operations than to run a small circuit.
    """

    def __init__(self, schedule: Schedule, paulis: Sequence[Pauli], dtype: np.dtype) -> None:
        self._schedule, self._dtype, self._count = schedule, dtype, len(paulis)
        # Identities pad the products to a few sizes, and cost next to nothing.
        self._masks = np.zeros((max(1 << (len(paulis) - 1).bit_length(), 8), 2), np.int32)
        self._masks[: len(paulis)] = paulis
        self._packed = functools.cache(
            lambda wanted: NativeEngine()._packed(schedule, schedule.sources, np.nan, wanted, True)
        )

    def forward(self, own: np.ndarray, shared: np.ndarray) -> tuple[np.ndarray, jax.Array]:
        """The expectations, and the states."""
        static = self._schedule.qubits, self._dtype
        arrays = self._packed(_NOTHING), self._masks, own, shared
        values, states = programs.run(_measured, static, *arrays)
        return np.asarray(values)[..., : self._count].copy(), states

    def backward(
        self, own: np.ndarray, shared: np.ndarray, wanted: Wanted, states: jax.Array, weights: Any
    ) -> Cotangents:
        padded = np.zeros((*own.shape[:-1], len(self._masks)), own.dtype)
        padded[..., : self._count] = weights
        arrays = self._packed(wanted), self._masks, own, shared, states, padded
        return programs.run(_pull_back_measured, (wanted,), *arrays)


def _measured(
    qubits: int, dtype: np.dtype, packed: jax.Array, masks: jax.Array, *angles: jax.Array
) -> tuple[jax.Array, jax.Array]:
    states = _states(qubits, dtype, packed, *angles)
    return _expectations(masks, states), states


def _pull_back_measured(
    wanted: Wanted,
    packed: jax.Array,
    masks: jax.Array,
    own: jax.Array,
    shared: jax.Array,
    states: jax.Array,
    weights: jax.Array,
) -> Cotangents:
    cotangents = _pull_back_expectations(masks, states, weights)
    return _pull_back(wanted, packed, own, shared, states, cotangents)


def _is_eager(inputs: Inputs) -> bool:
    return not isinstance(inputs.own, jax.core.Tracer)


def call(target: str, results: Any, *operands: jax.Array, **options: Any) -> Any:
    """The one way to a handler."""
    return jax.ffi.ffi_call(cpu_engine.target_name(target), results, **options)(*operands)


def _like(x: jax.Array, dtype: Any = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, dtype or x.dtype)


def _states(qubits: int, dtype: np.dtype, packed: jax.Array, own: jax.Array, *rest: Any) -> Any:
    result = jax.ShapeDtypeStruct((*own.shape[:-1], 1 << qubits), dtype)
    return call("states", result, packed, own, *rest)


def _pull_back(
    wanted: Wanted,
    packed: jax.Array,
    own: jax.Array,
    shared: jax.Array,
    states: jax.Array,
    cotangents: jax.Array,
) -> Cotangents:
    real = np.dtype(f"float{8 * own.dtype.itemsize}")
    results = _like(states), _like(cotangents), _like(own, real), _like(shared, real)
    operands = packed, own, shared, states, cotangents
    # The handler undoes the steps in the states' and the cotangents' own memory.
    of_initial, _, of_own, of_shared = call(
        "pull_back", results, *operands, input_output_aliases={3: 0, 4: 1}
    )
    return Cotangents(
        of_own if wanted.own else None,
        of_shared if wanted.shared else None,
        of_initial if wanted.initial else None,
    )


def _expectations(masks: jax.Array, states: jax.Array) -> jax.Array:
    result = jax.ShapeDtypeStruct((*states.shape[:-1], len(masks)), jnp.finfo(states.dtype).dtype)
    return call("expectations", result, masks, states)


def _pull_back_expectations(masks: jax.Array, states: jax.Array, cotangents: jax.Array) -> Any:
    return call("pull_back_expectations", _like(states), masks, states, cotangents)
