"""Arranges a circuit's rotations in as few steps as they commute into.

A CNOT is never applied. It changes which products the later rotations stand for, and the
permutation that is left over is moved to the start, where |0⟩ does not feel it. Matrices, and
rotations that fit no step, stand between the steps as direct gates.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qdp_jax._arithmetic.masks import Span
from qdp_jax._circuits.parts import Axis, Cnot, DirectRotation, Matrix, Part, Rotation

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


class DirectGate(NamedTuple):
    """A gate that follows the terms of an even `step`.

    It acts on the indices b for which the parity of `controls[k] & b` is bit k of `values`.

    With a `multiple` of 0 it is a matrix, whose entries start at `column`. Bit k of the matrix's
    index is the parity of `reads[k] & b`, and an XOR with `flips[k]` changes that bit alone.

    Otherwise it is a rotation by φ = multiple · angle / 4, with one flip and one read. Amplitude b
    becomes cos φ ψ(b) ± sin φ ψ(b ^ flip), with the minus where `read & b` has odd parity. If
    `read & flip` has even parity, the second term is also multiplied by i.
    """

    step: int
    flips: tuple[int, ...]
    reads: tuple[int, ...]
    controls: tuple[int, ...]
    values: int
    column: int
    multiple: int = 0
    inverted: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    """What an engine computes: a start, and then the terms and direct gates, sorted by step.

    `steps` is odd, so the last is of Z. It ends with the global phases, whose mask is 0.

    The start is |0⟩ if `from_zero`. Otherwise its amplitude b is that of the initial states at the
    XOR of `sources[k]` over the set bits k of b. `destinations` is the inverse of that map.
    """

    terms: Terms
    direct_gates: tuple[DirectGate, ...]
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


@dataclasses.dataclass(slots=True)
class _Phase:
    """The sum of one product's constants, and the multiple of each of its angles."""

    constant: int
    multiples: dict[int, int]


class _Step:
    def __init__(self) -> None:
        self.phases: dict[int, _Phase] = {}
        self._bits = 0
        self.direct_gates: list[DirectGate] = []
        # For each axis, the span of the direct gates' masks of that axis.
        self._spans: dict[Axis, Span] = {}

    def commutes_with(self, mask: int) -> bool:
        """Whether the terms commute with a product of the other axis."""
        if not mask & self._bits:
            return True
        return not any((mask & other).bit_count() % 2 for other in self.phases)

    def direct_gates_commute_with(self, mask: int, axis: Axis) -> bool:
        if not self.direct_gates:
            return True
        others = self._spans[Axis.Z if axis is Axis.X else Axis.X].basis
        return not any((mask & other).bit_count() % 2 for other in others)

    def add_direct(self, gate: DirectGate) -> None:
        self.direct_gates.append(gate)
        for axis, masks in (Axis.X, gate.flips), (Axis.Z, gate.reads + gate.controls):
            span = self._spans.setdefault(axis, Span())
            for mask in masks:
                span.add(mask)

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
    parts: Iterable[Part | Matrix], wires: Sequence[int], from_zero: bool, phases: Phases
) -> Schedule:
    """The schedule of these parts, with `wires[k]` at bit k of the index."""
    # What Z and X on each wire stand for, given the CNOTs so far.
    z_masks = {wire: 1 << bit for bit, wire in enumerate(wires)}
    x_masks = dict(z_masks)
    steps, global_phases = [_Step()], _Step()
    for part in parts:
        if isinstance(part, Cnot):
            z_masks[part.target] ^= z_masks[part.control]
            x_masks[part.control] ^= x_masks[part.target]
            continue
        if not isinstance(part, Rotation):
            gate = _direct_gate(part, x_masks, z_masks)
            steps[_place_of(steps, gate)].add_direct(gate)
            if steps[-1].direct_gates:
                steps += [_Step(), _Step()]
            continue
        masks, mask = x_masks if part.axis is Axis.X else z_masks, 0
        for wire in part.wires:
            mask ^= masks[wire]
        number = _earliest(steps, mask, part.axis) if mask else 0
        if not mask or (from_zero and number == 0):
            global_phases.add(0, part)
            continue
        if number == len(steps):
            steps += [_Step(), _Step()]
        steps[number].add(mask, part)

    while len(steps) > 1 and not (steps[-2].phases or steps[-1].phases or steps[-1].direct_gates):
        del steps[-2:]
    if phases is Phases.NONE and not steps[-1].direct_gates:
        steps[-1] = _Step()
    listed = [term for number, step in enumerate(steps) for term in step.terms(number)]
    if phases is Phases.ALL:
        listed += global_phases.terms(len(steps) - 1)
    terms = Terms.of(listed)

    # Renaming the bits as the CNOTs leave them puts their permutation before the first step.
    renamed_x = functools.partial(_overlaps, others=list(z_masks.values()))
    renamed_z = functools.partial(_overlaps, others=list(x_masks.values()))
    renamed = np.where(terms.step % 2 == 1, renamed_x(terms.mask), renamed_z(terms.mask))
    return Schedule(
        terms=terms._replace(mask=renamed),
        direct_gates=_renamed_gates(steps, renamed_x, renamed_z),
        steps=len(steps),
        from_zero=from_zero,
        sources=tuple(x_masks.values()),
        destinations=tuple(renamed_x(1 << np.arange(len(wires))).tolist()),
    )


