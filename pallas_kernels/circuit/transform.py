"""The normalised Hadamard transform of a tile's bits, inside a kernel.

Two dots with 16 × 16 matrices take eight bits, among them all that tell a warp's threads apart. The
first one's result lies in registers as the second wants its operand. Dots this small are ordinary
instructions, which overlap with the arithmetic around them, where Hopper would wait for each larger
one. A thread transforms the other bits by itself, once those of the warps have traded places with
two of its own.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._arithmetic import hadamard
from qdp_jax._arithmetic.pairs import Pair
from qdp_jax.pallas_kernels.circuit.index_bits import joined_at, rearranged, split_at
from qdp_jax.pallas_kernels.circuit.tiles import Tile


class _Dot(NamedTuple):
    """A dot transforms four `bits`. Threads then transform the `butterfly_bits` by themselves."""

    matrix: jax.Array
    bits: list[int]
    column_bits: list[int]
    butterfly_bits: list[int]


def matrices_for(tile: Tile, real: Any) -> list[jax.Array]:
    """The two dots' matrices. Between them they carry all of 2^(-bits/2) but a √2."""
    done = set(tile.transformed_bits)

    def matrix(bits: Sequence[int], halvings: int, columns: Sequence[int]) -> jax.Array:
        factors = [hadamard.hadamard_signs(1) if bit in done else np.eye(2) for bit in bits]
        signs = functools.reduce(np.kron, factors[::-1])
        signs = signs[:, rearranged(np.arange(len(signs)), bits, columns)]
        return jnp.asarray(signs / 2**halvings, hadamard.matrix_dtype(real))

    if tile.has_state_per_line:
        return [matrix(tile.sheet_bits, len(done) // 2, tile.sheet_bits)] * 2
    first, second = tile.dot_bits
    # The values must not grow before they are split for the second dot.
    early = min((len(done - {*second, *tile.warp_bits}) + 1) // 2, len(done) // 2)
    return [
        matrix(first, early, _as_operand(first, real)),
        matrix(second, len(done) // 2 - early, _as_operand(second, real)),
    ]


def transformed(tile: Tile, matrices: Sequence[jax.Array], values: Pair) -> Pair:
    """The transform, with each pair of `tile.swaps` in each other's places."""
    done, home = tile.transformed_bits, tile.sheet_bits
    if tile.transforms_in_threads:
        for bit in done:
            values = jax.tree.map(functools.partial(_butterfly, home.index(bit)), values)
        return values.scaled(2 ** (-len(done) / 2))
    if len(done) % 2:
        values = values.scaled(0.5**0.5)
    if tile.has_state_per_line:
        return jax.tree.map(lambda plane: hadamard.multiply(matrices[0], plane, 1), values)

    first, second = tile.dot_bits
    in_threads = [bit for bit in home if bit not in (*first, *second, *tile.warp_bits)]
    first_dot = _Dot(
        matrix=matrices[0],
        bits=first,
        column_bits=[*second[:3], *tile.warp_bits, second[3], *in_threads],
        butterfly_bits=in_threads,
    )
    second_dot = _Dot(
        matrix=matrices[1],
        bits=second,
        column_bits=tile.swapped([*first[:3], *tile.warp_bits, first[3], *in_threads]),
        butterfly_bits=tile.warp_bits,
    )
    planes, order = [values.re, values.imag], home
    for dot in first_dot, second_dot:
        wanted = dot.column_bits + _as_operand(dot.bits, values.re.dtype)
        # With both planes split first, they pass through shared memory together.
        parts = [hadamard.halves(rearranged(x, order, wanted).reshape(16, -1)) for x in planes]
        planes = [hadamard.split_product([dot.matrix], x) for x in parts]
        order = dot.column_bits + dot.bits
        for bit in set(dot.butterfly_bits) & set(done):
            planes = [_butterfly(order.index(bit), x) for x in planes]
    return Pair(
        *(rearranged(x, order, tile.swapped(home)).reshape(values.re.shape) for x in planes)
    )


def swapped_back(tile: Tile, values: Pair) -> Pair:
    def plane(x: jax.Array) -> jax.Array:
        return rearranged(x, tile.swapped(tile.sheet_bits), tile.sheet_bits).reshape(x.shape)

    return jax.tree.map(plane, values)


def _as_operand(bits: Sequence[int], real: Any) -> list[int]:
    """A thread holds neighbouring columns of a result, but every fourth of a float64 operand."""
    return [*bits[1:3], bits[0], bits[3]] if real == np.float64 else list(bits)


def _butterfly(bit: int, plane: jax.Array) -> jax.Array:
    zero, one = split_at(bit, plane)
    # Triton gives a dot's operand another layout if it sees a join before it. This sum hides it.
    return joined_at(zero + one, zero - one).reshape(*plane.shape, 1).sum(-1)
