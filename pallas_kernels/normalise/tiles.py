"""Tiles for normalising rows: pure functions of shape, type and device, measured on an H200."""

import dataclasses

from qdp_jax._arithmetic.bits import ceil_log2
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
