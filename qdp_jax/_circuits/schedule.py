"""Arranges a circuit's rotations in as few steps as they commute into.

Even steps hold rotations about products of Z, and odd steps those about products of X, which are
diagonal after a Hadamard transform. A CNOT is never applied. It changes which products the later
rotations stand for, and the permutation that is left over is moved to the start, where |0⟩ does not
feel it.
"""

import enum
import functools
import heapq
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from qdp_jax._circuits.gates import Part
from qdp_jax.pallas_kernels.circuit.steps import Steps, Term


class Phases(enum.Enum):
    """Which of the final state's phases matter."""

    ALL = enum.auto()
    RELATIVE = enum.auto()
    NONE = enum.auto()


class Schedule(NamedTuple):
    """What to compute: a start, and steps with a Hadamard transform between each two.

    Given initial states, amplitude b of the start is the one at the XOR of `sources[k]` over the
    set bits k of b, and `destinations` is the inverse. Without, the start is |0⟩, or its transform
    if `starts_uniform`.
    """

    steps: Steps
    sources: tuple[int, ...]
    destinations: tuple[int, ...]
    starts_uniform: bool


class _Step:
    def __init__(self) -> None:
        # For each mask, the sum of its constants, and the multiple of each of its angles.
        self.masks: dict[int, tuple[int, dict[int, int]]] = {}
        self._bits = 0

    def commutes_with(self, mask: int) -> bool:
        """Whether this step commutes with a product of the other kind."""
        return not mask & self._bits or not any((mask & m).bit_count() % 2 for m in self.masks)

    def add(self, mask: int, part: Part) -> None:
        constant, multiples = self.masks.pop(mask, (0, {}))
        constant = (constant + part.constant) % 16
        # A term's code has room for multiples up to 7, and `terms` divides larger ones.
        if multiple := multiples.pop(part.angle, 0) + part.multiple:
            multiples[part.angle] = multiple
        if constant or multiples:
            self.masks[mask] = constant, multiples
            self._bits |= mask

    def terms(self) -> list[Term]:
        terms = []
        for mask, (constant, multiples) in self.masks.items():
            pieces = [(k, piece) for k, total in multiples.items() for piece in _pieces(total)]
            for number, (column, multiple) in enumerate(pieces or [(0, 0)]):
                terms.append(Term(mask, column, multiple, 0 if number else constant))
        return terms


def _pieces(multiple: int) -> list[int]:
    sevens, rest = divmod(abs(multiple), 7)
    return [size if multiple > 0 else -size for size in [7] * sevens + [rest] if size]


def schedule(
    parts: Iterable[Part], bits: Sequence[int], from_zero: bool, phases: Phases
) -> Schedule:
    """The schedule of these parts, with wire k at bit `bits[k]` of the index."""
    # What Z and X on each bit stand for, given the CNOTs so far.
    z_masks, x_masks = ([1 << bit for bit in range(len(bits))] for _ in "ZX")
    steps, overall = [_Step()], _Step()
    for part in parts:
        if part.kind == "CNOT":
            control, target = (bits[wire] for wire in part.wires)
            z_masks[target] ^= z_masks[control]
            x_masks[control] ^= x_masks[target]
            continue
        masks = x_masks if part.kind == "X" else z_masks
        mask = functools.reduce(operator.xor, (masks[bits[wire]] for wire in part.wires), 0)
        number = _earliest(steps, mask, part.kind == "X") if mask else 0
        if not mask or (from_zero and number == 0):
            overall.add(0, part)
            continue
        if number == len(steps):
            steps += [_Step(), _Step()]
        steps[number].add(mask, part)

    while len(steps) > 1 and not steps[-2].masks and not steps[-1].masks:
        del steps[-2:]
    if phases is Phases.NONE:
        steps[-1] = _Step()
    # Renaming the bits as the CNOTs leave them puts their permutation before the first step.
    terms = [
        [t._replace(mask=_overlaps(t.mask, z_masks if k % 2 else x_masks)) for t in step.terms()]
        for k, step in enumerate(steps)
    ]
    starts_uniform = from_zero and len(terms) > 1
    terms = terms[starts_uniform:]
    if phases is Phases.ALL:
        _spread(overall.terms(), terms)
    destinations = tuple(_overlaps(1 << bit, z_masks) for bit in range(len(bits)))
    return Schedule(tuple(map(tuple, terms)), tuple(x_masks), destinations, starts_uniform)


def _earliest(steps: Sequence[_Step], mask: int, is_x: bool) -> int:
    """The first step of its kind that a rotation commutes back to. The last step is of Z."""
    for number in range(len(steps) - 2 + is_x, -1, -2):
        if not steps[number].commutes_with(mask):
            return number + 1
    return int(is_x)


def _overlaps(mask: int, others: Sequence[int]) -> int:
    return sum(((mask & other).bit_count() % 2) << bit for bit, other in enumerate(others))


def _spread(overall: Iterable[Term], steps: Sequence[list[Term]]) -> None:
    """A global phase can go in any step, so each goes in the shortest."""
    sizes = sorted((len(step), number) for number, step in enumerate(steps))
    for term in overall:
        size, number = sizes[0]
        steps[number].append(term)
        heapq.heapreplace(sizes, (size + 1, number))
