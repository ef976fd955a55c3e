"""Which observables the device measures, and those that `expectation` takes."""

import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np
import pennylane as qml

from qdp_jax.compat._pennylane import jax_support, parameters

# An imaginary part this much smaller than the largest weight is taken for a rounding error.
_TOLERANCE = 1e-6


def is_supported(observable: Any) -> bool:
    if isinstance(observable, qml.ops.CompositeOp):
        if observable.pauli_rep is not None:
            return True
        return all(map(is_supported, observable.operands))
    if isinstance(observable, qml.ops.SymbolicOp):
        return is_supported(observable.base)
    return observable.has_diagonalizing_gates or isinstance(observable, qml.SparseHamiltonian)


def require_hermitian(tape: Any) -> None:
    """Refuses a sum of Pauli products with complex weights, whose values are not real."""
    for measurement in tape.measurements:
        sentence = getattr(measurement.obs, "pauli_rep", None)
        if sentence and _is_known_to_be_complex(sentence):
            raise qml.exceptions.DeviceError(
                f"The observable {measurement.obs} is not Hermitian, which is not supported with "
                "qdp_jax.qubit. Measure its Hermitian and anti-Hermitian parts apart."
            )


def nan_unless_hermitian(sentence: Any, values: Any) -> Any:
    """The same check for weights that JAX traces, where nothing can raise."""
    if not _has_complex_type(sentence) or not any(map(qml.math.is_abstract, sentence.values())):
        return values
    return jnp.where(_is_complex(jnp.stack(list(sentence.values()))), np.nan, values)


def pauli_terms(observable: Any) -> list[tuple[str, Any]]:
    jax_support.restore()
    sentence = getattr(observable, "pauli_rep", None)
    if sentence is None:
        raise ValueError(
            f"This {type(observable).__name__} is no sum of Pauli products. For a matrix, use "
            "qml.pauli_decompose."
        )
    if _is_known_to_be_complex(sentence):
        raise ValueError("The observable is not Hermitian: a Pauli product has a complex weight.")
    for wire in sentence.wires:
        if not isinstance(wire, numbers.Integral) or wire < 0:
            raise ValueError(
                f"An observable's wires must be numbers from 0, got {wire!r}. Use qml.map_wires."
            )
    texts = [" ".join(f"{letter}{wire}" for wire, letter in word.items()) for word in sentence]
    weights = [qml.math.real(x) if parameters.has_complex_type(x) else x for x in sentence.values()]
    if weights:
        weights[0] = nan_unless_hermitian(sentence, weights[0])
    return list(zip(texts, weights, strict=True))


def _is_known_to_be_complex(sentence: Any) -> bool:
    if not _has_complex_type(sentence):
        return False
    weights = [parameters.known_value(weight) for weight in sentence.values()]
    known = [np.ravel(weight) for weight in weights if weight is not None]
    return len(known) == len(weights) and _is_complex(np.concatenate(known))


def _has_complex_type(sentence: Any) -> bool:
    return any(map(parameters.has_complex_type, sentence.values()))


def _is_complex(weights: Any) -> Any:
    return abs(weights.imag).max() > _TOLERANCE * abs(weights).max()
