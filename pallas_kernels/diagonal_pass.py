"""The kernel of one pass: phases and Hadamards on the bits that a tile holds."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from . import fragments, hadamard
from .launch import below, both, load, positions, store, zeros_laid_out_for
from .pairs import Pair, deinterleave, interleave
from .phases import pair_index
from .tiles import DiagonalTile, Target
from .turns import phasor


class _Sheets:
    """Where this program's sheets lie in the states."""

    def __init__(self, num_rows: int, qubits: int, tile: DiagonalTile) -> None:
        self.tile = tile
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
        shape = self.tile.height, self.width, self.tile.warps
        return (
            [fragments.from_fragments(s, *shape) for s in sheets] if self.in_fragments else sheets
        )

    def store(self, ref: Any, sheets: Sequence[jax.Array]) -> None:
        for columns, sheet in zip(self.columns, sheets, strict=True):
            if self.in_fragments:
                sheet = fragments.to_fragments(sheet, self.width, self.tile.warps)
            store(ref, self.rows, columns, sheet, self.mask)

    def index_bits(self) -> list[tuple[int, int]]:
        """For each bit of the index that varies within a sheet: the axis, and the bit along it."""
        tile = self.tile
        if self.in_fragments:
            return fragments.index_bits(tile.height, self.width, tile.warps)
        return [(1, k) for k in range(tile.column_bits)] + [(0, k) for k in range(tile.row_bits)]

    def operand_zeros(self, ref: Any) -> jax.Array:
        """A sheet of zeros, spread over threads as the first dot will want its operand."""
        shape = self.tile.height, self.width
        index = 8 * positions(math.prod(shape) // 8, 0) + positions(8, 1)
        zeros = zeros_laid_out_for(ref, jnp.int32(0), plt.max_contiguous(index, (1, 2)))
        if not self.tile.row_bits:
            return fragments.from_fragments(zeros, *shape, self.tile.warps)
        return fragments.from_fragments(zeros, *shape[::-1], self.tile.warps).T


def run_pass(
    refs: dict[str, Any], out_ref: Any, steps: str, fill: float, tile: DiagonalTile, target: Target
) -> None:
    """Applies `steps` to `refs["states"]`, or to the uniform state if there are none."""
    qubits = out_ref.shape[1].bit_length() - 2
    place = _Sheets(out_ref.shape[0], qubits, tile)
    is_fresh = "states" not in refs
    phasors: list[Pair] = []
    if "D" in steps:
        count = refs["terms"].shape[1]
        terms = [load(refs["terms"], place.block, k, place.exists) for k in range(count)]
        zeros = jnp.zeros((tile.height, place.width), terms[0].dtype)
        if is_fresh:
            zeros = place.operand_zeros(refs["terms"])
        phasors = [_phasor(theta + zeros, target) for theta in _phases(terms, place)]

    # `planes` lists the sheets' real and imaginary parts, or just their interleaved values when
    # nothing tells the two apart. `norm` bounds the norm of the whole state as they stand.
    interleaved = "D" not in steps and not tile.transforms_columns
    gain: Any = 1.0
    if is_fresh:
        planes, steps, norm = _planes(phasors), steps[1:], 2 ** (qubits / 2)
        is_invalid = functools.reduce(jnp.bitwise_or, terms) & 1 == 1
        gain = jnp.where(is_invalid, fill, jnp.ones(is_invalid.shape, out_ref.dtype))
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
            planes, norm = [[sheet * scale for sheet in plane] for plane in planes], norm * scale
        planes = [hadamard.butterflies(plane) for plane in planes]
        for axis, matrix in matrices.items():
            planes = [[hadamard.multiply(matrix, s, axis) for s in plane] for plane in planes]
        norm *= growth * 2 ** (tile.column_bits / 2 * tile.transforms_columns)

    gain *= 1 / norm
    planes = [[sheet * gain for sheet in plane] for plane in planes]
    place.store(out_ref, planes[0] if interleaved else [*map(interleave, *planes)])


def _phasor(turns: jax.Array, target: Target) -> Pair:
    if target.platform != "cuda" or turns.dtype != jnp.uint32:
        return phasor(turns)
    # Within ±π these instructions err by under 5e-7, and cost a fifth of the portable series.
    angle = jax.lax.bitcast_convert_type(turns, jnp.int32).astype(jnp.float32) * (math.pi / 2**31)
    (cos,), (sin,) = (
        plt.elementwise_inline_asm(
            f"{name}.approx.ftz.f32 $0, $1;",
            args=[angle],
            constraints="=f,f",
            pack=1,
            result_shape_dtypes=[jax.ShapeDtypeStruct(angle.shape, angle.dtype)],
        )
        for name in ("cos", "sin")
    )
    return Pair(cos, sin)


def _planes(pairs: Sequence[Pair]) -> list[list[jax.Array]]:
    return [[pair.re for pair in pairs], [pair.imag for pair in pairs]]


def _phases(terms: Sequence[jax.Array], place: _Sheets) -> list[jax.Array]:
    """θ on each sheet, from the terms: c if there is one, then a, then J."""
    bits = place.index_bits()
    count = len(bits) + place.tile.sheet_bits
    start = len(terms) - count * (count + 1) // 2
    theta = terms[0] if start else jnp.zeros_like(terms[0])
    seen: dict[int, jax.Array] = {}

    def coupling(first: int, second: int) -> jax.Array:
        return terms[start + count + int(pair_index(first, second, count))]

    def slope(bit: int) -> jax.Array:
        couplings = (value * coupling(bit, other) for other, value in seen.items())
        return sum(couplings, terms[start + bit])

    def varies_in_thread(bit: int) -> tuple[bool, bool]:
        axis, position = bits[bit]
        is_contracted = axis == (0 if place.tile.row_bits else 1)
        return (position not in (1, 2) if is_contracted else position == 3), position > 2

    index = positions(place.tile.height, 0), positions(place.width, 1)
    # Bits that vary within a thread are constants in its code, and cheapest taken last.
    for bit in sorted(range(len(bits)), key=varies_in_thread):
        axis, position = bits[bit]
        value = ((index[axis] >> position) & 1).astype(theta.dtype)
        theta += value * slope(bit)
        seen[bit] = value
    thetas = [theta]
    for bit in range(len(bits), count):
        slopes = [slope(bit)]
        for other in range(len(bits), bit):
            slopes += [value + coupling(bit, other) for value in slopes]
        thetas += [value + step for value, step in zip(thetas, slopes, strict=True)]
    return thetas
