"""The order in which matrix units keep a sheet in registers.

Four neighbouring threads share eight columns of a line, a warp has eight such lines twice over, and
warps take sixteen lines each. A pass that transforms all of a sheet's bits may assign them to the
index as it likes. Assigned in this order, sheets go between memory and the matrix units without
passing through shared memory. Other hardware pays for that passage, and is right all the same.
"""

from typing import Any

import jax
import jax.numpy as jnp

from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax.pallas_kernels.backend.ops import max_contiguous, positions, zeros_laid_out_for


def _split(height: int, width: int, warps: int) -> tuple[int, ...]:
    warps = min(warps, height // 16)
    return height // (16 * warps), warps, 2, 8, width // 8


def to_fragments(sheet: jax.Array, width: int, warps: int) -> jax.Array:
    """A sheet of `width` real or interleaved complex columns, as one line in register order."""
    parts = sheet.reshape(*_split(len(sheet), width, warps), -1)
    return parts.transpose(0, 4, 2, 1, 3, 5).reshape(1, -1)


def from_fragments(values: jax.Array, height: int, width: int, warps: int) -> jax.Array:
    rest, warps, halves, lines, groups = _split(height, width, warps)
    parts = values.reshape(rest, groups, halves, warps, lines, -1)
    return parts.transpose(0, 3, 2, 4, 1, 5).reshape(height, -1)


def in_float64_order(sheet: Any) -> Any:
    """The columns reordered, so that a float64 dot's result is the next one's first operand.

    A thread holds neighbouring columns of a result, but every fourth column of such an operand.
    """
    return sheet.reshape(len(sheet), -1, 4, 2).swapaxes(2, 3).reshape(sheet.shape)


def operand_zeros(ref: Any, height: int, width: int, warps: int) -> jax.Array:
    """A sheet of zeros of the ref's type, spread over threads as a dot wants its first operand."""
    index = 8 * positions(height * width // 8, 0) + positions(8, 1)
    zeros = zeros_laid_out_for(ref, jnp.int32(0), max_contiguous(index, (1, 2)))
    return from_fragments(zeros, height, width, warps)


def index_bits(height: int, width: int, warps: int) -> list[tuple[int, int]]:
    """For each bit of a position in register order, the sheet's axis and the bit along it."""
    rest, warps, _, _, groups = map(ceil_log2, _split(height, width, warps))
    return [
        *((1, bit) for bit in range(3)),
        *((0, bit) for bit in (*range(3), *range(4, 4 + warps), 3)),
        *((1, 3 + bit) for bit in range(groups)),
        *((0, 4 + warps + bit) for bit in range(rest)),
    ]
