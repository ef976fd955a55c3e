"""Matrices as Qiskit circuits. Qiskit's own synthesis may be 1e-5 off, to save gates."""

from typing import Any

import numpy as np
import scipy.linalg
from qiskit import QuantumCircuit, synthesis
from qiskit.circuit import library


def unitary(matrix: np.ndarray) -> QuantumCircuit:
    """The quantum Shannon decomposition, down to single qubits."""
    half = len(matrix) // 2
    if half == 1:
        theta, phi, lam, phase = synthesis.OneQubitEulerDecomposer("U").angles_and_phase(matrix)
        circuit = QuantumCircuit(1, global_phase=phase)
        circuit.u(theta, phi, lam, 0)
        return circuit
    after, angles, before = scipy.linalg.cossin(matrix, p=half, q=half, separate=True)
    circuit = QuantumCircuit(half.bit_length())
    *lower, highest = circuit.qubits
    _add_choice(circuit, *before)
    circuit.append(library.UCRYGate((2 * angles).tolist()), [highest, *lower])
    _add_choice(circuit, *after)
    return circuit


def _add_choice(circuit: QuantumCircuit, if_zero: np.ndarray, if_one: np.ndarray) -> None:
    """One of two matrices on the lower qubits, chosen by the highest: V D W, or V D† W."""
    *lower, highest = circuit.qubits
    # Unlike `eig`, this gives an orthonormal basis where eigenvalues repeat.
    squares, v = scipy.linalg.schur(if_zero @ if_one.conj().T, output="complex")
    angles = np.angle(np.diag(squares))
    w = np.exp(0.5j * angles)[:, None] * (v.conj().T @ if_one)
    circuit.compose(unitary(w), lower, inplace=True)
    circuit.append(library.UCRZGate((-angles).tolist()), [highest, *lower])
    circuit.compose(unitary(v), lower, inplace=True)


def evolution(hamiltonian: np.ndarray, time: Any) -> QuantumCircuit:
    """exp(−i time H) as phases in the eigenbasis, so that the time may be a parameter."""
    energies, basis = np.linalg.eigh(hamiltonian)
    # Weight k belongs to the product of Z on the bits that are set in k.
    weights = (scipy.linalg.hadamard(len(energies)) @ energies / len(energies)).tolist()
    change = unitary(basis)
    circuit = change.inverse()
    circuit.global_phase -= weights[0] * time
    for mask, weight in enumerate(weights[1:], 1):
        target, *controls = (k for k in range(circuit.num_qubits) if mask >> k & 1)
        for control in controls:
            circuit.cx(control, target)
        circuit.rz(2 * weight * time, target)
        for control in controls:
            circuit.cx(control, target)
    return circuit.compose(change)
