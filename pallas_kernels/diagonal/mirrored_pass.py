"""H e^(iθ) on the uniform state in a single pass, for states far larger than a program can hold.

As in `summed_pass`, a matrix product transforms the bits s that a sheet does not hold. Here it uses
the symmetry of `mirrored_tables` to take a quarter of the multiplications. With y for the result's
bits in the place of s, and s' for s with every bit flipped, the sum over s at row r and column c is

    X ± Y,   X = Σ (-1)^(y·s) cos a(r, s) (g + h),   Y = Σ (-1)^(y·s) sin a(r, s) i (g - h),

where g = e^(i weight(s, c)), and h = e^(i weight(s', c)), negated if y has an odd number of bits.
The sums cover half of the settings of s, their left factors are real, and the minus sign gives the
mirrored sheet, whose row bits are all flipped. Both sheets then get their own phases and Hadamards.

The sums grow with the state. So the largest states leave some outer bits to `mirrored_teams`.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from qdp_jax._arithmetic import hadamard
from qdp_jax._arithmetic.pairs import Pair, deinterleave, interleave
from qdp_jax._arithmetic.polynomials import Polynomial
from qdp_jax.pallas_kernels import fragments
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import load, positions, store
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.diagonal import mirrored_sheets, mirrored_teams
from qdp_jax.pallas_kernels.diagonal.mirrored_places import Place, parity
from qdp_jax.pallas_kernels.diagonal.mirrored_sheets import apart, side_by_side
from qdp_jax.pallas_kernels.diagonal.mirrored_tables import mirrored_tables
from qdp_jax.pallas_kernels.diagonal.sheet_phases import phasor
from qdp_jax.pallas_kernels.diagonal.tiles import MirroredTile

# What a step hands to the next: its left factors, and how many strips are transformed.
_Carry = tuple[list[list[jax.Array]], jax.Array]


def mirrored_pass(
    turns: Polynomial,
    has_last_phases: bool,
    fill: float,
    out: jax.ShapeDtypeStruct,
    tile: MirroredTile,
    target: Target,
) -> jax.Array:
    """The complex64 states, times e^(iθ) once more if asked. A flagged row becomes `fill`.

    A tile with outer bits cannot apply those last phases.
    """
    is_valid = (turns.terms & 1 == 0).all(1, keepdims=True)
    scale = 2.0 ** (tile.summed_bits - 1 - turns.qubits) / tile.summands
    if tile.outer_bits:
        # Each member of a team has a polynomial of its own, and tables as for a smaller state.
        summed = range(tile.sheet_bits + tile.outer_bits, turns.qubits)
        turns = jax.lax.optimization_barrier(turns.blocks([*range(tile.sheet_bits), *summed]))
    operands = mirrored_tables(turns, tile, has_last_phases)
    operands["gain"] = jnp.where(is_valid, jnp.float32(scale), fill)
    operands["left"], operands["right"] = map(jnp.asarray, mirrored_sheets.matrices(tile))
    programs = len(turns.terms) << tile.summed_bits - tile.step_bits
    results, aliases = {"states": out}, {}
    if tile.outer_bits:
        aliases = {len(operands): len(results)}
        operands["new counters"] = counters = mirrored_teams.new_counters(programs, tile)
        results["counters"] = jax.ShapeDtypeStruct(counters.shape, counters.dtype)
        results["done"] = jax.ShapeDtypeStruct((programs, 1), jnp.int32)

    def kernel(*refs: Any) -> None:
        _kernel(dict(zip([*operands, *results], refs, strict=True)), tile, target)

    arrays = launch(
        kernel,
        list(operands.values()),
        list(results.values()),
        name="mirrored",
        programs=programs,
        warps=tile.warps,
        target=target,
        aliases=aliases,
    )
    if not tile.outer_bits:
        return arrays[0]
    states, _, done = arrays
    return mirrored_teams.remaining_strips(states, done, tile, target)


class _Factors:
    """The factors of one state's sums, from its tables."""

    def __init__(
        self, refs: dict[str, Any], state: jax.Array, tile: MirroredTile, target: Target
    ) -> None:
        self.refs, self.state, self.tile, self.target = refs, state, tile, target
        self._left_zeros, self._sheet_zeros = (
            fragments.operand_zeros(refs["slopes"], tile.height, width, tile.warps)
            for width in (tile.summands, tile.width)
        )
        columns = positions(tile.width, 1)
        self._column_bits = _bits(columns, tile.column_bits)
        self._column_terms = load(refs["columns"], state, columns)

    def summands(self, axis: int) -> jax.Array:
        """The settings of s whose last bit is 0. Too few for a dot are repeated."""
        return positions(self.tile.summands, axis) & (1 << self.tile.summed_bits - 1) - 1

    def lefts(self, rows: jax.Array, y: jax.Array) -> Pair:
        """cos a and sin a on these rows, with the signs for this y."""
        s = self.summands(1)
        *slopes, last = self._run("slopes", s, self.tile.row_bits + 1)
        signs = [2 * bit - 1 for bit in _bits(rows, self.tile.row_bits)]
        angle = _linear(_half_turn(parity(s & y)) - last, slopes, signs)
        return phasor(angle + self._left_zeros, self.target)

    def rights(self, is_odd: jax.Array) -> list[Pair]:
        """g + h, and i (g - h)."""

        def weight(s: jax.Array, shift: Any) -> Pair:
            first, *slopes = self._run("weights", s, 1 + self.tile.column_bits)
            return phasor(_linear(first + shift, slopes, self._column_bits), self.target)

        s, every_bit = self.summands(0), (1 << self.tile.summed_bits) - 1
        g, h = weight(s, 0), weight(every_bit - s, _half_turn(is_odd))
        return [g.plus(h), Pair(h.imag - g.imag, g.re - h.re)]

    def own_phases(self, rows: jax.Array) -> Pair:
        return self._phases(rows, 0, self._column_terms)

    def last_phases(self, lines: jax.Array, s: jax.Array) -> Iterator[Pair]:
        """All of e^(iθ) at s, on the sheet whose last row bit is 0 and then on the other."""
        count = self.tile.column_bits
        first, *slopes, last = self._run("last", s, count + self.tile.row_bits + 2)
        by_column = _linear(self._column_terms, slopes[:count], self._column_bits)
        by_row = _linear(first, slopes[count:], _bits(lines, self.tile.row_bits))
        yield self._phases(lines, by_row, by_column)
        yield self._phases(lines + self.tile.height, by_row + last, by_column)

    def _phases(self, rows: jax.Array, by_row: Any, by_column: jax.Array) -> Pair:
        first, *slopes = self._run("rows", rows, 1 + self.tile.column_bits)
        angle = _linear(first + by_row, slopes, self._column_bits) + by_column
        return phasor(angle + self._sheet_zeros, self.target)

    def _run(self, table: str, setting: jax.Array, count: int) -> list[jax.Array]:
        first = setting * count
        return [load(self.refs[table], self.state, first + k) for k in range(count)]


