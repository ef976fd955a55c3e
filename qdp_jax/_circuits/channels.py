"""Checks the noise that a circuit is given, and records it as gates."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from qdp_jax._circuits.gates import PAULI_CHANNEL, READOUT_ERROR, Gate
from qdp_jax._circuits.observables import factors

# Probabilities may add up to this much more than 1, as rounded ones do.
_SLACK = 1e-6


def probability(name: str, value: Any) -> float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"The probability of {name} must be known when the function is compiled, and has no "
            "gradient; got a traced value. Name it in jit's static_argnames."
        )
    is_array = isinstance(value, np.ndarray | jax.Array)
    number = value.item() if is_array and not value.shape else value
    if not isinstance(number, numbers.Real) or not 0 <= float(number) <= 1:
        raise ValueError(f"The probability of {name} must be a number from 0 to 1, got {value!r}.")
    return float(number)


def pauli_channel(errors: Any, qubits: int) -> list[Gate]:
    """One gate, or none if no error can happen."""
    if not isinstance(errors, Mapping):
        raise TypeError(
            "pauli_channel takes a dict of Pauli products to probabilities, such as {'X0': 0.01}; "
            f"got {type(errors).__name__}."
        )
    listed = [(factors(text, qubits), probability(repr(text), p)) for text, p in errors.items()]
    if (total := math.fsum(p for _, p in listed)) > 1 + _SLACK:
        raise ValueError(f"A channel's probabilities must add up to at most 1, got {total}.")
    listed = [(letters, p) for letters, p in listed if letters and p]
    wires = tuple(sorted({wire for letters, _ in listed for wire in letters}))
    spelled = [("".join(letters.get(wire, "I") for wire in wires), p) for letters, p in listed]
    return [Gate(PAULI_CHANNEL, (wires,), errors=tuple(spelled))] if spelled else []


def with_noise(gates: Sequence[Gate], one_qubit: Any, two_qubit: Any, readout: Any) -> list[Gate]:
    narrow, wide = probability("`one_qubit`", one_qubit), probability("`two_qubit`", two_qubit)
    flip = probability("`readout`", readout)
    noisy = []
    for gate in gates:
        count = len(gate.places[0]) if gate.places and gate.name != PAULI_CHANNEL else 0
        if count:
            before, added = gate.error_rate, narrow if count == 1 else wide
            # Two errors in a row may cancel.
            both = before * added * (1 + 1 / (4**count - 1))
            gate = gate._replace(error_rate=before + added - both)
        noisy.append(gate)
    return [*noisy, Gate(READOUT_ERROR, (), error_rate=flip)] if flip else noisy


def readout_error(gates: Sequence[Gate]) -> float:
    """The probability that a measured bit is flipped."""
    kept = math.prod(1 - 2 * gate.error_rate for gate in gates if gate.name == READOUT_ERROR)
    return (1 - kept) / 2
