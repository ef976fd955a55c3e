"""The kernel of one pass: phases and Hadamards on the bits that a tile holds."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from qdp_jax._arithmetic import hadamard
from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax._arithmetic.pairs import Pair, deinterleave, interleave
from qdp_jax.pallas_kernels import fragments
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import below, both, load, positions, store
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.diagonal import sheet_transform
from qdp_jax.pallas_kernels.diagonal.sheet_phases import Terms, index_bits, phasor
from qdp_jax.pallas_kernels.diagonal.tiles import DiagonalTile, float64_dot_lines


class _Sheets:
    """Where this program's sheets lie in the states."""

    def __init__(self, num_rows: int, qubits: int, real: Any, tile: DiagonalTile) -> None:
        self.tile = tile
        # A thread has two neighbouring columns of a dot's result, but moves 16 bytes at a time.
        # So in complex128 the second lies after the first of all these threads.
        self.threads = 1
        if real == jnp.float64:
            self.threads = 32 * min(tile.warps, tile.height // float64_dot_lines())
        # Tiny states are padded to the least that a dot takes.
        self.width = max(1 << tile.column_bits, hadamard.MIN_SIDE * tile.transforms_columns)
        self.in_fragments = tile.transforms_columns and tile.row_bits > 0
        stop = tile.start + tile.row_bits + tile.sheet_bits
        gap_bits = tile.start - tile.column_bits
        outer_bits = gap_bits + qubits - stop

        # A block is one state's amplitudes at one setting of the bits that the tile does not hold.
        count, line = tile.height >> tile.row_bits, positions(tile.height, 0)
        self.block = pl.program_id(0) * count + (0 if tile.row_bits else line)
        self.exists = below(self.block, num_rows << outer_bits, count)
        self.rows, outer = self.block >> outer_bits, self.block & ((1 << outer_bits) - 1)
        first = (outer >> gap_bits << stop) + ((outer & ((1 << gap_bits) - 1)) << tile.column_bits)
        lanes = positions(2 * self.width * (tile.height if self.in_fragments else 1), 1)
        if tile.row_bits and not self.in_fragments:
            first += line << tile.start
        self.mask = both(self.exists, below(lanes, 2 << tile.column_bits, 2 * self.width))
        stride = 1 << (tile.start + tile.row_bits)
        self.columns = [2 * (first + k * stride) + lanes for k in range(1 << tile.sheet_bits)]

    def load(self, ref: Any) -> list[jax.Array]:
        sheets = [load(ref, self.rows, columns, self.mask) for columns in self.columns]
        if not self.in_fragments:
            return sheets
        shape = self.tile.height, self.width, self.tile.warps
        return [fragments.from_fragments(_swapped(s, 2, self.threads), *shape) for s in sheets]

    def store(self, ref: Any, sheets: Sequence[jax.Array]) -> None:
        for columns, sheet in zip(self.columns, sheets, strict=True):
            if self.in_fragments:
                sheet = fragments.to_fragments(sheet, self.width, self.tile.warps)
                sheet = _swapped(sheet, self.threads, 2)
            store(ref, self.rows, columns, sheet, self.mask)

    def index_bits(self) -> list[tuple[int, int]]:
        """For each bit of the index that varies within a sheet: the axis, and the bit along it."""
        tile = self.tile
        if self.in_fragments:
            bits = fragments.index_bits(tile.height, self.width, tile.warps)
            bits.insert(ceil_log2(self.threads), bits.pop(0))
            return bits
        return [(1, k) for k in range(tile.column_bits)] + [(0, k) for k in range(tile.row_bits)]


def _swapped(values: jax.Array, outer: int, inner: int) -> jax.Array:
    """A line of interleaved complex values, with each (outer, inner) block of them transposed."""
    if 1 in (outer, inner):
        return values
    return values.reshape(-1, outer, inner, 2).swapaxes(1, 2).reshape(1, -1)


def diagonal_pass(
    steps: str,
    operands: dict[str, Any],
    out: jax.ShapeDtypeStruct,
    tile: DiagonalTile,
    target: Target,
    fill: float = 0.0,
) -> jax.Array:
    """Applies `steps` to `operands["states"]`, or to the uniform state if there are none.

    Phases need "terms", a line for each block. A "gain" scales the states first.
    """
    real = jnp.finfo(out.dtype).dtype
    if "H" in steps and tile.row_bits:
        operands["left"] = sheet_transform.matrix_for(tile, 0, real)
    if "H" in steps and tile.transforms_columns:
        operands["right"] = sheet_transform.matrix_for(tile, 1, real)

    def kernel(*refs: Any) -> None:
        _kernel(dict(zip(operands, refs[:-1], strict=True)), refs[-1], steps, fill, tile, target)

    blocks = math.prod(out.shape) >> len(tile.bits)
    return launch(
        kernel,
        [jnp.asarray(operand) for operand in operands.values()],
        [out],
        name="diagonal",
        programs=pl.cdiv(blocks, tile.height >> tile.row_bits),
        warps=tile.warps,
        target=target,
        most_registers=tile.most_registers,
        # The caller may still need the states that come with a gain.
        aliases={0: 0} if "states" in operands and "gain" not in operands else None,
    )[0]


def _kernel(
    refs: dict[str, Any], out_ref: Any, steps: str, fill: float, tile: DiagonalTile, target: Target
) -> None:
    qubits = out_ref.shape[1].bit_length() - 2
    place = _Sheets(out_ref.shape[0], qubits, out_ref.dtype, tile)
    is_fresh = "states" not in refs
    if "D" in steps:
        terms = _terms(refs["terms"], place)
        phasors = _phasors(refs["terms"], terms, place, is_fresh, 0 if tile.row_bits else 1, target)

    # `planes` lists the sheets' real and imaginary parts, or just their interleaved values when
    # nothing tells the two apart. `norm` bounds the norm of the whole state as they stand.
    interleaved = "D" not in steps and not tile.transforms_columns
    gain: Any = 1.0
    if is_fresh:
        planes, steps, norm = _planes(phasors), steps[1:], 2 ** (qubits / 2)
        if "D" in steps and tile.row_bits and refs["terms"].dtype == jnp.uint32:
            # These are made again sooner than they could be kept and moved to other threads.
            phasors = _phasors(refs["terms"], terms, place, is_fresh, 1, target)
        is_invalid = terms.is_flagged
        gain = jnp.where(is_invalid, fill, jnp.ones(is_invalid.shape, out_ref.dtype))
        # Where warps share a line, Triton would load its terms again to scale a dot's result.
        if not tile.row_bits and tile.warps > tile.height // 16:
            planes, gain = _scaled(planes, gain), 1.0
    else:
        sheets, norm = place.load(refs["states"]), 1.0
        if "gain" in refs:
            sheets = [sheet * load(refs["gain"], place.rows, 0, place.exists) for sheet in sheets]
        planes = [sheets] if interleaved else _planes([*map(deinterleave, sheets)])

    matrices = {
        axis: refs[side][...] for axis, side in enumerate(["left", "right"]) if side in refs
    }
    for number, step in enumerate(steps):
        if step == "D":
            pairs = zip(map(Pair, *planes), phasors, strict=True)
            planes = _planes([value.times(phase) for value, phase in pairs])
            continue
        growth = 2 ** ((tile.row_bits + tile.sheet_bits) / 2)
        # Fresh phases have size 1. Anything else is brought to the top of float16's range, which
        # no value can pass, so that the smallest keep their low bits.
        if number or not is_fresh:
            scale = 2.0 ** math.floor(15 - math.log2(norm * growth))
            planes, norm = _scaled(planes, scale), norm * scale
        planes = [hadamard.butterflies(plane) for plane in planes]
        for axis, matrix in matrices.items():
            transform = functools.partial(sheet_transform.transformed, tile, axis, matrix)
            planes = [[*map(transform, plane)] for plane in planes]
        norm *= growth * 2 ** (tile.column_bits / 2 * tile.transforms_columns)

    planes = _scaled(planes, gain * (1 / norm))
    place.store(out_ref, planes[0] if interleaved else [*map(interleave, *planes)])


def _planes(pairs: Sequence[Pair]) -> list[list[jax.Array]]:
    return [[pair.re for pair in pairs], [pair.imag for pair in pairs]]


def _scaled(planes: list[list[jax.Array]], factor: Any) -> list[list[jax.Array]]:
    return [[sheet * factor for sheet in plane] for plane in planes]


def _terms(ref: Any, place: _Sheets) -> Terms:
    values = [load(ref, place.block, k, place.exists) for k in range(ref.shape[1])]
    return Terms(values, len(place.index_bits()) + place.tile.sheet_bits)


def _phasors(
    ref: Any, terms: Terms, place: _Sheets, is_fresh: bool, contracted: int, target: Target
) -> list[Pair]:
    """e^(iθ) on each sheet. A fresh pass holds them as a dot over the `contracted` axis would."""
    tile, shape = place.tile, (place.tile.height, place.width)
    zeros = jnp.zeros(shape, ref.dtype)
    if is_fresh:
        operand = functools.partial(fragments.operand_zeros, ref, warps=tile.warps)
        zeros = operand(*shape) if contracted else operand(*shape[::-1]).T
    bits = index_bits(place.index_bits(), shape, contracted, ref.dtype)
    return [phasor(theta + zeros, target) for theta in terms.on_sheets(bits, tile.sheet_bits)]
