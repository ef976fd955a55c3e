"""The Hadamards on the sheets of `mirrored_pass`, which have 64 or 128 lines.

A dot over 128 lines would take twice the work for each value. So a tall sheet has one of its row
bits where a thread holds both settings, and that bit is transformed by sums and differences.
"""

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._arithmetic import hadamard
from qdp_jax._arithmetic.pairs import Pair
from qdp_jax.pallas_kernels.diagonal.tiles import MirroredTile

_DOT_BITS = 6
_DOT_LINES = 1 << _DOT_BITS


def matrices(tile: MirroredTile) -> tuple[np.ndarray, np.ndarray]:
    """The left and right matrices of `transformed`. A tall sheet's are repeated for each half."""
    real, copies = np.dtype(np.float32), tile.height // _DOT_LINES
    left, right = (hadamard.hadamard_matrix(bits, real) for bits in (_DOT_BITS, tile.column_bits))
    return np.hstack([left] * copies), np.vstack([right] * copies)


def starting_rows(lines: jax.Array) -> jax.Array:
    """The row on each line before `transformed`. A tall sheet's highest row bit lies at bit 3."""
    if len(lines) == _DOT_LINES:
        return lines
    return (lines & 7) + (lines >> 4 << 3) + ((lines & 8) << 3)


def transformed(left: jax.Array, right: jax.Array, sheet: Pair) -> Pair:
    """Hadamards on all of a sheet's bits, which leave its rows in order."""
    is_tall = len(sheet.re) > _DOT_LINES
    multiply = _multiply_at_once if is_tall else hadamard.multiply
    values = side_by_side(multiply(right, sheet.re, 1), multiply(right, sheet.imag, 1))
    if not is_tall:
        return apart(multiply(left, values, 0))
    pairs = values.reshape(8, 2, 8, -1).transpose(0, 2, 3, 1).reshape(_DOT_LINES, -1, 2)
    a, b = jnp.unstack(pairs, axis=-1)
    # Four warps transform the sums, and the other four the differences.
    both = multiply(left, side_by_side(a + b, a - b), 0)
    return apart(both.reshape(_DOT_LINES, 2, -1).swapaxes(0, 1).reshape(values.shape))


def side_by_side(first: jax.Array, second: jax.Array) -> jax.Array:
    """A dot is fastest with 64 columns or more."""
    return jnp.stack([first, second], -1).swapaxes(1, 2).reshape(len(first), -1)


def apart(sheet: jax.Array) -> Pair:
    return Pair(*jnp.unstack(sheet.reshape(len(sheet), 2, -1).swapaxes(1, 2), axis=-1))


def _multiply_at_once(matrix: jax.Array, sheet: jax.Array, axis: int) -> jax.Array:
    """`hadamard.multiply` in one dot. Triton splits a chain of dots over warps by lines alone."""
    halves = hadamard.halves(sheet)
    if axis == 1:
        return hadamard.split_product([side_by_side(*halves)], [matrix])
    stacked = jnp.stack(halves, -1).transpose(2, 0, 1).reshape(2 * len(sheet), -1)
    return hadamard.split_product([matrix], [stacked])
