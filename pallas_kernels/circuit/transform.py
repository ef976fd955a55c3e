"""The normalised Hadamard transform of a tile's bits, inside a kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax.pallas_kernels.arithmetic import hadamard
from qdp_jax.pallas_kernels.arithmetic.bits import ceil_log2
from qdp_jax.pallas_kernels.arithmetic.pairs import Pair
from qdp_jax.pallas_kernels.circuit.tiles import Tile


def matrices_for(tile: Tile, real: Any) -> list[jax.Array]:
    """The transform along each axis. Between them the two carry all of 2^(-bits/2) but a √2."""
    lines, columns = (sum(tile.transformed(axis)) for axis in (0, 1))
    matrices = []
    for axis, halvings in enumerate([(lines + columns) // 2 - columns // 2, columns // 2]):
        factors = [hadamard.hadamard_signs(1) if x else np.eye(2) for x in tile.transformed(axis)]
        matrix: Any = np.eye(1)
        for factor in factors:
            matrix = np.kron(factor, matrix)
        matrices.append(jnp.asarray(matrix / 2**halvings, hadamard.matrix_dtype(real)))
    return matrices


def transformed(tile: Tile, matrices: Sequence[jax.Array], values: Pair) -> Pair:
    if tile.transforms_in_threads:
        for axis, lowest in enumerate([ceil_log2(tile.width), 0]):
            for bit in np.flatnonzero(tile.transformed(axis)):
                values = jax.tree.map(functools.partial(_butterfly, lowest + int(bit)), values)
        return values.scaled(2 ** (-tile.high / 2))
    lines, columns = (sum(tile.transformed(axis)) for axis in (0, 1))
    if (lines + columns) % 2:
        values = values.scaled(0.5**0.5)
    if tile.warps == 1 and lines and columns:
        # In one warp, a product's transpose lies in registers as the next one's second operand.
        for matrix in matrices[::-1]:
            values = Pair(
                *(hadamard.multiply(matrix, plane.T, 0) for plane in (values.re, values.imag))
            )
        return values
    for axis in [1] * bool(columns) + [0] * bool(lines):
        values = jax.tree.map(
            functools.partial(hadamard.multiply, matrices[axis], axis=axis), values
        )
    return values


def _butterfly(bit: int, plane: jax.Array) -> jax.Array:
    # JAX's lowering splits and joins only the last axis.
    zero, one = jnp.unstack(plane.reshape(-1, 2, 1 << bit).mT, axis=-1)
    return jnp.stack([zero + one, zero - one], -1).mT.reshape(plane.shape)
