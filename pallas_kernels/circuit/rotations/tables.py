"""A plan as arrays of integers, so that one compiled loop serves any gates and depth."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax._arithmetic.hadamard import MIN_SIDE
from qdp_jax._arithmetic.masks import combinations
from qdp_jax.pallas_kernels.circuit.rotations.plan import MOST_PHASES, Visit
from qdp_jax.pallas_kernels.circuit.rotations.tiles import Tile

# One word holds all of a visit's flags. Its lowest bits count the stages. Then: the visit takes
# the states that are given, and not |0⟩; it stores its result.
STAGE_COUNT, LOADS, STORES = 7, 8, 16
# Each stage has three more, at its `stage_shift`.
EXCHANGES, HAS_PHASES, HAS_ROTATIONS = 1, 2, 4


def stage_shift(stage: Any) -> Any:
    return 5 + 3 * stage


class Tables(NamedTuple):
    """The tables of some launches, one below the other. Each launch has equally many lines.

    An amplitude's index is the XOR of its block's origin, its thread's offset, and some of the
    masks at a thread's own places. The last two have a line for the load and one for the store.

    Attributes:
        flags: (visits, 1).
        first_lines: (visits, 2): where the visit starts among the stages, and among the phases.
        outer_masks: (visits, outer bits), the masks that tell the blocks apart.
        thread_offsets: (2 × visits, threads).
        own_masks: (2 × visits, a thread's places).
        rotation_masks: (stages, a thread's places), padded to a power of two.
        rotation_codes: The same, as in `steps.codes_of`.
        phase_masks: (stages that have phases, 2 × terms). The second half says with which bits of
            a position in the sheet each term's sign changes.
        phase_codes: (stages that have phases, terms).
    """

    flags: Any
    first_lines: Any
    outer_masks: Any
    thread_offsets: Any
    own_masks: Any
    rotation_masks: Any
    rotation_codes: Any
    phase_masks: Any
    phase_codes: Any


def tables_of(visits: Sequence[Visit], tile: Tile, each_launch: int, each_share: int) -> Tables:
    """Tables for shares of so many visits, along a first axis. Empty visits fill the last."""
    count = len(visits) + -len(visits) % each_share
    launches = [visits[first : first + each_launch] for first in range(0, count, each_launch)]
    stages = [[stage for visit in launch for stage in visit.stages] for launch in launches]
    phases = [[len(stage.phases) for stage in listed if stage.phases] for listed in stages]
    stage_lines, phase_lines = max(map(len, stages)), max(1, *map(len, phases))
    terms = MOST_PHASES if any(size > MIN_SIDE for each in phases for size in each) else MIN_SIDE
    rotations = 1 << ceil_log2(tile.in_thread)
    shapes = Tables(
        flags=(count, 1),
        first_lines=(count, 2),
        outer_masks=(count, len(visits[0].basis) - tile.bits),
        thread_offsets=(2 * count, 1 << tile.thread_bits),
        own_masks=(2 * count, tile.in_thread),
        rotation_masks=(len(launches) * stage_lines, rotations),
        rotation_codes=(len(launches) * stage_lines, rotations),
        phase_masks=(len(launches) * phase_lines, 2 * terms),
        phase_codes=(len(launches) * phase_lines, terms),
    )
    tables = Tables(*(np.zeros(shape, np.int32) for shape in shapes))
    lines_of_launch = np.array([stage_lines, phase_lines])
    # A kernel is given one share's tables, so it counts lines from that share's first.
    lines_of_share = each_share // each_launch * lines_of_launch
    for number, launch in enumerate(launches):
        lines = number * lines_of_launch
        for position, visit in enumerate(launch, number * each_launch):
            tables.first_lines[position] = lines % lines_of_share
            lines = _fill(tables, position, lines, visit, tile)
    return Tables(*(x.reshape(count // each_share, -1, x.shape[1]) for x in tables))


def _fill(tables: Tables, number: int, lines: np.ndarray, visit: Visit, tile: Tile) -> np.ndarray:
    """Writes a visit from these lines of stages and phases on, and returns the next free ones."""
    stage_line, phase_line = lines
    basis, flags = np.array(visit.basis, np.int32), len(visit.stages)
    if visit.loads:
        flags |= LOADS
    if visit.stores:
        flags |= STORES
    # Which of the basis' masks is at each place now.
    held = list(range(tile.bits))
    for position, stage in enumerate(visit.stages):
        if stage.exchanges:
            flags |= EXCHANGES << stage_shift(position)
            held = tile.after_exchange(held)
        if stage.phases:
            flags |= HAS_PHASES << stage_shift(position)
            masks, codes = np.array(stage.phases, np.int32).T
            parities = np.bitwise_count(masks[:, None] & basis[held][tile.sheet_places]) % 2
            in_sheet = parities @ (1 << np.arange(tile.bits))
            tables.phase_masks[phase_line].reshape(2, -1)[:, : len(masks)] = masks, in_sheet
            tables.phase_codes[phase_line, : len(codes)] = codes
            phase_line += 1
        for place, entry in stage.rotations.items():
            flags |= HAS_ROTATIONS << stage_shift(position)
            where = stage_line, held.index(place) - tile.thread_bits
            tables.rotation_masks[where], tables.rotation_codes[where] = entry
        stage_line += 1
    tables.flags[number], tables.outer_masks[number] = flags, basis[tile.bits :]
    for line, masks in enumerate([basis[: tile.bits], basis[held]], 2 * number):
        tables.thread_offsets[line] = combinations(masks[: tile.thread_bits])
        tables.own_masks[line] = masks[tile.thread_bits :]
    return np.array([stage_line, phase_line])
