"""Tiles for diagonal circuits: pure functions of shape, type and device, measured on Hopper."""

import dataclasses

import numpy as np

from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax._arithmetic.hadamard import MIN_SIDE
from qdp_jax.pallas_kernels.backend import installed
from qdp_jax.pallas_kernels.backend.target import Target


@dataclasses.dataclass(frozen=True)
class DiagonalTile:
    """Which bits of the index one pass holds.

    A program holds 2**`sheet_bits` sheets of `height` × 2**`column_bits` amplitudes. Columns are
    the lowest bits of the index; `row_bits` start at bit `start`, and the sheets' bits follow them.
    The pass transforms the row and sheet bits, and the columns if it `transforms_columns`. Where
    there are no row bits, each line of a sheet may be another state. If it `has_short_dots`, a
    dot takes three bits, and sums and differences the fourth.
    """

    height: int
    column_bits: int
    start: int
    row_bits: int
    sheet_bits: int
    warps: int
    transforms_columns: bool = False
    has_short_dots: bool = False
    most_registers: int | None = None

    @property
    def bits(self) -> list[int]:
        stop = self.start + self.row_bits + self.sheet_bits
        return [*range(self.column_bits), *range(self.start, stop)]


@dataclasses.dataclass(frozen=True)
class ButterflyTile:
    """A pass that transforms `bits` bits from `start`, on lines of 2**`column_bits` amplitudes.

    A thread reads `run` real values at a time.
    """

    start: int
    bits: int
    column_bits: int
    warps: int
    run: int


@dataclasses.dataclass(frozen=True)
class SummedTile:
    """A warp makes a square sheet for each setting of the `summed_bits` that follow the sheet's."""

    side_bits: int
    summed_bits: int

    @property
    def bits(self) -> int:
        return 2 * self.side_bits + self.summed_bits


@dataclasses.dataclass(frozen=True)
class MirroredTile:
    """A program makes two sheets for each of 2**`step_bits` settings of the `summed_bits`.

    If there are `outer_bits`, it is one of a team, which has a program for each of their settings.
    """

    row_bits: int
    column_bits: int
    summed_bits: int
    step_bits: int
    outer_bits: int = 0

    @property
    def height(self) -> int:
        return 1 << self.row_bits

    @property
    def width(self) -> int:
        return 1 << self.column_bits

    @property
    def sheet_bits(self) -> int:
        """The bits of a step's two sheets."""
        return self.row_bits + self.column_bits + 1

    @property
    def step_size(self) -> int:
        """The real values of a step's two sheets."""
        return 2 << self.sheet_bits

    @property
    def summands(self) -> int:
        return max(1 << self.summed_bits - 1, MIN_SIDE)

    @property
    def warps(self) -> int:
        return self.height // 16


def mirrored_tile(rows: int, qubits: int, dtype: np.dtype, target: Target) -> MirroredTile | None:
    """For circuits with one Hadamard layer after the first. None where other passes are better."""
    if dtype != np.complex64 or not target.is_large or not 15 <= qubits <= 24:
        return None
    # The tall tile would take 672 columns of tensor memory, where a card has 512. Teams have not
    # been measured on such cards.
    if qubits > 18 and target.tensor_memory_columns:
        return None
    if qubits > 20:
        return _team_tile(rows, qubits)
    # The factors of more than six summed bits crowd the registers, and twice the rows save one.
    row_bits, program_bits = (6, 11) if qubits <= 18 else (7, 9)
    summed_bits = qubits - row_bits - 6
    # A program is slow to start, so it takes as many steps as still leave the device full.
    step_bits = ceil_log2(rows) + summed_bits - program_bits
    return MirroredTile(row_bits, 5, summed_bits, min(max(step_bits, 1), summed_bits - 1))


def _team_tile(rows: int, qubits: int) -> MirroredTile | None:
    """With the short sheets two programs share a multiprocessor, and one works while one waits."""
    # Teams need many steps to gain, and enough programs to fill the device several times over.
    if rows << qubits < 1 << 26:
        return None
    step_bits = 4 if rows << qubits < 1 << 27 else 5
    return MirroredTile(6, 5, 6, step_bits, outer_bits=qubits - 18)


def summed_tile(qubits: int, dtype: np.dtype) -> SummedTile | None:
    """For circuits with one Hadamard layer after the first. None where others are as good."""
    if dtype != np.complex64 or qubits <= 10:
        return None
    if qubits <= 12:
        return SummedTile(4, qubits - 8)
    # A fourth summed bit is slower, and pays only where it saves a pass.
    return SummedTile(5, 4 if qubits in (14, 23, 24) else 3)


def summed_tile_with_phases(rows: int, qubits: int, dtype: np.dtype) -> SummedTile | None:
    """The same where phases follow that layer, so that the one pass must transform every bit."""
    tile = summed_tile(qubits, dtype)
    # One warp makes a whole state, which is slow unless there are enough to fill the device.
    if tile is None or tile.bits < qubits or rows << qubits < 1 << 24:
        return None
    return tile


