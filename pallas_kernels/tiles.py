"""Tile choices: pure functions of shape, type and device, measured on an H200.

A tile never shrinks to fit a small batch: masks cost nothing there, and Triton has crashed on
tiles of one element. On a card that is not `is_large`, every tile keeps within 64 KiB of shared
memory and needs nothing of the L2 cache.
"""

import dataclasses

import numpy as np

from qdp_jax.pallas_kernels.arithmetic.bits import ceil_log2
from qdp_jax.pallas_kernels.backend.target import Target


@dataclasses.dataclass(frozen=True)
class NormaliseTile:
    """Each program takes `rows` × `columns` amplitudes.

    A row of several tiles is read twice: by two launches, or if there is a `lag`, by one in which
    the second read comes that many tiles after the first, `turn` tiles of each at a time. A program
    that `works_alone` reads all of its row instead.
    """

    rows: int
    columns: int
    warps: int
    lag: int | None = None
    turn: int = 1
    works_alone: bool = False


def normalise_tile(rows: int, width: int, span: int, held: int, target: Target) -> NormaliseTile:
    """For rows of `width` inputs and `span` outputs, where a column takes `held` register bytes."""
    span = 1 << ceil_log2(span)
    size = span * held
    if size <= ((64 << 10) if target.is_large else (32 << 10)):
        return NormaliseTile(max((2 << 10) // size, 1), span, max(size >> 12, 4))
    row_bytes = width * held
    if target.is_large and size <= (256 << 10) and rows * size <= (16 << 20):
        # Such a batch costs the host's launches more than the device's reads, and this takes one.
        return NormaliseTile(1, min(128 << 10, size // 2) // held, 16, works_alone=True)
    if not target.is_large or row_bytes > (8 << 20):
        return NormaliseTile(1, (2 << 10) // held, 4)
    # The lag must outlast a read from memory, and with one row must still fit in the L2 cache.
    spare = 8 if row_bytes <= (1 << 20) else 6 if row_bytes <= (4 << 20) else 5
    turn = 128 if (1 << 20) < row_bytes <= (4 << 20) else 1
    return NormaliseTile(1, (16 << 10) // held, 4, (row_bytes + (spare << 20)) >> 14, turn)


def normalise_gradient_tile(
    rows: int, width: int, value_bytes: int, target: Target
) -> NormaliseTile:
    tile = normalise_tile(rows, width, width, 2 * value_bytes, target)
    if tile.columns >= width or tile.works_alone:
        return tile
    # The cotangent takes twice the cache that the row does.
    lag = tile.lag * 3 // 4 if tile.lag and width * value_bytes <= (2 << 20) else None
    return NormaliseTile(1, (16 << 10) // value_bytes >> (lag is None), 4, lag)


def norms_tile(width: int) -> NormaliseTile:
    columns = min(max(1 << ceil_log2(width), 32), 4096)
    return NormaliseTile(1, columns, max(columns >> 10, 1))


@dataclasses.dataclass(frozen=True)
class Bursts:
    """`period_bytes` of input are fetched at once, `sectors` by each program that takes part.

    The fetch comes `lead_bytes` of output before the first of them is needed.
    """

    period_bytes: int = 8 << 20
    lead_bytes: int = 8 << 20
    sectors: int = 128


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
    bursts: Bursts | None = None

    @property
    def bits(self) -> int:
        return self.thread_bits + self.lane_bits + self.store_bits


def product_tile(qubits: int, dtype: np.dtype, is_costly: bool, target: Target) -> ProductTile:
    """For states whose mapping does real work, such as sines and cosines, or does not."""
    bursts = Bursts() if target.is_large and qubits < 14 else None
    return dataclasses.replace(_product_shape(qubits, dtype, is_costly), bursts=bursts)


def _product_shape(qubits: int, dtype: np.dtype, is_costly: bool) -> ProductTile:
    # A thread needs many amplitudes, to pay for the sines and cosines that it computes.
    narrow = np.finfo(dtype).bits == 32
    if narrow and qubits > 10:
        return ProductTile(1, 1, 5, 5, 1) if is_costly else ProductTile(1, 5, 5, 0, 1)
    if not narrow and qubits >= 10:
        return ProductTile(1, 0, 7, min(qubits - 7, 4), 4)
    if not narrow and qubits >= 8:
        return ProductTile(32 >> (qubits - 6), 0, qubits - 6, 6, 1)
    if not narrow and qubits >= 6 and is_costly:
        return ProductTile(32, 3, 0, qubits - 3, 1)
    thread_bits = min(qubits, 5 if narrow else 4)
    lane_bits, warps = qubits - thread_bits, 1 if 5 <= qubits <= 6 or not narrow else 2
    return ProductTile(32 * warps >> lane_bits, thread_bits, lane_bits, 0, warps)


@dataclasses.dataclass(frozen=True)
class ProductGradientTile:
    """A warp takes up to `chunks` chunks in turn, each 2**`load_bits` loads of 2**`lane_bits`.

    There are no more chunks than lanes.
    """

    lane_bits: int
    load_bits: int
    chunks: int

    @property
    def bits(self) -> int:
        return self.lane_bits + self.load_bits


# A smaller state is too small beside its factors for the kernel to pay.
MIN_PRODUCT_GRADIENT_QUBITS = 10


def product_gradient_tile(is_real: bool) -> ProductGradientTile:
    # Complex factors take twice the registers.
    return ProductGradientTile(6, 4, 8) if is_real else ProductGradientTile(5, 4, 32)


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


def fits_a_thread(qubits: int, dtype: np.dtype, steps: str) -> bool:
    """Whether a thread's registers hold a state, of a circuit short enough to compile quickly."""
    return dtype.itemsize << qubits <= 256 and len(steps) <= 4


# Up to here, products of features are formed by a kernel. Beyond, XLA's passes no longer show.
MAX_BILINEAR_QUBITS = 10


def summed_tile(qubits: int, dtype: np.dtype) -> SummedTile | None:
    """For the circuit of `iqp`. None where the ordinary first pass is as good."""
    if dtype != np.complex64 or qubits <= 10:
        return None
    if qubits <= 12:
        return SummedTile(4, qubits - 8)
    # A fourth summed bit is slower, and pays only where it saves a pass.
    return SummedTile(5, 4 if qubits in (14, 23, 24) else 3)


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
    qubits: int, dtype: np.dtype, turns_round: bool, target: Target
) -> list[DiagonalTile | ButterflyTile]:
    """The passes that between them transform every bit once, lowest bits first.

    If the circuit `turns_round`, the last of them must be able to apply phases too.
    """
    narrow = dtype == np.complex64
    first = _first_diagonal_tile(qubits, narrow, turns_round)
    done, side = len(first.bits), 6 if narrow else 5
    if not turns_round or done == qubits:
        return [first, *butterfly_tiles(done, qubits, dtype, target)]
    bits = (qubits - done) // -(-(qubits - done) // (9 if narrow else 7))
    # Up to four bits need no dot: their sheets are single lines, added and subtracted.
    rows = 0 if bits <= 4 else min(bits, side)
    columns = min(2 * side - bits + (bits > side), 8)
    last = DiagonalTile(1 << rows, columns, qubits - bits, rows, bits - rows, 4)
    return [first, *butterfly_tiles(done, last.start, dtype, target), last]


def _first_diagonal_tile(qubits: int, narrow: bool, turns_round: bool) -> DiagonalTile:
    if qubits < 8:
        columns = max(min(qubits, 4), qubits - 2)
        height = 32 if qubits <= 4 else 16
        warps = 2 if not narrow and qubits >= 6 else 1
        return DiagonalTile(height, columns, columns, 0, qubits - columns, warps, True)
    # Ten bits fit one warp, which is the cheapest start, unless a few more save a whole pass.
    bits = min(qubits, 10)
    if narrow and (qubits in (11, 12, 20, 21, 22) or (turns_round and qubits == 19)):
        bits = min(qubits, 12 if qubits <= 20 else 13)
    side = bits // 2 if narrow else 4
    warps = 4 if side == 6 else 2 if not narrow and bits == 10 else 1
    return DiagonalTile(1 << side, side, side, side, bits - 2 * side, warps, True)
