"""A `QuantumCircuit` that starts from |0⟩ and ends in measurements, translated once."""

import dataclasses
import functools
import pickle
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from qiskit import circuit as qiskit_circuit
from qiskit.circuit import CircuitInstruction, QuantumCircuit, library

from qdp_jax._core import checks
from qdp_jax.compat._qiskit import diagonals, reader
from qdp_jax.compat._translation.parametrised import ParametrisedCircuit

_MOST_REMEMBERED = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """`measured` gives the wire that each classical bit holds at the end, if it holds one.

    Gates touch only the `busy` wires. It is compared by identity, and so is cheap as a key.
    """

    gates: ParametrisedCircuit
    busy: frozenset[int]
    measured: dict[int, int]

    def require_no_measurements(self) -> None:
        if self.measured:
            raise ValueError(
                "An estimator's circuit must be unitary, but it has `measure`. Call "
                "`remove_final_measurements`."
            )


def program_of(circuit: QuantumCircuit) -> Program:
    """The circuit as it is now. Raises a `ValueError` that names whatever cannot run."""
    slot = _slot(_structure(circuit))
    if not slot:
        slot.append(_translated(circuit))
    return slot[0]


def registers_of(circuit: QuantumCircuit, program: Program) -> dict[str, list[int | None]]:
    """The wire that each bit of each classical register holds, or None if the bit stays 0."""
    return {
        register.name: [program.measured.get(circuit.find_bit(bit).index) for bit in register]
        for register in circuit.cregs
    }


@functools.lru_cache(_MOST_REMEMBERED)
def _slot(structure: Hashable) -> list[Program]:
    return []


def _structure(circuit: QuantumCircuit) -> Hashable:
    """All that a translation depends on. A circuit can change, and its `==` has a tolerance."""
    index = {bit: k for bits in (circuit.qubits, circuit.clbits) for k, bit in enumerate(bits)}
    instructions = tuple(
        (_action(each), *[index[bit] for bit in each.qubits + each.clbits]) for each in circuit.data
    )
    return circuit.num_qubits, tuple(circuit.parameters), circuit.global_phase, instructions


def _action(instruction: CircuitInstruction) -> Hashable:
    if instruction.is_standard_gate():
        return instruction.name, *instruction.params
    if isinstance(instruction.operation, qiskit_circuit.Measure | qiskit_circuit.Barrier):
        return instruction.name
    try:
        return pickle.dumps(instruction.operation)
    except (pickle.PicklingError, AttributeError, TypeError):
        # Nothing tells whether it has changed, so it is translated every time.
        return object()


def _translated(circuit: QuantumCircuit) -> Program:
    gates: list[tuple[CircuitInstruction, list[int]]] = []
    measured: dict[int, int] = {}
    touched: set[int] = set()
    finished: set[int] = set()
    for instruction, wires, bits in _unnested(
        circuit, range(circuit.num_qubits), range(circuit.num_clbits)
    ):
        operation = None if instruction.is_standard_gate() else instruction.operation
        if isinstance(operation, qiskit_circuit.Barrier | qiskit_circuit.Delay):
            continue
        if isinstance(operation, qiskit_circuit.Measure):
            measured[bits[0]] = wires[0]
            finished.add(wires[0])
        elif isinstance(operation, qiskit_circuit.ControlFlowOp):
            raise ValueError(
                f"The circuit has `{operation.name}`, and control flow is not supported. Qiskit's "
                "UnrollForLoops pass removes a loop."
            )
        elif again := finished.intersection(wires):
            raise ValueError(
                f"The circuit has `{instruction.name}` after `measure` on qubit {min(again)}. "
                "Only final measurements are supported."
            )
        elif not isinstance(operation, qiskit_circuit.Reset):
            gates.append((instruction, wires))
            touched.update(wires)
        elif wires[0] in touched:
            raise ValueError(
                f"The circuit has `reset` or `initialize` on qubit {wires[0]} after a gate. They "
                "are supported only on a qubit that is still at |0⟩."
            )
    translated = reader.translate_instructions(circuit, gates)
    busy = {wire for layer, _ in translated.layers for place in layer.places for wire in place}
    if len(busy) > checks.MAX_QUBITS_PER_DEVICE:
        raise ValueError(
            f"A circuit's gates may touch at most {checks.MAX_QUBITS_PER_DEVICE} qubits, got "
            f"{len(busy)}."
        )
    return Program(translated, frozenset(busy), measured)


def _unnested(
    circuit: QuantumCircuit, wires: Sequence[int], bits: Sequence[int]
) -> Iterator[tuple[CircuitInstruction, list[int], list[int]]]:
    """Each instruction with its wires and bits. Those that may measure or reset are opened."""
    wire_of = dict(zip(circuit.qubits, wires, strict=True))
    bit_of = dict(zip(circuit.clbits, bits, strict=True))
    for instruction in circuit.data:
        own_wires = [wire_of[qubit] for qubit in instruction.qubits]
        own_bits = [bit_of[bit] for bit in instruction.clbits]
        body = None if instruction.is_standard_gate() else _body(instruction.operation)
        if body is None:
            yield instruction, own_wires, own_bits
        else:
            yield from _unnested(body, own_wires, own_bits)


def _body(operation: Any) -> QuantumCircuit | None:
    if isinstance(operation, qiskit_circuit.BoxOp):
        return operation.body
    if isinstance(operation, library.Initialize) and _has_amplitudes(operation):
        # `Statevector` takes the amplitudes as they are, which the definition may miss by 1e-6.
        body = QuantumCircuit(operation.num_qubits)
        body.reset(body.qubits)
        return body.compose(diagonals.state(np.array(operation.params, complex)))
    # The reader has better definitions of gates, and its own message for a raw feature vector.
    if isinstance(operation, qiskit_circuit.Gate) or operation.name == "ParameterizedInitialize":
        return None
    return getattr(operation, "definition", None)


def _has_amplitudes(operation: library.Initialize) -> bool:
    """Otherwise it has an index, or a letter for each qubit."""
    return len(operation.params) == 1 << operation.num_qubits
