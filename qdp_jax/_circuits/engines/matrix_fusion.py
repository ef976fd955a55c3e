"""Sorts a run of matrix gates into few sets, each of which acts on only a few bits.

A bit here is a pair of a flip and a read. Gates commute if their bits are independent.
"""

from collections.abc import Sequence
from typing import NamedTuple

from qdp_jax._circuits.schedule import DirectGate

MOST_GATES = 8
# A set takes its gates from this many, so that the time is linear in the gates.
_WINDOW = 48


class _Entry(NamedTuple):
    """A gate with sets of bits, as flags: its own, and all others that it does not commute with."""

    gate: DirectGate
    bits: int
    clashes: int


def fused(gates: Sequence[DirectGate], most_bits: int) -> list[list[DirectGate]]:
    """Applying the sets in order gives what the gates do. A gate with controls stands alone."""
    sets: list[list[DirectGate]] = []
    window: list[DirectGate] = []
    for gate in gates:
        while len(window) >= (1 if gate.controls else _WINDOW):
            sets.append(_take_set(window, most_bits))
        if gate.controls:
            sets.append([gate])
        else:
            window.append(gate)
    while window:
        sets.append(_take_set(window, most_bits))
    return sets


def bits_of(gates: Sequence[DirectGate]) -> list[tuple[int, int]]:
    pairs = (pair for gate in gates for pair in zip(gate.flips, gate.reads, strict=True))
    return list(dict.fromkeys(pairs))


def _take_set(window: list[DirectGate], most_bits: int) -> list[DirectGate]:
    """Starts from the first gate's bits, and adds those of whichever gate lets most others in."""
    entries = _entries(window)
    chosen, clashes = entries[0].bits, entries[0].clashes
    taken = _within(entries, chosen)
    while True:
        wider = {
            chosen | x.bits: x
            for x in entries
            if x.bits & ~chosen
            and (chosen | x.bits).bit_count() <= most_bits
            and not x.bits & clashes
        }
        if not wider:
            break
        chosen = max(wider, key=lambda bits: _prospect(entries, bits, wider, most_bits))
        clashes |= wider[chosen].clashes
        taken = _within(entries, chosen)
    gates = [window[k] for k in taken]
    window[:] = [gate for k, gate in enumerate(window) if k not in taken]
    return gates


def _prospect(entries: Sequence[_Entry], bits: int, others: dict[int, _Entry], most: int) -> int:
    """How many gates these bits take, with the best of the others that they have room for."""
    unions = {bits | other for other in others if (bits | other).bit_count() <= most}
    return max(len(_within(entries, union)) for union in unions)


def _entries(gates: Sequence[DirectGate]) -> list[_Entry]:
    bits = bits_of(gates)
    clashes = {
        (flip, read): sum(
            1 << k
            for k, other in enumerate(bits)
            if other != (flip, read)
            and ((flip & other[1]).bit_count() % 2 or (read & other[0]).bit_count() % 2)
        )
        for flip, read in bits
    }
    entries = []
    for gate in gates:
        own, others = 0, 0
        for bit in bits_of([gate]):
            own, others = own | 1 << bits.index(bit), others | clashes[bit]
        entries.append(_Entry(gate, own, others))
    return entries


def _within(entries: Sequence[_Entry], bits: int) -> list[int]:
    """The gates on these bits that commute with all earlier ones that are left behind."""
    taken: list[int] = []
    blocked = 0
    for number, entry in enumerate(entries):
        if entry.bits & ~bits or entry.bits & blocked:
            blocked |= entry.bits | entry.clashes
        else:
            taken.append(number)
        if len(taken) == MOST_GATES or not bits & ~blocked:
            break
    return taken