def _kernel(refs: dict[str, Any], tile: MirroredTile, target: Target) -> None:
    place, lines = Place(tile), positions(tile.height, 0)
    factors = _Factors(refs, (place.state << tile.outer_bits) + place.member, tile, target)
    rows = mirrored_sheets.starting_rows(lines)
    waves = factors.lefts(rows, place.y(0))
    lefts = [[*map(_packed, hadamard.halves(wave))] for wave in (waves.re, waves.imag)]
    rights = [
        hadamard.halves(side_by_side(right.re, right.imag))
        for right in factors.rights(place.is_odd)
    ]
    own = [factors.own_phases(rows), factors.own_phases(2 * tile.height - 1 - rows)]
    transformed = functools.partial(
        mirrored_sheets.transformed, refs["left"][...], refs["right"][...]
    )
    gain = load(refs["gain"], place.state, 0)
    # Mirrored rows change the sign of the odd lines of a sheet's transform.
    mirrored_gain = gain * (1 - 2 * parity(lines)).astype(gain.dtype)
    # A team's sheets must stay in the L2 cache until they are read again.
    policy = None if tile.outer_bits else "evict_first"

    def write_sheets(step: jax.Array, carry: _Carry) -> _Carry:
        lefts, done = carry
        flips = _sign_bits(step & -step, tile.summands)
        lefts = [[half ^ flips for half in left] for left in lefts]
        even, odd = (
            apart(hadamard.split_product([*map(_unpacked, left)], right))
            for left, right in zip(lefts, rights, strict=True)
        )
        first = transformed(own[0].times(even.plus(odd))).scaled(gain)
        second = transformed(own[1].times(jax.tree.map(jnp.subtract, even, odd)))
        last = factors.last_phases(lines, place.y(step)) if "last" in refs else None
        start = place.block(step) + place.member * tile.step_size
        for top, factor in enumerate([mirrored_gain, -mirrored_gain]):
            sheet, size = first.plus(second.scaled(factor)), 2 * tile.height * tile.width
            if last is not None:
                sheet = sheet.times(next(last))
            values = interleave(sheet.re, sheet.imag)
            values = fragments.to_fragments(values, tile.width, tile.warps)
            columns = start + top * size + positions(size, 1)
            store(refs["states"], place.state, columns, values, eviction_policy=policy)
        if tile.outer_bits:
            done = mirrored_teams.end_step(refs["states"], refs["counters"], place, step, done)
        return lefts, done

    steps = jnp.int32(1 << tile.step_bits)
    _, done = jax.lax.fori_loop(jnp.int32(0), steps, write_sheets, (lefts, jnp.int32(0)))
    if tile.outer_bits:
        store(refs["done"], pl.program_id(0), 0, done)


def _bits(index: jax.Array, count: int) -> list[jax.Array]:
    unsigned = index.astype(jnp.uint32)
    return [unsigned >> bit & 1 for bit in range(count)]


def _linear(total: jax.Array, slopes: Sequence[jax.Array], bits: Sequence[jax.Array]) -> jax.Array:
    return sum((slope * bit for slope, bit in zip(slopes, bits, strict=True)), total)


def _half_turn(bit: jax.Array) -> jax.Array:
    return bit.astype(jnp.uint32) << 31


def _packed(values: jax.Array) -> jax.Array:
    """Two float16 columns in each word. Carried apart, they would be repacked at every step."""
    words = deinterleave(jax.lax.bitcast_convert_type(values, jnp.uint16).astype(jnp.uint32))
    return words.re | words.imag << 16


def _unpacked(words: jax.Array) -> jax.Array:
    parts = (part.astype(jnp.uint16) for part in (words, words >> 16))
    return interleave(*(jax.lax.bitcast_convert_type(part, jnp.float16) for part in parts))


def _sign_bits(bit: jax.Array, columns: int) -> jax.Array:
    """For `_packed` words, the sign bits of the columns whose number has `bit` set."""
    has_both = 2 * positions(columns // 2, 1) & bit != 0
    return jnp.where(has_both, jnp.uint32(0x8000_8000), _half_turn(bit & 1))
