"""Rotations at bits of a sheet whose pairs lie within threads, and the sums for their gradients."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax._arithmetic.pairs import Pair
from qdp_jax._arithmetic.signs import sum_of_lines
from qdp_jax.pallas_kernels.backend.ops import positions
from qdp_jax.pallas_kernels.circuit.index_bits import joined_at, split_at


def rotated(values: Pair, bits: Sequence[int], tangents: Sequence[jax.Array]) -> Pair:
    """Applies 1 + i tangent X at each bit."""
    # In this order, Triton's list of registers ends as it began, and it compiles sooner.
    for bit, tangent in reversed(list(zip(bits, tangents, strict=True))):
        (re_0, re_1), (im_0, im_1) = split_at(bit, values.re), split_at(bit, values.imag)
        re = joined_at(re_0 - tangent * im_1, re_1 - tangent * im_0)
        im = joined_at(im_0 + tangent * re_1, im_1 + tangent * re_0)
        values = Pair(re.reshape(values.re.shape), im.reshape(values.re.shape))
    return values


def overlaps(bits: Sequence[int], state: Pair, cotangent: Pair) -> jax.Array:
    """Im Σ cotangent × X state at each bit, as a line that zeros fill to a power of two."""
    count = 1 << ceil_log2(len(bits))
    # Side by side, the sums take one trip through shared memory.
    by_line = jnp.zeros((len(state.re), count), state.re.dtype)
    for number, bit in enumerate(bits):
        products = cotangent.times(jax.tree.map(functools.partial(_flipped, bit), state)).imag
        by_line = jnp.where(positions(count, 1) == number, products.sum(1, keepdims=True), by_line)
    return sum_of_lines(by_line)


def _flipped(bit: int, plane: jax.Array) -> jax.Array:
    zero, one = split_at(bit, plane)
    return joined_at(one, zero).reshape(plane.shape)
