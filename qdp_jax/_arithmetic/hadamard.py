"""Unnormalised Hadamard transforms of tiles held in a kernel."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

# The shortest side of a Triton dot.
MIN_SIDE = 16


def hadamard_signs(bits: int) -> np.ndarray:
    index = np.arange(1 << bits)
    return np.where(np.bitwise_count(index[:, None] & index) % 2, -1, 1)


def hadamard_matrix(bits: int, dtype: np.dtype) -> np.ndarray:
    """The signs, padded with zeros to a size that a dot takes, for sheets of this real type."""
    signs = np.pad(hadamard_signs(bits), (0, max(MIN_SIDE - (1 << bits), 0)))
    return signs.astype(matrix_dtype(dtype))


def matrix_dtype(real: np.dtype) -> np.dtype:
    """Signs are exact in float16, where the matrix units are fastest."""
    return np.dtype(np.float16) if real == np.float32 else real


def halves(values: jax.Array) -> list[jax.Array]:
    """Values as the matrix units take them: for float32, two float16 that carry 22 bits, low first.

    They must lie within float16's range.
    """
    high = values.astype(matrix_dtype(values.dtype))
    if high.dtype == values.dtype:
        return [values]
    return [(values - high.astype(values.dtype)).astype(high.dtype), high]


def split_product(left: Sequence[jax.Array], right: Sequence[jax.Array]) -> jax.Array:
    """The matrix product of two `halves`, less that of their low parts, which is negligible."""
    wide = jnp.promote_types(left[0].dtype, jnp.float32)
    pairs = [(low, right[-1]) for low in left[:-1]] + [(left[-1], part) for part in right]
    dots = (jnp.dot(*pair, precision="highest", preferred_element_type=wide) for pair in pairs)
    return functools.reduce(jnp.add, dots)


def multiply(matrix: jax.Array, sheet: jax.Array, axis: int) -> jax.Array:
    """Transforms one axis of a sheet."""
    operands = [matrix], halves(sheet)
    return split_product(*(operands if axis == 0 else operands[::-1]))


def butterflies(sheets: list[jax.Array]) -> list[jax.Array]:
    """Transforms across a power-of-two number of sheets."""
    if len(sheets) == 1:
        return sheets
    half = len(sheets) // 2
    pairs = list(zip(butterflies(sheets[:half]), butterflies(sheets[half:]), strict=True))
    return [a + b for a, b in pairs] + [a - b for a, b in pairs]
