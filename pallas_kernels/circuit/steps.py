"""A circuit's steps as tables of integers, so that one compiled loop serves any gates and depth.

A table has a line for each slot. A slot may transform the tile's bits, and then may apply the
phases of up to `width` terms. Its line holds their masks, their codes, and the slot's flags.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

Carry = TypeVar("Carry")

TRANSFORMS, HAS_TERMS, HAS_OWN_ANGLES = 1, 2, 4
# In a table's first slot: take the uniform state in place of the states that are given.
STARTS_UNIFORM = 8
# A code has 23 bits for its column.
MAX_ANGLES = 1 << 23
_WIDTHS = 16, 32, 64
# What a slot costs beside its terms, in terms.
_SLOT_COST = 48


class Term(NamedTuple):
    """A phase of ±(multiple · angle / 4 + constant · π / 8), by the parity of `mask & index`.

    `column` counts a row's own angles first, and then those that all rows share.
    """

    mask: int
    column: int
    multiple: int
    constant: int


# A Hadamard transform of every qubit comes between each step and the next.
Steps = tuple[tuple[Term, ...], ...]
# Terms to apply, or None for a transform.
_Action = Sequence[Term] | None


class Table(NamedTuple):
    """The parts of a table, or of one line, outside a kernel."""

    masks: jax.Array
    codes: jax.Array
    flags: jax.Array

    @staticmethod
    def of(lines: Any) -> "Table":
        width = lines.shape[-1] // 3
        return Table(lines[..., :width], lines[..., width : 2 * width], lines[..., 2 * width])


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
    return sum(((masks >> old & 1) << new for new, old in enumerate(bit_order)), 0 * masks)


class TileBits(NamedTuple):
    """The index's bits in a tile's order, the mask of those it transforms, and its widest slot."""

    order: Sequence[int]
    transformed: int
    most_terms: int = _WIDTHS[-1]


def tables_for(
    steps: Steps, tiles: Sequence[TileBits], own: int, most_slots: int, starts_uniform: bool = False
) -> list[tuple[int, np.ndarray]]:
    """Each visit to a tile within one round: the tile's number, and a table for each round.

    A round goes through the tiles and back, so the visit that ends one transform starts the next.
    The last round may stop early.
    """
    route, tables = [*range(len(tiles)), *range(len(tiles) - 2, 0, -1)], []
    visits = _visits(steps, tiles, route, most_slots)
    for position, tile in enumerate(route):
        each_round = visits[position :: len(route)]
        counts = [len(action) for each in each_round for action in each if action]
        width = min(best_width(counts), tiles[tile].most_terms)
        rounds = [_slots(actions, width) for actions in each_round]
        if len(tiles) == 1:
            rounds = _cut(rounds[0], most_slots)
        if any(rounds):
            tables.append((tile, _filled(rounds, width, tiles[tile].order, own)))
    if starts_uniform:
        first = tables[0][1][0, 0]
        first[2 * len(first) // 3] |= STARTS_UNIFORM
    return tables


def _visits(
    steps: Steps, tiles: Sequence[TileBits], route: Sequence[int], most_slots: int
) -> list[list[_Action]]:
    """What each visit along the route does. A tile is transformed only once a step touches it."""
    visits: list[list[_Action]] = [[]]
    parities = [0] * len(tiles)
    for number, step in enumerate(steps):
        touched = functools.reduce(operator.or_, (term.mask for term in step), 0)
        is_last = number == len(steps) - 1
        needed = [k for k, tile in enumerate(tiles) if is_last or tile.transformed & touched]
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


def _slots(actions: Sequence[_Action], width: int) -> list[tuple[bool, Sequence[Term]]]:
    """Whether each slot transforms, and its terms."""
    slots: list[tuple[bool, Sequence[Term]]] = []
    for action in actions:
        if action is None:
            slots.append((True, ()))
            continue
        for first in range(0, len(action), width):
            follows_transform = bool(slots) and not slots[-1][1]
            slots[len(slots) - follows_transform :] = [
                (follows_transform, action[first : first + width])
            ]
    return slots


def _cut(slots: Sequence[Any], most: int) -> list[Any]:
    count = -(-len(slots) // most)
    return [slots[k * len(slots) // count : (k + 1) * len(slots) // count] for k in range(count)]


def _filled(rounds: Sequence[Any], width: int, bit_order: Sequence[int], own: int) -> np.ndarray:
    tables = np.zeros((len(rounds), max(map(len, rounds)), 3, width), np.int32)
    for table, slots in zip(tables, rounds, strict=True):
        for (masks, codes, flags), (transforms, terms) in zip(table, slots, strict=False):
            masks[: len(terms)] = [term.mask for term in terms]
            codes[: len(terms)] = [c << 8 | m % 16 << 4 | constant for _, c, m, constant in terms]
            has_own = any(term.multiple and term.column < own for term in terms)
            flags[0] = TRANSFORMS * transforms + HAS_TERMS * bool(terms) + HAS_OWN_ANGLES * has_own
    tables[:, :, 0] = reordered(tables[:, :, 0], bit_order)
    return tables.reshape(*tables.shape[:2], -1)


def in_turn(
    tables: Sequence[tuple[int, np.ndarray]],
    visit: Callable[[int, Any, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Calls `visit` with each tile's number and table in order. Whole rounds make one loop."""

    def one_round(carry: Carry, each: Any) -> tuple[Carry, None]:
        for (tile, _), table in zip(tables, each, strict=False):
            carry = visit(tile, table, carry)
        return carry, None

    looped = len(tables[-1][1]) if tables else 0
    if looped > 1:
        carry, _ = jax.lax.scan(one_round, carry, [rounds[:looped] for _, rounds in tables])
    elif looped:
        carry, _ = one_round(carry, [rounds[0] for _, rounds in tables])
    rest = [rounds[-1] for _, rounds in tables if len(rounds) > looped]
    return one_round(carry, rest)[0]
