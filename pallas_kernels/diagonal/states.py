"""Circuits of diagonal phases and Hadamard layers, in as few passes over the state as fit."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax

from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax._arithmetic.polynomials import Polynomial
from qdp_jax._arithmetic.turns import flagged
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.diagonal import tiles
from qdp_jax.pallas_kernels.diagonal.butterfly_pass import butterfly_pass
from qdp_jax.pallas_kernels.diagonal.diagonal_pass import diagonal_pass
from qdp_jax.pallas_kernels.diagonal.mirrored_pass import mirrored_pass
from qdp_jax.pallas_kernels.diagonal.summed_pass import summed_pass
from qdp_jax.pallas_kernels.diagonal.tiles import DiagonalTile

# Longer passes would only save memory traffic that arithmetic already hides, and compile slowly.
_MAX_STEPS = 4


def diagonal_states(
    steps: str, turns: Polynomial, fill: float, out: jax.ShapeDtypeStruct, target: Target
) -> jax.Array:
    """Applies `steps` to the uniform state: "D" is e^(iθ), and "H" a Hadamard on every qubit.

    The first step is a "D". A row with a `flagged` term becomes `fill`, which is NaN or 0.
    """
    rows = out.shape[0]
    mirrored = tiles.mirrored_tile(rows, turns.qubits, out.dtype, target)
    if mirrored is not None and (steps == "DH" or (steps == "DHD" and not mirrored.outer_bits)):
        return mirrored_pass(_settled(turns, 0), steps == "DHD", fill, out, mirrored, target)
    summed = None
    if steps == "DH":
        summed = tiles.summed_tile(turns.qubits, out.dtype)
    elif steps == "DHD":
        summed = tiles.summed_tile_with_phases(rows, turns.qubits, out.dtype)
    if summed is not None:
        terms = _flagged_blocks(_settled(turns, summed.bits), range(summed.bits))
        states = summed_pass(terms, steps == "DHD", fill, out, summed, target)
        for later in tiles.butterfly_tiles(summed.bits, turns.qubits, out.dtype, target):
            states = butterfly_pass(states, 2.0**-later.bits, later, target)
        return states
    (tile, first), *rest = _schedule(steps, turns.qubits, out.dtype, target)
    turns = _settled(turns, len(tile.bits))
    operands = {"terms": _flagged_blocks(turns, tile.bits)}
    states = diagonal_pass(first, operands, out, tile, target, fill)
    return _run_passes(rest, states, {}, turns, target)


def evolved(
    states: jax.Array, gain: jax.Array, steps: str, turns: Polynomial | None, target: Target
) -> jax.Array:
    """Applies `steps` to `gain * states`. The gains, (rows, 1), must bring norms to 1 or under."""
    passes = _schedule(steps, ceil_log2(states.shape[1]), states.dtype, target)
    return _run_passes(passes, states, {"gain": gain}, turns, target)


def _settled(turns: Polynomial, held: int) -> Polynomial:
    """Left alone, XLA would compile the whole mapping again into each use of a block's terms."""
    return turns if turns.qubits <= held else jax.lax.optimization_barrier(turns)


def _flagged_blocks(turns: Polynomial, bits: Sequence[int]) -> jax.Array:
    """The terms of each block, all flagged if any of its row's are."""
    terms, rows = turns.blocks(bits).terms, len(turns.terms)
    if len(terms) == rows:
        return terms
    valid = (turns.terms & 1 == 0).all(1)[:, None, None]
    return flagged(terms.reshape(rows, -1, terms.shape[1]), valid).reshape(terms.shape)


def _schedule(steps: str, qubits: int, dtype: Any, target: Target) -> list[tuple[Any, str]]:
    """Hadamard layers visit the tiles back and forth, so the pass that ends one starts the next."""
    order = list(tiles.diagonal_tiles(qubits, dtype, "HD" in steps, target))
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


def _run_passes(
    passes: Sequence[tuple[Any, str]],
    states: jax.Array,
    operands: dict[str, Any],
    turns: Polynomial | None,
    target: Target,
) -> jax.Array:
    """`operands` are for the first pass alone."""
    out = jax.ShapeDtypeStruct(states.shape, states.dtype)
    for tile, steps in passes:
        if not isinstance(tile, DiagonalTile):
            states = butterfly_pass(states, 2 ** (-tile.bits / 2), tile, target)
            continue
        if turns is not None and "D" in steps:
            operands["terms"] = turns.blocks(tile.bits).terms
        states = diagonal_pass(steps, {"states": states, **operands}, out, tile, target)
        operands = {}
    return states
