"""The gates that Qiskit lacks or only approximates, with exact definitions that OpenQASM keeps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg
from qiskit.circuit import Gate, QuantumCircuit, library

from qdp_jax.compat._qiskit import definitions, diagonals, matrices

# A table of phases doubles with each control. Beyond this, a gate for each phase is shorter.
_MOST_TABLE_CONTROLS = 6


def _gate(name: str, params: Sequence[float], body: QuantumCircuit, label: Any = None) -> Gate:
    gate = Gate(name, body.num_qubits, list(params), label)
    gate.definition = body
    return gate


def rot(first: float, second: float, third: float) -> Gate:
    body = QuantumCircuit(1)
    body.rz(first, 0)
    body.ry(second, 0)
    body.rz(third, 0)
    return _gate("rot", [first, second, third], body)


def single_excitation(angle: float) -> Gate:
    body = QuantumCircuit(2)
    body.ry(np.pi / 2, 0)
    body.cx(0, 1)
    body.ry(angle / 2, [0, 1])
    body.cx(0, 1)
    body.ry(-np.pi / 2, 0)
    return _gate("single_excitation", [angle], body)


def double_excitation(angle: float) -> Gate:
    # After these CNOTs the two states differ only on qubit 0, and the other qubits hold 2.
    change = QuantumCircuit(4)
    change.cx([0, 2, 0], [1, 3, 2])
    body = change.copy()
    diagonals.add_chosen_rotation(body, body.ry, angle * np.eye(8)[2], [1, 2, 3], 0)
    return _gate("double_excitation", [angle], body.compose(change.inverse()))


def pauli_rotation(letters: str, angle: float) -> Gate:
    """exp(−i angle P / 2), with letter k of P on qubit k."""
    change = QuantumCircuit(len(letters))
    for qubit, letter in enumerate(letters):
        if letter == "X":
            change.h(qubit)
        elif letter == "Y":
            change.rx(np.pi / 2, qubit)
        if qubit:
            change.cx(qubit - 1, qubit)
    body = change.copy()
    body.rz(angle, len(letters) - 1)
    return _gate("pauli_rotation", [angle], body.compose(change.inverse()), f"R{letters.lower()}")


def matrix_gate(matrix: np.ndarray, control_values: Sequence[bool]) -> Gate:
    """On the matrix's qubits, lowest first, and then on controls that must have these values."""
    # A 32-bit matrix is unitary only up to its rounding.
    nearest, _ = scipy.linalg.polar(matrix)
    if not control_values:
        return _gate("matrix", [], _of_matrix(nearest))
    eigenvalues, basis = scipy.linalg.schur(nearest, output="complex")
    angles, change = np.angle(np.diag(eigenvalues)), _of_matrix(basis)
    body = QuantumCircuit(change.num_qubits + len(control_values))
    targets = range(change.num_qubits)
    first = sum(value << k for k, value in enumerate(control_values)) * len(angles)
    body.compose(change.inverse(), targets, inplace=True)
    if len(control_values) <= _MOST_TABLE_CONTROLS:
        table = np.zeros(1 << body.num_qubits)
        table[first : first + len(angles)] = angles
        body.compose(diagonals.phases(table), inplace=True)
    else:
        for index, angle in enumerate(angles.tolist(), first):
            _add_phase_at(body, index, angle)
    body.compose(change, targets, inplace=True)
    return _gate("controlled_matrix", [], body)


def _of_matrix(matrix: np.ndarray) -> QuantumCircuit:
    return definitions.flattened(matrices.unitary(matrix))


def _add_phase_at(circuit: QuantumCircuit, index: int, angle: float) -> None:
    flips = QuantumCircuit(circuit.num_qubits)
    for qubit in range(circuit.num_qubits):
        if not index >> qubit & 1:
            flips.x(qubit)
    circuit.compose(flips, inplace=True)
    circuit.mcp(angle, circuit.qubits[1:], 0)
    circuit.compose(flips, inplace=True)


def preparation(state: np.ndarray) -> list[Gate]:
    """From |0⟩ to a unit state. Its phases are a second gate, as OpenQASM 2 has only reals."""
    is_real = not state.imag.any()
    amplitudes = state.real if is_real else np.abs(state)
    gate = library.StatePreparation(amplitudes.tolist())
    gate.definition = diagonals.real_state(amplitudes)
    return [gate] if is_real else [gate, _gate("phases", [], diagonals.phases(np.angle(state)))]
