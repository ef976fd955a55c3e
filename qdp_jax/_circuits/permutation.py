"""Permutes amplitudes by a map of the index that is linear over XOR, as CNOTs do."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np


def linearly_indexed(rows: jax.Array, images: Sequence[int]) -> jax.Array:
    """Entry b of each result is the one at the XOR of `images[k]` over the set bits k of b."""
    if all(image == 1 << bit for bit, image in enumerate(images)):
        return rows

    def table(images: Sequence[int]) -> np.ndarray:
        index = np.zeros(1, np.int32)
        for image in images:
            index = np.concatenate([index, index ^ image])
        return index

    low, high = table(images[: len(images) // 2]), table(images[len(images) // 2 :])
    index = (jnp.asarray(high)[:, None] ^ low[None]).ravel()
    return rows.at[:, index].get(
        mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
    )
