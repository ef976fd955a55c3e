"""H e^(iθ) on the uniform state in a single pass, for states far larger than a program can hold.

As in `summed_pass`, a matrix product transforms the bits s that a sheet does not hold. Here it uses
the symmetry of `mirrored_tables` to take a quarter of the multiplications. With y for the result's
bits in the place of s, and s' for s with every bit flipped, the sum over s at row r and column c is

    X ± Y,   X = Σ (-1)^(y·s) cos a(r, s) (g + h),   Y = Σ (-1)^(y·s) sin a(r, s) i (g - h),

where g = e^(i weight(s, c)), and h = e^(i weight(s', c)), negated if y has an odd number of bits.
The sums cover half of the settings of s, their left factors are real, and the minus sign gives the
mirrored sheet, whose row bits are all flipped. Both sheets then get their own phases and Hadamards.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from qdp_jax.pallas_kernels.arithmetic import fragments, hadamard
from qdp_jax.pallas_kernels.arithmetic.pairs import Pair, deinterleave, interleave
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import load, positions, store
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.diagonal.mirrored_tables import mirrored_tables
from qdp_jax.pallas_kernels.diagonal.phases import Polynomial
from qdp_jax.pallas_kernels.diagonal.sheet_phases import phasor
from qdp_jax.pallas_kernels.diagonal.tiles import MirroredTile


def mirrored_pass(
    turns: Polynomial,
    has_last_phases: bool,
    fill: float,
    out: jax.ShapeDtypeStruct,
    tile: MirroredTile,
    target: Target,
) -> jax.Array:
    """The complex64 states, times e^(iθ) once more if asked. A flagged row becomes `fill`."""
    operands = mirrored_tables(turns, tile, has_last_phases)
    scale = 2.0 ** (tile.summed_bits - 1 - turns.qubits) / tile.summands
    is_valid = (turns.terms & 1 == 0).all(1, keepdims=True)
    operands["gain"] = jnp.where(is_valid, jnp.float32(scale), fill)
    for side, bits in ("left", tile.row_bits), ("right", tile.column_bits):
        operands[side] = jnp.asarray(hadamard.hadamard_matrix(bits, np.dtype(np.float32)))

    def kernel(*refs: Any) -> None:
        _kernel(dict(zip(operands, refs[:-1], strict=True)), refs[-1], tile, target)

    return launch(
        kernel,
        [*operands.values()],
        [out],
        name="mirrored",
        programs=out.shape[0] << tile.summed_bits - tile.step_bits,
        warps=tile.warps,
        target=target,
    )[0]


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

    def summands(self, axis: int) -> jax.Array:
        """The settings of s whose last bit is 0. Too few for a dot are repeated."""
        return positions(self.tile.summands, axis) & (1 << self.tile.summed_bits - 1) - 1

    def lefts(self, y: jax.Array) -> Pair:
        """cos a and sin a, with the signs for this y."""
        slopes = self._run("slopes", self.summands(1), self.tile.row_bits + 1)
        angle = _half_turn(_parity(self.summands(1) & y)) - functools.reduce(jnp.add, slopes)
        angle = _linear(angle, [2 * slope for slope in slopes[:-1]], positions(self.tile.height, 0))
        return phasor(angle + self._left_zeros, self.target)

    def rights(self, is_odd: jax.Array) -> list[Pair]:
        """g + h, and i (g - h)."""

        def weight(s: jax.Array, shift: Any) -> Pair:
            first, *slopes = self._run("weights", s, 1 + self.tile.column_bits)
            angle = _linear(first + shift, slopes, positions(self.tile.width, 1))
            return phasor(angle, self.target)

        s, every_bit = self.summands(0), (1 << self.tile.summed_bits) - 1
        g, h = weight(s, 0), weight(every_bit - s, _half_turn(is_odd))
        return [g.plus(h), Pair(h.imag - g.imag, g.re - h.re)]

    def phases(self, rows: jax.Array, s: jax.Array | None = None) -> Pair:
        """e^(i own) on these rows, or with an `s`, all of e^(iθ) there."""
        count, columns = 1 + self.tile.column_bits, positions(self.tile.width, 1)
        terms = self._run("rows", rows, count)
        if s is not None:
            more = self._run("last", s, count + self.tile.row_bits + 1)
            terms = [*map(jnp.add, terms, more)]
            terms[0] = _linear(terms[0], more[count:], rows)
        angle = _linear(terms[0], terms[1:], columns) + self._run("columns", columns, 1)[0]
        return phasor(angle + self._sheet_zeros, self.target)

    def _run(self, table: str, setting: jax.Array, count: int) -> list[jax.Array]:
        return [load(self.refs[table], self.state, setting * count + k) for k in range(count)]


def _kernel(refs: dict[str, Any], out_ref: Any, tile: MirroredTile, target: Target) -> None:
    """A program takes settings of y that are all odd or all even, each one bit from the last."""
    program, free_bits = pl.program_id(0), tile.summed_bits - 1
    state, is_odd = program >> tile.summed_bits - tile.step_bits, program & 1
    start = (program >> 1 << tile.step_bits) & (1 << free_bits) - 1
    factors, lines = _Factors(refs, state, tile, target), positions(tile.height, 0)
    waves = factors.lefts(_gray(start))
    lefts = [[*map(_packed, hadamard.halves(wave))] for wave in (waves.re, waves.imag)]
    rights = [hadamard.halves(_side_by_side(right)) for right in factors.rights(is_odd)]
    own = [factors.phases(lines), factors.phases(2 * tile.height - 1 - lines)]
    left_matrix, right_matrix = refs["left"][...], refs["right"][...]
    gain = load(refs["gain"], state, 0)
    # Mirrored rows change the sign of the odd lines of a sheet's transform.
    mirrored_gain = gain * (1 - 2 * _parity(lines)).astype(gain.dtype)

    def transformed(sheet: Pair) -> Pair:
        parts = (hadamard.multiply(right_matrix, part, 1) for part in (sheet.re, sheet.imag))
        return _apart(hadamard.multiply(left_matrix, _side_by_side(Pair(*parts)), 0))

    def write_sheets(step: jax.Array, lefts: list[list[jax.Array]]) -> list[list[jax.Array]]:
        y = _gray(start + step)
        y += (_parity(y) ^ is_odd) << free_bits
        flips = _sign_bits(step & -step, tile.summands)
        lefts = [[half ^ flips for half in left] for left in lefts]
        even, odd = (
            _apart(hadamard.split_product([*map(_unpacked, left)], right))
            for left, right in zip(lefts, rights, strict=True)
        )
        first = transformed(own[0].times(even.plus(odd))).scaled(gain)
        second = transformed(own[1].times(jax.tree.map(jnp.subtract, even, odd)))
        for top, factor in enumerate([mirrored_gain, -mirrored_gain]):
            sheet, size = first.plus(second.scaled(factor)), 2 * tile.height * tile.width
            if "last" in refs:
                sheet = sheet.times(factors.phases(top * tile.height + lines, y))
            values = interleave(sheet.re, sheet.imag)
            values = fragments.to_fragments(values, tile.width, tile.warps)
            columns = (2 * y + top) * size + positions(size, 1)
            store(out_ref, state, columns, values, eviction_policy="evict_first")
        return lefts

    jax.lax.fori_loop(jnp.int32(0), jnp.int32(1 << tile.step_bits), write_sheets, lefts)


def _linear(total: jax.Array, slopes: Sequence[jax.Array], index: jax.Array) -> jax.Array:
    """Adds the slope of each bit that is set in the index."""
    for bit, slope in enumerate(slopes):
        total += slope * (index >> bit & 1).astype(slope.dtype)
    return total


def _gray(count: jax.Array) -> jax.Array:
    """The Gray code, which differs from that of `count` - 1 in the lowest bit set in `count`."""
    return count ^ count >> 1


def _parity(bits: jax.Array) -> jax.Array:
    return jax.lax.population_count(bits) & 1


def _half_turn(bit: jax.Array) -> jax.Array:
    return bit.astype(jnp.uint32) << 31


def _side_by_side(pair: Pair) -> jax.Array:
    """The real part, then the imaginary one: a dot is fastest with 64 columns or more."""
    return jnp.stack([pair.re, pair.imag], -1).swapaxes(1, 2).reshape(len(pair.re), -1)


def _apart(sheet: jax.Array) -> Pair:
    return Pair(*jnp.unstack(sheet.reshape(len(sheet), 2, -1).swapaxes(1, 2), axis=-1))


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
