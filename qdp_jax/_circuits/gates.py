"""The table of gates. Each is CNOTs, and rotations about products of Z or products of X."""

import enum
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Axis(enum.Enum):
    Z = enum.auto()
    X = enum.auto()


class Rotation(NamedTuple):
    """exp(i (multiple · angle / 4 + constant · π / 8) P), with P the product of `axis` on `wires`.

    With no wires, P is 1. `angle` numbers the angle.
    """

    axis: Axis
    wires: tuple[int, ...]
    constant: int = 0
    multiple: int = 0
    angle: int = 0


class Cnot(NamedTuple):
    control: int
    target: int


Part = Rotation | Cnot


class GateKind(NamedTuple):
    """A row of the table. `name` is the method of `Circuit`.

    `parts` act on the wires 0 to `wires` - 1, with the angles 0 to `angles` - 1. `qiskit` is the
    name of Qiskit's instruction, if it has one, and `pennylane` that of PennyLane's class.
    `letters` is the product that the gate rotates about, if it is a Pauli rotation.
    """

    name: str
    wires: int
    angles: int
    parts: Sequence[Part]
    qiskit: str | None
    pennylane: str | None
    letters: str | None = None


def _z(*wires: int, constant: int = 0, multiple: int = 0) -> Rotation:
    return Rotation(Axis.Z, wires, constant, multiple)


def _x(*wires: int, constant: int = 0) -> Rotation:
    return Rotation(Axis.X, wires, constant)


def _inverse(parts: Sequence[Part]) -> list[Part]:
    return [
        part
        if isinstance(part, Cnot)
        else part._replace(constant=-part.constant, multiple=-part.multiple)
        for part in reversed(parts)
    ]


def _between(change: Sequence[Part], parts: Sequence[Part]) -> list[Part]:
    return [*change, *parts, *_inverse(change)]


def _change(letter: str, wire: int, axis: Axis) -> list[Part]:
    """Quarter turns after which a rotation about `axis` stands for one about `letter`."""
    if letter == axis.name:
        return []
    if axis is Axis.X:
        return [_z(wire, constant=2)]
    if letter == "X":
        return [_z(wire, constant=-2), _x(wire, constant=-2)]
    return [_x(wire, constant=-2)]


def _pauli_rotation(letters: str, angle: int = 0) -> list[Part]:
    """exp(-i angle P / 2), with letter k of P on wire k."""
    axis = Axis.Z if "Z" in letters else Axis.X
    change = [part for wire, letter in enumerate(letters) for part in _change(letter, wire, axis)]
    return _between(change, [Rotation(axis, tuple(range(len(letters))), 0, -2, angle)])


