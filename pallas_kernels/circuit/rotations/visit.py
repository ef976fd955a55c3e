"""What one program does: it takes a block of the states through a visit's stages, or back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax._arithmetic.pairs import Pair
from qdp_jax._arithmetic.signs import Signs, sign_of
from qdp_jax.pallas_kernels.backend.ops import load, only_if, positions, store
from qdp_jax.pallas_kernels.circuit.index_bits import rearranged
from qdp_jax.pallas_kernels.circuit.rotations import phases, tables, x_products
from qdp_jax.pallas_kernels.circuit.rotations.angles import Angles
from qdp_jax.pallas_kernels.circuit.rotations.tiles import Tile

# A sheet of the states, and in a backward pass one of their cotangents.
_Values = Sequence[Pair]
# Each thread's offset, and the masks at its own places.
_Offsets = tuple[jax.Array, Sequence[jax.Array]]


class Gradients(NamedTuple):
    """Each block's share of the gradient in each term of the launch."""

    rotations: Any
    phases: Any


class Refs(NamedTuple):
    states: Sequence[Any]
    tables: tables.Tables
    angles: Angles
    is_valid: Any
    signs: Sequence[Any]  # a `sign_table` in float16, and one in float64 for such gradients
    gradients: Gradients | None


class _Held(NamedTuple):
    """The true amplitudes are `values` times `size` and i^`quarter_turns`."""

    values: _Values
    origin: jax.Array
    size: jax.Array
    quarter_turns: jax.Array
    # The next line of phases in the tables.
    phase_line: jax.Array


