"""PennyLane's measurements as readouts, and their values from what the readouts give.

Those that have no readout get the state, and are left to PennyLane's own code.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qml
from pennylane.devices import qubit
from pennylane.measurements import (
    CountsMP,
    ExpectationMP,
    ProbabilityMP,
    SampleMeasurement,
    ShadowExpvalMP,
    VarianceMP,
)

from qdp_jax.compat._translation.simulation import Readouts

Numbers = Mapping[Any, int]


class Exact:
    """The measurements of a tape without shots."""

    rotations = ()

    def __init__(self, tape: Any, numbers: Numbers) -> None:
        self._numbers = numbers
        self._words: dict[str, int] = {}
        self._marginals: list[tuple[int, ...]] = []
        self._needs_state = False
        self._values = [self._planned(measurement) for measurement in tape.measurements]
        words, marginals = tuple(self._words), tuple(self._marginals)
        self.readouts = Readouts(words, marginals, state=self._needs_state)

    def values(self, results: Sequence[Any], key: Any) -> Any:
        return _one_or_all([value(results) for value in self._values])

    def _planned(self, measurement: Any) -> Callable[[Sequence[Any]], Any]:
        kind, observable = type(measurement), measurement.obs
        sentence = getattr(observable, "pauli_rep", None)
        if kind in (ExpectationMP, VarianceMP) and sentence and _has_scalar_weights(sentence):
            mean = self._sum(sentence)
            if kind is ExpectationMP:
                return mean
            square = self._sum(sentence @ sentence)
            return lambda results: square(results) - mean(results) ** 2
        if kind is ProbabilityMP and observable is None and measurement.mv is None:
            number = len(self._marginals)
            self._marginals.append(tuple(self._numbers[wire] for wire in measurement.wires))
            return lambda results: results[bool(self._words) + number]
        self._needs_state = True
        mapped = _renumbered(measurement, self._numbers)
        return lambda results: _from_state(mapped, results[-1])

    def _sum(self, sentence: Any) -> Callable[[Sequence[Any]], Any]:
        columns = []
        for word in sentence:
            text = " ".join(sorted(f"{p}{self._numbers[wire]}" for wire, p in word.items()))
            columns.append(self._words.setdefault(text or "I", len(self._words)))
        weights = list(sentence.values())
        if len(weights) == 1 and type(weights[0]) in (int, float) and weights[0] == 1:
            return lambda results: results[0][..., columns[0]][()]

        def total(results: Sequence[Any]) -> Any:
            terms, factors = results[0][..., np.array(columns)], qml.math.stack(weights)
            if "complex" in qml.math.get_dtype_name(factors):
                factors = qml.math.real(factors)
            factors = qml.math.reshape(_like(factors, terms), (1,) * (terms.ndim - 1) + (-1,))
            return qml.math.sum(terms * factors, axis=-1)

        return total


def _renumbered(measurement: Any, numbers: Numbers) -> Any:
    mapped = measurement.map_wires(numbers)
    if isinstance(mapped, ShadowExpvalMP):
        # Its `map_wires` leaves its observables on their old wires.
        is_one = isinstance(mapped.H, qml.operation.Operator)
        mapped.H = (
            mapped.H.map_wires(numbers) if is_one else [h.map_wires(numbers) for h in mapped.H]
        )
    return mapped


def _has_scalar_weights(sentence: Any) -> bool:
    return not any(getattr(weight, "ndim", 0) for weight in sentence.values())


def _like(values: Any, other: Any) -> Any:
    """`values` in the framework, on the device and of the type of `other`."""
    if qml.math.get_interface(other) != "torch":
        return values.astype(other.dtype)
    is_tensor = qml.math.get_interface(values) == "torch"
    return values.to(other) if is_tensor else other.new_tensor(values)


def _from_state(measurement: Any, states: Any) -> Any:
    qubits = states.shape[-1].bit_length() - 1
    if type(measurement) is ExpectationMP and isinstance(measurement.obs, qml.SparseHamiltonian):
        # PennyLane's own way is through SciPy, which has no derivatives.
        entries = measurement.obs.sparse_matrix(wire_order=range(qubits)).tocoo()
        bra, ket = (states[..., index.astype(np.int64)] for index in (entries.row, entries.col))
        values = _like(entries.data.reshape((1,) * (states.ndim - 1) + (-1,)), states)
        return qml.math.real(qml.math.sum(qml.math.conj(bra) * values * ket, axis=-1))
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        return qubit.measure(measurement, _by_qubit(states), states.ndim > 1)


def _by_qubit(states: Any) -> Any:
    qubits = states.shape[-1].bit_length() - 1
    return qml.math.reshape(states, (*states.shape[:-1], *(2,) * qubits))


def _one_or_all(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


class Sampled:
    """The measurements of a tape with shots.

    Attributes:
        rotations: The gates that turn every measurement into one of the computational basis, so
            that one set of samples serves them all. Empty if the measurements need several sets.
    """

    def __init__(self, tape: Any, numbers: Numbers) -> None:
        self._tape, self._numbers = tape, numbers
        rotations = _common_rotations(tape.measurements)
        self.rotations = [gate for gates in (rotations or {}).values() for gate in gates]
        self._wires = qml.wires.Wires(list(rotations or ()))
        sampled = tuple(numbers[wire] for wire in self._wires)
        shots = tape.shots.total_shots
        self.readouts = Readouts(sampled=sampled, shots=shots) if sampled else Readouts(state=True)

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
            return self._from_state(result, key)
        if not is_traced and (result < 0).any():
            raise ValueError("A state that is not finite has no samples. Check the parameters.")
        shifts = np.arange(len(self._wires))[::-1].reshape((1,) * result.ndim + (-1,))
        bits = (result[..., None] >> shifts & 1).astype(int)
        with jax.numpy_rank_promotion("allow"):
            bins = [
                [m.process_samples(bits[..., a:b, :], self._wires) for m in self._tape.measurements]
                for a, b in self._tape.shots.bins()
            ]
        if is_traced:
            bins = [[_unless_invalid(value, result[..., 0] < 0) for value in each] for each in bins]
        values = tuple(map(_one_or_all, bins))
        return values if self._tape.shots.has_partitioned_shots else values[0]

    def _from_state(self, states: Any, key: Any) -> Any:
        random = {"prng_key": key}
        if isinstance(states, np.ndarray):
            random = {"rng": np.random.default_rng(np.asarray(key))}
            # NumPy's sampler wants a norm closer to 1 than complex64 holds it.
            states = states.astype(complex)
            states /= np.linalg.norm(states, axis=-1, keepdims=True)
        measurements = [_renumbered(m, self._numbers) for m in self._tape.measurements]
        tape = self._tape.copy(operations=[], measurements=measurements)
        with jax.numpy_rank_promotion("allow"):
            return qubit.measure_final_state(tape, _by_qubit(states), states.ndim > 1, **random)


def _unless_invalid(value: Any, is_invalid: jax.Array) -> jax.Array:
    """NaN, or −1 for integers, in rows that had no state to sample."""
    mask = is_invalid.reshape(is_invalid.shape + (1,) * (value.ndim - is_invalid.ndim))
    return jnp.where(mask, np.nan if jnp.issubdtype(value.dtype, jnp.inexact) else -1, value)


def _common_rotations(measurements: Sequence[Any]) -> dict[Any, list[Any]] | None:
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
