"""Circuits of diagonal phases and Hadamard layers, in as few passes over the state as fit."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from . import hadamard
from .launch import below, both, launch, load, positions, store
from .pairs import Pair, deinterleave, interleave
from .phases import Polynomial, pair_index
from .tiles import DiagonalTile, Target
from .turns import phasor

# Longer passes would only save memory traffic that arithmetic already hides, and compile slowly.
_MAX_STEPS = 4


def diagonal_states(
    steps: str,
    turns: Polynomial,
    gain: jax.Array,
    out: jax.ShapeDtypeStruct,
    tiles: Sequence[DiagonalTile],
    target: Target,
) -> jax.Array:
    """Applies `steps` to the uniform state: "D" is e^(iθ), and "H" a Hadamard on every qubit.

    The first step is a "D". Each finished row is multiplied by its `gain`, of shape (rows, 1).
    """
    passes = _schedule(steps, tiles)
    states = None
    for number, (tile, tile_steps) in enumerate(passes, 1):
        states = _run_pass(
            states, tile_steps, turns, gain if number == len(passes) else None, out, tile, target
        )
    assert states is not None
    return states


def _schedule(steps: str, tiles: Sequence[DiagonalTile]) -> list[tuple[DiagonalTile, str]]:
    """Hadamard layers visit the tiles back and forth, so the pass that ends one starts the next."""
    order = list(tiles)
    visits = []
    for step in steps:
        if step == "D":
            visits.append((order[0], step))
        else:
            visits += [(tile, step) for tile in order]
            order.reverse()
    passes = []
    for tile, group in itertools.groupby(visits, lambda visit: visit[0]):
        run = "".join(step for _, step in group)
        passes += [(tile, run[k : k + _MAX_STEPS]) for k in range(0, len(run), _MAX_STEPS)]
    return passes


def _run_pass(
    states: jax.Array | None,
    steps: str,
    turns: Polynomial,
    gain: jax.Array | None,
    out: jax.ShapeDtypeStruct,
    tile: DiagonalTile,
    target: Target,
) -> jax.Array:
    rows, size = out.shape
    real = jnp.finfo(out.dtype).dtype
    inner = [
        *range(tile.column_bits),
        *range(tile.start, tile.start + tile.row_bits + tile.sheet_bits),
    ]
    operands: dict[str, Any] = {} if states is None else {"states": states}
    if "D" in steps:
        operands["terms"] = jnp.concatenate(turns.blocks(inner), 1)
    if "H" in steps and tile.row_bits:
        operands["left"] = hadamard.hadamard_matrix(tile.height, tile.row_bits, real)
    if "H" in steps and tile.transforms_columns:
        operands["right"] = hadamard.hadamard_matrix(_width(tile), tile.column_bits, real)
    if gain is not None:
        operands["gain"] = gain

    def kernel(*refs: Any) -> None:
        _kernel(dict(zip(operands, refs[:-1], strict=True)), refs[-1], steps, tile)

    return launch(
        kernel,
        [jnp.asarray(operand) for operand in operands.values()],
        [out],
        name="diagonal",
        programs=pl.cdiv(rows * (size >> len(inner)), tile.height >> tile.row_bits),
        warps=tile.warps,
        target=target,
        aliases=None if states is None else {0: 0},
    )[0]


def _width(tile: DiagonalTile) -> int:
    """A sheet's width in amplitudes: tiny states are padded to the least that a dot takes."""
    return max(1 << tile.column_bits, hadamard.MIN_SIDE if tile.transforms_columns else 1)


