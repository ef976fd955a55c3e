"""The calls that built a circuit, held so that adding one takes the same time however many."""

import functools
from typing import Any, NamedTuple

from qdp_jax._circuits.gates import GATES, PAULI_ROTATION, Gate

_LONGEST_MERGED_RUN = 64
_NAME_OF_LETTERS = {kind.letters: name for name, kind in GATES.items() if kind.letters}


class Run(NamedTuple):
    """Gates in order, and an array for each of those that has angles."""

    gates: tuple[Gate, ...]
    angles: tuple[Any, ...]


class Joined(NamedTuple):
    earlier: "Run | Joined"
    later: "Run | Joined"


def followed_by(earlier: Run | Joined, later: Run | Joined) -> Joined:
    """Short runs are merged, since the garbage collector's work grows with the number of nodes."""
    if isinstance(earlier, Joined) and isinstance(earlier.later, Run) and isinstance(later, Run):
        last = earlier.later
        if len(last.gates) + len(later.gates) <= _LONGEST_MERGED_RUN:
            merged = Run(last.gates + later.gates, last.angles + later.angles)
            return Joined(earlier.earlier, merged)
    return Joined(earlier, later)


@functools.lru_cache(4096)
def shared(gate: Gate) -> Gate:
    """One object for equal gates, for the same reason."""
    return gate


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
