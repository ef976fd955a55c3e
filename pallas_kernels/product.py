"""Product states: the tensor product of one 2-vector a qubit."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from .launch import below, launch, load, positions, store
from .pairs import Pair, interleave, select
from .tiles import ProductTile, Target

# Given a reader of the row's real values and a bit of the index: that qubit's two amplitudes,
# and whether they are valid.
QubitMapping = Callable[[Callable[[Any], jax.Array], Any], tuple[Pair, Pair, jax.Array]]


def product_states(
    x: jax.Array,
    qubit: QubitMapping,
    out: jax.ShapeDtypeStruct,
    fill: float,
    tile: ProductTile,
    target: Target,
) -> jax.Array:
    """Encodes the rows of `x`. A row with an invalid qubit becomes `fill`, which is NaN or 0."""
    rows, size = out.shape
    kernel = functools.partial(_kernel, qubit=qubit, size=size, fill=fill, tile=tile)
    programs = pl.cdiv(rows, tile.rows) * (size >> tile.lane_bits >> tile.unrolled_bits)
    return launch(
        kernel, [x], [out], name="product", programs=programs, warps=tile.warps, target=target
    )[0]


def _kernel(
    x_ref: Any, out_ref: Any, *, qubit: QubitMapping, size: int, fill: float, tile: ProductTile
) -> None:
    num_rows, parts = out_ref.shape[0], out_ref.shape[1] // size
    tile_bits = tile.lane_bits + tile.unrolled_bits
    outer_bits = size.bit_length() - 1 - tile_bits
    program = pl.program_id(0)
    rows = (program >> outer_bits) * tile.rows + positions(tile.rows, 0)
    in_batch = below(rows, num_rows, tile.rows)
    first = (program & ((1 << outer_bits) - 1)) << tile_bits

    def factors(bit: Any) -> tuple[Pair, Pair]:
        zero, one, valid = qubit(lambda column: load(x_ref, rows, column, in_batch), bit)
        # NaN and 0 both absorb a product, so one bad qubit fills the row.
        return jax.tree.map(lambda u: jnp.where(valid, u.astype(out_ref.dtype), fill), (zero, one))

    # The few sines and cosines are all here: the amplitudes below cost multiplications alone.
    index = first + positions(1 << tile.lane_bits, 1)

    def include(step: jax.Array, run: Pair) -> Pair:
        bit = jnp.where(step < tile.lane_bits, step, step + tile.unrolled_bits)
        zero, one = factors(bit)
        return run.times(select((index >> bit) & 1 == 1, one, zero))

    unrolled = [factors(tile.lane_bits + k) for k in range(tile.unrolled_bits)]
    ones = jnp.ones((tile.rows, 1 << tile.lane_bits), out_ref.dtype)
    is_real = all(u.im is None for u in factors(0))
    run = Pair(ones, None if is_real else jnp.zeros_like(ones))
    run = jax.lax.fori_loop(jnp.int32(0), jnp.int32(tile.lane_bits + outer_bits), include, run)

    columns = parts * first + positions(parts << tile.lane_bits, 1)

    def write(run: Pair, bits_left: int, offset: int) -> None:
        if bits_left:
            for value, factor in enumerate(unrolled[bits_left - 1]):
                write(run.times(factor), bits_left - 1, offset + (value << (bits_left - 1)))
            return
        # `re - re` is 0, or NaN in an invalid row.
        im = run.re - run.re if run.im is None else run.im
        values = run.re if parts == 1 else interleave(run.re, im)
        store(out_ref, rows, columns + offset * (parts << tile.lane_bits), values, in_batch)

    write(run, tile.unrolled_bits, 0)
