"""Qiskit's instructions as circuits of simpler ones, with the action that `Statevector` gives them.

Qiskit's own definitions are made for hardware, and some of them are approximate.
"""

from typing import Any

import numpy as np
import qiskit
from qiskit import circuit, synthesis
from qiskit.circuit import QuantumCircuit, library
from qiskit.quantum_info import Operator, SparsePauliOp

from qdp_jax.compat._qiskit import matrices

# An evolution whose terms do not commute takes a dense matrix, and 2**qubits rotations.
_MAX_EVOLUTION_QUBITS = 5
_NOT_UNITARY = {
    circuit.Measure: " Call `remove_final_measurements`, and use qdp_jax.sample.",
    circuit.Reset: " In place of `initialize`, use `prepare_state`.",
    circuit.ControlFlowOp: " Qiskit's UnrollForLoops pass removes a loop.",
    circuit.Store: "",
}


class InexactEvolutionError(ValueError):
    """An evolution is too wide to be turned into exact gates."""


def exact(operation: Any) -> QuantumCircuit:
    """The operation as a circuit of simpler ones. Raises a `ValueError` if there is none."""
    if isinstance(operation, circuit.Barrier | circuit.Delay):
        return QuantumCircuit(operation.num_qubits)
    if isinstance(operation, circuit.BoxOp):
        return operation.body
    for kind, remedy in _NOT_UNITARY.items():
        if isinstance(operation, kind):
            raise ValueError(f"The circuit must be unitary, but it has `{operation.name}`.{remedy}")
    if operation.name == "ParameterizedInitialize":
        raise ValueError(
            "The circuit has a `raw_feature_vector`, whose gates depend on its values. Use the "
            "preset qdp_jax.compat.qiskit.raw_feature_vector, as the `encoding` or for the "
            "`initial` states of a Circuit."
        )
    try:
        return _unitary(operation)
    except qiskit.QiskitError as error:
        raise ValueError(
            f"The circuit has `{operation.name}`, which Qiskit cannot turn into gates: {error}"
        ) from None


def _unitary(operation: Any) -> QuantumCircuit:
    if isinstance(operation, library.UnitaryGate):
        return matrices.unitary(operation.to_matrix())
    if isinstance(operation, library.HamiltonianGate):
        return matrices.evolution(*operation.params)
    if isinstance(operation, library.PauliEvolutionGate):
        return _pauli_evolution(operation)
    if isinstance(operation, circuit.AnnotatedOperation):
        return _annotated(operation)
    if (definition := getattr(operation, "definition", None)) is not None:
        return definition
    if isinstance(operation, library.PermutationGate):
        return synthesis.synth_permutation_basic(operation.pattern)
    if isinstance(operation, qiskit.quantum_info.Clifford):
        return operation.to_circuit()
    # The gate checks that the matrix is unitary.
    return _unitary(library.UnitaryGate(Operator(operation)))


def _pauli_evolution(gate: library.PauliEvolutionGate) -> QuantumCircuit:
    parts = gate.operator if isinstance(gate.operator, list) else [gate.operator]
    hamiltonian = SparsePauliOp.sum(
        [
            x if isinstance(x, SparsePauliOp) else SparsePauliOp.from_sparse_observable(x)
            for x in parts
        ]
    )
    paulis = hamiltonian.paulis
    if all(paulis.commutes(pauli).all() for pauli in paulis):
        # One step of the product formula is then exact, whatever synthesis the gate asks for.
        return synthesis.LieTrotter().synthesize(gate)
    qubits = np.flatnonzero((paulis.x | paulis.z).any(axis=0)).tolist()
    if len(qubits) > _MAX_EVOLUTION_QUBITS:
        raise InexactEvolutionError(
            f"The terms of a PauliEvolutionGate on {len(qubits)} qubits do not commute, and its "
            f"exact exponential is taken on at most {_MAX_EVOLUTION_QUBITS}. For its product "
            "formula, pass `circuit.decompose()`, with `reps` if the gate is nested in another."
        )
    used = qiskit.quantum_info.PauliList.from_symplectic(paulis.z[:, qubits], paulis.x[:, qubits])
    evolution = matrices.evolution(SparsePauliOp(used, hamiltonian.coeffs).to_matrix(), gate.time)
    return QuantumCircuit(gate.num_qubits).compose(evolution, qubits)


def _annotated(operation: circuit.AnnotatedOperation) -> QuantumCircuit:
    """The transpiler would do this with Qiskit's own definition of the base."""
    result = QuantumCircuit(operation.base_op.num_qubits)
    result.append(operation.base_op, result.qubits)
    for modifier in operation.modifiers:
        if isinstance(modifier, circuit.InverseModifier):
            result = flattened(result).inverse()
        elif isinstance(modifier, circuit.ControlModifier):
            count, state = modifier.num_ctrl_qubits, modifier.ctrl_state
            result = flattened(result).control(count, ctrl_state=state, annotated=False)
        elif not result.parameters:
            result = matrices.unitary(Operator(result).power(modifier.power).data)
        elif modifier.power == int(modifier.power):
            once = flattened(result).inverse() if modifier.power < 0 else result
            result = once.repeat(abs(int(modifier.power)))
        else:
            raise ValueError(
                f"The circuit has a fractional power of `{operation.base_op.name}`, whose "
                "parameters are not bound. Multiply its angle instead."
            )
    return result


def flattened(nested: QuantumCircuit) -> QuantumCircuit:
    """The same circuit in standard gates."""
    flat = QuantumCircuit(nested.num_qubits, global_phase=nested.global_phase)
    for instruction in nested.data:
        qubits = [nested.find_bit(qubit).index for qubit in instruction.qubits]
        if instruction.is_standard_gate():
            flat.append(instruction.operation, qubits)
        else:
            flat.compose(flattened(exact(instruction.operation)), qubits, inplace=True)
    return flat
