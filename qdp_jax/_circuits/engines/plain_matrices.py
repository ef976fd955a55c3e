"""Applies and undoes a block of matrix gates in plain XLA."""

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.engines.interface import Inputs
from qdp_jax._circuits.engines.matrix_blocks import Block, Places, matrices_of


def applied(block: Block, inputs: Inputs, differ_by_row: bool, states: jax.Array) -> jax.Array:
    matrices = matrices_of(block.entries, inputs.own, inputs.shared, differ_by_row, states.dtype)
    return _multiplied(block.places, matrices, states)


def undone(
    block: Block, inputs: Inputs, differ_by_row: bool, states: jax.Array, cotangents: jax.Array
) -> tuple[jax.Array, Inputs]:
    """The states before the block, and the cotangents of the angles and of those states."""
    matrices = matrices_of(block.entries, inputs.own, inputs.shared, differ_by_row, states.dtype)
    # Unlike the conjugate transpose, the inverse has the right derivative in every direction.
    before = _multiplied(block.places, jnp.linalg.inv(matrices), states)

    def forward(given: Inputs) -> jax.Array:
        assert given.initial is not None
        return applied(block, given, differ_by_row, given.initial)

    (results,) = jax.vjp(forward, inputs._replace(initial=before))[1](cotangents)
    return before, results


def _multiplied(places: Places, matrices: jax.Array, states: jax.Array) -> jax.Array:
    size, side = states.shape[1], matrices.shape[-1]
    lines, groups = (
        np.arange(side, dtype=np.int32),
        jnp.arange(max(size // side, 1), dtype=np.int32),
    )
    index = places.offset ^ _spanned(groups, places.group_images)[:, None]
    index ^= _spanned(lines, places.line_images)[None]
    exists = (groups < places.groups)[:, None] & (lines < places.lines)[None]
    index = jnp.where(exists, index, size)
    values = jnp.take(states, index, 1, mode="fill", fill_value=0)
    products = jnp.matmul(values, matrices.mT, precision="highest").reshape(len(states), -1)
    # A gather is much faster than a scatter on a CPU.
    numbers = jnp.arange(index.size, dtype=np.int32)
    sources = jnp.full(size, -1, np.int32).at[index.ravel()].set(numbers, mode="drop")
    return jnp.where(sources[None] >= 0, jnp.take(products, sources, 1, mode="clip"), states)


def _spanned(numbers: jax.Array | np.ndarray, images: jax.Array) -> jax.Array:
    """For each number, the XOR of the images of its set bits."""
    is_set = numbers[:, None] >> np.arange(len(images), dtype=np.int32)[None] & 1 == 1
    return jnp.bitwise_xor.reduce(jnp.where(is_set, images[None], 0), axis=1)
