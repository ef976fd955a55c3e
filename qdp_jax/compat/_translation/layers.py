"""Gathers single gates into layers, each of which is one call of a `Circuit` method."""

import bisect
import collections
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from qdp_jax._circuits.circuit import Circuit
from qdp_jax._circuits.gates import GATES

# The name of exp(i angle), on no wires.
GLOBAL_PHASE = "global_phase"
_ROTATIONS = {kind.letters: kind.name for kind in GATES.values() if kind.letters}


class FixedMatrix(NamedTuple):
    """A complex128 matrix as bytes, for wires that follow controls which must have these values."""

    entries: bytes
    control_values: tuple[bool, ...]

    @staticmethod
    def of(matrix: np.ndarray, control_values: Sequence[int]) -> "FixedMatrix":
        return FixedMatrix(matrix.astype(complex).tobytes(), tuple(map(bool, control_values)))

    def after(self, circuit: Circuit, wires: tuple[int, ...]) -> Circuit:
        count = len(self.control_values)
        matrix = np.frombuffer(self.entries, complex).reshape(1 << len(wires) - count, -1)
        # The rows' type decides the precision.
        return circuit._unitary(
            matrix, wires[count:], wires[:count], self.control_values, is_weak=True
        )


class Layer(NamedTuple):
    """Gates of one kind, in order.

    `name` is a method of `Circuit`, `GLOBAL_PHASE`, the capital letters of a Pauli rotation, or
    a matrix.
    """

    name: str | FixedMatrix
    places: tuple[tuple[int, ...], ...]

    def after(self, circuit: Circuit, angles: jax.Array | None) -> Circuit:
        """The circuit and then these gates. The angles have an axis with an entry for each."""
        if isinstance(self.name, FixedMatrix):
            return functools.reduce(self.name.after, self.places, circuit)
        if angles is not None and self.name == GLOBAL_PHASE:
            return circuit.pauli_rotation(-2 * angles.sum(-1), "I")
        if angles is not None and self.name.isupper():
            for number, wires in enumerate(self.places):
                word = " ".join(f"{p}{wire}" for p, wire in zip(self.name, wires, strict=True))
                circuit = circuit.pauli_rotation(angles[..., number], word)
            return circuit
        places = [wires[0] if len(wires) == 1 else wires for wires in self.places]
        method = getattr(circuit, self.name)
        return method(places) if angles is None else method(angles, places)


def rotation(letters: str, wires: Sequence[int]) -> tuple[str, tuple[int, ...]]:
    """The name and the wires of a rotation about a product of Paulis, which may include I."""
    name = letters.replace("I", "")
    moved = tuple(wire for letter, wire in zip(letters, wires, strict=True) if letter != "I")
    return _ROTATIONS.get(name, name), moved


class Layers:
    """Each gate joins the first layer of its kind that no gate on its wires comes after."""

    def __init__(self) -> None:
        self._layers: list[tuple[str | FixedMatrix, list[tuple[int, ...]], list[Any]]] = []
        self._by_kind: dict[Hashable, list[int]] = collections.defaultdict(list)
        self._last_on_wire: dict[int, int] = {}

    def add(
        self, name: str | FixedMatrix, wires: Sequence[int], angle: Any = None, kind: Any = None
    ) -> None:
        """Adds a gate. Only angles of one `kind` share a layer."""
        numbers = self._by_kind[name, kind]
        earliest = max((self._last_on_wire.get(wire, 0) for wire in wires), default=0)
        if (position := bisect.bisect_left(numbers, earliest)) == len(numbers):
            numbers.append(len(self._layers))
            self._layers.append((name, [], []))
        _, places, angles = self._layers[numbers[position]]
        places.append(tuple(wires))
        if angle is not None:
            angles.append(angle)
        self._last_on_wire.update(dict.fromkeys(wires, numbers[position]))

    def finished(self) -> list[tuple[Layer, list[Any]]]:
        """The layers in order, each with its gates' angles."""
        return [(Layer(name, tuple(places)), angles) for name, places, angles in self._layers]
