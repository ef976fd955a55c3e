"""The gradient of a product state in its factors, in one pass over the cotangent."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from qdp_jax._arithmetic.pairs import Pair, deinterleave, select
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import load, positions, store
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.product.states import Qubit, table
from qdp_jax.pallas_kernels.product.tiles import ProductGradientTile, product_gradient_tile


def product_gradient(factors: jax.Array, cotangent: jax.Array, target: Target) -> jax.Array:
    """The gradient of Re Σ cotangent·state in `factors`, (rows, qubits, 2, one part or two)."""
    rows, qubits, _, parts = factors.shape
    tile = product_gradient_tile(is_real=parts == 1)
    groups = max((1 << qubits - tile.bits) // tile.chunks, 1)
    (partial_sums,) = launch(
        functools.partial(_kernel, parts=parts, groups=groups, tile=tile),
        [factors.reshape(rows, -1), cotangent],
        [jax.ShapeDtypeStruct((rows * groups, qubits * 2 * parts), factors.dtype)],
        name="product_gradient",
        programs=rows * groups,
        warps=1,
        target=target,
    )
    return partial_sums.reshape(rows, groups, qubits, 2, parts).sum(1)


def _kernel(
    factors_ref: Any,
    cotangent_ref: Any,
    out_ref: Any,
    *,
    parts: int,
    groups: int,
    tile: ProductGradientTile,
) -> None:
    """A chunk of the state is the low bits' state, times a weight that the high bits give it.

    The low bits' gradient needs only the weighted sum of the cotangent's chunks, and the high
    bits' only each chunk's overlap. Lane k keeps the weight and the overlap of the k-th chunk.
    """
    program, qubits = pl.program_id(0), factors_ref.shape[1] // (2 * parts)
    row, steps = program >> (groups.bit_length() - 1), (1 << qubits - tile.bits) // groups
    first, lanes = (program & (groups - 1)) * steps, 1 << tile.lane_bits
    lane, given_parts = positions(lanes, 1), cotangent_ref.shape[1] >> qubits
    zeros = jnp.zeros((1, lanes), out_ref.dtype)

    def factors(**hints: Any) -> list[Qubit]:
        values = [load(factors_ref, row, k, **hints) for k in range(factors_ref.shape[1])]
        pairs = [Pair(*values[k : k + parts]) for k in range(0, len(values), parts)]
        return list(zip(pairs[::2], pairs[1::2], strict=True))

    def read(chunk: jax.Array, number: int) -> Pair:
        start = given_parts * ((chunk << tile.bits) + number * lanes)
        values = load(cotangent_ref, row, start + positions(given_parts * lanes, 1))
        pull = Pair(values) if given_parts == 1 else deinterleave(values)
        return Pair(pull.re) if parts == 1 else pull

    def overlap(bits: list[Qubit], pulls: list[Pair]) -> Pair:
        """Each lane's share of Σ pulls·state. Two small tables make it one product an amplitude."""
        middle = tile.lane_bits + tile.load_bits // 2
        low, high = table(bits[tile.lane_bits : middle]), table(bits[middle : tile.bits])
        sums = [_contract(pulls[k : k + len(low)], low) for k in range(0, len(pulls), len(low))]
        return _contract(sums, high).times(_amplitudes(bits[: tile.lane_bits], lane))

    def weights(bits: list[Qubit]) -> Pair:
        return (
            _amplitudes(bits[tile.bits :], first + lane) if qubits > tile.bits else Pair(zeros + 1)
        )

    bits = factors()
    by_chunk = weights(bits)

    def add_chunk(step: jax.Array, sums: tuple[list[Pair], Pair]) -> tuple[list[Pair], Pair]:
        totals, overlaps = sums
        pulls = [read(first + step, number) for number in range(len(totals))]
        weight = jax.tree.map(lambda part: jnp.where(lane == step, part, 0).sum(), by_chunk)
        return (
            [total.plus(pull.times(weight)) for total, pull in zip(totals, pulls, strict=True)],
            select(lane == step, jax.tree.map(jnp.sum, overlap(bits, pulls)), overlaps),
        )

    nothing = Pair(*[zeros] * parts)
    totals, overlaps = jax.lax.fori_loop(
        jnp.int32(0), jnp.int32(steps), add_chunk, ([nothing] * (1 << tile.load_bits), nothing)
    )
    # Each lane differentiates its own copy, so that the lanes are summed just once. The hint makes
    # these loads new ones, or every factor would take a register all through the loop.
    copies = jax.tree.map(
        lambda part: jnp.broadcast_to(part, zeros.shape), factors(eviction_policy="evict_first")
    )
    _, pull_back = jax.vjp(
        lambda bits: overlap(bits, totals).re + overlaps.times(weights(bits)).re, copies
    )
    for k, gradient in enumerate(jax.tree.leaves(pull_back(zeros + 1))):
        store(out_ref, program, k, gradient.sum(), eviction_policy="evict_last")


def _amplitudes(bits: Sequence[Qubit], index: jax.Array) -> Pair:
    chosen = [select((index >> k) & 1 == 1, one, zero) for k, (zero, one) in enumerate(bits)]
    return functools.reduce(Pair.times, chosen)


def _contract(values: Sequence[Pair], entries: Sequence[Pair]) -> Pair:
    terms = [value.times(entry) for value, entry in zip(values, entries, strict=True)]
    return functools.reduce(Pair.plus, terms)
