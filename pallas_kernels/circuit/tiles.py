"""Which bits of the index a program holds, and the shape of the sheet that it holds them in."""

import dataclasses

import numpy as np

from qdp_jax.pallas_kernels.arithmetic import fragments
from qdp_jax.pallas_kernels.arithmetic.bits import ceil_log2
from qdp_jax.pallas_kernels.arithmetic.hadamard import MIN_SIDE

# Up to this many qubits, each line of a sheet is a whole state.
_LINE_BITS = 6
_THREAD_BITS = 4
# A tile's most bits, so that a state and its cotangent fit the registers; its fewest
# low bits, so that a load takes 64 bytes; and the most amplitudes that one warp holds alone.
_LIMITS = {"complex64": (12, 3, 1024), "complex128": (10, 2, 256)}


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

    @property
    def has_lines(self) -> bool:
        """Whether each line of the sheet is another state."""
        return self.qubits <= _LINE_BITS

    @property
    def transforms_in_threads(self) -> bool:
        """Whether each thread holds both values of every transformed bit, and so needs no dot."""
        return 0 < self.high <= _THREAD_BITS

    @property
    def outer_bits(self) -> int:
        """How many bits tell a state's tiles apart."""
        return self.qubits - self.low - self.high

    @property
    def bit_order(self) -> list[int]:
        """The index's bits as a kernel numbers them: columns, then lines, then tiles."""
        held = self._bits_along(1) + self._bits_along(0)
        return held + sorted({*range(self.qubits)} - {*held})

    @property
    def transformed_mask(self) -> int:
        return (1 << self.high) - 1 << self.start if self.high else (1 << self.low) - 1

    def transformed(self, axis: int) -> list[bool]:
        """Whether each bit of a position along this axis of the sheet is transformed."""
        return [self.transformed_mask >> bit & 1 == 1 for bit in self._bits_along(axis)]

    def _bits_along(self, axis: int) -> list[int]:
        """Bits past the state's own are padding."""
        if self.has_lines:
            return [*range(ceil_log2(self.width))] * axis
        places = fragments.index_bits(self.height, self.width, self.warps)
        bits = [*range(len(places) - self.high), *range(self.start, self.start + self.high)]
        return [bit for place, bit in sorted(zip(places, bits, strict=True)) if place[0] == axis]

    def programs(self, rows: int) -> int:
        return -(-rows // self.height) if self.has_lines else rows << self.outer_bits


def tiles_for(qubits: int, dtype: np.dtype, is_large: bool = False) -> list[Tile]:
    """Tiles that between them transform every bit once, lowest bits first.

    `is_large` says that the card has over 64 KiB of shared memory for a program.
    """
    if qubits <= _LINE_BITS:
        return [Tile(qubits, qubits, qubits, 0, MIN_SIDE, max(1 << qubits, MIN_SIDE), 1)]
    most, least_low, alone = _LIMITS[np.dtype(dtype).name]
    # In complex128 a larger tile is slower, until its fewer passes and wider slots make up for it.
    most += is_large and dtype == np.complex128 and qubits > 16
    bits = min(qubits, most)
    width = max(1 << bits // 2, MIN_SIDE)
    height = max((1 << bits) // width, MIN_SIDE)
    # A warp takes 16 lines of a dot. Any more warps would repeat the others' work.
    shape = height, width, 1 if height * width <= alone else height // MIN_SIDE
    tiles, done = [Tile(qubits, bits, bits, 0, *shape)], bits
    for left in range(-(-(qubits - bits) // (most - least_low)), 0, -1):
        high = (qubits - done) // left
        tiles.append(Tile(qubits, bits - high, done, high, *shape))
        done += high
    return tiles
