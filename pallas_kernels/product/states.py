"""Product states: the tensor product of one 2-vector a qubit."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from qdp_jax._arithmetic.pairs import Pair, interleave, select
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import below, load, positions, store, zeros_laid_out_for
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.product.read_ahead import read_ahead
from qdp_jax.pallas_kernels.product.tiles import ProductTile, product_tile

Qubit = tuple[Pair, Pair]
# Given a reader of the row's real values and a bit of the index: that qubit's two amplitudes,
# and whether they are valid.
QubitMapping = Callable[[Callable[[Any], jax.Array], Any], tuple[Pair, Pair, jax.Array]]


def product_states(
    x: jax.Array,
    qubit: QubitMapping,
    out: jax.ShapeDtypeStruct,
    fill: float,
    is_costly: bool,
    target: Target,
) -> jax.Array:
    """Encodes the rows of `x`. A row with an invalid qubit becomes `fill`, which is NaN or 0.

    A mapping `is_costly` if it does real work, such as sines and cosines.
    """
    rows, size = out.shape
    tile = product_tile(size.bit_length() - 1, out.dtype, is_costly, target)
    kernel = functools.partial(_kernel, qubit=qubit, size=size, fill=fill, tile=tile)
    programs = pl.cdiv(rows, tile.rows) * (size >> tile.bits)
    return launch(
        kernel, [x], [out], name="product", programs=programs, warps=tile.warps, target=target
    )[0]


def table(qubits: Sequence[Qubit]) -> list[Pair]:
    """The amplitudes of one or more qubits, lowest bit first."""
    entries = list(qubits[0])
    for qubit in qubits[1:]:
        entries = [entry.times(u) for u in qubit for entry in entries]
    return entries


def _kernel(
    x_ref: Any, out_ref: Any, *, qubit: QubitMapping, size: int, fill: float, tile: ProductTile
) -> None:
    parts = out_ref.shape[1] // size
    outer_bits = size.bit_length() - 1 - tile.bits
    program = pl.program_id(0)
    first_row = (program >> outer_bits) * tile.rows
    rows = first_row + positions(tile.rows, 0)
    chunk = program & ((1 << outer_bits) - 1)
    in_batch = below(rows, out_ref.shape[0], tile.rows)
    run_bits = tile.thread_bits + tile.lane_bits
    policy = None if tile.bursts is None else "evict_first"
    if tile.bursts is not None:
        read_ahead(x_ref, out_ref, first_row, chunk == 0, tile.rows, tile.bursts)

    def factors(bit: Any) -> Qubit:
        zero, one, valid = qubit(lambda column: load(x_ref, rows, column, in_batch), bit)
        # NaN and 0 both absorb a product, so one bad qubit fills the row.
        return jax.tree.map(lambda u: jnp.where(valid, u.astype(out_ref.dtype), fill), (zero, one))

    # Every thread evaluates every qubit once; each amplitude then costs about one multiplication.
    index = (chunk << tile.bits) + (positions(1 << tile.lane_bits, 1) << tile.thread_bits)

    def include(step: jax.Array, run: Pair) -> Pair:
        bit = jnp.where(step < run_bits, step, step + tile.store_bits)
        zero, one = factors(bit)
        return run.times(select((index >> bit) & 1 == 1, one, zero))

    # Spread like a store of every 2**thread_bits-th amplitude, so that no thread repeats another.
    ones = zeros_laid_out_for(out_ref, rows, 2 * index) + 1
    is_real = all(u.im is None for u in factors(0))
    run = Pair(ones, None if is_real else jnp.zeros_like(ones))
    stop = size.bit_length() - 1 - tile.store_bits
    if tile.thread_bits < stop:
        run = jax.lax.fori_loop(jnp.int32(tile.thread_bits), jnp.int32(stop), include, run)
    for bit in reversed(range(tile.thread_bits)):
        run = jax.tree.map(interleave, *(run.times(u) for u in factors(bit)))

    columns = parts * (chunk << tile.bits) + positions(parts << run_bits, 1)
    # 0, or NaN in an invalid row. `re - re` could be fused with a product, and leave its rounding.
    im = jnp.abs(run.re) * 0 if is_real else run.imag
    plain = run.re if parts == 1 else interleave(run.re, im)
    if not tile.store_bits:
        store(out_ref, rows, columns, plain, in_batch, eviction_policy=policy)
        return
    zeros = zeros_laid_out_for(out_ref, rows, columns)
    plain += zeros
    # i times the run; or, for a real one, a zero that keeps imaginary parts from becoming −0.
    turned = zeros if is_real else interleave(-im, run.re) + zeros
    weights = table([factors(run_bits + k) for k in range(tile.store_bits)])
    for number, weight in enumerate(weights):
        values = plain * weight.re + (turned if is_real else turned * weight.imag)
        store(
            out_ref,
            rows,
            columns + number * (parts << run_bits),
            values,
            in_batch,
            eviction_policy=policy,
        )
