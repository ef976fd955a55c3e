"""Deals the visits of `steps.tables_for` out to launches, and runs those in a loop."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax.pallas_kernels.backend.launch import launch

Carry = TypeVar("Carry")
Results = TypeVar("Results")
Tables = Sequence[tuple[int, np.ndarray]]
_LONGEST_SUM, _FEW_SUMS = 256, 512


class Launches(NamedTuple):
    """Launches of one kernel. Each visits `tiles` in order, for one round or more.

    Each tile has an array of tables, (launches, rounds, slots, 3 × width).
    """

    tiles: tuple[int, ...]
    tables: Sequence[np.ndarray]


def one_for_each_visit(tables: Tables) -> list[Launches]:
    return [Launches((tile,), [rounds[:, None]]) for tile, rounds in tables]


def joined(tables: Tables, most_slots: int) -> list[Launches]:
    """As few launches as have at most this many slots, or one round. Empty tables fill the last."""
    total, slots = len(tables[0][1]), sum(rounds.shape[1] for _, rounds in tables)
    count = -(-total // max(most_slots // slots, 1))
    padded_total = -(-total // count) * count
    padded = [
        np.pad(rounds, [(0, padded_total - len(rounds)), (0, 0), (0, 0)]) for _, rounds in tables
    ]
    tiles = tuple(tile for tile, _ in tables)
    return [Launches(tiles, [x.reshape(count, -1, *x.shape[1:]) for x in padded])]


def in_turn(
    kernels: Sequence[Launches],
    run: Callable[[tuple[int, ...], Sequence[Any], Carry], Carry],
    carry: Carry,
) -> Carry:
    """Calls `run` with the tiles and tables of each kernel's first launch, then second, ...

    The later kernels may have one launch fewer.
    """

    def once_each(carry: Carry, tables: Any) -> tuple[Carry, None]:
        for kernel, each in zip(kernels, tables, strict=False):
            carry = run(kernel.tiles, each, carry)
        return carry, None

    def part(index: Any, kernels: Sequence[Launches]) -> Any:
        return [[tables[index] for tables in kernel.tables] for kernel in kernels]

    looped = len(kernels[-1].tables[0]) if kernels else 0
    if looped > 1:
        carry, _ = jax.lax.scan(once_each, carry, part(slice(looped), kernels))
    elif looped:
        carry, _ = once_each(carry, part(0, kernels))
    return once_each(carry, part(-1, [k for k in kernels if len(k.tables[0]) > looped]))[0]


def launch_in_place(
    kernel: Callable[[Any, Results], None], inputs: Any, results: Results, **options: Any
) -> Results:
    """`launch` for records of arrays. Both begin with the same `states` and `queues`."""

    def body(*refs: Any) -> None:
        kernel(*jax.tree.unflatten(jax.tree.structure((inputs, results)), refs))

    aliases = {k: k for k in range(len(jax.tree.leaves((inputs.states, inputs.queues))))}
    operands, types = jax.tree.leaves(inputs), jax.tree.leaves(results)
    outputs = launch(body, operands, types, aliases=aliases, **options)
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def summed(parts: jax.Array) -> jax.Array:
    """The sum over axis 1. XLA would give a long, narrow one to a few threads, so it takes two."""
    count, length, width = parts.shape
    if length > _LONGEST_SUM and count * width < _FEW_SUMS:
        parts = jnp.pad(parts, [(0, 0), (0, -length % _LONGEST_SUM), (0, 0)])
        parts = jax.lax.optimization_barrier(parts.reshape(count, -1, _LONGEST_SUM, width).sum(2))
    return parts.sum(1)
