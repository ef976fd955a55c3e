"""Measurements with shots. Those with no readout get the state, and PennyLane's own code."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qml
from pennylane.devices import qubit
from pennylane.measurements import (
    CountsMP,
    SampleMeasurement,
)

from qdp_jax.compat._pennylane.measurements import (
    Numbers,
    by_qubit,
    one_or_all,
    renumbered,
    unsupported_with_noise,
)
from qdp_jax.compat._pennylane.simulation import Readouts


class Sampled:
    """The measurements of a tape with shots.

    Attributes:
        rotations: The gates that turn every measurement into one of the computational basis, so
            that one set of samples serves them all. Empty if the measurements need several sets.
    """

    arrays = ()

    def __init__(self, tape: Any, numbers: Numbers, trajectories: int | None) -> None:
        self._tape, self._numbers = tape, numbers
        rotations = common_rotations(tape.measurements)
        self.rotations = [gate for gates in (rotations or {}).values() for gate in gates]
        self._wires = qml.wires.Wires(list(rotations or ()))
        sampled = tuple(numbers[wire] for wire in self._wires)
        shots = tape.shots.total_shots
        if sampled:
            self.readouts = Readouts(sampled=sampled, shots=shots, trajectories=trajectories)
        elif trajectories is None:
            self.readouts = Readouts(state=True)
        else:
            raise unsupported_with_noise(tape.measurements)

    def values(self, results: Sequence[Any], key: Any) -> Any:
        (result,) = results
        is_traced = isinstance(result, jax.core.Tracer)
        if is_traced and any(isinstance(m, CountsMP) for m in self._tape.measurements):
            raise qml.exceptions.DeviceError(
                "qml.counts cannot run under jit or vmap. Use qml.sample."
            )
        if not is_traced:
            result = np.asarray(qml.math.toarray(result))
        if self.readouts.state:
            is_invalid = ~result.__array_namespace__().isfinite(result).all(axis=-1)
        else:
            is_invalid = result[..., 0] < 0
        if not is_traced and is_invalid.any():
            raise ValueError("A state that is not finite has no samples. Check the parameters.")
        if self.readouts.state:
            values = self._from_state(result, key)
        else:
            values = self._from_outcomes(result)
        if is_traced:
            return jax.tree.map(lambda value: _unless_invalid(value, is_invalid), values)
        return values

    def _from_outcomes(self, result: Any) -> Any:
        shifts = np.arange(len(self._wires))[::-1].reshape((1,) * result.ndim + (-1,))
        bits = ((result[..., None] >> shifts) & 1).astype(int)
        with jax.numpy_rank_promotion("allow"):
            bins = [
                [m.process_samples(bits[..., a:b, :], self._wires) for m in self._tape.measurements]
                for a, b in self._tape.shots.bins()
            ]
        values = tuple(map(one_or_all, bins))
        return values if self._tape.shots.has_partitioned_shots else values[0]

    def _from_state(self, states: Any, key: Any) -> Any:
        random = {"prng_key": key}
        if isinstance(states, np.ndarray):
            random = {"rng": np.random.default_rng(np.asarray(key))}
            # NumPy's sampler wants a norm closer to 1 than complex64 holds it.
            states = states.astype(complex)
            states /= np.linalg.norm(states, axis=-1, keepdims=True)
        measurements = [renumbered(m, self._numbers) for m in self._tape.measurements]
        tape = self._tape.copy(operations=[], measurements=measurements)
        with jax.numpy_rank_promotion("allow"):
            return qubit.measure_final_state(tape, by_qubit(states), states.ndim > 1, **random)


def _unless_invalid(value: Any, is_invalid: jax.Array) -> jax.Array:
    """NaN, or −1 for integers, in rows that had no state to sample."""
    value = jnp.asarray(value)
    mask = is_invalid.reshape(is_invalid.shape + (1,) * (value.ndim - is_invalid.ndim))
    return jnp.where(mask, np.nan if jnp.issubdtype(value.dtype, jnp.inexact) else -1, value)


def common_rotations(measurements: Sequence[Any]) -> dict[Any, list[Any]] | None:
    """For each measured wire, the gates that every measurement wants on it; None if they differ."""
    rotations: dict[Any, list[Any]] = {}
    for measurement in measurements:
        observable = measurement.obs
        if not isinstance(measurement, SampleMeasurement) or not measurement.wires:
            return None
        if observable is not None and not _is_pauli_product(observable):
            return None
        gates = measurement.diagonalizing_gates()
        for wire in measurement.wires:
            own = [gate for gate in gates if wire in gate.wires]
            if rotations.setdefault(wire, own) != own:
                return None
    return rotations


def _is_pauli_product(observable: Any) -> bool:
    factors = observable.operands if type(observable) is qml.ops.Prod else [observable]
    paulis = qml.X, qml.Y, qml.Z
    return len(factors) == len(observable.wires) and all(type(f) in paulis for f in factors)
