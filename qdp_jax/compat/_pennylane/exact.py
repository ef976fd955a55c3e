"""Measurements without shots. Those with no readout get the state, and PennyLane's own code."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import pennylane as qml
from pennylane.devices import qubit
from pennylane.measurements import (
    ExpectationMP,
    ProbabilityMP,
    VarianceMP,
)

from qdp_jax.compat._pennylane import observables, parameters
from qdp_jax.compat._pennylane.measurements import (
    Numbers,
    by_qubit,
    one_or_all,
    renumbered,
    unsupported_with_noise,
)
from qdp_jax.compat._pennylane.simulation import Readouts

# The variance of a longer sum is not taken from its square, term by term.
_MOST_SQUARED_TERMS = 24


class Exact:
    """The measurements of a tape without shots. `arrays` are arguments for the `readouts`."""

    rotations = ()

    def __init__(self, tape: Any, numbers: Numbers, trajectories: int | None) -> None:
        self._numbers, self._is_noisy = numbers, trajectories is not None
        self._words: dict[str, int] = {}
        self._uses: collections.Counter[int] = collections.Counter()
        self._marginals: list[tuple[int, ...]] = []
        self._variances: list[tuple[str, ...]] = []
        self.arrays: list[Any] = []
        self._needs_state = False
        self._values = [self._planned(measurement) for measurement in tape.measurements]
        words, marginals = tuple(self._words), tuple(self._marginals)
        self.readouts = Readouts(
            words,
            marginals,
            tuple(self._variances),
            state=self._needs_state,
            trajectories=trajectories,
        )

    def values(self, results: Sequence[Any], key: Any) -> Any:
        return one_or_all([value(results) for value in self._values])

    def _planned(self, measurement: Any) -> Callable[[Sequence[Any]], Any]:
        kind, observable = type(measurement), measurement.obs
        sentence = getattr(observable, "pauli_rep", None)
        if kind in (ExpectationMP, VarianceMP) and sentence and _has_scalar_weights(sentence):
            if kind is ExpectationMP:
                return self._mean(sentence)
            return self._variance(sentence)
        if kind is ProbabilityMP and observable is None and measurement.mv is None:
            number = len(self._marginals)
            self._marginals.append(tuple(self._numbers[wire] for wire in measurement.wires))
            # The words' expectations, if there are any, come first.
            return lambda results: results[number + 1 if self._words else number]
        if self._is_noisy:
            raise unsupported_with_noise(measurement)
        self._needs_state = True
        mapped = renumbered(measurement, self._numbers)
        return lambda results: _from_state(mapped, results[-1])

    def _mean(self, sentence: Any) -> Callable[[Sequence[Any]], Any]:
        total = self._sum(sentence)
        return lambda results: observables.nan_unless_hermitian(sentence, total(results))

    def _variance(self, sentence: Any) -> Callable[[Sequence[Any]], Any]:
        if len(sentence) > _MOST_SQUARED_TERMS and not self._is_noisy:
            return self._long_variance(sentence)
        # A constant changes no variance, and the rounding of its square would swamp a small one.
        centred = qml.pauli.PauliSentence(
            {word: weight * (1.0 if word else 0.0) for word, weight in sentence.items()}
        )
        mean, square = self._sum(centred), self._sum(centred @ centred)
        return lambda results: observables.nan_unless_hermitian(
            sentence, square(results) - mean(results) ** 2
        )

    def _long_variance(self, sentence: Any) -> Callable[[Sequence[Any]], Any]:
        terms = {word: weight for word, weight in sentence.items() if word}
        number = len(self._variances)
        self._variances.append(tuple(map(self._text, terms)))
        self.arrays.append(_real_vector(list(terms.values())))

        def value(results: Sequence[Any]) -> Any:
            result = results[bool(self._words) + len(self._marginals) + number]
            return observables.nan_unless_hermitian(sentence, result[()])

        return value

    def _column(self, values: Any, number: int) -> Any:
        column = values[number] if values.ndim == 1 else values[..., number]
        # A view would let a change to one result reach another.
        return column if self._uses[number] == 1 else column * 1

    def _text(self, word: Any) -> str:
        return " ".join(sorted([f"{p}{self._numbers[wire]}" for wire, p in word.items()])) or "I"

    def _sum(self, sentence: Any) -> Callable[[Sequence[Any]], Any]:
        columns = [self._words.setdefault(self._text(word), len(self._words)) for word in sentence]
        weights = list(sentence.values())
        self._uses.update(columns)
        if len(weights) == 1 and type(weights[0]) in (int, float) and weights[0] == 1:
            return lambda results: self._column(results[0], columns[0])

        def total(results: Sequence[Any]) -> Any:
            terms = results[0]
            if columns != list(range(terms.shape[-1])):
                terms = terms[..., np.array(columns)]
            factors = _like(_real_vector(weights), terms)
            return (terms * factors.reshape((1,) * (terms.ndim - 1) + (-1,))).sum(-1)

        return total


def _real_vector(weights: Sequence[Any]) -> Any:
    if all(isinstance(x, parameters.CONSTANTS) for x in weights):
        return np.array(weights).real.astype(float)
    vector = qml.math.stack(weights)
    return qml.math.real(vector) if parameters.has_complex_type(vector) else vector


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
        return qubit.measure(measurement, by_qubit(states), states.ndim > 1)
