"""What one program does: it takes a block of the states through a table of slots, or back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qdp_jax._arithmetic.pairs import Pair
from qdp_jax.pallas_kernels.backend.ops import both, load, only_if, positions, ptx_phasor, store
from qdp_jax.pallas_kernels.circuit import steps
from qdp_jax.pallas_kernels.circuit.float16_range import Scaled, Unscaled
from qdp_jax.pallas_kernels.circuit.sheet import Sheet
from qdp_jax.pallas_kernels.circuit.transform import swapped_back, transformed


class RowInputs(NamedTuple):
    """A quarter of each angle, and whether all are valid: for each state, or once for all."""

    own_quarters: Any
    shared_quarters: Any
    own_valid: Any
    shared_valid: Any


class VisitRefs(NamedTuple):
    states: Sequence[Any]  # in a backward pass, the states and their cotangents
    rows: RowInputs
    signs: Any
    table: Any  # a slot has its terms' masks, then their codes, then its flags
    matrices: Sequence[Any]
    gradient: Any  # None in a forward pass


class _Transforming(NamedTuple):
    """What the loop around a transform carries."""

    values: Sequence[Pair]
    turns: jax.Array


def visit(
    sheet: Sheet,
    refs: VisitRefs,
    *,
    first_slot: jax.Array,
    slot_count: int,
    blocks_ahead: int,
    fills_with_nan: bool,
    has_ptx: bool,
) -> None:
    """Unless `blocks_ahead` is 0, it also fetches the block that far away into the L2 cache."""
    tile, table, rows = sheet.tile, refs.table, refs.rows
    real = refs.states[0].dtype
    is_backward = refs.gradient is not None
    width = table.shape[1] // 3
    codes_column, flags_column = width, 2 * width
    matrices = [ref[...] for ref in refs.matrices]
    fast_phasor = ptx_phasor if has_ptx else None

    def of_row(ref: Any, columns: Any, mask: jax.Array | None = None) -> jax.Array:
        if ref.shape[0] == 1:
            return load(ref, 0, columns, mask)
        return load(ref, sheet.rows, columns, both(sheet.exists, mask))

    is_valid = (of_row(rows.own_valid, 0) != 0) & (of_row(rows.shared_valid, 0) != 0)
    table_flags = load(table, first_slot, flags_column)
    is_given = (table_flags & steps.LOADS) != 0
    if blocks_ahead:
        for ref in refs.states:
            sheet.read_ahead(ref, blocks_ahead, is_given)
    start = [sheet.load(ref, wanted=is_valid & is_given) for ref in refs.states]
    if not is_backward:
        uniform = jnp.where(is_valid & ~is_given, real.type(2 ** (-tile.qubits / 2)), real.type(0))
        start = [Pair(start[0].re + uniform, start[0].imag)]
    # Only a dot needs float16's range. A backward pass has one for the gradient.
    if real == jnp.float32 and (is_backward or not tile.transforms_in_threads):
        held: Unscaled = Scaled(sheet, start)
    else:
        held = Unscaled(start)

    def phases(slot: jax.Array) -> jax.Array:
        codes = load(table, slot, codes_column + sheet.terms(width))
        # The sum gives the columns the shape of the sheet's rows.
        columns = steps.columns_of(codes) + 0 * sheet.rows
        own_count = rows.own_quarters.shape[1]
        is_own = columns < own_count
        own = of_row(rows.own_quarters, columns, is_own)
        shared = of_row(rows.shared_quarters, columns - own_count, ~is_own)
        return steps.turns_of(codes, own + shared)

    def store_gradient(slot: jax.Array, gradient: jax.Array, mask: jax.Array | None) -> None:
        store(refs.gradient, sheet.block, slot * width + positions(width, 1), gradient, mask)

    def one_slot(number: jax.Array, values: Sequence[Pair]) -> Sequence[Pair]:
        # These loads come first, so that the transform hides the wait for them.
        slot = first_slot + number
        flags = load(table, slot, flags_column)
        turns = phases(slot)
        masks = load(table, slot, positions(width, 0))

        def transform(_: jax.Array, carry: _Transforming) -> _Transforming:
            turns = carry.turns
            # The flags' top bits are zero. Unless the turns seem to change in this loop, Triton
            # moves each of their loads through shared memory at once, and so waits for it. That
            # costs only a long backward visit, where few other programs can run meanwhile.
            if is_backward and tile.outer_bits == 0:
                turns = turns + (flags >> 30)
            return _Transforming(tuple(transformed(tile, matrices, x) for x in carry.values), turns)

        def rotate(_: jax.Array, values: Sequence[Pair]) -> Sequence[Pair]:
            signs = sheet.signs(masks, refs.signs)
            if not is_backward:
                return (values[0].times(signs.phasors(turns, fast_phasor)),)
            state, cotangent = values
            store_gradient(slot, -held.collected(signs, state.times(cotangent).imag), sheet.exists)
            phasor = signs.phasors(turns, fast_phasor)
            return state.times(Pair(phasor.re, -phasor.imag)), cotangent.times(phasor)

        if is_backward:
            is_idle = both(sheet.exists, (flags & steps.HAS_TERMS) == 0)
            zeros = jnp.zeros((tile.height if tile.has_state_per_line else 1, width), real)
            store_gradient(slot, zeros, is_idle)
        values, turns = only_if(flags & steps.TRANSFORMS, transform, _Transforming(values, turns))
        return only_if(flags & steps.HAS_TERMS, rotate, values)

    values = jax.lax.fori_loop(jnp.int32(0), jnp.int32(slot_count), one_slot, held.values)
    if tile.swaps:
        values = only_if(table_flags & steps.ENDS_ODD, lambda _, x: swapped_back(tile, x), values)
    for number, ref in enumerate(refs.states):
        factor = held.restoring_factor(number, values[number])
        if fills_with_nan:
            factor = jnp.where(is_valid, factor, jnp.nan)
        sheet.store(ref, values[number].scaled(factor), (table_flags & steps.STORES) != 0)
