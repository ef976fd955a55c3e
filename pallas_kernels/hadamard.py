"""Unnormalised Hadamard transforms of tiles held in a kernel."""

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


def multiply(matrix: jax.Array, sheet: jax.Array, axis: int) -> jax.Array:
    """Transforms one axis of a sheet. Float32 values must lie within float16's range."""

    def dot(values: jax.Array) -> jax.Array:
        operands = (matrix, values) if axis == 0 else (values, matrix)
        return jnp.dot(*operands, precision="highest", preferred_element_type=sheet.dtype)

    if matrix.dtype == sheet.dtype:
        return dot(sheet)
    # Two float16 halves carry 22 bits of each value.
    high = sheet.astype(matrix.dtype)
    return dot((sheet - high.astype(sheet.dtype)).astype(matrix.dtype)) + dot(high)


def butterflies(sheets: list[jax.Array]) -> list[jax.Array]:
    """Transforms across a power-of-two number of sheets."""
    if len(sheets) == 1:
        return sheets
    half = len(sheets) // 2
    pairs = list(zip(butterflies(sheets[:half]), butterflies(sheets[half:]), strict=True))
    return [a + b for a, b in pairs] + [a - b for a, b in pairs]
