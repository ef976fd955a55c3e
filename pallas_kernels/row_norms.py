"""Kernels that need each row's norm before they can write any of it.

A row that fits in one program is read once. A longer one is cut into chunks and read twice: by two
launches, or by one in which the second read follows the first closely enough to hit the L2 cache.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from .launch import launch, load, positions, store
from .scaling import Norm, scale_for
from .tiles import NormaliseTile, Target, ceil_log2

# Polls, of about a microsecond each, before a program stops waiting for its row's partial norms.
_PATIENCE = 200


@dataclasses.dataclass(frozen=True)
class NormThenWrite:
    """A kernel's parts, and the shape of its work.

    Attributes:
        read: (refs, rows, chunk, is_last_read) to that chunk's values; zeros past the row's end.
        measure: Those values to their `Norm`, which has `fields` arrays of `dtype`.
        write: (out_ref, rows, chunk, values, the whole row's norm) stores the chunk.
    """

    name: str
    read: Callable[..., Any]
    measure: Callable[[Any], Norm]
    write: Callable[..., None]
    fields: int
    dtype: Any
    rows: int
    input_chunks: int
    output_chunks: int
    tile: NormaliseTile
    target: Target

    def __call__(self, operands: Sequence[jax.Array], out: jax.ShapeDtypeStruct) -> jax.Array:
        steps = pl.cdiv(self.rows, self.tile.rows) * self.output_chunks
        if self.output_chunks == 1:
            return self._launch(self._whole_rows, operands, [out], steps)[0]
        if self.tile.lag is None:
            norms = jnp.concatenate(self.norms(operands)[: self.fields], 1)
            return self._launch(self._after_norms, [*operands, norms], [out], steps)[0]
        board = self._board
        operands = [*operands, jnp.full(board.shape, self._pending, board.dtype)]
        programs = 2 * (steps + self.tile.lag)
        return self._launch(self._lagged, operands, [out, board], programs, {len(operands) - 1: 1})[
            0
        ]

    def norms(self, operands: Sequence[jax.Array]) -> Norm:
        """The rows' norms, by a launch of their own. The tile must have one row."""
        programs = self.rows * self.input_chunks
        (board,) = self._launch(self._partial_norms, operands, [self._board], programs)
        return Norm(*jnp.split(board, self.fields, 1)).merged()

    @property
    def _board(self) -> jax.ShapeDtypeStruct:
        """Every chunk's norm, a field after another."""
        return jax.ShapeDtypeStruct((self.rows, self.fields * self.input_chunks), self.dtype)

    @property
    def _pending(self) -> float:
        return float(jnp.finfo(self.dtype).min)

    def _launch(
        self, kernel: Any, operands: Any, results: Any, programs: int, aliases: Any = None
    ) -> Sequence[jax.Array]:
        return launch(
            kernel,
            operands,
            results,
            name=self.name + kernel.__name__,
            programs=programs,
            warps=self.tile.warps,
            target=self.target,
            aliases=aliases,
        )

    def _place(self, step: jax.Array, chunks: int) -> tuple[jax.Array, jax.Array]:
        count = jnp.int32(chunks)
        rows = jax.lax.div(step, count) * self.tile.rows + positions(self.tile.rows, 0)
        return rows, jax.lax.rem(step, count)

    def _post(self, refs: Any, board_ref: Any, row: jax.Array, chunk: jax.Array) -> Norm:
        norm = self.measure(self.read(refs, row, chunk, False))
        for field in range(self.fields):
            store(board_ref, row, field * self.input_chunks + chunk, norm[field])
        return norm

    def _whole_rows(self, *refs: Any) -> None:
        rows = pl.program_id(0) * self.tile.rows + positions(self.tile.rows, 0)
        values = self.read(refs[:-1], rows, None, True)
        self.write(refs[-1], rows, None, values, self.measure(values))

    def _partial_norms(self, *refs: Any) -> None:
        # Going backwards leaves the first rows in the cache, where the next launch starts.
        step = self.rows * self.input_chunks - 1 - pl.program_id(0)
        self._post(refs[:-1], refs[-1], *self._place(step, self.input_chunks))

    def _after_norms(self, *refs: Any) -> None:
        *inputs, norms_ref, out_ref = refs
        row, chunk = self._place(pl.program_id(0), self.output_chunks)
        norm = Norm(*(load(norms_ref, row, field) for field in range(self.fields)))
        self.write(out_ref, row, chunk, self.read(inputs, row, chunk, True), norm)

    def _lagged(self, *refs: Any) -> None:
        """Programs take turns: one measures a chunk, the next writes the one `lag` before it."""
        *inputs, _aliased, out_ref, board_ref = refs
        program = pl.program_id(0)
        writes = program & 1
        step = (program >> 1) - writes * (self.tile.lag or 0)
        row, chunk = self._place(step, self.output_chunks)
        exists = (step >= 0) & (step < self.rows * self.output_chunks)

        @pl.when(exists & (writes == 0) & (chunk < self.input_chunks))
        def measure() -> None:
            self._post(inputs, board_ref, row, chunk)

        @pl.when(exists & (writes == 1))
        def write() -> None:
            values = self.read(inputs, row, chunk, True)
            self.write(out_ref, row, chunk, values, self._collect(inputs, board_ref, row))

    def _collect(self, refs: Any, board_ref: Any, row: jax.Array) -> Norm:
        """The row's norm, once all its chunks are on the board.

        Each word shows by itself whether it is ready, so memory needs no ordering. Nothing promises
        that earlier programs run first, so one that has waited too long does their work itself.
        """
        chunks = self.input_chunks
        # With a slot for every thread each reduction spans the warps, and they share one verdict.
        slots = positions(max(1 << ceil_log2(chunks), 32 * self.tile.warps), 1)
        used = slots < chunks

        def poll(tries: jax.Array) -> tuple[jax.Array, jax.Array, Norm]:
            words = [
                load(board_ref, row, field * chunks + slots, used, volatile=True)
                for field in range(self.fields)
            ]
            missing = functools.reduce(jnp.logical_or, [word == self._pending for word in words])
            return jnp.max(missing.astype(jnp.int32)), tries + 1, Norm(*words)

        def compute(chunk: jax.Array, norms: Norm) -> Norm:
            norm = self._post(refs, board_ref, row, chunk)
            return jax.tree.map(functools.partial(jnp.where, slots == chunk), norm, norms)

        missing, _, norms = jax.lax.while_loop(
            lambda state: (state[0] > 0) & (state[1] < _PATIENCE),
            lambda state: poll(state[1]),
            poll(jnp.int32(0)),
        )
        norms = jax.lax.fori_loop(jnp.int32(0), missing * chunks, compute, norms)
        empty = scale_for(jnp.zeros_like(norms.scale))
        return norms._replace(scale=jnp.where(used, norms.scale, empty)).merged()
