"""The gradient of a product state in its factors, in one pass over the cotangent."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from .launch import launch, load, positions, store
from .pairs import Pair, deinterleave, select
from .product import table
from .tiles import ProductGradientTile, Target


def product_gradient(
    factors: jax.Array,
    weights: jax.Array,
    cotangent: jax.Array,
    tile: ProductGradientTile,
    target: Target,
) -> tuple[jax.Array, jax.Array]:
    """The gradients of Re Σ cotangent·state, where the state is `weights` ⊗ the `factors`.

    `factors`, (rows, tile.bits, 2, parts), holds the low bits' amplitudes, and `weights`, (rows,
    chunks, parts), the state of the other bits. Values are one real part or two.
    """
    rows, chunks, parts = weights.shape
    flat = [x.reshape(rows, -1) for x in (factors, weights)]
    groups = max(chunks // tile.chunks, 1)
    shapes = (rows * groups, flat[0].shape[1]), flat[1].shape
    partial_sums, by_weight = launch(
        functools.partial(_kernel, parts=parts, groups=groups, tile=tile),
        [*flat, cotangent],
        [jax.ShapeDtypeStruct(shape, factors.dtype) for shape in shapes],
        name="product_gradient",
        programs=rows * groups,
        warps=1,
        target=target,
    )
    by_factor = partial_sums.reshape(rows, groups, *factors.shape[1:]).sum(1)
    return by_factor, by_weight.reshape(weights.shape)


def _contract(values: Sequence[Pair], entries: Sequence[Pair]) -> Pair:
    terms = [value.times(entry) for value, entry in zip(values, entries, strict=True)]
    return functools.reduce(Pair.plus, terms)


def _kernel(*refs: Any, parts: int, groups: int, tile: ProductGradientTile) -> None:
    factors_ref, weights_ref, cotangent_ref, by_factor_ref, by_weight_ref = refs
    program, chunks, lanes = pl.program_id(0), weights_ref.shape[1] // parts, 1 << tile.lane_bits
    row = program >> (groups.bit_length() - 1)
    given_parts = cotangent_ref.shape[1] // chunks >> tile.bits

    def overlaps(values: list[jax.Array], pulls: list[Pair]) -> Pair:
        """Each lane's share of Σ pulls·state. Two small tables make it one product an amplitude."""
        pairs = [Pair(*values[k : k + parts]) for k in range(0, len(values), parts)]
        qubits = list(zip(pairs[::2], pairs[1::2], strict=True))
        middle = tile.lane_bits + tile.load_bits // 2
        low, high = table(qubits[tile.lane_bits : middle]), table(qubits[middle:])
        sums = [_contract(pulls[k : k + len(low)], low) for k in range(0, len(pulls), len(low))]
        own = [
            select((positions(lanes, 1) >> bit) & 1 == 1, one, zero)
            for bit, (zero, one) in enumerate(qubits[: tile.lane_bits])
        ]
        return _contract(sums, high).times(functools.reduce(Pair.times, own))

    def read(chunk: jax.Array, number: int) -> Pair:
        first = given_parts * ((chunk << tile.bits) + number * lanes)
        values = load(cotangent_ref, row, first + positions(given_parts * lanes, 1))
        pull = Pair(values) if given_parts == 1 else deinterleave(values)
        return Pair(pull.re) if parts == 1 else pull

    factors = [load(factors_ref, row, k) for k in range(factors_ref.shape[1])]

    def add_chunk(step: jax.Array, totals: list[Pair]) -> list[Pair]:
        """Gives a chunk's weight its gradient, and adds the chunk to the weighted sum of all."""
        chunk = (program & (groups - 1)) * (chunks // groups) + step
        pulls = [read(chunk, number) for number in range(len(totals))]
        overlap = overlaps(factors, pulls)
        for part, value in enumerate([overlap.re, -overlap.imag][:parts]):
            store(by_weight_ref, row, parts * chunk + part, value.sum())
        weight = Pair(*(load(weights_ref, row, parts * chunk + part) for part in range(parts)))
        return [total.plus(pull.times(weight)) for total, pull in zip(totals, pulls, strict=True)]

    zeros = jnp.zeros((1, lanes), by_factor_ref.dtype)
    totals = [Pair(*[zeros] * parts)] * (1 << tile.load_bits)
    totals = jax.lax.fori_loop(jnp.int32(0), jnp.int32(chunks // groups), add_chunk, totals)
    # Each lane differentiates its own copy, so that the lanes are summed just once.
    copies = [jnp.broadcast_to(factor, zeros.shape) for factor in factors]
    _, pull_back = jax.vjp(lambda values: overlaps(values, totals).re, copies)
    for k, gradient in enumerate(pull_back(jnp.ones_like(zeros))[0]):
        store(by_factor_ref, program, k, gradient.sum())
