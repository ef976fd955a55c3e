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
from qdp_jax.pallas_kernels.backend.ops import below, both, load, positions, prefetch, store
from qdp_jax.pallas_kernels.circuit.signs import Signs, sign_of
from qdp_jax.pallas_kernels.circuit.tiles import Tile

# What `Signs` multiplies is brought to this size, or up to twice it: the top of float16's range.
MAX_PRODUCT = 2.0**14
_SECTOR_BYTES = 32


def sign_table(tile: Tile, real: Any) -> jax.Array:
    """Line m has the signs of mask m. Looking them up costs less than counting bits."""
    return jnp.asarray(hadamard.hadamard_matrix(ceil_log2(max(tile.height, tile.width)), real))


class Sheet:
    """This program's part of `num_rows` states. Make it inside a kernel.

    If `direction` is -1, the first programs take the last states.
    """

    def __init__(self, tile: Tile, num_rows: int, direction: int = 1) -> None:
        self.tile, self.exists, self._direction = tile, None, direction
        # A block is one state's amplitudes at one setting of the bits that the tile does not hold.
        self.block: Any = pl.program_id(0)
        if direction < 0:
            self.block = tile.programs(num_rows) - 1 - self.block
        if tile.has_lines:
            self.block = self.block * tile.height + positions(tile.height, 0)
            self.exists = below(self.block, num_rows, tile.height)
        self.rows = self.block >> tile.outer_bits
        self._outer = self.block & (1 << tile.outer_bits) - 1

        # Small states are padded to the least that a dot takes.
        run = 2 * tile.width * (1 if tile.has_lines else tile.height) >> tile.high
        self._columns = positions(run, 1) + (self._starts(self.block) if tile.outer_bits else 0)
        self._mask = both(self.exists, below(self._columns, 2 << tile.qubits, run))

    def _starts(self, block: jax.Array) -> jax.Array:
        """The column at which each of a block's contiguous runs begins."""
        tile, gap = self.tile, self.tile.start - self.tile.low
        outer = block & (1 << tile.outer_bits) - 1
        first = (outer >> gap << tile.start + tile.high) + ((outer & (1 << gap) - 1) << tile.low)
        return 2 * (first + (positions(1 << tile.high, 0) << tile.start))

    def read_ahead(self, ref: Any, blocks: int, wanted: jax.Array) -> None:
        """Starts to fetch the block that is this many later into the L2 cache."""
        block, step = self.block + self._direction * blocks, _SECTOR_BYTES // ref.dtype.itemsize
        rows = block >> self.tile.outer_bits
        columns = self._starts(block) + step * positions((2 << self.tile.low) // step, 1)
        prefetch(ref, rows, columns, wanted & (rows >= 0) & (rows < ref.shape[0]))

    def load(self, ref: Any, flips: Any = None, wanted: jax.Array | None = None) -> Pair:
        """The amplitudes, or those at `index ^ flips`. States that are not `wanted` are zero."""
        tile, columns = self.tile, self._columns if flips is None else self._columns ^ 2 * flips
        values = load(ref, self.rows, columns, both(self._mask, wanted))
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

    def scale(self, values: jax.Array, largest: float) -> jax.Array:
        """The power of two that brings the largest of these sizes to 1 or 2 times `largest`.

        It is 1 in float64, which the matrix units take as it is.
        """
        if values.dtype == jnp.float64:
            return jnp.ones((), values.dtype)
        least = jnp.finfo(values.dtype).tiny * MAX_PRODUCT
        return scale_for(jnp.maximum(self.reduce(jnp.max, values), least)) * largest

    def held(self, values: Pair) -> tuple[Pair, "Scale"]:
        """The values at a norm under 2**15, so that a transform keeps them in float16's range.

        The smallest that matter then still keep their low bits.
        """
        if values.re.dtype == jnp.float64:
            return values, Scale(*[jnp.ones((), values.re.dtype)] * 2)
        bits = ceil_log2(self.tile.width * (1 if self.tile.has_lines else self.tile.height))
        factor = self.scale(
            jnp.maximum(abs(values.re), abs(values.imag)), 2.0 ** ((27 - bits) // 2)
        )
        values = values.scaled(factor)
        return values, Scale(inverse(factor), jnp.maximum(self.squares(values), 1))

    def restored(self, values: Pair, scale: "Scale") -> Pair:
        """Undoes `held`. The matrix units truncate as they add, so the norm is put back too."""
        if values.re.dtype == jnp.float64:
            return values.scaled(scale.inverse)
        squares = jnp.maximum(self.squares(values), 1)
        # To first order, which an approximate division cannot bias.
        return values.scaled((1 + (scale.squares - squares) / (2 * squares)) * scale.inverse)


class Scale(NamedTuple):
    """The factor that undoes a scaling, and the sum of squares of the scaled values."""

    inverse: jax.Array
    squares: jax.Array


def inverse(power_of_two: jax.Array) -> jax.Array:
    """Exact. A GPU's division is so only in float64."""
    return 1 / power_of_two if power_of_two.dtype == jnp.float64 else scale_for(power_of_two)
