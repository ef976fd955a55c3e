"""Moves, splits and joins the bits of an array's flat index, inside a kernel."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp


def rearranged(values: Any, order: Sequence[int], wanted: Sequence[int]) -> Any:
    """From an array whose flat index has the bits of `order`, lowest first, to one of `wanted`."""
    runs: list[list[int]] = []
    for place in map(order.index, wanted):
        if not runs or runs[-1][-1] + 1 != place:
            runs.append([])
        runs[-1].append(place)
    axes = sorted(runs, reverse=True)
    parts = values.reshape([1 << len(run) for run in axes])
    return parts.transpose([axes.index(run) for run in runs[::-1]]).reshape(-1)


def split_at(bit: int, values: jax.Array) -> tuple[jax.Array, ...]:
    """The values where this bit is 0, and where it is 1, each as (-1, 2**bit)."""
    # Triton splits and joins only the last axis.
    return jnp.unstack(values.reshape(-1, 2, 1 << bit).mT, axis=-1)


def joined_at(zero: jax.Array, one: jax.Array) -> jax.Array:
    """The inverse of `split_at`, as (-1, 2, 2**bit)."""
    return jnp.stack([zero, one], -1).mT
