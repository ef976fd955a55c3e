"""Deals a circuit's terms out to visits, each of which has a basis that suits its rotations."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from qdp_jax._arithmetic.masks import Span
from qdp_jax.pallas_kernels.circuit.rotations.tiles import Tile
from qdp_jax.pallas_kernels.circuit.steps import Entry, Steps

# A rotation may enlarge the values by √2 until the store. A last exchange may add one more stage,
# and `tables.STAGE_COUNT` has room for seven.
_MOST_STAGES = 6
# How many of the waiting terms a stage chooses from.
_WINDOW = 192
MOST_PHASES = 32


class Stage(NamedTuple):
    exchanges: bool
    phases: Sequence[Entry]
    # By the place that each mask had when the block was loaded.
    rotations: dict[int, Entry]


class Visit(NamedTuple):
    """`basis` has a mask for each place, and then those that tell the blocks apart."""

    basis: list[int]
    stages: list[Stage]
    loads: bool = True
    stores: bool = True


class _Term(NamedTuple):
    entry: Entry
    is_x: bool


class _Ready(NamedTuple):
    """The terms that can come next, as their positions among those that wait."""

    rotations: list[int]
    phases: list[int]
    rotations_after_phases: list[int]


def visits_for(steps: Steps, starts_with_x: bool, qubits: int, tile: Tile) -> list[Visit]:
    """The steps are of Z products and of X products in turn. No X product's mask is 0."""
    waiting = _Waiting(
        _Term(entry, number % 2 != starts_with_x)
        for number, step in enumerate(steps)
        for entry in step
    )
    visits = []
    while waiting.terms:
        visits.append(_visit(waiting, qubits, tile))
    return visits


class _Waiting:
    def __init__(self, terms: Iterable[_Term]) -> None:
        self._later = iter(terms)
        self.terms = list(itertools.islice(self._later, _WINDOW))

    def ready(self) -> _Ready:
        masks = np.array([term.entry.mask for term in self.terms], np.int32)
        is_x = np.array([term.is_x for term in self.terms])
        anticommute = (np.bitwise_count(masks[:, None] & masks) & 1 == 1) & (is_x[:, None] != is_x)
        waits_for = np.tril(anticommute)
        is_free = ~waits_for.any(1)
        phases = np.flatnonzero(~is_x & is_free)[:MOST_PHASES]
        waits_for[:, phases] = False
        return _Ready(
            rotations=np.flatnonzero(is_x & is_free).tolist(),
            phases=phases.tolist(),
            rotations_after_phases=np.flatnonzero(is_x & ~waits_for.any(1)).tolist(),
        )

    def remove(self, positions: set[int]) -> None:
        self.terms = [term for k, term in enumerate(self.terms) if k not in positions]
        self.terms += itertools.islice(self._later, len(positions))


class _Choice(NamedTuple):
    exchanges: bool
    has_phases: bool
    # The position of the term at each place.
    rotations: dict[int, int]


def _visit(waiting: _Waiting, qubits: int, tile: Tile) -> Visit:
    masks: dict[int, int] = {}
    stages: list[Stage] = []
    places = list(tile.thread_places)
    while waiting.terms and len(stages) < _MOST_STAGES:
        ready = waiting.ready()
        choice = _best_choice(waiting.terms, ready, masks, places, tile)
        # A stage that is mostly idle costs more than its rotations would in the next visit.
        possible = min(len(ready.rotations_after_phases), tile.in_thread)
        if stages and 2 * len(choice.rotations) < possible:
            break
        phases = ready.phases if choice.has_phases else []
        rotations = {place: waiting.terms[k].entry for place, k in choice.rotations.items()}
        stages.append(Stage(choice.exchanges, [waiting.terms[k].entry for k in phases], rotations))
        masks |= {place: entry.mask for place, entry in rotations.items()}
        waiting.remove({*phases, *choice.rotations.values()})
        if choice.exchanges:
            places = tile.after_exchange(places)
    has_low_mask = any(mask >> tile.low == 0 for mask in masks.values())
    if has_low_mask and places != list(tile.thread_places):
        stages.append(Stage(exchanges=True, phases=[], rotations={}))
    return Visit(_completed(masks, qubits), stages)


def _best_choice(
    terms: Sequence[_Term], ready: _Ready, masks: dict[int, int], places: list[int], tile: Tile
) -> _Choice:
    """The stage with the most rotations beyond what its phases cost."""
    if not ready.rotations_after_phases:
        return _Choice(exchanges=False, has_phases=True, rotations={})
    choices = []
    for has_phases, exchanges in itertools.product([False, True], repeat=2):
        positions = ready.rotations_after_phases if has_phases else ready.rotations
        offered = {k: terms[k].entry.mask for k in positions}
        here = tile.after_exchange(places) if exchanges else places
        choices.append(_Choice(exchanges, has_phases, _placed(offered, masks, here, tile)))

    def worth(choice: _Choice) -> tuple[bool, float]:
        cost = tile.phase_cost if choice.has_phases else 0
        return bool(choice.rotations), len(choice.rotations) - cost

    return max(choices, key=worth)


def _placed(
    offered: dict[int, int], masks: dict[int, int], places: Sequence[int], tile: Tile
) -> dict[int, int]:
    """Gives the places to the first of the offered masks that have one or can take a free one."""
    place_of = {mask: place for place, mask in masks.items()}
    free = collections.deque(sorted(set(places) - set(masks)))
    # A mask of low bits alone needs a place within a warp, to keep the loads long. Any other
    # must leave room in the basis for all the low bits.
    low_span = Span(mask for mask in masks.values() if mask >> tile.low == 0)
    high_span = Span(mask >> tile.low for mask in masks.values())
    placed: dict[int, int] = {}
    for position, mask in offered.items():
        is_low = mask >> tile.low == 0
        needs_place = mask not in place_of and bool(free)
        if needs_place and not is_low and mask >> tile.low not in high_span:
            high_span.add(mask >> tile.low)
            # The places within a warp come first, and are given away last.
            place_of[mask] = free.pop()
        elif needs_place and is_low and mask not in low_span and free[0] in tile.lane_places:
            low_span.add(mask)
            place_of[mask] = free.popleft()
        if place_of.get(mask) in places:
            placed.setdefault(place_of[mask], position)
    return placed


def _completed(masks: dict[int, int], qubits: int) -> list[int]:
    """The masks at their places, and at each other place the lowest bit that is independent."""
    span, bits = Span(masks.values()), collections.deque[int]()
    for bit in range(qubits):
        if 1 << bit not in span:
            span.add(1 << bit)
            bits.append(1 << bit)
    return [masks[place] if place in masks else bits.popleft() for place in range(qubits)]
