"""Tile choices: pure functions of shape, type and device, measured on an H200.

A tile never shrinks to fit a small batch: masks cost nothing there, and Triton has crashed on
tiles of one element. Only amplitude's tiles depend on the card. The others keep within 64 KiB of
shared memory and need nothing of the L2 cache.
"""

import dataclasses
import re

import numpy as np


@dataclasses.dataclass(frozen=True)
class Target:
    """The device that a kernel is being compiled for."""

    platform: str  # "cuda", "rocm" or "interpret"
    device_kind: str

    @property
    def interpret(self) -> bool:
        return self.platform == "interpret"

    @property
    def is_large(self) -> bool:
        """Whether this is a Hopper or Blackwell server card; others get the safe tiles."""
        return bool(re.search(r"NVIDIA G?[HB]\d00", self.device_kind))


# The interpreter takes the tiles of the card that was measured.
INTERPRETER = Target("interpret", "NVIDIA H200")


def ceil_log2(value: int) -> int:
    return (value - 1).bit_length()


@dataclasses.dataclass(frozen=True)
class NormaliseTile:
    """Each program takes `rows` × `columns` amplitudes.

    A row of several tiles is read twice: by two launches, or if there is a `lag`, by one in which
    the second read comes that many tiles after the first.
    """

    rows: int
    columns: int
    warps: int
    lag: int | None = None


def normalise_tile(width: int, span: int, held: int, target: Target) -> NormaliseTile:
    """For rows of `width` inputs and `span` outputs, where a column takes `held` register bytes."""
    span = 1 << ceil_log2(span)
    size = span * held
    if size <= ((64 << 10) if target.is_large else (32 << 10)):
        return NormaliseTile(max((2 << 10) // size, 1), span, max(size >> 12, 4))
    row_bytes = width * held
    tile_bytes = (32 << 10) if (1 << 20) < row_bytes <= (4 << 20) else (16 << 10)
    # The lag must outlast a read from memory, and with one row must still fit in the L2 cache.
    lag_bytes = row_bytes + ((8 << 20) if row_bytes <= (1 << 20) else (6 << 20))
    is_lagged = target.is_large and row_bytes <= (4 << 20)
    lag = lag_bytes // tile_bytes if is_lagged else None
    return NormaliseTile(1, tile_bytes // held, tile_bytes >> 12, lag)


def normalise_gradient_tile(width: int, value_bytes: int, target: Target) -> NormaliseTile:
    tile = normalise_tile(width, width, 2 * value_bytes, target)
    if tile.lag is None:
        return tile
    return dataclasses.replace(tile, columns=2 * tile.columns, lag=tile.lag * 3 // 4)


def norms_tile(width: int) -> NormaliseTile:
    columns = min(max(1 << ceil_log2(width), 32), 2048)
    return NormaliseTile(1, columns, max(columns >> 9, 1))


@dataclasses.dataclass(frozen=True)
class ProductTile:
    """How a program's amplitudes of each of its `rows` rows are indexed, lowest bits first.

    `thread_bits` vary within a thread, `lane_bits` across threads, and `store_bits` from one store
    to the next.
    """

    rows: int
    thread_bits: int
    lane_bits: int
    store_bits: int
    warps: int

    @property
    def bits(self) -> int:
        return self.thread_bits + self.lane_bits + self.store_bits


def product_tile(qubits: int, dtype: np.dtype) -> ProductTile:
    # A thread needs many amplitudes, to pay for the sines and cosines that it computes.
    narrow = np.finfo(dtype).bits == 32
    if narrow and qubits > 10:
        return ProductTile(1, 1, 5, 5, 1)
    if not narrow and qubits >= 10:
        return ProductTile(1, 0, 7, min(qubits - 7, 4), 4)
    if not narrow and qubits >= 8:
        return ProductTile(32 >> (qubits - 6), 0, qubits - 6, 6, 1)
    thread_bits = min(qubits // 2 + 1, 5) if narrow else min(qubits, 4)
    lane_bits = qubits - thread_bits
    return ProductTile(64 >> lane_bits, thread_bits, lane_bits, 0, 2)


@dataclasses.dataclass(frozen=True)
class ProductGradientTile:
    """A warp takes up to `chunks` chunks in turn, each 2**`load_bits` loads of 2**`lane_bits`."""

    lane_bits: int
    load_bits: int
    chunks: int

    @property
    def bits(self) -> int:
        return self.lane_bits + self.load_bits


def product_gradient_tile(qubits: int) -> ProductGradientTile | None:
    """None where a state is too small beside its factors for the kernel to pay."""
    return ProductGradientTile(6, 4, 8) if qubits >= 10 else None


@dataclasses.dataclass(frozen=True)
class DiagonalTile:
    """Which bits of the index one pass holds.

    A program holds 2**`sheet_bits` sheets of `height` × 2**`column_bits` amplitudes. Columns are
    the lowest bits of the index; `row_bits` start at bit `start`, and the sheets' bits follow them.
    The pass transforms the row and sheet bits, and the columns if it `transforms_columns`. Where
    there are no row bits, each line of a sheet may be another state.
    """

    height: int
    column_bits: int
    start: int
    row_bits: int
    sheet_bits: int
    warps: int
    transforms_columns: bool = False


def diagonal_tiles(qubits: int, dtype: np.dtype) -> tuple[DiagonalTile, ...]:
    """The passes that between them transform every bit once, lowest bits first."""
    narrow = dtype == np.complex64
    tiles = [_first_diagonal_tile(qubits, narrow)]
    done, side = tiles[0].start + tiles[0].row_bits + tiles[0].sheet_bits, 6 if narrow else 5
    while done < qubits:
        passes = -(-(qubits - done) // (9 if narrow else 7))
        bits = -(-(qubits - done) // passes)
        # Up to four bits need no dot: their sheets are single lines, added and subtracted.
        rows = 0 if bits <= 4 else min(bits, side)
        columns = min(2 * side - bits + (bits > side), 8)
        tiles.append(DiagonalTile(1 << rows, columns, done, rows, bits - rows, 4))
        done += bits
    return tuple(tiles)


def _first_diagonal_tile(qubits: int, narrow: bool) -> DiagonalTile:
    if qubits < 8:
        columns = max(min(qubits, 4), qubits - 2)
        height = 32 if qubits <= 4 else 16
        return DiagonalTile(height, columns, columns, 0, qubits - columns, 1, True)
    # Ten bits fit one warp, which is the cheapest start, unless a few more save a whole pass.
    bits = min(qubits, 10)
    if narrow and qubits in (11, 12, 19, 20, 21, 22):
        bits = min(qubits, 12 if qubits <= 20 else 13)
    side = bits // 2 if narrow else 4
    warps = 4 if side == 6 else 2 if not narrow and bits == 10 else 1
    return DiagonalTile(1 << side, side, side, side, bits - 2 * side, warps, True)
