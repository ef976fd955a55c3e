"""Every gate as CNOTs, and rotations about products of Z or products of X."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Gate(NamedTuple):
    """One call of a gate method, which may place many gates.

    `name` is the method's, or the capital letters of a Pauli rotation. The angles have `batch_rank`
    leading axes, and after them an axis with an entry for each of `places` if `has_gate_axis`.
    """

    name: str
    places: tuple[tuple[int, ...], ...]
    has_angles: bool = False
    has_gate_axis: bool = False
    batch_rank: int = 0
    inverted: bool = False

    @property
    def angle_shape(self) -> tuple[int, ...]:
        """The shape of the angles, after their batch axes."""
        return (len(self.places),) * self.has_gate_axis + (3,) * (self.name == "rot")


class Part(NamedTuple):
    """exp(i (multiple · angle / 4 + constant · π / 8) P), with P the product of `kind` on `wires`.

    `kind` is "Z" or "X", or else "CNOT" for that gate. With no wires, P is 1.
    """

    kind: str
    wires: tuple[int, ...]
    constant: int = 0
    multiple: int = 0
    angle: int = 0


def _inverse(parts: Sequence[Part]) -> list[Part]:
    return [p._replace(constant=-p.constant, multiple=-p.multiple) for p in reversed(parts)]


def _between(change: Sequence[Part], parts: Sequence[Part]) -> list[Part]:
    return [*change, *parts, *_inverse(change)]


def _change(letter: str, wire: int, kind: str) -> list[Part]:
    """Quarter turns after which a rotation about `kind` stands for one about `letter`."""
    if letter == kind:
        return []
    if kind == "X":
        return [Part("Z", (wire,), 2)]
    return [Part("Z", (wire,), -2)] * (letter == "X") + [Part("X", (wire,), -2)]


def _rotation(letters: str, angle: int = 0) -> list[Part]:
    """exp(-i angle P / 2), with letter k of P on wire k."""
    kind = "Z" if "Z" in letters else "X"
    change = [part for wire, letter in enumerate(letters) for part in _change(letter, wire, kind)]
    return _between(change, [Part(kind, tuple(range(len(letters))), 0, -2, angle)])


def _phase_if_all_set(
    count: int, kind: str = "Z", constant: int = 0, multiple: int = 0
) -> list[Part]:
    """A phase on the product of (1 - P_k) / 2 over `count` wires, multiplied out."""
    subsets = [tuple(k for k in range(count) if bits >> k & 1) for bits in range(1 << count)]
    return [
        Part(
            kind,
            wires,
            (-1) ** len(wires) * constant >> count,
            (-1) ** len(wires) * multiple >> count,
        )
        for wires in subsets
    ]


_Z, _X = _phase_if_all_set(1, constant=8), _phase_if_all_set(1, "X", constant=8)
_CRZ = [Part("Z", (1,), multiple=-1), Part("Z", (0, 1), multiple=1)]
_CNOT = Part("CNOT", (0, 1))
_PARTS = {
    "h": [Part("Z", (0,), -2), Part("X", (0,), -2), Part("Z", (0,), -2), Part("Z", (), 4)],
    "x": _X,
    "y": [*_Z, *_X, Part("Z", (), 4)],
    "z": _Z,
    "s": _phase_if_all_set(1, constant=4),
    "t": _phase_if_all_set(1, constant=2),
    "sx": _phase_if_all_set(1, "X", constant=4),
    "p": _phase_if_all_set(1, multiple=4),
    "rot": [*_rotation("Z", 0), *_rotation("Y", 1), *_rotation("Z", 2)],
    "cx": [_CNOT],
    "cy": _between(_change("Y", 1, "X"), [_CNOT]),
    "cz": _phase_if_all_set(2, constant=8),
    "swap": [_CNOT, Part("CNOT", (1, 0)), _CNOT],
    "crx": _between(_change("X", 1, "Z"), _CRZ),
    "cry": _between(_change("Y", 1, "Z"), _CRZ),
    "crz": _CRZ,
    "cp": _phase_if_all_set(2, multiple=4),
    "ccx": _between(_change("X", 2, "Z"), _phase_if_all_set(3, constant=8)),
}


@functools.lru_cache(1024)
def _parts(name: str, inverted: bool) -> list[Part]:
    parts = _PARTS[name] if name in _PARTS else _rotation(name)
    return _inverse(parts) if inverted else parts


def parts_of(gate: Gate, first_angle: int) -> Iterator[Part]:
    """The call's parts in order, with their angles numbered from `first_angle`."""
    stride = gate.has_gate_axis * (3 if gate.name == "rot" else 1)
    for number, wires in [*enumerate(gate.places)][:: -1 if gate.inverted else 1]:
        for kind, positions, constant, multiple, angle in _parts(gate.name, gate.inverted):
            column = first_angle + number * stride + angle if multiple else 0
            yield Part(kind, tuple(wires[k] for k in positions), constant, multiple, column)
