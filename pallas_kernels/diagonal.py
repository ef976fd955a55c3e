"""Circuits of diagonal phases and Hadamard layers, in as few passes over the state as fit."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from . import hadamard
from .diagonal_pass import run_pass
from .launch import launch
from .phases import Polynomial
from .tiles import DiagonalTile, Target

# Longer passes would only save memory traffic that arithmetic already hides, and compile slowly.
_MAX_STEPS = 4


def diagonal_states(
    steps: str,
    turns: Polynomial,
    valid: jax.Array,
    fill: float,
    out: jax.ShapeDtypeStruct,
    tiles: Sequence[DiagonalTile],
    target: Target,
) -> jax.Array:
    """Applies `steps` to the uniform state: "D" is e^(iθ), and "H" a Hadamard on every qubit.

    The first step is a "D". `valid` has a flag for each row or for each term; a row with a false
    one becomes `fill`, which is NaN or 0.
    """
    (tile, first), *rest = _schedule(steps, tiles)
    terms = _terms(turns, tile)
    if len(terms) > len(valid):
        valid = jnp.repeat(valid.all(1, keepdims=True), len(terms) // len(valid), 0)
    # A term's last bit, worth 2e-9 radians, carries the flag. That saves a pass over the terms.
    operands = {"terms": jnp.where(valid, terms >> 1 << 1, 1)}
    states = _launch_pass(first, operands, out, tile, target, fill)
    return _run_passes(rest, states, {}, turns, target)


def evolved(
    states: jax.Array,
    gain: jax.Array,
    steps: str,
    turns: Polynomial | None,
    tiles: Sequence[DiagonalTile],
    target: Target,
) -> jax.Array:
    """Applies `steps` to `gain * states`. The gains, (rows, 1), must bring norms to 1 or under."""
    return _run_passes(_schedule(steps, tiles), states, {"gain": gain}, turns, target)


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


def _terms(turns: Polynomial, tile: DiagonalTile) -> jax.Array:
    stop = tile.start + tile.row_bits + tile.sheet_bits
    return turns.blocks([*range(tile.column_bits), *range(tile.start, stop)]).terms


def _run_passes(
    passes: Sequence[tuple[DiagonalTile, str]],
    states: jax.Array,
    operands: dict[str, Any],
    turns: Polynomial | None,
    target: Target,
) -> jax.Array:
    """`operands` are for the first pass alone."""
    out = jax.ShapeDtypeStruct(states.shape, states.dtype)
    for tile, steps in passes:
        if turns is not None and "D" in steps:
            operands["terms"] = _terms(turns, tile)
        states, operands = (
            _launch_pass(steps, {"states": states, **operands}, out, tile, target),
            {},
        )
    return states


def _launch_pass(
    steps: str,
    operands: dict[str, Any],
    out: jax.ShapeDtypeStruct,
    tile: DiagonalTile,
    target: Target,
    fill: float = 0.0,
) -> jax.Array:
    rows, size = out.shape
    real = jnp.finfo(out.dtype).dtype
    if "H" in steps and tile.row_bits:
        operands["left"] = hadamard.hadamard_matrix(tile.row_bits, real)
    if "H" in steps and tile.transforms_columns:
        operands["right"] = hadamard.hadamard_matrix(tile.column_bits, real)

    def kernel(*refs: Any) -> None:
        run_pass(dict(zip(operands, refs[:-1], strict=True)), refs[-1], steps, fill, tile, target)

    blocks = rows * (size >> tile.column_bits >> tile.row_bits >> tile.sheet_bits)
    return launch(
        kernel,
        [jnp.asarray(operand) for operand in operands.values()],
        [out],
        name="diagonal",
        programs=pl.cdiv(blocks, tile.height >> tile.row_bits),
        warps=tile.warps,
        target=target,
        # The caller may still need the states that come with a gain.
        aliases={0: 0} if "states" in operands and "gain" not in operands else None,
    )[0]
