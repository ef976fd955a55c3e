"""The kernel of a pass that only applies Hadamards to some high bits, by sums and differences."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import (
    load,
    max_contiguous,
    positions,
    store,
    zeros_laid_out_for,
)
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.diagonal.tiles import ButterflyTile


def butterfly_pass(
    states: jax.Array, gain: float, tile: ButterflyTile, target: Target
) -> jax.Array:
    """Transforms `gain * states` in place, without normalising."""
    return launch(
        functools.partial(_kernel, gain=gain, tile=tile),
        [states],
        [jax.ShapeDtypeStruct(states.shape, states.dtype)],
        name="butterflies",
        programs=states.size >> tile.column_bits >> tile.bits,
        warps=tile.warps,
        target=target,
        aliases={0: 0},
    )[0]


def _kernel(states_ref: Any, out_ref: Any, *, gain: float, tile: ButterflyTile) -> None:
    """A program holds a line of real values for each setting of the tile's bits."""
    bits, width = tile.bits, 2 << tile.column_bits
    gap_bits = tile.start - tile.column_bits
    outer_bits = out_ref.shape[1].bit_length() - 2 - bits - tile.column_bits
    program = pl.program_id(0)
    row, outer = program >> outer_bits, program & ((1 << outer_bits) - 1)
    first = (outer >> gap_bits << tile.start + bits + 1) + (outer & (1 << gap_bits) - 1) * width

    def columns(lines: jax.Array) -> jax.Array:
        return max_contiguous(
            first + (lines << tile.start + 1) + positions(width, 1), (1, tile.run)
        )

    # Triton gives each thread the lines that differ in the highest bits.
    held = min(((width << bits) // (32 * tile.warps * tile.run)).bit_length() - 1, bits)
    lines, rest = positions(1 << bits, 0), bits - held
    values = butterflies(load(states_ref, row, columns(lines)) * gain, held)
    if rest:
        # One exchange through shared memory makes the other bits the highest.
        lines = ((lines & (1 << held) - 1) << rest) + (lines >> held)
        values = zeros_laid_out_for(out_ref, row, columns(lines)) + values
        values = _rotated(butterflies(values, rest), held)
    store(out_ref, row, columns(lines), values)


def butterflies(values: jax.Array, bits: int) -> jax.Array:
    """Transforms the highest bits of the line's number, which thereby become its lowest."""
    for _ in range(bits):
        a, b = jnp.unstack(values.reshape(2, len(values) // 2, -1).transpose(1, 2, 0), axis=-1)
        values = jnp.stack([a + b, a - b], -1).transpose(0, 2, 1).reshape(values.shape)
    return values


def _rotated(values: jax.Array, bits: int) -> jax.Array:
    """The lines renumbered, so that the highest bits become the lowest."""
    return values.reshape(1 << bits, len(values) >> bits, -1).swapaxes(0, 1).reshape(values.shape)
