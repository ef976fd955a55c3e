"""The unnormalised Hadamard transform of a sheet's lines or columns, by a dot."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._arithmetic import hadamard
from qdp_jax.pallas_kernels import fragments
from qdp_jax.pallas_kernels.diagonal.tiles import DiagonalTile

_SHORT_SIDE = 8


def matrix_for(tile: DiagonalTile, axis: int, real: Any) -> np.ndarray:
    matrix = hadamard.hadamard_matrix(tile.column_bits if axis else tile.row_bits, real)
    if _is_reordered(tile, axis, real):
        matrix = fragments.in_float64_order(matrix)
    if tile.has_short_dots:
        matrix = matrix[:_SHORT_SIDE, :_SHORT_SIDE]
    return matrix.T if axis else matrix


def transformed(tile: DiagonalTile, axis: int, matrix: jax.Array, sheet: jax.Array) -> jax.Array:
    if _is_reordered(tile, axis, sheet.dtype):
        reorder = fragments.in_float64_order
        sheet = reorder(sheet) if axis else reorder(sheet.T).T
    if not tile.has_short_dots:
        return hadamard.multiply(matrix, sheet, axis)
    # A thread holds both values of the fourth bit. The halves then lie side by side in one dot.
    side, precision = _SHORT_SIDE, jax.lax.DotAlgorithmPreset.F64_F64_F64
    if axis:
        halves = _butterfly(sheet.reshape(-1, 2, side).mT).transpose(2, 0, 1).reshape(-1, side)
        product = jnp.dot(halves, matrix, precision=precision).reshape(2, -1, side)
    else:
        halves = _butterfly(sheet.reshape(2, side, -1).transpose(1, 2, 0)).mT.reshape(side, -1)
        product = jnp.dot(matrix, halves, precision=precision).reshape(side, 2, -1)
    return product.swapaxes(0, 1).reshape(sheet.shape)


def _is_reordered(tile: DiagonalTile, axis: int, real: Any) -> bool:
    """Whether a float64 dot's operand stays in its threads, which then hold it in another order."""
    if axis:
        return real == jnp.float64 and tile.row_bits > 0
    return tile.has_short_dots


def _butterfly(pairs: jax.Array) -> jax.Array:
    zero, one = jnp.unstack(pairs, axis=-1)
    return jnp.stack([zero + one, zero - one], -1)
