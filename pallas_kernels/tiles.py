"""Tile choices: pure functions of shape, type and device."""

import dataclasses
import re

import numpy as np


@dataclasses.dataclass(frozen=True)
class Target:
    """The device that a kernel is being compiled for."""

    device_kind: str
    interpret: bool = False

    @property
    def is_large(self) -> bool:
        """Whether this is a Hopper or Blackwell server card; others get the safe tiles."""
        return bool(re.search(r"NVIDIA G?[HB]\d00", self.device_kind))


# The interpreter takes the tiles of the card that was measured.
INTERPRETER = Target("NVIDIA H200", interpret=True)


def ceil_log2(value: int) -> int:
    return (value - 1).bit_length()


@dataclasses.dataclass(frozen=True)
class NormaliseTile:
    """Each program writes `rows` × `columns` amplitudes.

    With `cooperative`, the programs of one row exchange partial norms while its values wait in
    registers. Otherwise a row of several tiles is read twice.
    """

    rows: int
    columns: int
    warps: int
    cooperative: bool = False


def normalise_tile(
    rows: int, width: int, qubits: int, value_bytes: int, target: Target
) -> NormaliseTile:
    size = 1 << qubits
    columns = (16 << 10) // value_bytes
    if size <= columns:
        return NormaliseTile(min(max(columns // 2 // size, 1), 1 << ceil_log2(rows)), size, 4)
    return NormaliseTile(1, columns, 4, cooperative=target.is_large and width <= 256 * columns)


@dataclasses.dataclass(frozen=True)
class ProductTile:
    """For each of `rows` rows, a program writes 2**`unrolled_bits` runs of 2**`lane_bits`."""

    rows: int
    lane_bits: int
    unrolled_bits: int
    warps: int


def product_tile(rows: int, qubits: int, dtype: np.dtype, target: Target) -> ProductTile:
    warps = 4
    thread_bits = ceil_log2(16 // dtype.itemsize)
    unrolled_bits = min(max(qubits - thread_bits - 2, 0), 5)
    lane_bits = min(qubits - unrolled_bits, thread_bits + 7)
    tile_rows = max((32 * warps) << thread_bits >> lane_bits, 1)
    return ProductTile(min(tile_rows, 1 << ceil_log2(rows)), lane_bits, unrolled_bits, warps)


@dataclasses.dataclass(frozen=True)
class DiagonalTile:
    """Which bits of the index one pass holds.

    A program holds 2**`sheet_bits` sheets of `height` × 2**`column_bits` amplitudes. Columns are
    the lowest bits of the index; `row_bits` start at bit `start`, and the sheets' bits follow
    them. The pass transforms the row and sheet bits, and the columns too if they end at `start`
    and `transforms_columns` is set. Rows beyond 2**`row_bits` hold further states.
    """

    height: int
    column_bits: int
    start: int
    row_bits: int
    sheet_bits: int
    warps: int
    transforms_columns: bool = False


def diagonal_tiles(qubits: int, dtype: np.dtype, target: Target) -> tuple[DiagonalTile, ...]:
    """The passes that between them transform every bit once, lowest bits first."""
    side = 6 if dtype == np.complex64 else 5
    columns = min(qubits, side)
    rows = min(qubits - columns, side)
    tiles = [DiagonalTile(1 << side, columns, columns, rows, 0, 4, transforms_columns=True)]
    done = columns + rows
    while done < qubits:
        passes = -(-(qubits - done) // (side + 2))
        bits = -(-(qubits - done) // passes)
        rows = 0 if bits <= 4 else min(bits, side)
        columns = min(2 * side - bits, 8)
        tiles.append(DiagonalTile(1 << rows, columns, done, rows, bits - rows, 4))
        done += bits
    return tuple(tiles)
