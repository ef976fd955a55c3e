"""Sums of signed terms on a sheet, and their transposes, as products of small matrices.

A term's sign at an index is its sign on the line times its sign on the column. So Σ θ_j sign_j is
(line signs × θ) @ (column signs), and the matrix units compute it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qdp_jax._arithmetic import hadamard, turns
from qdp_jax._arithmetic.pairs import Pair

# Float16 holds whole numbers of these parts of a turn exactly, up to half a turn.
_COARSE_BITS = 12
# A device's own cosine and sine, of float32 radians within half a turn of 0.
FastPhasor = Callable[[jax.Array], Pair]


def sign_of(masks: jax.Array, index: jax.Array, dtype: Any) -> jax.Array:
    """(-1) to the number of bits that a mask and an index share."""
    is_odd = (jax.lax.population_count(masks & index) & 1) == 1
    one = jnp.ones(is_odd.shape, dtype)
    return jnp.where(is_odd, -one, one)


class Signs(NamedTuple):
    """Each term's signs on the lines, (terms, height), and on the columns, (terms, width).

    Values for the terms are (..., terms, 1). If each line is a whole state, `lines` is None and
    they are (height, terms).
    """

    lines: jax.Array | None
    columns: jax.Array

    def spread(self, values: jax.Array) -> jax.Array:
        """Σ_j values_j sign_j at each index, for values that the signs' type holds."""
        left = values.astype(self.columns.dtype)
        if self.lines is not None:
            left = jnp.multiply(*jnp.broadcast_arrays(left, self.lines)).mT
        return hadamard.split_product([left], [self.columns])

    def collect(self, sheet: jax.Array) -> jax.Array:
        """Σ sheet × sign_j for each state, (..., terms). The sheet must fit the signs' range."""
        parts = [sheet] if sheet.dtype == self.columns.dtype else hadamard.halves(sheet)
        sums = hadamard.split_product(parts, [self.columns.T])
        if self.lines is None:
            return sums
        signs = jnp.broadcast_to(self.lines.T.astype(sums.dtype), sums.shape)
        return sum_of_lines(sums * signs)

    def phasors(self, phases: jax.Array, fast_phasor: FastPhasor | None = None) -> Pair:
        """exp(i Σ_j phases_j sign_j), for phases in signed turns."""
        bits = 8 * phases.dtype.itemsize
        real, fine_bits = jnp.dtype(f"float{bits}"), bits - _COARSE_BITS
        # The coarse parts add up exactly, so whole turns come off before anything is rounded.
        coarse = (phases + (1 << (fine_bits - 1))) >> fine_bits
        fine = (phases << _COARSE_BITS).astype(real) * 2.0**-bits
        theta = self.spread(fine) + _within_half_a_turn(self.spread(coarse.astype(real) * 0.5))
        if fast_phasor is not None and bits == 32:
            return fast_phasor(theta * (2 * math.pi / 2**_COARSE_BITS))
        signed = (theta * 2.0 ** (fine_bits - 2)).astype(phases.dtype) << 2
        return turns.phasor(jax.lax.bitcast_convert_type(signed, f"uint{bits}"))


def sum_of_lines(values: jax.Array) -> jax.Array:
    if values.ndim > 2:
        return jnp.sum(values, -2, keepdims=True)
    # A warp holds 16 lines. Split apart, the warps' sums take one trip through shared memory, where
    # Triton's own sum takes three.
    sums = values.reshape(-1, hadamard.MIN_SIDE, values.shape[1]).sum(1).T
    while sums.shape[1] > 1:
        sums = jnp.add(*jnp.unstack(sums.reshape(len(sums), -1, 2), axis=-1))
    return sums.T


def _within_half_a_turn(halved: jax.Array) -> jax.Array:
    """Adding a large number puts a whole number in a float's last bits, where a mask reduces it.

    Added straight to a dot, that number would become its accumulator, and then CUDA 12's assembler
    would drop the dot. So the dot gives half of each whole number.
    """
    info = jnp.finfo(halved.dtype)
    half = 1 << (_COARSE_BITS - 1)
    large = 2.0**info.nmant
    sign_and_exponent = -(1 << info.nmant)
    kept = sign_and_exponent | (2 * half - 1)
    bits = jax.lax.bitcast_convert_type(2 * halved + (1.5 * large + half), f"int{info.bits}")
    reduced = jax.lax.bitcast_convert_type(bits & kept, halved.dtype)
    return reduced - (large + half)
