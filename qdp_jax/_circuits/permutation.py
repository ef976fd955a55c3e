"""Permutes amplitudes by a map of the index that is linear over XOR, as CNOTs do."""

from collections.abc import Sequence

import jax
import numpy as np

from qdp_jax._core import programs


def linearly_indexed(rows: jax.Array, images: Sequence[int]) -> jax.Array:
    """Entry b of each result is the one at the XOR of `images[k]` over the set bits k of b."""
    if all(image == 1 << bit for bit, image in enumerate(images)):
        return rows
    middle = len(images) // 2
    return programs.run(_indexed, (), rows, _table(images[:middle]), _table(images[middle:]))


def _table(images: Sequence[int]) -> np.ndarray:
    index = np.zeros(1, np.int32)
    for image in images:
        index = np.concatenate([index, index ^ image])
    return index


def _indexed(rows: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    index = (high[:, None] ^ low[None]).ravel()
    return rows.at[:, index].get(
        mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
    )
