"""A circuit's steps as tables of integers, so that one compiled loop serves any gates and depth.

A table has a line for each slot. A slot may transform the tile's bits, and then may apply the
phases of up to `width` terms. Its line holds their masks, their codes, and the slot's flags.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

TRANSFORMS, HAS_TERMS = 1, 2
# In a table's first slot: it takes the states that are given, and not the uniform one; it stores
# its result; it has an odd number of transforms.
LOADS, STORES, ENDS_ODD = 8, 16, 32
_WIDTHS = 16, 32, 64
# What a slot costs beside its terms, in terms.
_SLOT_COST = 48
_UNIFORM_WIDTH, _UNIFORM_SLOTS, _UNIFORM_SLOTS_OF_SEVERAL_TILES = 32, 16, 4


class Entry(NamedTuple):
    """A term in a table: the phase that `code` stands for, signed by the parity of mask & index."""

    mask: int
    code: int


# Each step's terms. A Hadamard transform of every qubit comes between each step and the next.
Steps = Sequence[Sequence[Entry]]
# Terms to apply, or None for a transform.
_Action = Sequence[Entry] | None


class _Slot(NamedTuple):
    transforms: bool
    terms: Sequence[Entry]


class Table(NamedTuple):
    """The parts of a table, or of one line, outside a kernel."""

    masks: Any
    codes: Any
    flags: Any

    @staticmethod
    def of(lines: Any) -> "Table":
        width = lines.shape[-1] // 3
        return Table(lines[..., :width], lines[..., width : 2 * width], lines[..., 2 * width])


def codes_of(columns: np.ndarray, multiples: np.ndarray, constants: np.ndarray) -> np.ndarray:
    """The codes of the phases multiple · angle / 4 + constant · π / 8.

    They have 23 bits for the angle's column, 4 for a signed multiple, and 4 for the constant.
    """
    return columns << 8 | multiples % 16 << 4 | constants


def columns_of(codes: jax.Array) -> jax.Array:
    return codes >> 8


def multiples_of(codes: jax.Array) -> jax.Array:
    return codes << 24 >> 28


def turns_of(codes: jax.Array, quarters: jax.Array) -> jax.Array:
    """The terms' phases in signed turns, given a quarter of each one's angle in the same."""
    dtype = quarters.dtype
    constants = codes.astype(dtype) << (8 * dtype.itemsize - 4)
    return quarters * multiples_of(codes).astype(dtype) + constants


def reordered(masks: Any, bit_order: Sequence[int]) -> np.ndarray:
    """Masks whose bit k is bit `bit_order[k]` of these."""
    masks = np.asarray(masks, np.int32)
    bits = ((masks >> old & 1) << new for new, old in enumerate(bit_order))
    return sum(bits, np.zeros_like(masks))


class TileBits(NamedTuple):
    """The bits that a tile transforms, and its widest slot.

    `orders` has the index's bits in the tile's order, after an even number of transforms and after
    an odd one.
    """

    orders: tuple[Sequence[int], Sequence[int]]
    transformed: range
    most_terms: int = _WIDTHS[-1]


def tables_for(
    steps: Steps,
    tiles: Sequence[TileBits],
    most_slots: int,
    loads: bool = True,
    stores: bool = True,
) -> list[tuple[int, np.ndarray]]:
    """Each visit to a tile within one round: the tile's number, and a table for each round.

    A round goes through the tiles and back, so the visit that ends one transform starts the next.
    The last round may stop early. `loads` is for the first visit, and `stores` for the last.
    """
    route, tables = _route(tiles), []
    visits = _visits(steps, tiles, route, most_slots)
    for position, tile in enumerate(route):
        each_round = visits[position :: len(route)]
        counts = [len(action) for each in each_round for action in each if action]
        width = min(best_width(counts), tiles[tile].most_terms)
        rounds = [_slots(actions, width) for actions in each_round]
        if len(tiles) == 1:
            rounds = _cut(rounds[0], most_slots)
        if any(rounds):
            tables.append((tile, _filled(rounds, width, tiles[tile].orders)))
    _mark_ends(tables, loads, stores)
    return tables


def uniform_tables(
    steps: Steps, tiles: Sequence[TileBits], loads: bool = True, stores: bool = True
) -> list[tuple[int, np.ndarray]]:
    """The same in tables of one round and one shape, so that all circuits share their kernels."""
    count = _UNIFORM_SLOTS if len(tiles) == 1 else _UNIFORM_SLOTS_OF_SEVERAL_TILES
    route, tables = _route(tiles), []
    for number, actions in enumerate(_visits(steps, tiles, route, count)):
        tile, slots = route[number % len(route)], _slots(actions, _UNIFORM_WIDTH)
        slots += [_Slot(False, ())] * (-len(slots) % count)
        for first in range(0, len(slots), count):
            table = _filled([slots[first : first + count]], _UNIFORM_WIDTH, tiles[tile].orders)
            tables.append((tile, table))
    _mark_ends(tables, loads, stores)
    return tables


def _route(tiles: Sequence[TileBits]) -> list[int]:
    return [*range(len(tiles)), *range(len(tiles) - 2, 0, -1)]


def _mark_ends(tables: Sequence[tuple[int, np.ndarray]], loads: bool, stores: bool) -> None:
    if tables and not loads:
        _, first = tables[0]
        Table.of(first).flags[0, 0] &= ~LOADS
    if tables and not stores:
        last = max((rounds for _, rounds in reversed(tables)), key=len)
        Table.of(last).flags[-1, 0] &= ~STORES


def _visits(
    steps: Steps, tiles: Sequence[TileBits], route: Sequence[int], most_slots: int
) -> list[list[_Action]]:
    """What each visit along the route does. A tile is transformed only once a step touches it."""
    visits: list[list[_Action]] = [[]]
    parities = [0] * len(tiles)
    for number, step in enumerate(steps):
        touched = functools.reduce(operator.or_, (term.mask for term in step), 0)
        is_last = number == len(steps) - 1
        needed = [
            k
            for k, tile in enumerate(tiles)
            if is_last or any(touched >> bit & 1 for bit in tile.transformed)
        ]
        while behind := [k for k in needed if parities[k] != number % 2]:
            here = route[(len(visits) - 1) % len(route)]
            if here in behind and (len(tiles) == 1 or visits[-1].count(None) < most_slots):
                visits[-1].append(None)
                parities[here] ^= 1
            else:
                visits.append([])
        visits[-1].append(step)
    return visits


def best_width(counts: Sequence[int]) -> int:
    """How many terms a slot should have, for groups of these sizes that cannot share a slot."""

    def cost(width: int) -> int:
        return sum(-(-count // width) for count in counts) * (width + _SLOT_COST)

    return min(_WIDTHS, key=cost)


def _slots(actions: Sequence[_Action], width: int) -> list[_Slot]:
    slots: list[_Slot] = []
    for action in actions:
        if action is None:
            slots.append(_Slot(True, ()))
            continue
        for first in range(0, len(action), width):
            terms = action[first : first + width]
            if slots and not slots[-1].terms:
                slots[-1] = _Slot(True, terms)
            else:
                slots.append(_Slot(False, terms))
    return slots


def _cut(slots: Sequence[Any], most: int) -> list[Any]:
    count = -(-len(slots) // most)
    return [slots[k * len(slots) // count : (k + 1) * len(slots) // count] for k in range(count)]


def _filled(rounds: Sequence[Sequence[_Slot]], width: int, orders: Sequence[Any]) -> np.ndarray:
    lines = np.zeros((len(rounds), max(map(len, rounds)), 3 * width), np.int32)
    masks, codes, flags = Table.of(lines)
    for number, slots in enumerate(rounds):
        for place, (transforms, terms) in enumerate(slots):
            masks[number, place, : len(terms)] = [term.mask for term in terms]
            codes[number, place, : len(terms)] = [term.code for term in terms]
            if transforms:
                flags[number, place] |= TRANSFORMS
            if terms:
                flags[number, place] |= HAS_TERMS
    is_odd = np.cumsum(flags & TRANSFORMS != 0, 1) % 2 == 1
    even_order, odd_order = orders
    masks[:] = np.where(
        is_odd[..., None], reordered(masks, odd_order), reordered(masks, even_order)
    )
    flags[:, 0] |= np.where(is_odd[:, -1], LOADS | STORES | ENDS_ODD, LOADS | STORES)
    return lines
