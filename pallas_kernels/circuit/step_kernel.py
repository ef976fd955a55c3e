"""The kernel that takes a tile of the states through a table of slots, forwards or backwards."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax.pallas_kernels.arithmetic import hadamard
from qdp_jax.pallas_kernels.arithmetic.pairs import Pair
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import both, load, positions, store
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.circuit import steps
from qdp_jax.pallas_kernels.circuit.sheet import HELD_NORM, Sheet, sign_table
from qdp_jax.pallas_kernels.circuit.tiles import Tile, tiles_for

# A launch restores the norm once, and keeps a gradient for each term until it ends.
_MOST_SLOTS = 32


class StepKernel:
    """Runs steps on states of this size and type.

    `quarters` are a quarter of each angle in signed turns: the rows' own, and the shared ones,
    which have one row or as many.
    """

    most_slots = _MOST_SLOTS

    def __init__(
        self, qubits: int, dtype: np.dtype, quarters: Sequence[jax.Array], target: Target
    ) -> None:
        self._tiles, self._quarters, self._target = tiles_for(qubits, dtype), quarters, target
        self.bit_orders = [tile.bit_order for tile in self._tiles]

    def visit(
        self, tile: int, table: jax.Array, states: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], jax.Array | None]:
        """Applies the table to the states, or undoes it on states and their cotangents.

        With cotangents it also returns the gradient in each term's phase, (rows, slots × width).
        """
        return _visit(self._tiles[tile], self._target, table, self._quarters, states)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _visit(
    tile: Tile,
    target: Target,
    table: jax.Array,
    quarters: Sequence[jax.Array],
    states: Sequence[jax.Array],
) -> tuple[list[jax.Array], jax.Array | None]:
    rows, real, count = len(states[0]), jnp.finfo(states[0].dtype).dtype, len(states)
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in states]
    if count == 2:
        results.append(jax.ShapeDtypeStruct((rows << tile.outer_bits, table.size // 3), real))
    matrices = [jnp.asarray(_matrix(tile, axis), hadamard.matrix_dtype(real)) for axis in (0, 1)]
    outputs = launch(
        functools.partial(_kernel, tile, count, target.platform == "cuda"),
        [*states, table, *quarters, sign_table(tile, real), *matrices],
        results,
        name="circuit" if count == 1 else "circuit_backward",
        programs=tile.programs(rows),
        warps=tile.warps,
        target=target,
        aliases={k: k for k in range(count)},
    )
    if count == 1:
        return [*outputs], None
    return [*outputs[:2]], outputs[2].reshape(rows, 1 << tile.outer_bits, -1).sum(1)


def _matrix(tile: Tile, axis: int) -> np.ndarray:
    """The transform along one axis. Between them the two carry all of 2^(-bits/2) but a √2."""
    factors = [hadamard.hadamard_signs(1) if each else np.eye(2) for each in tile.transformed(axis)]
    columns, lines = sum(tile.transformed(1)), sum(tile.transformed(0))
    halvings = columns // 2 if axis else (columns + lines) // 2 - columns // 2
    return functools.reduce(np.kron, factors[::-1], np.eye(1)) / 2**halvings


def _butterfly(plane: jax.Array, bit: int) -> jax.Array:
    zero, one = jnp.unstack(plane.reshape(-1, 2, 1 << bit), axis=1)
    return jnp.stack([zero + one, zero - one], 1).reshape(plane.shape)


def _transformed(tile: Tile, matrices: Sequence[jax.Array], plane: jax.Array) -> jax.Array:
    lines, columns = (sum(tile.transformed(axis)) for axis in (0, 1))
    if tile.transforms_in_threads:
        for axis in (0, 1):
            for bit in np.flatnonzero(tile.transformed(axis)):
                plane = _butterfly(plane, int(bit) + (0 if axis else tile.width.bit_length() - 1))
        return plane * 2 ** (-tile.high / 2)
    if (lines + columns) % 2:
        plane *= 0.5**0.5
    if tile.warps == 1 and lines and columns:
        # In one warp, a product's transpose lies in registers as the next one's second operand.
        return hadamard.multiply(matrices[0], hadamard.multiply(matrices[1], plane.T, 0).T, 0)
    if columns:
        plane = hadamard.multiply(matrices[1], plane, 1)
    return hadamard.multiply(matrices[0], plane, 0) if lines else plane


def _if(flag: jax.Array, function: Callable[[Any], Any], operand: Any) -> Any:
    """A loop of one turn or none. Across an `if`, Triton keeps each value in several layouts."""
    return jax.lax.fori_loop(jnp.int32(0), jnp.minimum(flag, 1), lambda _, x: function(x), operand)


def _kernel(tile: Tile, count: int, has_ptx: bool, *refs: Any) -> None:
    inputs, outputs = refs[:count], refs[count + 6 :]
    table, own, shared, sign_ref, *matrix_refs = refs[count : count + 6]
    sheet, width, real = Sheet(tile, inputs[0].shape[0]), table.shape[1] // 3, inputs[0].dtype
    matrices = [ref[...] for ref in matrix_refs]
    values, scales = zip(*(sheet.held(sheet.load(ref)) for ref in inputs), strict=True)

    def phases(slot: jax.Array) -> jax.Array:
        codes = load(table, slot, width + sheet.terms(width))
        columns = steps.columns_of(codes) + 0 * sheet.rows
        is_own = columns < own.shape[1]
        shared_rows = sheet.rows if shared.shape[0] > 1 else 0
        quarters = load(own, sheet.rows, columns, both(sheet.exists, is_own)) + load(
            shared, shared_rows, columns - own.shape[1], both(sheet.exists, ~is_own)
        )
        return steps.turns_of(codes, quarters)

    def store_gradient(slot: jax.Array, gradient: jax.Array, mask: jax.Array | None) -> None:
        store(outputs[2], sheet.block, slot * width + positions(width, 1), gradient, mask)

    def one_slot(slot: jax.Array, values: Sequence[Pair]) -> Sequence[Pair]:
        # These loads come first, so that the transform hides the wait for them.
        flags, turns = load(table, slot, 2 * width), phases(slot)
        masks = load(table, slot, positions(width, 0))

        def transform(values: Sequence[Pair]) -> Sequence[Pair]:
            return jax.tree.map(functools.partial(_transformed, tile, matrices), values)

        def rotate(values: Sequence[Pair]) -> Sequence[Pair]:
            signs = sheet.signs(masks, sign_ref)
            if count == 1:
                return (values[0].times(signs.phasors(turns, has_ptx)),)
            state, cotangent = values
            gradient = signs.collect(state.times(cotangent).imag * (1 / HELD_NORM))
            gradient *= -HELD_NORM * scales[0].second * scales[1].second
            store_gradient(slot, gradient * scales[0].first * scales[1].first, sheet.exists)
            phasor = signs.phasors(turns, has_ptx)
            return state.times(Pair(phasor.re, -phasor.imag)), cotangent.times(phasor)

        if count == 2:
            is_idle = both(sheet.exists, flags & steps.HAS_TERMS == 0)
            zeros = jnp.zeros((tile.height if tile.has_lines else 1, width), real)
            store_gradient(slot, zeros, is_idle)
        values = _if(flags & steps.TRANSFORMS, transform, values)
        return _if(flags & steps.HAS_TERMS, rotate, values)

    values = jax.lax.fori_loop(jnp.int32(0), jnp.int32(table.shape[0]), one_slot, values)
    for ref, value, scale in zip(outputs, values, scales, strict=False):
        sheet.store(ref, sheet.restored(value, scale))