def _direct_gate(
    part: DirectRotation | Matrix, x_masks: Mapping[int, int], z_masks: Mapping[int, int]
) -> DirectGate:
    """Its step is filled in once the schedule is complete."""
    controls = tuple(z_masks[wire] for wire, _ in part.controls)
    values = sum(1 << k for k, (_, value) in enumerate(part.controls) if value)
    if isinstance(part, Matrix):
        flips, reads = (tuple(masks[wire] for wire in part.wires) for masks in (x_masks, z_masks))
        return DirectGate(0, flips, reads, controls, values, part.first_entry, 0, part.inverted)
    flip = read = 0
    for letter, wire in zip(part.letters, part.wires, strict=True):
        if letter != "Z":
            flip ^= x_masks[wire]
        if letter != "X":
            read ^= z_masks[wire]
    # Each Y brings a factor of -i.
    multiple = part.multiple if part.letters.count("Y") % 4 < 2 else -part.multiple
    return DirectGate(0, (flip,), (read,), controls, values, part.angle, multiple)


def _earliest(steps: Sequence[_Step], mask: int, axis: Axis) -> int:
    """The first step of its axis that a rotation commutes back to. It may be a new one."""
    number = len(steps) if axis is Axis.X else len(steps) - 1
    limit = max(number - _MOST_STEPS_BACK, 1)
    while number > limit and _passes(steps, number, mask, axis):
        number -= 2
    return number


def _passes(steps: Sequence[_Step], number: int, mask: int, axis: Axis) -> bool:
    """Whether a product commutes with all between this step and the one of its axis before it."""
    with_gates = steps[number - 1 if axis is Axis.X else number - 2]
    return steps[number - 1].commutes_with(mask) and with_gates.direct_gates_commute_with(
        mask, axis
    )


def _place_of(steps: Sequence[_Step], gate: DirectGate) -> int:
    """The first step with direct gates that this one commutes back to, or else the last step."""
    place = len(steps) - 1
    for number in range(place, max(place - _MOST_STEPS_BACK, 0), -2):
        z_step, x_step = steps[number], steps[number - 1]
        flips_pass = all(
            z_step.commutes_with(mask) and z_step.direct_gates_commute_with(mask, Axis.X)
            for mask in gate.flips
        )
        reads_pass = all(
            x_step.commutes_with(mask) and z_step.direct_gates_commute_with(mask, Axis.Z)
            for mask in gate.reads + gate.controls
        )
        if not (flips_pass and reads_pass):
            break
        if steps[number - 2].direct_gates:
            place = number - 2
    return place


def _renamed_gates(
    steps: Sequence[_Step],
    renamed_x: Callable[[np.ndarray], np.ndarray],
    renamed_z: Callable[[np.ndarray], np.ndarray],
) -> tuple[DirectGate, ...]:
    numbered = [(number, gate) for number, step in enumerate(steps) for gate in step.direct_gates]
    masks = list({mask for _, g in numbered for mask in (*g.flips, *g.reads, *g.controls)})
    as_x, as_z = (
        dict(zip(masks, renamed(np.array(masks, np.int32)).tolist(), strict=True))
        for renamed in (renamed_x, renamed_z)
    )
    return tuple(
        gate._replace(
            step=number,
            flips=tuple(as_x[mask] for mask in gate.flips),
            reads=tuple(as_z[mask] for mask in gate.reads),
            controls=tuple(as_z[mask] for mask in gate.controls),
        )
        for number, gate in numbered
    )


def _overlaps(masks: np.ndarray, others: Sequence[int]) -> np.ndarray:
    """Bit k of each result is the parity of the bits that the mask shares with `others[k]`."""
    parities = np.bitwise_count(masks[:, None] & np.array(others, np.int32)) % 2
    return (parities.astype(np.int32) << np.arange(len(others))).sum(1, dtype=np.int32)
