"""The few kinds of part that every gate is made of, and identities between them."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

# Wires, each with the value that it must have.
Controls = tuple[tuple[int, bool], ...]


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


class DirectRotation(NamedTuple):
    """exp(i multiple · angle / 4 · P) where the controls are met. P has `letters` on `wires`."""

    letters: str
    wires: tuple[int, ...]
    controls: Controls = ()
    multiple: int = -2
    angle: int = 0


class Matrix(NamedTuple):
    """A unitary matrix, or its inverse, where the controls are met. `wires[0]` is its lowest bit.

    Its entries are numbered among the angles from `first_entry` on: by rows, each real part before
    its imaginary part.
    """

    wires: tuple[int, ...]
    controls: Controls
    first_entry: int
    inverted: bool


class Channel(NamedTuple):
    """At most one of the `errors` happens: each is a letter for each wire, and a probability."""

    wires: tuple[int, ...]
    errors: tuple[tuple[str, float], ...]


class Depolarising(NamedTuple):
    """With this probability, any Pauli product on the wires but the identity happens."""

    wires: tuple[int, ...]
    probability: float


Noise = Channel | Depolarising
Part = Rotation | Cnot | DirectRotation


def about_z(*wires: int, constant: int = 0, multiple: int = 0) -> Rotation:
    return Rotation(Axis.Z, wires, constant, multiple)


def about_x(*wires: int, constant: int = 0) -> Rotation:
    return Rotation(Axis.X, wires, constant)


def inverse(parts: Sequence[Part]) -> list[Part]:
    return [_inverted(part) for part in reversed(parts)]


def _inverted(part: Part) -> Part:
    if isinstance(part, Cnot):
        return part
    if isinstance(part, DirectRotation):
        return part._replace(multiple=-part.multiple)
    return part._replace(constant=-part.constant, multiple=-part.multiple)


def between(change: Sequence[Part], parts: Sequence[Part]) -> list[Part]:
    return [*change, *parts, *inverse(change)]


def basis_change(letter: str, wire: int, axis: Axis) -> list[Part]:
    """Quarter turns after which a rotation about `axis` stands for one about `letter`."""
    if letter == axis.name:
        return []
    if axis is Axis.X:
        return [about_z(wire, constant=2)]
    if letter == "X":
        return [about_z(wire, constant=-2), about_x(wire, constant=-2)]
    return [about_x(wire, constant=-2)]


def expanded(rotation: DirectRotation) -> list[Part]:
    """The same as rotations about products of Z or of X. Each control halves the multiple."""
    axis = Axis.Z if "Z" in rotation.letters or rotation.controls else Axis.X
    change: list[Part] = []
    for letter, wire in zip(rotation.letters, rotation.wires, strict=True):
        change += basis_change(letter, wire, axis)
    terms = [Rotation(axis, rotation.wires, 0, rotation.multiple, rotation.angle)]
    for wire, value in rotation.controls:
        terms = [term._replace(multiple=term.multiple // 2) for term in terms]
        sign = -1 if value else 1
        terms += [t._replace(wires=(*t.wires, wire), multiple=sign * t.multiple) for t in terms]
    return between(change, terms)


def phase_if_all_set(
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
