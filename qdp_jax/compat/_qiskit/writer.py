"""Writes a `Circuit` as one `QuantumCircuit` for each row."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from qiskit.circuit import QuantumCircuit, library

from qdp_jax._circuits.circuit import Circuit
from qdp_jax._circuits.gates import GATES, PAULI_ROTATION, UNITARY, Gate
from qdp_jax._core.errors import InvalidRowError
from qdp_jax.compat._qiskit import written_gates

Row = tuple[int, ...]

# How far from 1 a state's norm may be: enough for one that was rounded to 32 bits.
_NORM_TOLERANCE = 1e-5
_STANDARD = library.get_standard_gate_name_mapping()
_MAKERS: dict[str, Callable[..., Any]] = {
    **{name: _STANDARD[kind.qiskit].base_class for name, kind in GATES.items() if kind.qiskit},
    "rot": written_gates.rot,
    "single_excitation": written_gates.single_excitation,
    "double_excitation": written_gates.double_excitation,
}
_ROTATIONS = {kind.letters: name for name, kind in GATES.items() if kind.letters}
_FLIP = np.array([[0, 1], [1, 0]])


def batch_of(source: Circuit) -> tuple[int, ...]:
    """The batch shape of a circuit that can be exported."""
    if source._contents().is_noisy:
        raise ValueError("A noisy circuit cannot be exported. Export the one without the noise.")
    return source._contents().batch


def circuits(source: Circuit) -> Iterator[QuantumCircuit]:
    """The rows in order."""
    batch, contents = batch_of(source), source._contents()
    arrays = iter(contents.angles)
    calls = [
        (gate, _by_row(next(arrays), batch, gate.angle_shape) if gate.angles_per_place else None)
        for gate in contents.gates
    ]
    initial = None
    if contents.initial is not None:
        initial = _by_row(contents.initial, batch, contents.initial.shape[-1:])
    # A matrix that the rows share is decomposed once.
    matrix_gate = functools.lru_cache(len(calls))(_matrix_gate)
    for row in np.ndindex(batch):
        circuit = QuantumCircuit(source.num_qubits)
        if initial is not None:
            _add_state(circuit, initial[row], contents.all_wires(), row)
        for gate, angles in calls:
            values = np.zeros(0) if angles is None else angles[row]
            if not np.isfinite(values).all():
                raise invalid_row(row, f"the values of `{gate.name}` must be finite")
            if gate.name == UNITARY:
                _add_matrix(circuit, gate, values.astype(complex), matrix_gate)
            else:
                _add_gates(circuit, gate, values.astype(float))
        yield circuit


def invalid_row(row: Row, reason: str) -> InvalidRowError:
    return InvalidRowError(row if len(row) > 1 else sum(row), reason)


def concrete(values: Any) -> np.ndarray:
    if isinstance(values, jax.core.Tracer):
        raise TypeError(
            "Only known values can be exported, but these are traced. Call `to_circuit` outside "
            "`jit`, `vmap` and `grad`."
        )
    return np.asarray(values)


def _by_row(values: Any, batch: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(concrete(values), (*batch, *shape))


def _add_state(circuit: QuantumCircuit, state: np.ndarray, wires: Sequence[int], row: Row) -> None:
    state = state.astype(complex)
    norm = np.linalg.norm(state)
    if not math.isclose(norm, 1, abs_tol=_NORM_TOLERANCE):
        raise invalid_row(row, f"a circuit prepares only states of norm 1, got {norm:.6g}")
    for gate in written_gates.preparation(state / norm):
        circuit.append(gate, wires, copy=False)


def _add_gates(circuit: QuantumCircuit, gate: Gate, values: np.ndarray) -> None:
    shape = len(gate.places), gate.angles_per_place
    by_place = values.reshape(shape) if gate.has_gate_axis else np.broadcast_to(values, shape)
    placed = list(zip(gate.places, by_place.tolist(), strict=True))
    for wires, angles in reversed(placed) if gate.inverted else placed:
        # Each gate that has angles is undone by their negatives, in the other order.
        angles = [-angle for angle in reversed(angles)] if gate.inverted else angles
        if gate.name != PAULI_ROTATION:
            operation = _MAKERS[gate.name](*angles)
        elif not wires:
            circuit.global_phase -= angles[0] / 2
            continue
        elif gate.letters in _ROTATIONS:
            operation = _MAKERS[_ROTATIONS[gate.letters]](*angles)
        else:
            operation = written_gates.pauli_rotation(gate.letters, *angles)
        if gate.inverted and not angles:
            operation = operation.inverse()
        circuit.append(operation, wires, copy=False)


def _add_matrix(
    circuit: QuantumCircuit, gate: Gate, matrix: np.ndarray, matrix_gate: Callable[..., Any]
) -> None:
    (wires,) = gate.places
    if gate.control_values and all(gate.control_values) and np.array_equal(matrix, _FLIP):
        circuit.mcx(list(wires[1:]), wires[0])
        return
    matrix = matrix.conj().T if gate.inverted else matrix
    circuit.append(matrix_gate(matrix.tobytes(), len(matrix), gate.control_values), wires)


def _matrix_gate(entries: bytes, side: int, control_values: tuple[bool, ...]) -> Any:
    matrix = np.frombuffer(entries, complex).reshape(side, side)
    return written_gates.matrix_gate(matrix, control_values)
