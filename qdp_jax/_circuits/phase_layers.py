"""The IQP encodings on the native CPU engine: layers of quadratic phases, and of Hadamards."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.engines.interface import Inputs, Wanted
from qdp_jax._circuits.engines.native import NativeEngine
from qdp_jax._circuits.gates import Gate, parts_of
from qdp_jax._circuits.parts import Axis, Rotation
from qdp_jax._circuits.schedule import Phases, Schedule, schedule

_ENGINE = NativeEngine(starts_uniform=True)


@dataclasses.dataclass(frozen=True)
class PhaseLayers:
    """From the uniform state, "D" for exp(iθ) and "H" for a Hadamard on every qubit, in turn.

    θ is c + Σ a_i b_i + Σ_{i<j} J_ij b_i b_j. `turns` has each row's c, unless it is always 0,
    then its a and its J, as unsigned fractions of a turn. `valid` flags the rows, or the turns.
    """

    layers: str
    qubits: int
    turns: jax.Array
    valid: jax.Array

    def states(self, dtype: np.dtype, fill: float) -> jax.Array:
        return _ENGINE.states(self._schedule(), self._inputs(), dtype, fill)

    def gradient(self, cotangents: jax.Array) -> jax.Array:
        """The cotangent of each row's c, a and J, in radians."""
        states, wanted = self.states(cotangents.dtype, 0), Wanted(True, False, False)
        results = _ENGINE.pull_back(self._schedule(), self._inputs(), wanted, 0, states, cotangents)
        assert results.own is not None
        return results.own

    def _schedule(self) -> Schedule:
        return _schedule(self.layers, self.qubits, self.turns.shape[1])

    def _inputs(self) -> Inputs:
        # A quarter of each, rounded to an even number, since an odd one marks an invalid row.
        quarters = jnp.where(self.valid, (self.turns + 4) >> 3 << 1, 1)
        return Inputs(quarters, jnp.zeros(1, quarters.dtype))


@functools.lru_cache(32)
def _schedule(layers: str, qubits: int, columns: int) -> Schedule:
    wires = tuple((wire,) for wire in range(qubits))
    pairs = tuple(itertools.combinations(range(qubits), 2))
    first = columns - len(wires) - len(pairs)
    phases: list[Any] = [Rotation(Axis.Z, (), multiple=4)] if first else []
    phases += parts_of(Gate("p", wires, has_gate_axis=True), first)
    phases += parts_of(Gate("cp", pairs, has_gate_axis=True), first + len(wires))
    parts = {"D": phases, "H": list(parts_of(Gate("h", wires), 0))}
    in_order = itertools.chain.from_iterable(parts[layer] for layer in layers)
    return schedule(in_order, range(qubits), False, Phases.ALL)