def _phase_if_all_set(
    count: int, axis: Axis = Axis.Z, constant: int = 0, multiple: int = 0
) -> list[Part]:
    """A phase on the product of (1 - P_k) / 2 over `count` wires, multiplied out."""
    parts: list[Part] = []
    for subset in range(1 << count):
        wires = tuple(k for k in range(count) if subset >> k & 1)
        sign = -1 if len(wires) % 2 else 1
        parts.append(
            Rotation(axis, wires, sign * constant // 2**count, sign * multiple // 2**count)
        )
    return parts


def _rotation_row(name: str, letters: str, pennylane: str) -> GateKind:
    return GateKind(name, len(letters), 1, _pauli_rotation(letters), name, pennylane, letters)


_H = [_z(0, constant=-2), _x(0, constant=-2), _z(0, constant=-2), _z(constant=4)]
_X = _phase_if_all_set(1, Axis.X, constant=8)
_Z = _phase_if_all_set(1, constant=8)
_ROT = [*_pauli_rotation("Z", 0), *_pauli_rotation("Y", 1), *_pauli_rotation("Z", 2)]
_CRZ = [_z(1, multiple=-1), _z(0, 1, multiple=1)]
_CCX = _between(_change("X", 2, Axis.Z), _phase_if_all_set(3, constant=8))

_ROWS = [
    GateKind("h", 1, 0, _H, "h", "Hadamard"),
    GateKind("x", 1, 0, _X, "x", "PauliX"),
    GateKind("y", 1, 0, [*_Z, *_X, _z(constant=4)], "y", "PauliY"),
    GateKind("z", 1, 0, _Z, "z", "PauliZ"),
    GateKind("s", 1, 0, _phase_if_all_set(1, constant=4), "s", "S"),
    GateKind("t", 1, 0, _phase_if_all_set(1, constant=2), "t", "T"),
    GateKind("sx", 1, 0, _phase_if_all_set(1, Axis.X, constant=4), "sx", "SX"),
    _rotation_row("rx", "X", "RX"),
    _rotation_row("ry", "Y", "RY"),
    _rotation_row("rz", "Z", "RZ"),
    GateKind("p", 1, 1, _phase_if_all_set(1, multiple=4), "p", "PhaseShift"),
    GateKind("rot", 1, 3, _ROT, None, "Rot"),
    GateKind("cx", 2, 0, [Cnot(0, 1)], "cx", "CNOT"),
    GateKind("cy", 2, 0, _between(_change("Y", 1, Axis.X), [Cnot(0, 1)]), "cy", "CY"),
    GateKind("cz", 2, 0, _phase_if_all_set(2, constant=8), "cz", "CZ"),
    GateKind("swap", 2, 0, [Cnot(0, 1), Cnot(1, 0), Cnot(0, 1)], "swap", "SWAP"),
    GateKind("crx", 2, 1, _between(_change("X", 1, Axis.Z), _CRZ), "crx", "CRX"),
    GateKind("cry", 2, 1, _between(_change("Y", 1, Axis.Z), _CRZ), "cry", "CRY"),
    GateKind("crz", 2, 1, _CRZ, "crz", "CRZ"),
    GateKind("cp", 2, 1, _phase_if_all_set(2, multiple=4), "cp", "ControlledPhaseShift"),
    _rotation_row("rxx", "XX", "IsingXX"),
    _rotation_row("ryy", "YY", "IsingYY"),
    _rotation_row("rzz", "ZZ", "IsingZZ"),
    GateKind("ccx", 3, 0, _CCX, "ccx", "Toffoli"),
]
GATES = {kind.name: kind for kind in _ROWS}
# The one gate outside the table, since its letters decide its wires and its parts.
PAULI_ROTATION = "pauli_rotation"


class Gate(NamedTuple):
    """One call of a gate method, which places a gate on each of `places`.

    The angles have `batch_rank` leading axes, and after them an axis with an entry for each place
    if `has_gate_axis`. `letters` is for `PAULI_ROTATION`. Angles that `were_integers` are held as
    wide floats, but have no say in the circuit's precision.
    """

    name: str
    places: tuple[tuple[int, ...], ...]
    letters: str = ""
    has_gate_axis: bool = False
    batch_rank: int = 0
    inverted: bool = False
    were_integers: bool = False

    @property
    def angles_per_place(self) -> int:
        return 1 if self.name == PAULI_ROTATION else GATES[self.name].angles

    @property
    def angle_shape(self) -> tuple[int, ...]:
        """The shape of the angles, after their batch axes."""
        shape = (len(self.places),) if self.has_gate_axis else ()
        count = self.angles_per_place
        return (*shape, count) if count > 1 else shape


@functools.lru_cache(1024)
def _parts(name: str, letters: str, inverted: bool) -> Sequence[Part]:
    parts = _pauli_rotation(letters) if name == PAULI_ROTATION else GATES[name].parts
    return _inverse(parts) if inverted else parts


def parts_of(gate: Gate, first_angle: int) -> Iterator[Part]:
    """The call's parts in order, with their angles numbered from `first_angle`."""
    parts = _parts(gate.name, gate.letters, gate.inverted)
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
            yield Rotation(part.axis, placed, part.constant, part.multiple, column)
