"""The amplitudes that one program holds: where they lie, their signs, and their scale."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from qdp_jax.pallas_kernels.arithmetic.bits import ceil_log2
from qdp_jax.pallas_kernels.arithmetic.hadamard import matrix_dtype
from qdp_jax.pallas_kernels.arithmetic.pairs import Pair, deinterleave, interleave
from qdp_jax.pallas_kernels.arithmetic.scaling import scale_for
from qdp_jax.pallas_kernels.backend.ops import below, both, load, positions, store
from qdp_jax.pallas_kernels.circuit.signs import Signs, is_odd, plus_or_minus
from qdp_jax.pallas_kernels.circuit.tiles import Tile

# States are held at a norm from this to twice this. No value then leaves float16's range, and
# the smallest keep their low bits.
HELD_NORM = 2.0**13


class Sheet:
    """This program's part of `num_rows` states. Make it inside a kernel."""

    def __init__(self, tile: Tile, num_rows: int) -> None:
        self.tile, self.exists = tile, None
        line = positions(tile.height, 0)
        # A block is one state's amplitudes at one setting of the bits that the tile does not hold.
        self.block: Any = pl.program_id(0)
        if tile.has_lines:
            self.block = self.block * tile.height + line
            self.exists = below(self.block, num_rows, tile.height)
        self.rows, self._outer = (
            self.block >> tile.outer_bits,
            self.block & (1 << tile.outer_bits) - 1,
        )

        gap = tile.start - tile.low
        first = (self._outer >> gap << tile.start + tile.high) + (
            (self._outer & (1 << gap) - 1) << tile.low
        )
        if tile.has_lines:
            self._columns = positions(2 * tile.width, 1)
        elif tile.high:
            first += positions(1 << tile.high, 0) << tile.start
            self._columns = 2 * first + positions(2 << tile.low, 1)
        else:
            self._columns = 2 * (first + line * tile.width) + positions(2 * tile.width, 1)
        # Small states are padded to the least that a dot takes.
        size = 2 * tile.width * (1 if tile.has_lines else tile.height)
        self._mask = both(self.exists, below(self._columns, 2 << tile.qubits, size))

    def load(self, ref: Any) -> Pair:
        values = load(ref, self.rows, self._columns, self._mask)
        return deinterleave(values.reshape(self.tile.height, -1))

    def load_flipped(self, ref: Any, flips: jax.Array) -> Pair:
        """The amplitudes at `index ^ flips`."""
        columns = self._columns ^ 2 * flips
        return deinterleave(load(ref, self.rows, columns, self._mask))

    def store(self, ref: Any, values: Pair) -> None:
        lines = interleave(values.re, values.imag).reshape(-1, self._columns.shape[1])
        store(ref, self.rows, self._columns, lines, self._mask)

    def signs(self, masks: Callable[[int], jax.Array], real: Any) -> Signs:
        """`masks` loads the terms' masks, in the tile's order of bits, along a given axis."""
        tile = self.tile
        columns = plus_or_minus(is_odd(masks(0), positions(tile.width, 1)), matrix_dtype(real))
        if tile.has_lines:
            return Signs(None, columns)
        lines = (self._outer * tile.height + positions(tile.height, 0)) << ceil_log2(tile.width)
        return Signs(is_odd(masks(1), lines), columns)

    def reduce(self, function: Callable[..., jax.Array], values: jax.Array) -> jax.Array:
        """A sum or maximum over each state's part of the sheet."""
        return function(values, 1, keepdims=True) if self.tile.has_lines else function(values)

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
