"""The kernel that takes a tile of the states through a table of slots, forwards or backwards."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax.pallas_kernels.arithmetic.pairs import Pair
from qdp_jax.pallas_kernels.arithmetic.scaling import scale_for
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import both, load, positions, store
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.circuit import steps
from qdp_jax.pallas_kernels.circuit.sheet import MAX_PRODUCT, Sheet, inverse, sign_table
from qdp_jax.pallas_kernels.circuit.tiles import Tile, tiles_for
from qdp_jax.pallas_kernels.circuit.transform import matrices_for, transformed

# A launch restores the norm once, and keeps a gradient for each term until it ends.
_MOST_SLOTS = 32
# Too few programs fit a multiprocessor for some to compute while others load. Reading four times
# this far ahead, an H100 evicts values before they are used.
_AHEAD_BYTES = 4 << 20


class StepKernel:
    """Runs steps on states of this size and type.

    `quarters` are a quarter of each angle in signed turns, and `valid` are flags: the rows' own,
    and the shared ones, which have one row or as many. A row without both flags becomes `fill`.
    """

    most_slots = _MOST_SLOTS

    def __init__(
        self,
        qubits: int,
        dtype: np.dtype,
        quarters: Sequence[jax.Array],
        valid: Sequence[jax.Array],
        fill: float,
        target: Target,
    ) -> None:
        self._tiles, self._operands = tiles_for(qubits, dtype, target.is_large), [*quarters, *valid]
        self._options = _Options(target, bool(np.isnan(fill)))
        # With 64 terms, complex128's smaller tiles spill registers and run four times as long.
        most_terms = 32 if dtype == np.complex128 and self._tiles[0].warps < 4 else 64
        self.tiles = [
            steps.TileBits(tile.bit_order, tile.transformed_mask, most_terms)
            for tile in self._tiles
        ]

    def visit(
        self, tile: int, table: jax.Array, states: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], jax.Array | None]:
        """Applies the table to the states, or undoes it on states and their cotangents.

        With cotangents it also returns each tile's share of the gradient in each term's phase,
        (rows, tiles, slots × width).
        """
        # Each pass starts at the end where the last one stopped, which is still in the L2 cache.
        options = self._options._replace(direction=-1 if tile % 2 else 1)
        return _visit(self._tiles[tile], options, table, self._operands, states)


class _Options(NamedTuple):
    target: Target
    fills_with_nan: bool
    direction: int = 1


@functools.partial(jax.jit, static_argnums=(0, 1))
def _visit(
    tile: Tile,
    options: _Options,
    table: jax.Array,
    operands: Sequence[jax.Array],
    states: Sequence[jax.Array],
) -> tuple[list[jax.Array], jax.Array | None]:
    rows, real, count = len(states[0]), np.finfo(states[0].dtype).dtype, len(states)
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in states]
    if count == 2:
        results.append(jax.ShapeDtypeStruct((rows << tile.outer_bits, table.size // 3), real))
    outputs = launch(
        functools.partial(_kernel, tile, count, options),
        [*states, table, *operands, sign_table(tile, real), *matrices_for(tile, real)],
        results,
        name="circuit" if count == 1 else "circuit_backward",
        programs=tile.programs(rows),
        warps=tile.warps,
        target=options.target,
        aliases={k: k for k in range(count)},
    )
    if count == 1:
        return [*outputs], None
    return [*outputs[:2]], outputs[2].reshape(rows, 1 << tile.outer_bits, -1)


def _if(flag: jax.Array, function: Callable[[Any], Any], operand: Any) -> Any:
    """A loop of one turn or none. Across an `if`, Triton keeps each value in several layouts."""
    return jax.lax.fori_loop(jnp.int32(0), jnp.minimum(flag, 1), lambda _, x: function(x), operand)


def _kernel(tile: Tile, count: int, options: _Options, *refs: Any) -> None:
    inputs, outputs = refs[:count], refs[count + 8 :]
    table, own, shared, *flag_refs, sign_ref, left, right = refs[count : count + 8]
    (rows, _), width, real = inputs[0].shape, table.shape[1] // 3, inputs[0].dtype
    sheet = Sheet(tile, rows, options.direction)
    matrices, has_ptx = [left[...], right[...]], options.target.platform == "cuda"

    def of_row(ref: Any, columns: Any, mask: jax.Array | None = None) -> jax.Array:
        if ref.shape[0] == 1:
            return load(ref, 0, columns, mask)
        return load(ref, sheet.rows, columns, both(sheet.exists, mask))

    is_valid = (of_row(flag_refs[0], 0) != 0) & (of_row(flag_refs[1], 0) != 0)
    is_given = load(table, 0, 2 * width) & steps.STARTS_UNIFORM == 0
    start = [sheet.load(ref, wanted=is_valid & is_given) for ref in inputs]
    ahead = _AHEAD_BYTES // (2 * count * real.itemsize * tile.height * tile.width)
    if options.target.can_prefetch and tile.outer_bits and 0 < 4 * ahead < tile.programs(rows):
        for ref in inputs:
            sheet.read_ahead(ref, ahead, is_given)
    if count == 1:
        uniform = jnp.where(is_valid & ~is_given, real.type(2 ** (-tile.qubits / 2)), real.type(0))
        start = [Pair(start[0].re + uniform, start[0].im)]
    values, scales = zip(*map(sheet.held, start), strict=True)
    if count == 2:
        # No product of a state and its cotangent is larger than that of their norms.
        gain = MAX_PRODUCT * scale_for(jnp.sqrt(scales[0].squares * scales[1].squares))

    def phases(slot: jax.Array) -> jax.Array:
        codes = load(table, slot, width + sheet.terms(width))
        columns = steps.columns_of(codes) + 0 * sheet.rows
        is_own = columns < own.shape[1]
        quarters = of_row(own, columns, is_own) + of_row(shared, columns - own.shape[1], ~is_own)
        return steps.turns_of(codes, quarters)

    def store_gradient(slot: jax.Array, gradient: jax.Array, mask: jax.Array | None) -> None:
        store(outputs[2], sheet.block, slot * width + positions(width, 1), gradient, mask)

    def one_slot(slot: jax.Array, values: Sequence[Pair]) -> Sequence[Pair]:
        # These loads come first, so that the transform hides the wait for them.
        flags, turns = load(table, slot, 2 * width), phases(slot)
        masks = load(table, slot, positions(width, 0))

        def transform(carry: Any) -> Any:
            # The flags' top bits are zero. Unless the turns seem to change in this loop, Triton
            # moves each of their loads through shared memory at once, and so waits for it.
            return tuple(transformed(tile, matrices, x) for x in carry[0]), carry[1] + (flags >> 30)

        def rotate(values: Sequence[Pair]) -> Sequence[Pair]:
            signs = sheet.signs(masks, sign_ref)
            if count == 1:
                return (values[0].times(signs.phasors(turns, has_ptx)),)
            state, cotangent = values
            gradient = signs.collect(state.times(cotangent).imag * gain) * -inverse(gain)
            store_gradient(slot, gradient * scales[0].inverse * scales[1].inverse, sheet.exists)
            phasor = signs.phasors(turns, has_ptx)
            return state.times(Pair(phasor.re, -phasor.imag)), cotangent.times(phasor)

        if count == 2:
            is_idle = both(sheet.exists, flags & steps.HAS_TERMS == 0)
            zeros = jnp.zeros((tile.height if tile.has_lines else 1, width), real)
            store_gradient(slot, zeros, is_idle)
        values, turns = _if(flags & steps.TRANSFORMS, transform, (values, turns))
        return _if(flags & steps.HAS_TERMS, rotate, values)

    values = jax.lax.fori_loop(jnp.int32(0), jnp.int32(table.shape[0]), one_slot, values)
    for ref, value, scale in zip(outputs, values, scales, strict=False):
        if options.fills_with_nan:
            scale = scale._replace(inverse=jnp.where(is_valid, scale.inverse, jnp.nan))
        sheet.store(ref, sheet.restored(value, scale))
