"""The amplitudes that one program holds: where they lie, their signs, and their scale."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qdp_jax._arithmetic import hadamard
from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax._arithmetic.pairs import Pair, deinterleave, interleave
from qdp_jax._arithmetic.scaling import scale_for
from qdp_jax._arithmetic.signs import Signs, sign_of
from qdp_jax.pallas_kernels import fragments
from qdp_jax.pallas_kernels.backend.ops import below, both, load, positions, prefetch, store
from qdp_jax.pallas_kernels.circuit.tiles import THREAD_BITS, Tile

# What `Signs` multiplies is brought to this size, or up to twice it: the top of float16's range.
MAX_PRODUCT = 2.0**14
_SECTOR_BYTES = 32


def sign_table(height: int, width: int, real: Any) -> jax.Array:
    """Entry m has the signs of mask m. Looking them up costs less than counting bits."""
    return jnp.asarray(hadamard.hadamard_matrix(ceil_log2(max(height, width)), real))


class Scale(NamedTuple):
    factor: jax.Array
    inverse: jax.Array


def scale_of(size: jax.Array, largest: float) -> Scale:
    """The power of two that brings `size` to 1 or 2 times `largest`, and its inverse.

    They are 1 in float64, which the matrix units take as it is.
    """
    if size.dtype == jnp.float64:
        one = jnp.ones((), size.dtype)
        return Scale(one, one)
    factor = scale_for(jnp.maximum(size, jnp.finfo(size.dtype).tiny * MAX_PRODUCT)) * largest
    # A GPU's division is not exact.
    return Scale(factor, scale_for(factor))


class Sheet:
    """A program's part of `num_rows` states, inside a kernel.

    A caller that knows the block's `row` sooner than the block passes it too.
    """

    def __init__(
        self, tile: Tile, num_rows: int, block: jax.Array, row: jax.Array | None = None
    ) -> None:
        self.tile, self.block, self.exists = tile, block, None
        if tile.has_state_per_line:
            self.block = self.block * tile.height + positions(tile.height, 0)
            self.exists = below(self.block, num_rows, tile.height)
        self.rows = self.block >> tile.outer_bits if row is None else row
        self._outer = self.block & _ones(tile.outer_bits)

        # The real values that lie side by side. Small states are padded to the least for a dot.
        run = (2 * tile.values_per_state) >> tile.high
        self._columns = positions(run, 1) + (self._starts(self.block) if tile.outer_bits else 0)
        self._mask = both(self.exists, below(self._columns, 2 << tile.qubits, run))

    def _starts(self, block: jax.Array) -> jax.Array:
        """The column at which each of a block's contiguous runs begins."""
        tile = self.tile
        # The outer bits lie in the gap between the low and the high bits, and above the high ones.
        gap = tile.start - tile.low
        outer = block & _ones(tile.outer_bits)
        above = (outer >> gap) << (tile.start + tile.high)
        first = above + ((outer & _ones(gap)) << tile.low)
        runs = positions(1 << tile.high, 0)
        # A thread's runs differ in their top bits. Kept apart, those are constants in its loads.
        lower_bits = max(tile.high - THREAD_BITS, 0)
        near = 2 * (first + ((runs & _ones(lower_bits)) << tile.start))
        return near + ((runs >> lower_bits) << (tile.start + lower_bits + 1))

    def read_ahead(self, ref: Any, blocks: int, wanted: jax.Array) -> None:
        """Starts to fetch the block that is this many later into the L2 cache."""
        block, step = self.block + blocks, _SECTOR_BYTES // ref.dtype.itemsize
        rows = block >> self.tile.outer_bits
        columns = self._starts(block) + step * positions((2 << self.tile.low) // step, 1)
        prefetch(ref, rows, columns, wanted & (rows >= 0) & (rows < ref.shape[0]))

    def load(self, ref: Any, flips: Any = None, wanted: jax.Array | None = None) -> Pair:
        """The amplitudes, or those at `index ^ flips`. States that are not `wanted` are zero."""
        tile, columns = self.tile, self._columns
        if flips is not None:
            columns = columns ^ (2 * flips)
        values = load(ref, self.rows, columns, both(self._mask, wanted))
        if not tile.has_state_per_line:
            values = fragments.from_fragments(values, tile.height, tile.width, tile.warps)
        return deinterleave(values)

    def store(self, ref: Any, values: Pair, wanted: jax.Array | None = None) -> None:
        lines = interleave(values.re, values.imag)
        if not self.tile.has_state_per_line:
            lines = fragments.to_fragments(lines, self.tile.width, self.tile.warps)
        lines = lines.reshape(-1, self._columns.shape[1])
        store(ref, self.rows, self._columns, lines, both(self._mask, wanted))

    def terms(self, count: int) -> jax.Array:
        """The numbers of a slot's terms, along the axis on which `Signs` takes their values."""
        return positions(count, 1 if self.tile.has_state_per_line else 0)

    def signs(self, masks: jax.Array, sign_ref: Any) -> Signs:
        """For (terms, 1) masks in the tile's order of bits. `sign_ref` holds a `sign_table`."""
        height, width = self.tile.height, self.tile.width
        columns = load(sign_ref, masks & (width - 1), positions(width, 1))
        if self.tile.has_state_per_line:
            return Signs(None, columns)
        masks >>= ceil_log2(width)
        lines = load(sign_ref, masks & (height - 1), positions(height, 1))
        if self.tile.outer_bits:
            lines *= sign_of(masks >> ceil_log2(height), self._outer, lines.dtype)
        return Signs(lines, columns)

    def reduce(self, function: Callable[..., jax.Array], values: jax.Array) -> jax.Array:
        """A sum or maximum over each state's part of the sheet."""
        if self.tile.has_state_per_line:
            return function(values, 1, keepdims=True)
        # Axis by axis, threads would exchange a value for each line.
        return function(values.reshape(-1))

    def scale(self, sizes: jax.Array, largest: float) -> Scale:
        return scale_of(self.reduce(jnp.max, sizes), largest)


def _ones(bits: int) -> int:
    return (1 << bits) - 1