def butterfly_tiles(done: int, qubits: int, dtype: np.dtype, target: Target) -> list[ButterflyTile]:
    """The passes that transform the bits from `done` on."""
    narrow = dtype == np.complex64
    shapes = _BUTTERFLIES if narrow else _WIDE_BUTTERFLIES
    # Ten bits take 128 KiB of shared memory.
    most = max(shapes) - (narrow and not target.is_large)
    tiles = []
    while done < qubits:
        passes = -(-(qubits - done) // most)
        bits = -(-(qubits - done) // passes)
        tiles.append(ButterflyTile(done, bits, *shapes[max(bits, min(shapes))]))
        done += bits
    return tiles


# By the bits transformed: column bits, warps and run.
_BUTTERFLIES = {
    5: (8, 4, 4),
    6: (7, 4, 2),
    7: (6, 4, 1),
    8: (5, 8, 4),
    9: (4, 8, 2),
    10: (4, 32, 1),
}
_WIDE_BUTTERFLIES = {4: (7, 4, 2), 5: (6, 4, 1), 6: (6, 4, 1), 7: (5, 8, 2), 8: (4, 8, 2)}


def diagonal_tiles(
    qubits: int, dtype: np.dtype, has_later_phases: bool, target: Target
) -> list[DiagonalTile | ButterflyTile]:
    """The passes that between them transform every bit once, lowest bits first.

    If phases follow a Hadamard layer, the last pass must be able to apply them too.
    """
    narrow = dtype == np.complex64
    first = _first_diagonal_tile(qubits, narrow, has_later_phases)
    if not narrow and first.row_bits and target.is_hopper and installed.has_triton((3, 9)):
        first = _for_slow_dots(first)
    done = len(first.bits)
    if not has_later_phases or done == qubits:
        return [first, *butterfly_tiles(done, qubits, dtype, target)]
    bits = (qubits - done) // -(-(qubits - done) // (9 if narrow else 7))
    if bits <= 4:
        # These need no dot: their sheets are single lines, added and subtracted.
        rows, columns = 0, min((12 if narrow else 10) - bits, 8)
    elif narrow:
        rows, columns = min(bits, 6), 12 - bits + (bits > 6)
    else:
        # Warps share out a wide sheet's columns. On a square one they would repeat each other.
        rows, columns = 4, 5
        if not target.is_large:
            # Seven bits would take over 64 KiB of shared memory on some cards.
            bits = min(bits, 6)
    last = DiagonalTile(1 << rows, columns, qubits - bits, rows, bits - rows, 4)
    return [first, *butterfly_tiles(done, last.start, dtype, target), last]


def _first_diagonal_tile(qubits: int, narrow: bool, has_later_phases: bool) -> DiagonalTile:
    if qubits < 8:
        columns = max(min(qubits, 4), qubits - 2)
        height = 32 if qubits <= 4 else 16
        warps = 2 if not narrow and qubits >= 6 else 1
        if warps == 2 and float64_dot_lines() == 16:
            # Warps that cannot share out the lines need a wide sheet, to share out its columns.
            columns = 5
        if narrow and qubits == 7 and not has_later_phases:
            # For a lone warp the assembler would leave a third of the registers unused, and spill.
            height, warps = 32, 2
        return DiagonalTile(height, columns, columns, 0, qubits - columns, warps, True)
    # Ten bits fit one warp, which is the cheapest start, unless a few more save a whole pass.
    bits = min(qubits, 10)
    if narrow and (qubits in (11, 12, 20, 21, 22) or (has_later_phases and qubits == 19)):
        bits = min(qubits, 12 if qubits <= 20 else 13)
    side = bits // 2 if narrow else 4
    warps = 4 if side == 6 else 2 if not narrow and bits == 10 else 1
    rows = 5 if warps == 2 and float64_dot_lines() == 16 else side
    return DiagonalTile(1 << rows, side, side, rows, bits - rows - side, warps, True)


def float64_dot_lines() -> int:
    """How many lines of a float64 dot a warp takes: 16 with Triton 3.6, and 8 with 3.9.

    Two warps on so few lines would repeat each other, and sheets taller than they need are slower.
    """
    return 16 if (installed.triton_version() or "").startswith("3.6.") else 8


def _for_slow_dots(tile: DiagonalTile) -> DiagonalTile:
    """Triton 3.9's float64 dots run at half of Hopper's rate, but may be of 8 × 8 matrices."""
    if tile.warps == 1:
        return dataclasses.replace(tile, has_short_dots=True)
    # Two warps would have to trade their values once more. More programs at a time hide the wait.
    return dataclasses.replace(tile, most_registers=128)