def _kernel(refs: dict[str, Any], out_ref: Any, steps: str, tile: DiagonalTile) -> None:
    num_rows, qubits = out_ref.shape[0], out_ref.shape[1].bit_length() - 2
    width, num_sheets = _width(tile), 1 << tile.sheet_bits
    stop = tile.start + tile.row_bits + tile.sheet_bits
    gap_bits = tile.start - tile.column_bits
    outer_bits = gap_bits + qubits - stop

    # A block is one state's amplitudes at one setting of the bits that the tile does not hold.
    blocks_per_program = tile.height >> tile.row_bits
    line = positions(tile.height, 0)
    block = pl.program_id(0) * blocks_per_program + positions(1, 0)
    if blocks_per_program > 1:
        block += line >> tile.row_bits
    rows, outer = block >> outer_bits, block & ((1 << outer_bits) - 1)
    in_batch = below(block, num_rows << outer_bits, blocks_per_program)
    first = (
        ((outer >> gap_bits) << stop)
        + ((line & ((1 << tile.row_bits) - 1)) << tile.start)
        + ((outer & ((1 << gap_bits) - 1)) << tile.column_bits)
    )
    lanes = positions(2 * width, 1)
    mask = both(in_batch, below(lanes, 2 << tile.column_bits, 2 * width))
    columns = [
        2 * (first + (sheet << (tile.start + tile.row_bits))) + lanes for sheet in range(num_sheets)
    ]

    @functools.cache
    def phasors() -> list[Pair]:
        bits = [(positions(width, 1) >> k) & 1 for k in range(tile.column_bits)]
        bits += [(line >> k) & 1 for k in range(tile.row_bits)]
        read = functools.cache(lambda term: load(refs["terms"], block, term, in_batch))
        thetas = _phases(read, bits, tile.sheet_bits)
        return [phasor(jnp.broadcast_to(theta, (tile.height, width))) for theta in thetas]

    # `planes` lists the sheets' real and imaginary parts, or just their interleaved values when
    # nothing tells the two apart. `norm` is the norm of the whole state as they stand.
    interleaved = "D" not in steps and not tile.transforms_columns
    if "states" in refs:
        sheets = [load(refs["states"], rows, index, mask) for index in columns]
        planes = [sheets] if interleaved else _planes([*map(deinterleave, sheets)])
        norm = 1.0
    else:
        planes, steps, norm = _planes(phasors()), steps[1:], 2 ** (qubits / 2)

    for step in steps:
        if step == "D":
            pairs = map(Pair, *planes)
            planes = _planes([a.times(b) for a, b in zip(pairs, phasors(), strict=True)])
            continue
        # The largest power of two that keeps every operand of a dot within float16's range.
        growth = 2 ** ((tile.row_bits + tile.sheet_bits) / 2)
        scale = 2.0 ** (int(2**40 / (norm * growth)).bit_length() - 26)
        planes = [_transform([sheet * scale for sheet in plane], refs) for plane in planes]
        norm *= scale * growth * 2 ** (tile.column_bits / 2 * tile.transforms_columns)

    gain = load(refs["gain"], rows, 0, in_batch) * (1 / norm) if "gain" in refs else 1 / norm
    for index, *parts in zip(columns, *planes, strict=True):
        parts = [part * gain for part in parts]
        store(out_ref, rows, index, parts[0] if interleaved else interleave(*parts), mask)


def _planes(pairs: Sequence[Pair]) -> list[list[jax.Array]]:
    return [[pair.re for pair in pairs], [pair.imag for pair in pairs]]


def _transform(sheets: list[jax.Array], refs: dict[str, Any]) -> list[jax.Array]:
    sheets = hadamard.butterflies(sheets)
    for axis, side in enumerate(["left", "right"]):
        if side in refs:
            matrix = refs[side][...]
            sheets = [hadamard.multiply(matrix, sheet, axis) for sheet in sheets]
    return sheets


def _phases(
    read: Callable[[int], jax.Array], bits: list[jax.Array], sheet_bits: int
) -> list[jax.Array]:
    """θ on each sheet, from a reader of the terms (c, a, J) and the bits that vary within one."""
    count = len(bits) + sheet_bits
    theta = read(0)
    bits = [bit.astype(theta.dtype) for bit in bits]

    def coupling(first: int, second: int) -> jax.Array:
        return read(1 + count + int(pair_index(first, second, count)))

    def slope(bit: int, others: range) -> jax.Array:
        return sum((bits[other] * coupling(bit, other) for other in others), read(1 + bit))

    # Rows come before columns, so that most partial sums are vectors and not whole sheets.
    for bit in reversed(range(len(bits))):
        theta += bits[bit] * slope(bit, range(len(bits) - 1, bit, -1))
    thetas = [theta]
    for bit in range(len(bits), count):
        slopes = [slope(bit, range(len(bits) - 1, -1, -1))]
        for other in range(len(bits), bit):
            slopes += [value + coupling(bit, other) for value in slopes]
        thetas += [value + step for value, step in zip(thetas, slopes, strict=True)]
    return thetas
