"""The first pass of H e^(iθ) on the uniform state, which transforms more bits than it holds.

Fix some bits beyond a sheet's, and their terms are linear in the sheet's own: their phasor is a
factor for the row times one for the column. The Hadamard transform over those bits, at each of its
results, is therefore a product of two small matrices. It makes a sheet, which gets the phases of
its own terms, and Hadamards from both sides. Where no bits are left for later passes, the sheet is
final, and can take the phases of a second repeat.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from qdp_jax._arithmetic import hadamard
from qdp_jax._arithmetic.pairs import Pair, interleave
from qdp_jax.pallas_kernels import fragments
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import load, positions, store
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.diagonal.sheet_phases import Terms, index_bits, phasor
from qdp_jax.pallas_kernels.diagonal.tiles import SummedTile


def summed_pass(
    terms: jax.Array,
    has_last_phases: bool,
    fill: float,
    out: jax.ShapeDtypeStruct,
    tile: SummedTile,
    target: Target,
) -> jax.Array:
    """The complex64 state, but for later passes, which must each divide by 2**(their bits).

    `terms` has a line for each setting of those bits. One that is flagged gives `fill`.
    With no such bits, the state can be multiplied by e^(iθ) once more.
    """
    return launch(
        functools.partial(_kernel, has_last_phases, fill, tile, target),
        [terms, jnp.asarray(hadamard.hadamard_matrix(tile.side_bits, np.dtype(np.float32)))],
        [out],
        name="summed",
        programs=len(terms),
        warps=1,
        target=target,
    )[0]


def _kernel(
    has_last_phases: bool,
    fill: float,
    tile: SummedTile,
    target: Target,
    terms_ref: Any,
    matrix_ref: Any,
    out_ref: Any,
) -> None:
    side, block = 1 << tile.side_bits, pl.program_id(0)
    axes = fragments.index_bits(side, side, 1)
    terms = _terms(terms_ref, block, tile)
    # Too few summands for a dot are repeated.
    summands = max(1 << tile.summed_bits, hadamard.MIN_SIDE // 2)
    by_row, by_column = _tables(
        terms, axes, fragments.operand_zeros(terms_ref, side, 2 * summands, 1)
    )
    # Each summand has a column for its real part, and one, a quarter turn on, for its imaginary
    # part. Interleaving the parts instead would make Triton shuffle them between threads.
    quarter = (positions(2 * summands, 1) & 1).astype(terms_ref.dtype) << 30
    row, column = phasor(by_row + quarter, target), phasor(by_column - quarter, target)
    # The sums are made transposed, and then lie in registers as the next dot wants them.
    left = hadamard.halves(column.re)
    rights = [hadamard.halves(part.T) for part in (row.re, row.imag)]
    (theta,) = terms.on_sheets(index_bits(axes, (side, side), 0, terms_ref.dtype), 0)
    zeros = fragments.operand_zeros(terms_ref, side, side, 1)
    own = phasor(theta + zeros.T, target)
    own = own.scaled(
        jnp.where(terms.is_flagged, fill, jnp.float32((1 << tile.summed_bits) / summands))
    )
    first = matrix_ref[...]
    last = matrix_ref[...] * 2.0**-tile.bits
    sheet_bits = out_ref.shape[1].bit_length() - 2 - len(axes)

    def write_sheet(step: jax.Array, _: None) -> None:
        sheet = (block << tile.summed_bits) + step
        shared = (positions(2 * summands, 1) >> 1) & sheet
        odd = functools.reduce(jnp.bitwise_xor, [shared >> k for k in range(tile.summed_bits)]) & 1
        signed = [half * (1 - 2 * odd).astype(half.dtype) for half in left]
        sums = [hadamard.split_product(signed, right) for right in rights]
        # This loop stops XLA from transposing each dot, which could then not add to the last.
        sums = jax.lax.fori_loop(0, 1, lambda *_: sums, sums)
        values = own.times(Pair(*(part.T for part in sums)))
        parts = [
            hadamard.multiply(last, hadamard.multiply(first, part, 0), 1)
            for part in (values.re, values.imag)
        ]
        if has_last_phases:
            # Kept from step to step, the terms and their sums would spill from the registers.
            angles = _angles_at(step, _terms(terms_ref, block, tile), axes, zeros)
            final = Pair(*parts).times(phasor(angles, target))
            parts = [final.re, final.imag]
        columns = (sheet & (1 << sheet_bits) - 1) * (2 * side * side) + positions(
            2 * side * side, 1
        )
        store(
            out_ref,
            sheet >> sheet_bits,
            columns,
            fragments.to_fragments(interleave(*parts), side, 1),
            eviction_policy="evict_first",
        )

    jax.lax.fori_loop(jnp.int32(0), jnp.int32(1 << tile.summed_bits), write_sheet, None)


def _terms(ref: Any, block: jax.Array, tile: SummedTile) -> Terms:
    return Terms([load(ref, block, k) for k in range(ref.shape[1])], tile.bits)


def _angles_at(
    setting: jax.Array, terms: Terms, axes: list[tuple[int, int]], zeros: jax.Array
) -> jax.Array:
    """θ on the finished sheet, at one setting of the summed bits."""
    summed = {
        bit: ((setting >> k) & 1).astype(zeros.dtype)
        for k, bit in enumerate(range(len(axes), terms.count))
    }
    height, width = zeros.shape
    (theta,) = terms.on_sheets({**summed, **index_bits(axes, (height, width), 1, zeros.dtype)}, 0)
    return theta + zeros


def _tables(terms: Terms, axes: list[tuple[int, int]], zeros: jax.Array) -> list[jax.Array]:
    """The two parts of the summed bits' terms: a line for each row or column of the sheet."""
    by_row = by_column = zeros
    lines, parts = (positions(n, axis).astype(zeros.dtype) for axis, n in enumerate(zeros.shape))
    rows, columns = (
        {bit: (lines >> position) & 1 for bit, (on, position) in enumerate(axes) if on == axis}
        for axis in (0, 1)
    )
    for k, bit in enumerate(range(len(axes), terms.count)):
        value = (parts >> k + 1) & 1
        by_row += value * terms.slope(bit, rows)
        by_column += value * functools.reduce(jnp.add, terms.couplings(bit, columns))
        rows[bit] = value
    return [by_row, by_column]
