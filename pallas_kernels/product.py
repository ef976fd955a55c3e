"""Product states: the tensor product of one 2-vector a qubit."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from .launch import below, launch, load, positions, store, zeros_laid_out_for
from .pairs import Pair, deinterleave, interleave, select
from .tiles import ProductTile, Target

Qubit = tuple[Pair, Pair]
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
    programs = pl.cdiv(rows, tile.rows) * (size >> tile.bits)
    return launch(
        kernel, [x], [out], name="product", programs=programs, warps=tile.warps, target=target
    )[0]


def _place(size: int, tile: ProductTile) -> tuple[jax.Array, jax.Array]:
    """This program's rows, and its chunk of them."""
    outer_bits = size.bit_length() - 1 - tile.bits
    program = pl.program_id(0)
    rows = (program >> outer_bits) * tile.rows + positions(tile.rows, 0)
    return rows, program & ((1 << outer_bits) - 1)


def _table(qubits: Sequence[Qubit]) -> list[Pair]:
    """The amplitudes of one or more qubits, lowest bit first."""
    table = list(qubits[0])
    for qubit in qubits[1:]:
        table = [entry.times(u) for u in qubit for entry in table]
    return table


def _kernel(
    x_ref: Any, out_ref: Any, *, qubit: QubitMapping, size: int, fill: float, tile: ProductTile
) -> None:
    parts = out_ref.shape[1] // size
    rows, chunk = _place(size, tile)
    in_batch = below(rows, out_ref.shape[0], tile.rows)
    run_bits = tile.thread_bits + tile.lane_bits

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
    # `re - re` is 0, or NaN in an invalid row.
    im = run.re - run.re if is_real else run.imag
    plain = run.re if parts == 1 else interleave(run.re, im)
    if not tile.store_bits:
        store(out_ref, rows, columns, plain, in_batch)
        return
    zeros = zeros_laid_out_for(out_ref, rows, columns)
    plain += zeros
    # i times the run; or, for a real one, a zero that keeps imaginary parts from becoming −0.
    turned = zeros if is_real else interleave(-im, run.re) + zeros
    weights = _table([factors(run_bits + k) for k in range(tile.store_bits)])
    for number, weight in enumerate(weights):
        values = plain * weight.re + (turned if is_real else turned * weight.imag)
        store(out_ref, rows, columns + number * (parts << run_bits), values, in_batch)


def product_gradient(
    factors: jax.Array, cotangent: jax.Array, tile: ProductTile, target: Target
) -> jax.Array:
    """The gradient of Re Σ cotangent·state in the factors, in one pass over the cotangent.

    `factors` is (rows, qubits, 2, parts): each bit's two amplitudes, as one or two real parts.
    """
    rows, size = cotangent.shape
    flat = factors.reshape(rows, -1)
    chunks = size >> tile.bits
    (partial_sums,) = launch(
        functools.partial(_gradient_kernel, size=size, tile=tile),
        [flat, cotangent],
        [jax.ShapeDtypeStruct((rows, chunks * flat.shape[1]), flat.dtype)],
        name="product_gradient",
        programs=pl.cdiv(rows, tile.rows) * chunks,
        warps=tile.warps,
        target=target,
    )
    return partial_sums.reshape(rows, chunks, *factors.shape[1:]).sum(1)


def _gradient_kernel(
    factors_ref: Any, cotangent_ref: Any, out_ref: Any, *, size: int, tile: ProductTile
) -> None:
    qubits, width = size.bit_length() - 1, factors_ref.shape[1]
    parts = cotangent_ref.shape[1] // size
    rows, chunk = _place(size, tile)
    in_batch = below(rows, out_ref.shape[0], tile.rows)
    lanes = 1 << tile.lane_bits
    index = (chunk << tile.bits) + positions(lanes, 1)

    def cotangent(number: int) -> Pair:
        first = parts * ((chunk << tile.bits) + number * lanes)
        values = load(cotangent_ref, rows, first + positions(parts * lanes, 1), in_batch)
        return Pair(values) if parts == 1 else deinterleave(values)

    pulls = [cotangent(number) for number in range(1 << tile.store_bits)]

    def contract(values: Sequence[Pair], table: Sequence[Pair]) -> Pair:
        terms = [value.times(entry) for value, entry in zip(values, table, strict=True)]
        return functools.reduce(Pair.plus, terms)

    def overlaps(values: list[jax.Array]) -> jax.Array:
        """Each lane's share of the sum. Two small tables make it two products an amplitude."""
        count = width // qubits // 2
        pairs = [Pair(*values[k : k + count]) for k in range(0, width, count)]
        each = list(zip(pairs[::2], pairs[1::2], strict=True))
        middle = tile.lane_bits + tile.store_bits // 2
        low, high = _table(each[tile.lane_bits : middle]), _table(each[middle : tile.bits])
        groups = [pulls[k : k + len(low)] for k in range(0, len(pulls), len(low))]
        rest = [
            select((index >> bit) & 1 == 1, one, zero)
            for bit, (zero, one) in enumerate(each)
            if not tile.lane_bits <= bit < tile.bits
        ]
        total = contract([contract(group, low) for group in groups], high)
        return total.times(functools.reduce(Pair.times, rest)).re

    # Each lane differentiates its own copy, so that the lanes are summed just once.
    shape = (tile.rows, lanes)
    copies = [jnp.broadcast_to(load(factors_ref, rows, k, in_batch), shape) for k in range(width)]
    (gradients,) = jax.vjp(overlaps, copies)[1](jnp.ones(shape, out_ref.dtype))
    for k, gradient in enumerate(gradients):
        store(out_ref, rows, chunk * width + k, gradient.sum(), in_batch)
