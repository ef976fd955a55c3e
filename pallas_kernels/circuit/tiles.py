"""Which bits of the index a program holds, and the shape of the sheet that it holds them in."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax._arithmetic.hadamard import MIN_SIDE
from qdp_jax.pallas_kernels import fragments

# Up to this many qubits, each line of a sheet is a whole state.
_LINE_BITS = 6
# Each thread holds both values of a tile's highest bits.
THREAD_BITS = 4


class _Limits(NamedTuple):
    # With these two, a state and its cotangent fit the registers.
    most_bits: int
    most_terms: int
    # With these, a load takes 64 bytes.
    fewest_low_bits: int
    most_values_of_one_warp: int


_LIMITS = {
    "complex64": _Limits(
        most_bits=12, most_terms=64, fewest_low_bits=3, most_values_of_one_warp=1024
    ),
    "complex128": _Limits(
        most_bits=10, most_terms=32, fewest_low_bits=2, most_values_of_one_warp=256
    ),
}


@dataclasses.dataclass(frozen=True)
class Tile:
    """The `low` lowest bits, and `high` more from `start`, in the order of `fragments`.

    A tile with high bits transforms only those. Its low ones make its loads long enough.
    """

    qubits: int
    low: int
    start: int
    high: int
    height: int
    width: int
    warps: int
    most_terms: int

    @property
    def has_state_per_line(self) -> bool:
        """Whether each line of the sheet is another state."""
        return self.qubits <= _LINE_BITS

    @property
    def values_per_state(self) -> int:
        """How many of a sheet's amplitudes, with any padding, belong to one state."""
        return self.width if self.has_state_per_line else self.width * self.height

    @property
    def transforms_in_threads(self) -> bool:
        """Whether each thread holds both values of every transformed bit, and so needs no dot."""
        return 0 < self.high <= THREAD_BITS and not self.swaps

    @property
    def outer_bits(self) -> int:
        """How many bits tell a state's blocks apart."""
        return self.qubits - self.low - self.high

    @property
    def sheet_bits(self) -> list[int]:
        """The index's bits along a sheet's columns, then its lines. Those past it are padding."""
        if self.has_state_per_line:
            return list(range(ceil_log2(self.width)))
        places = fragments.index_bits(self.height, self.width, self.warps)
        bits = [*range(len(places) - self.high), *range(self.start, self.start + self.high)]
        bit_at = dict(zip(places, bits, strict=True))
        along_columns = [bit_at[1, k] for k in range(ceil_log2(self.width))]
        along_lines = [bit_at[0, k] for k in range(ceil_log2(self.height))]
        return along_columns + along_lines

    @property
    def bit_order(self) -> list[int]:
        """The index's bits as a kernel numbers them: columns, then lines, then blocks."""
        return self.sheet_bits + sorted(set(range(self.qubits)) - set(self.sheet_bits))

    @property
    def transformed_bits(self) -> range:
        return range(self.start, self.start + self.high) if self.high else range(self.low)

    @property
    def dot_bits(self) -> tuple[list[int], list[int]]:
        """The lowest four bits along the columns, and along the lines."""
        return self.sheet_bits[:4], self.sheet_bits[ceil_log2(self.width) :][:4]

    @property
    def warp_bits(self) -> list[int]:
        """The bits that tell which warp holds an amplitude."""
        return self.sheet_bits[ceil_log2(self.width) + 4 :][: ceil_log2(self.warps)]

    @property
    def swaps(self) -> list[tuple[int, int]]:
        """The warps' bits that a transform takes, each with the bit whose place it then has."""
        moved = [bit for bit in self.warp_bits if bit in self.transformed_bits]
        column_bits = self.sheet_bits[: ceil_log2(self.width)]
        return list(zip(moved, reversed(column_bits), strict=False))

    def swapped(self, bits: Sequence[int]) -> list[int]:
        partners = dict(self.swaps) | {b: a for a, b in self.swaps}
        return [partners.get(bit, bit) for bit in bits]

    def programs(self, rows: int) -> int:
        if self.has_state_per_line:
            return math.ceil(rows / self.height)
        return rows << self.outer_bits


def tiles_for(
    qubits: int, dtype: np.dtype, is_large: bool = False, spare_bits: int = 0
) -> list[Tile]:
    """Tiles that between them transform every bit once, lowest bits first.

    `is_large` says that the card has over 64 KiB of shared memory for a program. A tile there
    takes `spare_bits` more, if it then holds a whole complex64 state.
    """
    limits = _LIMITS[np.dtype(dtype).name]
    if qubits <= _LINE_BITS:
        tile = Tile(
            qubits=qubits,
            low=qubits,
            start=qubits,
            high=0,
            height=MIN_SIDE,
            width=max(1 << qubits, MIN_SIDE),
            warps=1,
            most_terms=limits.most_terms,
        )
        return [tile]

    def high_tiles(bits: int) -> int:
        return math.ceil(max(qubits - bits, 0) / (bits - limits.fewest_low_bits))

    most = limits.most_bits
    # In complex128 a larger tile is slower, unless it saves one of several passes.
    if is_large and dtype == np.complex128 and 0 < high_tiles(most + 1) < high_tiles(most):
        most += 1
    # Twice the warps hold one more bit. Alone on their multiprocessor, they cannot hide their
    # loads, which matters little if there is only one visit.
    if is_large and dtype == np.complex64 and most < qubits <= most + 1 + spare_bits:
        most = qubits
    bits = min(qubits, most)
    width = max(1 << (bits // 2), MIN_SIDE)
    height = max((1 << bits) // width, MIN_SIDE)
    # A warp takes 16 lines of a dot. Any more warps would repeat the others' work.
    warps = 1 if height * width <= limits.most_values_of_one_warp else height // MIN_SIDE
    lowest = Tile(
        qubits=qubits,
        low=bits,
        start=bits,
        high=0,
        height=height,
        width=width,
        warps=warps,
        most_terms=limits.most_terms,
    )
    tiles, done = [lowest], bits
    for tiles_left in range(high_tiles(most), 0, -1):
        high = (qubits - done) // tiles_left
        tiles.append(dataclasses.replace(lowest, low=bits - high, start=done, high=high))
        done += high
    return tiles
