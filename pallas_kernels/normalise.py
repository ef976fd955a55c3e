"""Amplitude states: each row over its norm, padded with zeros."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from .launch import below, both, launch, load, positions, store
from .pairs import interleave
from .scaling import Norm, scale_for
from .tiles import NormaliseTile, Target, ceil_log2

# Neither field of a `Norm` is ever negative.
_PENDING = -1.0
# Polls, of about a microsecond each, before a program stops waiting for the others of its row.
_PATIENCE = 200


@dataclasses.dataclass(frozen=True)
class _Layout:
    """How rows are cut into tiles. Widths count real values, so two for a complex one."""

    tile: NormaliseTile
    parts: int
    width: int
    dtype: Any

    @property
    def block(self) -> int:
        return self.parts * self.tile.columns

    @property
    def input_chunks(self) -> int:
        return pl.cdiv(self.width, self.block)

    def place(self, chunks: int) -> tuple[jax.Array, jax.Array]:
        """This program's rows and its chunk of them."""
        program, count = pl.program_id(0), jnp.int32(chunks)
        rows = jax.lax.div(program, count) * self.tile.rows + positions(self.tile.rows, 0)
        return rows, jax.lax.rem(program, count)

    def read(self, x_ref: Any, rows: jax.Array, chunk: jax.Array, chunks: int) -> jax.Array:
        columns = chunk * self.block + positions(self.block, 1)
        in_row = columns < self.width if self.width < chunks * self.block else None
        mask = both(below(rows, x_ref.shape[0], self.tile.rows), in_row)
        return load(x_ref, rows, columns, mask).astype(self.dtype)


def normalised_states(
    x: jax.Array,
    out: jax.ShapeDtypeStruct,
    *,
    working_dtype: Any,
    tolerance: float | None,
    fill: float,
    tile: NormaliseTile,
    target: Target,
) -> jax.Array:
    """Encodes the rows of `x`; an invalid row becomes `fill`.

    With a `tolerance`, rows are not divided but must have a norm that close to 1.
    """
    rows, size = out.shape
    parts = 2 if jnp.iscomplexobj(x) else 1
    layout = _Layout(tile, parts, parts * x.shape[1], working_dtype)
    chunks = size // tile.columns
    row_blocks = pl.cdiv(rows, tile.rows)
    run = functools.partial(launch, warps=tile.warps, target=target)
    write = functools.partial(
        run,
        functools.partial(_write_kernel, layout=layout, size=size, tolerance=tolerance, fill=fill),
        name="normalise",
        programs=row_blocks * chunks,
    )
    if chunks == 1:
        return write([x], [out])[0]
    board = jax.ShapeDtypeStruct((rows, 2 * layout.input_chunks), working_dtype)
    if tile.cooperative:
        pending = jnp.full(board.shape, _PENDING, board.dtype)
        return write([x, pending], [out, board], aliases={1: 1})[0]
    (norms,) = run(
        functools.partial(_norm_kernel, layout=layout),
        [x],
        [board],
        name="partial_norms",
        programs=row_blocks * layout.input_chunks,
    )
    return write([x, jnp.concatenate(Norm(*jnp.split(norms, 2, 1)).merged(), 1)], [out])[0]


def _publish(board_ref: Any, rows: jax.Array, chunk: jax.Array, norm: Norm) -> None:
    for field, value in enumerate(norm):
        store(board_ref, rows, field * (board_ref.shape[1] // 2) + chunk, value)


def _norm_kernel(x_ref: Any, board_ref: Any, *, layout: _Layout) -> None:
    rows, chunk = layout.place(layout.input_chunks)
    _publish(board_ref, rows, chunk, Norm.of(layout.read(x_ref, rows, chunk, layout.input_chunks)))


def _write_kernel(
    x_ref: Any, *refs: Any, layout: _Layout, size: int, tolerance: float | None, fill: float
) -> None:
    tile = layout.tile
    chunks = size // tile.columns
    rows, chunk = layout.place(chunks)
    values = layout.read(x_ref, rows, chunk, chunks)
    if chunks == 1:
        (out_ref,) = refs
        norm = Norm.of(values)
    elif tile.cooperative:
        _, out_ref, board_ref = refs
        norm = _exchange(x_ref, board_ref, rows, chunk, Norm.of(values), layout)
    else:
        norm_ref, out_ref = refs
        norm = Norm(load(norm_ref, rows, 0), load(norm_ref, rows, 1))

    valid = norm.is_valid(tolerance)
    values = jnp.where(valid, norm.divide(values) if tolerance is None else values, fill)
    values = values.astype(out_ref.dtype)
    if out_ref.shape[1] > layout.parts * size:
        values = interleave(values, jnp.where(valid, jnp.zeros_like(values), fill))
    columns = chunk * values.shape[1] + positions(values.shape[1], 1)
    store(out_ref, rows, columns, values, below(rows, out_ref.shape[0], tile.rows))


def _exchange(
    x_ref: Any, board_ref: Any, row: jax.Array, chunk: jax.Array, own: Norm, layout: _Layout
) -> Norm:
    """Posts this chunk's norm, and returns the row's once every chunk has posted.

    Each word on the board shows by itself whether it is ready, so no ordering is needed. Nothing
    promises that a row's programs run together, so one that waits too long does the work itself.
    """
    chunks = layout.input_chunks
    pl.when(chunk < chunks)(lambda: _publish(board_ref, row, chunk, own))
    # A slot for every thread makes each reduction span the warps, so that they all see one verdict.
    slots = positions(max(1 << ceil_log2(chunks), 32 * layout.tile.warps), 1)
    used = slots < chunks

    def poll(state: tuple[jax.Array, jax.Array, Norm]) -> tuple[jax.Array, jax.Array, Norm]:
        norms = Norm(
            *(load(board_ref, row, k * chunks + slots, used, volatile=True) for k in (0, 1))
        )
        missing = jnp.max(((norms.scale < 0) | (norms.squares < 0)).astype(jnp.int32))
        return missing, state[1] + 1, norms

    def compute(other: jax.Array, norms: Norm) -> Norm:
        norm = Norm.of(layout.read(x_ref, row, other, chunks))
        _publish(board_ref, row, other, norm)
        return jax.tree.map(functools.partial(jnp.where, slots == other), norm, norms)

    blank = jnp.zeros(slots.shape, layout.dtype)
    missing, _, norms = jax.lax.while_loop(
        lambda state: (state[0] > 0) & (state[1] < _PATIENCE),
        poll,
        (jnp.int32(1), jnp.int32(0), Norm(blank, blank)),
    )
    norms = jax.lax.fori_loop(jnp.int32(0), missing * chunks, compute, norms)
    return Norm(jnp.where(used, norms.scale, scale_for(blank)), norms.squares).merged()