class Visitor:
    """One program's visit to one block."""

    def __init__(
        self,
        tile: Tile,
        refs: Refs,
        number: jax.Array,
        block: jax.Array,
        row: jax.Array,
        has_ptx: bool,
    ) -> None:
        self._tile, self._refs, self._has_ptx = tile, refs, has_ptx
        self._number, self._block, self._row = number, block, row
        self._real = refs.states[0].dtype
        self._flags = load(refs.tables.flags, number, 0)
        self._first_line = load(refs.tables.first_lines, number, 0)

    def run(self, fills_with_nan: bool) -> None:
        given = self._refs.tables
        is_valid = load(self._refs.is_valid, self._row, 0) != 0
        masks = [
            load(given.outer_masks, self._number, k) for k in range(given.outer_masks.shape[1])
        ]
        origin = _combined(jnp.int32(0), self._block, masks)
        phase_line, store_offsets = load(given.first_lines, self._number, 1), self._offsets(1)
        values = self._load(origin, is_valid)
        held = _Held(values, origin, jnp.ones((), self._real), jnp.int32(0), phase_line)
        # At the start from |0⟩, all blocks but one are zero.
        is_zero = ~self._has(tables.LOADS) & (origin != 0)
        count = jnp.where(is_zero, 0, self._flags & tables.STAGE_COUNT)
        held = jax.lax.fori_loop(jnp.int32(0), count, self._stage, held)
        if fills_with_nan:
            held = held._replace(size=jnp.where(is_valid, held.size, jnp.nan))
        self._store(held, store_offsets)

    def _has(self, flag: int) -> jax.Array:
        return (self._flags & flag) != 0

    def _offsets(self, side: int) -> _Offsets:
        """For the load (0) or the store (1)."""
        tile, given, line = self._tile, self._refs.tables, 2 * self._number + side
        return (
            load(given.thread_offsets, line, positions(1 << tile.thread_bits, 1)),
            [load(given.own_masks, line, k) for k in range(tile.in_thread)],
        )

    def _load(self, origin: jax.Array, is_valid: jax.Array) -> _Values:
        tile, is_given = self._tile, self._has(tables.LOADS)
        columns, sheets = _columns(origin, *self._offsets(0)), []
        for ref in self._refs.states:
            planes = jnp.unstack(load(ref, self._row, columns, is_valid & is_given), axis=-1)
            moved = (rearranged(x, range(tile.bits), tile.sheet_places) for x in planes)
            sheets.append(Pair(*(x.reshape(tile.height, tile.width) for x in moved)))
        if self._refs.gradients:
            return sheets
        is_first = (positions(tile.height, 0) | positions(tile.width, 1)) == 0
        is_one = is_first & (is_valid & ~is_given & (origin == 0))
        return [Pair(jnp.where(is_one, self._real.type(1), sheets[0].re), sheets[0].im)]

    def _store(self, held: _Held, offsets: _Offsets) -> None:
        tile, columns = self._tile, _columns(held.origin, *offsets)
        factor = _power_of_i(held.quarter_turns, self._real).scaled(held.size)
        for ref, values in zip(self._refs.states, _multiplied(held.values, factor), strict=True):
            planes = [rearranged(x, tile.sheet_places, range(tile.bits)) for x in values]
            store(ref, self._row, columns, jnp.stack(planes, -1), self._has(tables.STORES))

    def _stage(self, stage: jax.Array, held: _Held) -> _Held:
        # These come from the L2 cache. Loaded together, they make one wait.
        angles, line = self._refs.angles, self._first_line + stage
        own_line = self._row * self._refs.tables.rotation_codes.shape[0] + line
        tangents = [load(angles.tangents, own_line, k) for k in range(self._tile.in_thread)]
        flips, size = load(angles.flips, own_line, 0), load(angles.size, own_line, 0)
        quarter_turns = load(angles.quarter_turns, own_line, 0)

        def flag(which: int) -> jax.Array:
            return self._flags >> tables.stage_shift(stage) & which

        def with_phases(zero: jax.Array, values: _Values) -> _Values:
            return self._with_phases(held, held.phase_line + zero, values)

        def rotated(zero: jax.Array, values: _Values) -> _Values:
            return self._rotated(held, tangents, line + zero, values)

        values = only_if(flag(tables.EXCHANGES), lambda _, x: self._exchanged(x), held.values)
        values = only_if(flag(tables.HAS_PHASES), with_phases, values)
        return _Held(
            values=only_if(flag(tables.HAS_ROTATIONS), rotated, values),
            origin=held.origin ^ flips,
            size=held.size * size,
            quarter_turns=held.quarter_turns + quarter_turns,
            phase_line=held.phase_line + jnp.minimum(flag(tables.HAS_PHASES), 1),
        )

    def _exchanged(self, values: _Values) -> _Values:
        places = self._tile.sheet_places
        exchanged = self._tile.after_exchange(places)
        return jax.tree.map(lambda x: rearranged(x, places, exchanged).reshape(x.shape), values)

    def _with_phases(self, held: _Held, line: jax.Array, values: _Values) -> _Values:
        refs, height, width = self._refs, self._tile.height, self._tile.width
        lines, count = refs.tables.phase_codes.shape
        terms = positions(count, 0)
        masks, in_sheet = (load(refs.tables.phase_masks, line, k + terms) for k in (0, count))
        on_lines = load(refs.signs[0], in_sheet >> ceil_log2(width), positions(height, 1))
        on_lines *= sign_of(masks, held.origin, on_lines.dtype)
        on_columns = [load(x, in_sheet & (width - 1), positions(width, 1)) for x in refs.signs]
        if refs.gradients:
            sums = phases.overlaps(Signs(on_lines, on_columns[-1]), *values)
            self._store_gradient(refs.gradients.phases, held, line, sums)
        # Loaded any sooner, these would push others out of the registers.
        firsts = range(0, refs.angles.phases.shape[1], count)
        parts = [load(refs.angles.phases, self._row * lines + line, k + terms) for k in firsts]
        signs, keeps_norm = Signs(on_lines, on_columns[0]), not refs.gradients
        return _multiplied(values, phases.phasors(signs, parts, self._has_ptx, keeps_norm))

    def _rotated(
        self, held: _Held, tangents: Sequence[jax.Array], line: jax.Array, values: _Values
    ) -> _Values:
        bits = [self._tile.sheet_places.index(place) for place in self._tile.thread_places]
        if not self._refs.gradients:
            return [x_products.rotated(values[0], bits, tangents)]
        state, cotangent = values
        sums = x_products.overlaps(bits, state, cotangent)
        self._store_gradient(self._refs.gradients.rotations, held, line, sums)
        return [
            x_products.rotated(state, bits, [-tangent for tangent in tangents]),
            x_products.rotated(cotangent, bits, tangents),
        ]

    def _store_gradient(self, ref: Any, held: _Held, line: jax.Array, sums: jax.Array) -> None:
        """The tables are those of a whole share, but the gradients are this launch's alone."""
        count = sums.shape[1]
        line_in_launch = jax.lax.rem(line, jnp.int32(ref.shape[1] // count))
        columns = line_in_launch * count + positions(count, 1)
        store(ref, self._block, columns, sums * -(held.size * held.size))


def _combined(origin: jax.Array, index: jax.Array, masks: Sequence[jax.Array]) -> jax.Array:
    """The origin XOR the masks at the set bits of the index."""
    for bit, mask in enumerate(masks):
        origin ^= (index >> bit & 1) * mask
    return origin


def _columns(origin: jax.Array, of_threads: jax.Array, masks: Sequence[jax.Array]) -> jax.Array:
    """Where a block's real values lie, (amplitudes, 2)."""
    index = _combined(origin ^ of_threads, positions(1 << len(masks), 0), masks)
    return 2 * index.reshape(-1, 1) + positions(2, 1)


def _multiplied(values: _Values, factor: Pair) -> _Values:
    """In a backward pass the states are undone, and the cotangents take the transpose."""
    if len(values) == 1:
        return [values[0].times(factor)]
    state, cotangent = values
    return [state.times(Pair(factor.re, -factor.imag)), cotangent.times(factor)]


def _power_of_i(power: jax.Array, real: Any) -> Pair:
    sign = jnp.where((power & 2) == 0, real.type(1), real.type(-1))
    is_real = (power & 1) == 0
    return Pair(jnp.where(is_real, sign, 0), jnp.where(is_real, 0, sign))
