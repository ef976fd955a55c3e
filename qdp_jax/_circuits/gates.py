"""The table of gates, and the record of one call that places some."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qdp_jax._circuits.parts import (
    Axis,
    Channel,
    Cnot,
    Depolarising,
    DirectRotation,
    Matrix,
    Noise,
    Part,
    Rotation,
    about_x,
    about_z,
    basis_change,
    between,
    expanded,
    inverse,
    phase_if_all_set,
)


class GateKind(NamedTuple):
    """A row of the table. `name` is the method of `Circuit`.

    `parts` act on the wires 0 to `wires` - 1, with the angles 0 to `angles` - 1. `qiskit` is the
    name of Qiskit's instruction, if it has one, and `pennylane` that of PennyLane's class.
    `letters` is the product that the gate rotates about, if it is a Pauli rotation. The parts see
    each angle divided by `divisor`, for a gate that needs less than a quarter of it.
    """

    name: str
    wires: int
    angles: int
    parts: Sequence[Part]
    qiskit: str | None
    pennylane: str | None
    letters: str | None = None
    divisor: int = 1


def _pauli_rotation(letters: str, angle: int = 0) -> list[Part]:
    """exp(-i angle P / 2), with letter k of P on wire k."""
    return expanded(DirectRotation(letters, tuple(range(len(letters))), angle=angle))


def _rotation_row(name: str, letters: str, pennylane: str) -> GateKind:
    return GateKind(name, len(letters), 1, _pauli_rotation(letters), name, pennylane, letters)


_H = [
    about_z(0, constant=-2),
    about_x(0, constant=-2),
    about_z(0, constant=-2),
    about_z(constant=4),
]
_X = phase_if_all_set(1, Axis.X, constant=8)
_Z = phase_if_all_set(1, constant=8)
_ROT = [*_pauli_rotation("Z", 0), *_pauli_rotation("Y", 1), *_pauli_rotation("Z", 2)]
_CRZ = [about_z(1, multiple=-1), about_z(0, 1, multiple=1)]
_CCX = between(basis_change("X", 2, Axis.Z), phase_if_all_set(3, constant=8))
_SINGLE = between([Cnot(0, 1)], [DirectRotation("Y", (0,), ((1, True),))])
_DOUBLE = between(
    [Cnot(0, 1), Cnot(2, 3), Cnot(0, 2)],
    [DirectRotation("Y", (0,), ((1, False), (2, True), (3, False)), multiple=-8)],
)

_ROWS = [
    GateKind("h", 1, 0, _H, "h", "Hadamard"),
    GateKind("x", 1, 0, _X, "x", "PauliX"),
    GateKind("y", 1, 0, [*_Z, *_X, about_z(constant=4)], "y", "PauliY"),
    GateKind("z", 1, 0, _Z, "z", "PauliZ"),
    GateKind("s", 1, 0, phase_if_all_set(1, constant=4), "s", "S"),
    GateKind("t", 1, 0, phase_if_all_set(1, constant=2), "t", "T"),
    GateKind("sx", 1, 0, phase_if_all_set(1, Axis.X, constant=4), "sx", "SX"),
    _rotation_row("rx", "X", "RX"),
    _rotation_row("ry", "Y", "RY"),
    _rotation_row("rz", "Z", "RZ"),
    GateKind("p", 1, 1, phase_if_all_set(1, multiple=4), "p", "PhaseShift"),
    GateKind("rot", 1, 3, _ROT, None, "Rot"),
    GateKind("cx", 2, 0, [Cnot(0, 1)], "cx", "CNOT"),
    GateKind("cy", 2, 0, between(basis_change("Y", 1, Axis.X), [Cnot(0, 1)]), "cy", "CY"),
    GateKind("cz", 2, 0, phase_if_all_set(2, constant=8), "cz", "CZ"),
    GateKind("swap", 2, 0, [Cnot(0, 1), Cnot(1, 0), Cnot(0, 1)], "swap", "SWAP"),
    GateKind("crx", 2, 1, between(basis_change("X", 1, Axis.Z), _CRZ), "crx", "CRX"),
    GateKind("cry", 2, 1, between(basis_change("Y", 1, Axis.Z), _CRZ), "cry", "CRY"),
    GateKind("crz", 2, 1, _CRZ, "crz", "CRZ"),
    GateKind("cp", 2, 1, phase_if_all_set(2, multiple=4), "cp", "ControlledPhaseShift"),
    _rotation_row("rxx", "XX", "IsingXX"),
    _rotation_row("ryy", "YY", "IsingYY"),
    _rotation_row("rzz", "ZZ", "IsingZZ"),
    GateKind("ccx", 3, 0, _CCX, "ccx", "Toffoli"),
    GateKind("single_excitation", 2, 1, _SINGLE, None, "SingleExcitation"),
    GateKind("double_excitation", 4, 1, _DOUBLE, None, "DoubleExcitation", divisor=4),
]
GATES = {kind.name: kind for kind in _ROWS}
# These are outside the table, since their arguments decide their wires and their parts.
PAULI_ROTATION, UNITARY, PAULI_CHANNEL = "pauli_rotation", "unitary", "pauli_channel"
# It has no place, and flips each measured bit wherever it stands.
READOUT_ERROR = "readout_error"


class Gate(NamedTuple):
    """One call of a gate method, which places a gate on each of `places`.

    The angles have `batch_rank` leading axes, and after them an axis with an entry for each place
    if `has_gate_axis`. `letters` is for `PAULI_ROTATION`. If it `is_weak`, its array is wide
    but has no say in the circuit's precision, as for angles that were integers.

    A `UNITARY` has its matrix in place of angles. Its one place has the matrix's wires, from the
    lowest bit on, and then a wire for each of `control_values`.

    `errors` are those of a `PAULI_CHANNEL`. `error_rate` is that of a `READOUT_ERROR`, or else of
    depolarising noise after each place.
    """

    name: str
    places: tuple[tuple[int, ...], ...]
    letters: str = ""
    has_gate_axis: bool = False
    batch_rank: int = 0
    inverted: bool = False
    is_weak: bool = False
    control_values: tuple[bool, ...] = ()
    errors: tuple[tuple[str, float], ...] = ()
    error_rate: float = 0.0

    @property
    def is_noisy(self) -> bool:
        return bool(self.errors or self.error_rate)

    @property
    def angles_per_place(self) -> int:
        if self.name == UNITARY:
            return 2 * math.prod(self.angle_shape)
        if self.name in GATES:
            return GATES[self.name].angles
        return 1 if self.name == PAULI_ROTATION else 0

    @property
    def angle_shape(self) -> tuple[int, ...]:
        """The shape of the angles, after their batch axes."""
        if self.name == UNITARY:
            side = 1 << len(self.places[0]) - len(self.control_values)
            return side, side
        shape = (len(self.places),) if self.has_gate_axis else ()
        count = self.angles_per_place
        return (*shape, count) if count > 1 else shape

    @property
    def angle_count(self) -> int:
        """How many real numbers a row has for it."""
        return self.angles_per_place * (len(self.places) if self.has_gate_axis else 1)

    @property
    def divisor(self) -> int:
        return GATES[self.name].divisor if self.name in GATES else 1


@functools.lru_cache(1024)
def _parts(name: str, letters: str, inverted: bool, rotates_directly: bool) -> Sequence[Part]:
    parts: Sequence[Part]
    if name != PAULI_ROTATION:
        parts = GATES[name].parts
    elif len(letters) < 2 or set(letters) in ({"X"}, {"Z"}):
        # These share their steps with the gates around them.
        parts = _pauli_rotation(letters)
    else:
        parts = [DirectRotation(letters, tuple(range(len(letters))))]
    if not rotates_directly:
        each = (expanded(part) if isinstance(part, DirectRotation) else [part] for part in parts)
        parts = [part for listed in each for part in listed]
    return inverse(parts) if inverted else parts


def parts_of(
    gate: Gate, first_angle: int, rotates_directly: bool = False
) -> Iterator[Part | Matrix | Noise]:
    """The call's parts in order, with their angles numbered from `first_angle`."""
    if gate.name in (PAULI_CHANNEL, READOUT_ERROR):
        yield from (Channel(wires, gate.errors) for wires in gate.places)
        return
    if gate.name == UNITARY:
        (wires,) = gate.places
        count = len(wires) - len(gate.control_values)
        controls = tuple(zip(wires[count:], gate.control_values, strict=True))
        yield Matrix(wires[:count], controls, first_angle, gate.inverted)
        if gate.error_rate:
            yield Depolarising(wires, gate.error_rate)
        return
    parts = _parts(gate.name, gate.letters, gate.inverted, rotates_directly)
    stride = gate.angles_per_place if gate.has_gate_axis else 0
    numbers = range(len(gate.places))
    for number in reversed(numbers) if gate.inverted else numbers:
        wires = gate.places[number]
        for part in parts:
            if isinstance(part, Cnot):
                yield Cnot(wires[part.control], wires[part.target])
                continue
            column = first_angle + number * stride + part.angle if part.multiple else 0
            placed = tuple([wires[k] for k in part.wires])
            if isinstance(part, Rotation):
                yield Rotation(part.axis, placed, part.constant, part.multiple, column)
            else:
                controls = tuple([(wires[k], value) for k, value in part.controls])
                yield DirectRotation(part.letters, placed, controls, part.multiple, column)
        if gate.error_rate and wires:
            yield Depolarising(wires, gate.error_rate)
