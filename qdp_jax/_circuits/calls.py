"""The calls that built a circuit, held so that adding one takes the same time however many."""

from typing import Any, NamedTuple

from qdp_jax._circuits.gates import GATES, PAULI_ROTATION, Gate

_NAME_OF_LETTERS = {kind.letters: name for name, kind in GATES.items() if kind.letters}


class Run(NamedTuple):
    """Gates in order, and an array for each of those that has angles."""

    gates: tuple[Gate, ...]
    angles: tuple[Any, ...]


class Joined(NamedTuple):
    earlier: "Run | Joined"
    later: "Run | Joined"


def flattened(calls: Run | Joined) -> Run:
    if isinstance(calls, Run):
        return calls
    gates: list[Gate] = []
    angles: list[Any] = []
    pending: list[Run | Joined] = [calls]
    while pending:
        each = pending.pop()
        if isinstance(each, Joined):
            pending += [each.later, each.earlier]
        else:
            gates += each.gates
            angles += each.angles
    return Run(tuple(gates), tuple(angles))


def from_version_1(saved: tuple[Any, ...]) -> Gate:
    """A gate of a pickle of that version, in which a Pauli rotation's name is its letters."""
    name, places, _has_angles, has_gate_axis, batch_rank, inverted = saved
    letters = ""
    if name in _NAME_OF_LETTERS:
        name = _NAME_OF_LETTERS[name]
    elif name not in GATES:
        name, letters = PAULI_ROTATION, name
    return Gate(name, places, letters, has_gate_axis, batch_rank, inverted)
