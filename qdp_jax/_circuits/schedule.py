"""Arranges a circuit's rotations in as few steps as they commute into.

A CNOT is never applied. It changes which products the later rotations stand for, and the
permutation that is left over is moved to the start, where |0⟩ does not feel it.
"""

import dataclasses
import enum
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from qdp_jax._circuits.gates import Axis, Cnot, Part, Rotation

# A rotation moves back by at most this many steps, so that the time is linear in the gates.
_MOST_STEPS_BACK = 64
# The GPU's tables have four bits for a multiple, so a larger one becomes several terms.
_LARGEST_MULTIPLE = 7


class Phases(enum.Enum):
    """Which of the final state's phases matter."""

    ALL = enum.auto()
    RELATIVE = enum.auto()
    NONE = enum.auto()


class Terms(NamedTuple):
    """int32 arrays with an entry for each exp(i (multiple · angle / 4 + constant · π / 8) P).

    P is the product over the bits of `mask`: of Z in an even `step`, and of X in an odd one.
    `column` says which angle: a row's own come first, and then those that all rows share.
    """

    step: np.ndarray
    mask: np.ndarray
    column: np.ndarray
    multiple: np.ndarray
    constant: np.ndarray

    @staticmethod
    def of(listed: Sequence[Sequence[int]]) -> "Terms":
        """From a list of the five numbers of each term."""
        return Terms(*np.array(listed, np.int32).reshape(-1, len(Terms._fields)).T)


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    """What an engine computes: a start, and then the terms, which are sorted by step.

    `steps` is odd, so the last is of Z. It ends with the global phases, whose mask is 0.

    The start is |0⟩ if `from_zero`. Otherwise its amplitude b is that of the initial states at the
    XOR of `sources[k]` over the set bits k of b. `destinations` is the inverse of that map.
    """

    terms: Terms
    steps: int
    from_zero: bool
    sources: tuple[int, ...]
    destinations: tuple[int, ...]

    @property
    def qubits(self) -> int:
        return len(self.sources)

    def by_step(self) -> list[Terms]:
        edges = np.searchsorted(self.terms.step, np.arange(self.steps + 1))
        return [
            Terms(*(field[edges[step] : edges[step + 1]] for field in self.terms))
            for step in range(self.steps)
        ]

    @functools.cached_property
    def _key(self) -> tuple[object, ...]:
        return np.stack(self.terms).tobytes(), self.steps, self.from_zero, self.sources

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._key == other._key


@dataclasses.dataclass(slots=True)
class _Phase:
    """The sum of one product's constants, and the multiple of each of its angles."""

    constant: int
    multiples: dict[int, int]


class _Step:
    def __init__(self) -> None:
        self.phases: dict[int, _Phase] = {}
        self._bits = 0

    def commutes_with(self, mask: int) -> bool:
        """Whether this step commutes with a product of the other axis."""
        if not mask & self._bits:
            return True
        return not any((mask & other).bit_count() % 2 for other in self.phases)

    def add(self, mask: int, rotation: Rotation) -> None:
        phase = self.phases.pop(mask, None) or _Phase(0, {})
        phase.constant = (phase.constant + rotation.constant) % 16
        if multiple := phase.multiples.pop(rotation.angle, 0) + rotation.multiple:
            phase.multiples[rotation.angle] = multiple
        if phase.constant or phase.multiples:
            self.phases[mask] = phase
            self._bits |= mask

    def terms(self, number: int) -> list[tuple[int, ...]]:
        """A tuple of the fields of `Terms` for each term."""
        terms: list[tuple[int, ...]] = []
        for mask, phase in self.phases.items():
            constant = phase.constant
            if not phase.multiples:
                terms.append((number, mask, 0, 0, constant))
            for column, left in phase.multiples.items():
                while left:
                    multiple = max(-_LARGEST_MULTIPLE, min(left, _LARGEST_MULTIPLE))
                    terms.append((number, mask, column, multiple, constant))
                    left, constant = left - multiple, 0
        return terms


def schedule(
    parts: Iterable[Part], bits: Sequence[int], from_zero: bool, phases: Phases
) -> Schedule:
    """The schedule of these parts, with wire k at bit `bits[k]` of the index."""
    qubits = len(bits)
    # What Z and X on each bit stand for, given the CNOTs so far.
    z_masks = [1 << bit for bit in range(qubits)]
    x_masks = [1 << bit for bit in range(qubits)]
    steps, global_phases = [_Step()], _Step()
    for part in parts:
        if isinstance(part, Cnot):
            control, target = bits[part.control], bits[part.target]
            z_masks[target] ^= z_masks[control]
            x_masks[control] ^= x_masks[target]
            continue
        masks, mask = x_masks if part.axis is Axis.X else z_masks, 0
        for wire in part.wires:
            mask ^= masks[bits[wire]]
        number = _earliest(steps, mask, part.axis) if mask else 0
        if not mask or (from_zero and number == 0):
            global_phases.add(0, part)
            continue
        if number == len(steps):
            steps += [_Step(), _Step()]
        steps[number].add(mask, part)

    while len(steps) > 1 and not steps[-2].phases and not steps[-1].phases:
        del steps[-2:]
    if phases is Phases.NONE:
        steps[-1] = _Step()
    listed = [term for number, step in enumerate(steps) for term in step.terms(number)]
    if phases is Phases.ALL:
        listed += global_phases.terms(len(steps) - 1)
    terms = Terms.of(listed)
    # Renaming the bits as the CNOTs leave them puts their permutation before the first step.
    renamed = np.where(
        terms.step % 2 == 1, _overlaps(terms.mask, z_masks), _overlaps(terms.mask, x_masks)
    )
    destinations = tuple(_overlaps(1 << np.arange(qubits), z_masks).tolist())
    return Schedule(
        terms._replace(mask=renamed), len(steps), from_zero, tuple(x_masks), destinations
    )


def _earliest(steps: Sequence[_Step], mask: int, axis: Axis) -> int:
    """The first step of its axis that a rotation commutes back to. It may be a new one."""
    number = len(steps) if axis is Axis.X else len(steps) - 1
    limit = max(number - _MOST_STEPS_BACK, 1)
    while number > limit and steps[number - 1].commutes_with(mask):
        number -= 2
    return number


def _overlaps(masks: np.ndarray, others: Sequence[int]) -> np.ndarray:
    """Bit k of each result is the parity of the bits that the mask shares with `others[k]`."""
    parities = np.bitwise_count(masks[:, None] & np.array(others, np.int32)) % 2
    return (parities.astype(np.int32) << np.arange(len(others))).sum(1, dtype=np.int32)
