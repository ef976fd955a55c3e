"""Exact circuits for rotations that other qubits choose, for phases, and for states.

Qiskit's own synthesis merges matrices that are nearly equal, and so may be 1e-6 off.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from qiskit import QuantumCircuit


def add_chosen_rotation(
    circuit: QuantumCircuit,
    rotate: Callable[[float, int], Any],
    angles: np.ndarray,
    controls: Sequence[int],
    target: int,
) -> None:
    """The circuit's `ry` or `rz` by `angles[j]` where the controls, lowest bit first, hold j."""
    if not angles.any():
        return
    # A CNOT flips the sign of later rotations, so each parity of the controls gets its own.
    by_parity = angles.reshape((2,) * len(controls))
    for axis in range(len(controls)):
        zero, one = np.split(by_parity, 2, axis)
        by_parity = np.concatenate([zero + one, zero - one], axis) / 2
    shares = by_parity.ravel().tolist()
    parities = [step ^ step >> 1 for step in range(len(shares))]
    for parity, following in zip(parities, [*parities[1:], 0], strict=True):
        if shares[parity]:
            rotate(shares[parity], target)
        if controls:
            circuit.cx(controls[(parity ^ following).bit_length() - 1], target)


def phases(angles: np.ndarray) -> QuantumCircuit:
    """The diagonal matrix of exp(i angles)."""
    qubits = len(angles).bit_length() - 1
    circuit = QuantumCircuit(qubits)
    for target in range(qubits):
        zero, one = angles[::2], angles[1::2]
        add_chosen_rotation(circuit, circuit.rz, one - zero, range(target + 1, qubits), target)
        angles = (zero + one) / 2
    circuit.global_phase = angles.item()
    return circuit


def real_state(amplitudes: np.ndarray) -> QuantumCircuit:
    """From |0⟩ to these real amplitudes, over their norm."""
    qubits, levels = len(amplitudes).bit_length() - 1, []
    for _ in range(qubits):
        zero, one = amplitudes[::2], amplitudes[1::2]
        levels.append(2 * np.arctan2(one, zero))
        amplitudes = np.hypot(zero, one)
    circuit = QuantumCircuit(qubits)
    for target in reversed(range(qubits)):
        add_chosen_rotation(circuit, circuit.ry, levels[target], range(target + 1, qubits), target)
    return circuit


def state(amplitudes: np.ndarray) -> QuantumCircuit:
    """From |0⟩ to these complex amplitudes, over their norm."""
    return real_state(np.abs(amplitudes)).compose(phases(np.angle(amplitudes)))
