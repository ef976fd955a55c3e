"""Qiskit's observables as weighted Pauli products."""

from typing import Any

import numpy as np
from qiskit.quantum_info import Pauli, SparseObservable, SparsePauliOp

# An imaginary part this much smaller than the largest weight is taken for a rounding error.
_TOLERANCE = 1e-6
# Each projector doubles the Pauli products of its term.
_MOST_PROJECTORS = 16


def without_projectors(observable: SparseObservable) -> SparsePauliOp:
    for letters, _, _ in observable.to_sparse_list():
        if (count := sum(letter not in "XYZ" for letter in letters)) > _MOST_PROJECTORS:
            raise ValueError(
                f"A term of a SparseObservable may have at most {_MOST_PROJECTORS} projectors, got "
                f"{count}. For the chance of an outcome, use qdp_jax.probabilities."
            )
    return SparsePauliOp.from_sparse_observable(observable)


def pauli_terms(observable: Any) -> list[tuple[str, float]]:
    if isinstance(observable, SparseObservable):
        observable = without_projectors(observable)
    if not isinstance(observable, Pauli | SparsePauliOp):
        raise ValueError(
            f"Of Qiskit's operators, an observable is a SparsePauliOp or a Pauli; got "
            f"{type(observable).__name__}. Convert it with SparsePauliOp.from_operator."
        )
    operator = SparsePauliOp(observable)
    if operator.parameters:
        raise ValueError("An observable's weights must be numbers. Call `assign_parameters` first.")
    weights: dict[str, complex] = {}
    for letters, qubits, weight in operator.to_sparse_list():
        text = " ".join(f"{letter}{qubit}" for letter, qubit in zip(letters, qubits, strict=True))
        weights[text] = weights.get(text, 0) + complex(weight)
    values = np.array(list(weights.values()))
    if np.abs(values.imag).max() > _TOLERANCE * np.abs(values).max():
        raise ValueError("The observable is not Hermitian: a Pauli product has a complex weight.")
    return list(zip(weights, values.real.tolist(), strict=True))
