"""The amplitudes that one program holds: where they lie, their signs, and their scale."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from qdp_jax.pallas_kernels.arithmetic import fragments, hadamard
from qdp_jax.pallas_kernels.arithmetic.bits import ceil_log2
from qdp_jax.pallas_kernels.arithmetic.pairs import Pair, deinterleave, interleave
from qdp_jax.pallas_kernels.arithmetic.scaling import scale_for
from qdp_jax.pallas_kernels.backend.ops import below, both, load, positions, store
from qdp_jax.pallas_kernels.circuit.signs import Signs, sign_of
from qdp_jax.pallas_kernels.circuit.tiles import Tile

# States are held at a norm from this to twice this. No value then leaves float16's range, and
# the smallest keep their low bits.
HELD_NORM = 2.0**13


def sign_table(tile: Tile, real: Any) -> jax.Array:
    """Line m has the signs of mask m. Looking them up costs less than counting bits."""
    return jnp.asarray(hadamard.hadamard_matrix(ceil_log2(max(tile.height, tile.width)), real))


class Sheet:
    """This program's part of `num_rows` states. Make it inside a kernel."""

    def __init__(self, tile: Tile, num_rows: int) -> None:
        self.tile, self.exists = tile, None
        # A block is one state's amplitudes at one setting of the bits that the tile does not hold.
        self.block: Any = pl.program_id(0)
        if tile.has_lines:
            self.block = self.block * tile.height + positions(tile.height, 0)
            self.exists = below(self.block, num_rows, tile.height)
        self.rows, self._outer = (
            self.block >> tile.outer_bits,
            self.block & (1 << tile.outer_bits) - 1,
        )

        gap = tile.start - tile.low
        outer = (self._outer >> gap << tile.start + tile.high), self._outer & (1 << gap) - 1
        first = outer[0] + (outer[1] << tile.low) + (positions(1 << tile.high, 0) << tile.start)
        # Small states are padded to the least that a dot takes.
        run = 2 * tile.width * (1 if tile.has_lines else tile.height) >> tile.high
        self._columns = positions(run, 1) + (2 * first if tile.outer_bits else 0)
        self._mask = both(self.exists, below(self._columns, 2 << tile.qubits, run))

    def load(self, ref: Any, flips: jax.Array | None = None) -> Pair:
        """The amplitudes, or those at `index ^ flips`."""
        tile, columns = self.tile, self._columns if flips is None else self._columns ^ 2 * flips
        values = load(ref, self.rows, columns, self._mask)
        if not tile.has_lines:
            values = fragments.from_fragments(values, tile.height, tile.width, tile.warps)
        return deinterleave(values)

    def store(self, ref: Any, values: Pair) -> None:
        lines = interleave(values.re, values.imag)
        if not self.tile.has_lines:
            lines = fragments.to_fragments(lines, self.tile.width, self.tile.warps)
        store(ref, self.rows, self._columns, lines.reshape(-1, self._columns.shape[1]), self._mask)

    def terms(self, count: int) -> jax.Array:
        """The numbers of a slot's terms, along the axis on which `Signs` takes their values."""
        return positions(count, 1 if self.tile.has_lines else 0)

    def signs(self, masks: jax.Array, sign_ref: Any) -> Signs:
        """For (terms, 1) masks in the tile's order of bits. `sign_ref` holds a `sign_table`."""
        height, width = self.tile.height, self.tile.width
        columns = load(sign_ref, masks & width - 1, positions(width, 1))
        if self.tile.has_lines:
            return Signs(None, columns)
        masks >>= ceil_log2(width)
        lines = load(sign_ref, masks & height - 1, positions(height, 1))
        if self.tile.outer_bits:
            lines *= sign_of(masks >> ceil_log2(height), self._outer, lines.dtype)
        return Signs(lines, columns)

    def reduce(self, function: Callable[..., jax.Array], values: jax.Array) -> jax.Array:
        """A sum or maximum over each state's part of the sheet."""
        if self.tile.has_lines:
            return function(values, 1, keepdims=True)
        # Axis by axis, threads would exchange a value for each line.
        return function(values.reshape(-1))

    def squares(self, values: Pair) -> jax.Array:
        return self.reduce(jnp.sum, values.re * values.re + values.imag * values.imag)

    def held(self, values: Pair) -> tuple[Pair, "Scale"]:
        """The values at about `HELD_NORM`, scaled in two steps so that no square overflows."""
        first = scale_for(self.reduce(jnp.max, jnp.maximum(abs(values.re), abs(values.imag))))
        values = values.scaled(first)
        squares = self.squares(values)
        second = HELD_NORM * scale_for(jnp.sqrt(jnp.maximum(squares, 1)))
        scale = Scale(inverse(first), inverse(second), squares * second * second)
        return values.scaled(second), scale

    def restored(self, values: Pair, scale: "Scale") -> Pair:
        """Undoes `held`. The matrix units truncate as they add, so the norm is put back too."""
        squares = self.squares(values)
        # To first order, which an approximate division cannot bias.
        gain = 1 + (scale.squares - squares) / (2 * jnp.maximum(squares, 1))
        return values.scaled(gain * scale.second).scaled(scale.first)


class Scale(NamedTuple):
    """The two factors that undo a scaling, and the sum of squares of the scaled values."""

    first: jax.Array
    second: jax.Array
    squares: jax.Array


def inverse(power_of_two: jax.Array) -> jax.Array:
    return scale_for(power_of_two)
