"""Matrices with an entry for each pair of short rows, which are written in a single pass.

For a set with itself, a program computes one of two tiles that mirror each other and stores both.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from qdp_jax._arithmetic import hadamard
from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import (
    below,
    both,
    load,
    positions,
    store,
    zeros_laid_out_for,
)
from qdp_jax.pallas_kernels.backend.target import Target

_SIDE, _WARPS = 64, 4
# The most qubits in a step of the loop. With one, a warp waits for each qubit's loads.
_GROUP = 4
# The most bytes of a row that one dot takes.
_DEPTH_BYTES = 256
# Brings the values of unit rows to the top of float16's range.
_SCALE = 2.0**13

Finish = Callable[[jax.Array], jax.Array]


def folded_distances(
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    start: float,
    finish: Finish,
    a: jax.Array,
    b: jax.Array | None,
    target: Target,
) -> jax.Array:
    """Folds each qubit's squared distance, between (rows, qubits, axes) vectors, into a total."""
    _, qubits, axes = a.shape
    steps = pl.cdiv(qubits, _GROUP)
    size = pl.cdiv(qubits, steps)

    def by_tiles(vectors: jax.Array) -> jax.Array:
        """A line for each tile and coordinate. The qubits of padding are at a distance of 0."""
        padded = jnp.pad(vectors, ((0, -len(vectors) % _SIDE), (0, steps * size - qubits), (0, 0)))
        return padded.reshape(-1, _SIDE, steps * size * axes).swapaxes(1, 2).reshape(-1, _SIDE)

    def entries(refs: Any, tiles: Any, zeros: jax.Array) -> jax.Array:
        def include(step: jax.Array, total: jax.Array) -> jax.Array:
            starts = [(tile * steps + step) * (size * axes) for tile in tiles]

            def square(line: int) -> jax.Array:
                u, v = (load(refs[k], starts[k] + line, positions(_SIDE, k)) for k in range(2))
                return (u - v) * (u - v)

            for qubit in range(size):
                first, *others = (square(qubit * axes + axis) for axis in range(axes))
                total = combine(total, sum(others, first))
            return total

        return finish(jax.lax.fori_loop(jnp.int32(0), jnp.int32(steps), include, zeros + start))

    sets = [a] if b is None else [a, b]
    operands = [*map(by_tiles, sets)]
    return _matrix("distances", entries, operands, (len(a), len(sets[-1])), target)


def unit_products(finish: Finish, a: jax.Array, b: jax.Array | None, target: Target) -> jax.Array:
    """The dot products of real rows, whose values must be under 4."""
    width = a.shape[1]
    depth = min(max(1 << ceil_log2(width), hadamard.MIN_SIDE), _DEPTH_BYTES // a.dtype.itemsize)

    def entries(refs: Any, tiles: Any, zeros: jax.Array) -> jax.Array:
        def read(side: int, step: jax.Array) -> jax.Array:
            rows = tiles[side] * _SIDE + positions(_SIDE, 0)
            columns = step * depth + positions(depth, 1)
            mask = both(below(rows, refs[side].shape[0], _SIDE), below(columns, width, depth))
            return load(refs[side], rows, columns, mask) * _SCALE

        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            halves = hadamard.halves(read(0, step)), hadamard.halves(read(1, step).T)
            return total + hadamard.split_product(*halves)

        steps = jnp.int32(pl.cdiv(width, depth))
        total = jax.lax.fori_loop(jnp.int32(0), steps, add, jnp.zeros_like(zeros))
        return finish(total * _SCALE**-2)

    sets = [a] if b is None else [a, b]
    return _matrix("unit_products", entries, sets, (len(a), len(sets[-1])), target)


def _matrix(
    name: str,
    entries: Callable[..., jax.Array],
    operands: list[jax.Array],
    shape: tuple[int, int],
    target: Target,
) -> jax.Array:
    """`entries` makes a tile from each side's ref, each side's tile number, and a tile of zeros."""
    is_symmetric = len(operands) == 1
    down, across = (pl.cdiv(size, _SIDE) for size in shape)

    def kernel(*refs: Any) -> None:
        program, count = pl.program_id(0), jnp.int32(across)
        i, j = jax.lax.div(program, count), jax.lax.rem(program, count)
        if is_symmetric:
            # The tiles up to half way round from the diagonal hold each pair once.
            i = jax.lax.rem(i + j, count)

        def place(i: jax.Array, j: jax.Array) -> tuple[jax.Array, jax.Array]:
            return i * _SIDE + positions(_SIDE, 0), j * _SIDE + positions(_SIDE, 1)

        def write(rows: jax.Array, columns: jax.Array, values: jax.Array) -> None:
            mask = both(below(rows, shape[0], _SIDE), below(columns, shape[1], _SIDE))
            store(refs[-1], rows, columns, values, mask)

        rows, columns = place(i, j)
        zeros = zeros_laid_out_for(refs[-1], rows, columns)
        tile = entries((refs[0], refs[-2]), (i, j), zeros)
        if not is_symmetric:
            return write(rows, columns, tile)
        # A tile on the diagonal is its own mirror, whichever way its entries were rounded.
        write(rows, columns, jnp.where((i == j) & (rows < columns), tile.T, tile))
        pl.when(i != j)(lambda: write(*place(j, i), tile.T))

    return launch(
        kernel,
        operands,
        [jax.ShapeDtypeStruct(shape, operands[0].dtype)],
        name=name,
        programs=down * (down + 1) // 2 if is_symmetric else down * across,
        warps=_WARPS,
        target=target,
    )[0]
