"""Permutes amplitudes by a map of the index that is linear over XOR, as CNOTs do."""

from collections.abc import Sequence

import jax

from qdp_jax._arithmetic.masks import combinations
from qdp_jax._core import programs


def linearly_indexed(rows: jax.Array, images: Sequence[int]) -> jax.Array:
    """Entry b of each result is the one at the XOR of `images[k]` over the set bits k of b."""
    if all(image == 1 << bit for bit, image in enumerate(images)):
        return rows
    middle = len(images) // 2
    low, high = combinations(images[:middle]), combinations(images[middle:])
    return programs.run(_indexed, (), rows, low, high)


def _indexed(rows: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    index = (high[:, None] ^ low[None]).ravel()
    return rows.at[:, index].get(
        mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
    )
