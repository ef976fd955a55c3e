"""Qiskit's gates as matrices, and matrices as exact circuits. Its own synthesis may be 1e-5 off."""

from typing import Any

import numpy as np
import qiskit
import scipy.linalg
from qiskit import QuantumCircuit, synthesis
from qiskit.circuit import library
from qiskit.quantum_info import Operator

from qdp_jax._circuits.matrices import MAX_WIRES
from qdp_jax.compat._qiskit.diagonals import add_chosen_rotation
from qdp_jax.compat._translation.layers import FixedMatrix


def fixed_matrix(operation: Any) -> FixedMatrix | None:
    """The gate as one call of `Circuit.unitary`, if that is better than its definition."""
    if isinstance(operation, library.UnitaryGate):
        is_small = operation.num_qubits <= MAX_WIRES
        return FixedMatrix.of(operation.to_matrix(), ()) if is_small else None
    if isinstance(operation, qiskit.circuit.AnnotatedOperation):
        base, modifiers = operation.base_op, operation.modifiers
    elif isinstance(operation, qiskit.circuit.ControlledGate) and _is_plain_control(operation):
        modifier = qiskit.circuit.ControlModifier(operation.num_ctrl_qubits, operation.ctrl_state)
        base, modifiers = operation.base_gate, [modifier]
    else:
        return None
    has_matrix = isinstance(base, qiskit.circuit.Gate) and hasattr(base, "__array__")
    if not has_matrix or base.is_parameterized() or base.num_qubits > MAX_WIRES:
        return None
    matrix = Operator(base)
    values: list[int] = []
    for modifier in modifiers:
        if isinstance(modifier, qiskit.circuit.ControlModifier):
            values[:0] = [modifier.ctrl_state >> k & 1 for k in range(modifier.num_ctrl_qubits)]
        elif isinstance(modifier, qiskit.circuit.InverseModifier):
            matrix = matrix.adjoint()
        else:
            matrix = matrix.power(modifier.power)
    return FixedMatrix.of(matrix.data, values)


def _is_plain_control(gate: Any) -> bool:
    """Whether it has no ancilla, and no phase of its own as `CUGate` has."""
    base = gate.base_gate
    return gate.num_qubits == gate.num_ctrl_qubits + base.num_qubits and (
        not isinstance(gate, library.CUGate)
    )


def _as_circuit(matrix: np.ndarray) -> QuantumCircuit:
    circuit = QuantumCircuit(len(matrix).bit_length() - 1)
    circuit.append(library.UnitaryGate(matrix, check_input=False), circuit.qubits)
    return circuit


def unitary(matrix: np.ndarray) -> QuantumCircuit:
    """One step of the quantum Shannon decomposition, to matrices on one qubit fewer."""
    half = len(matrix) // 2
    if half == 1:
        theta, phi, lam, phase = synthesis.OneQubitEulerDecomposer("U").angles_and_phase(matrix)
        circuit = QuantumCircuit(1, global_phase=phase)
        circuit.u(theta, phi, lam, 0)
        return circuit
    after, angles, before = scipy.linalg.cossin(matrix, p=half, q=half, separate=True)
    circuit = QuantumCircuit(half.bit_length())
    *lower, highest = range(circuit.num_qubits)
    _add_choice(circuit, *before)
    add_chosen_rotation(circuit, circuit.ry, 2 * angles, lower, highest)
    _add_choice(circuit, *after)
    return circuit


def _add_choice(circuit: QuantumCircuit, if_zero: np.ndarray, if_one: np.ndarray) -> None:
    """One of two matrices on the lower qubits, chosen by the highest: V D W, or V D† W."""
    *lower, highest = range(circuit.num_qubits)
    # Unlike `eig`, this gives an orthonormal basis where eigenvalues repeat.
    squares, v = scipy.linalg.schur(if_zero @ if_one.conj().T, output="complex")
    angles = np.angle(np.diag(squares))
    w = np.exp(0.5j * angles)[:, None] * (v.conj().T @ if_one)
    circuit.compose(_as_circuit(w), lower, inplace=True)
    add_chosen_rotation(circuit, circuit.rz, -angles, lower, highest)
    circuit.compose(_as_circuit(v), lower, inplace=True)


def evolution(hamiltonian: np.ndarray, time: Any) -> QuantumCircuit:
    """exp(−i time H) as phases in the eigenbasis, so that the time may be a parameter."""
    energies, basis = np.linalg.eigh(hamiltonian)
    # Weight k belongs to the product of Z on the bits that are set in k.
    weights = (scipy.linalg.hadamard(len(energies)) @ energies / len(energies)).tolist()
    change = _as_circuit(basis)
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
