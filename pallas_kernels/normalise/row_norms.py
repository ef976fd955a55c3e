"""Kernels that need each row's norm before they can write any of it.

A row that fits in one program is read once. A longer one is cut into chunks and read twice: by two
launches, or by one in which the second read follows the first closely enough to hit the L2 cache.
A small batch stays in that cache, so there each program may read all of its row.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax._arithmetic.scaling import Norm
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import load, positions, store
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.normalise.tiles import NormaliseTile

# Polls, of about a microsecond each, before a program stops waiting for its row's partial norms.
_MAX_POLLS = 200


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

    def __call__(
        self,
        operands: Sequence[jax.Array],
        out: jax.ShapeDtypeStruct,
        find_norms: Callable[[], Norm] | None = None,
    ) -> jax.Array:
        """`find_norms` is a faster way to `norms`, for when they take a launch of their own."""
        steps = pl.cdiv(self.rows, self.tile.rows) * self.output_chunks
        if self.output_chunks == 1:
            return self._launch(self._whole_rows, operands, [out], steps)[0]
        if self.tile.works_alone:
            return self._launch(self._alone, operands, [out], steps)[0]
        if self.tile.lag is None:
            norm = self.norms(operands) if find_norms is None else find_norms()
            operands = [*operands, *norm[: self.fields]]
            return self._launch(self._after_norms, operands, [out], steps)[0]
        partials = self._partials
        operands = [*operands, jnp.full(partials.shape, self._pending, partials.dtype)]
        programs = 2 * pl.cdiv(steps + self.tile.lag, self.tile.turn) * self.tile.turn
        aliases = {len(operands) - 1: 1}
        return self._launch(self._lagged, operands, [out, partials], programs, aliases)[0]

    def norms(self, operands: Sequence[jax.Array]) -> Norm:
        """The rows' norms, by a launch of their own. The tile must have one row."""
        programs = self.rows * self.input_chunks
        (partials,) = self._launch(self._partial_norms, operands, [self._partials], programs)
        # One reduction of all the fields, where `merged` would take XLA several kernels.
        fields = jax.lax.reduce(jnp.split(partials, self.fields, 1), self._nothing, _joined, (1,))
        return Norm(*(field[:, None] for field in fields))

    @property
    def _nothing(self) -> list[Any]:
        """The fields of the norm of a chunk of zeros."""
        return [*np.array([1 / jnp.finfo(self.dtype).tiny, 0, 0], self.dtype)[: self.fields]]

    @property
    def _partials(self) -> jax.ShapeDtypeStruct:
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

    def _store_partial(
        self, refs: Any, partials_ref: Any, row: jax.Array, chunk: jax.Array
    ) -> Norm:
        norm = self.measure(self.read(refs, row, chunk, False))
        for field in range(self.fields):
            store(partials_ref, row, field * self.input_chunks + chunk, norm[field])
        return norm

    def _whole_rows(self, *refs: Any) -> None:
        rows = pl.program_id(0) * self.tile.rows + positions(self.tile.rows, 0)
        values = self.read(refs[:-1], rows, None, True)
        self.write(refs[-1], rows, None, values, self.measure(values))

    def _alone(self, *refs: Any) -> None:
        """Each program measures all of its row."""
        row, chunk = self._place(pl.program_id(0), self.output_chunks)

        def include(other: jax.Array, fields: Sequence[jax.Array]) -> list[jax.Array]:
            norm = self.measure(self.read(refs[:-1], row, other, False))
            return _joined(fields, norm[: self.fields])

        nothing = [jnp.full((1, 1), value) for value in self._nothing]
        fields = jax.lax.fori_loop(jnp.int32(0), jnp.int32(self.input_chunks), include, nothing)
        self.write(refs[-1], row, chunk, self.read(refs[:-1], row, chunk, True), Norm(*fields))

    def _partial_norms(self, *refs: Any) -> None:
        # Going backwards leaves the first rows in the cache, where the next launch starts.
        step = self.rows * self.input_chunks - 1 - pl.program_id(0)
        self._store_partial(refs[:-1], refs[-1], *self._place(step, self.input_chunks))

    def _after_norms(self, *refs: Any) -> None:
        inputs, norm_refs, out_ref = refs[: -1 - self.fields], refs[-1 - self.fields : -1], refs[-1]
        row, chunk = self._place(pl.program_id(0), self.output_chunks)
        norm = Norm(*(load(ref, row, 0) for ref in norm_refs))
        self.write(out_ref, row, chunk, self.read(inputs, row, chunk, True), norm)

    def _lagged(self, *refs: Any) -> None:
        """Programs take turns: some measure chunks, the next write those `lag` before them."""
        *inputs, _aliased, out_ref, partials_ref = refs
        program, bits = pl.program_id(0), ceil_log2(self.tile.turn)
        writes = (program >> bits) & 1
        step = (program >> bits + 1 << bits) + (program & self.tile.turn - 1)
        step -= writes * (self.tile.lag or 0)
        row, chunk = self._place(step, self.output_chunks)
        exists = (step >= 0) & (step < self.rows * self.output_chunks)

        @pl.when(exists & (writes == 0) & (chunk < self.input_chunks))
        def measure() -> None:
            self._store_partial(inputs, partials_ref, row, chunk)

        @pl.when(exists & (writes == 1))
        def write() -> None:
            values = self.read(inputs, row, chunk, True)
            self.write(out_ref, row, chunk, values, self._collect(inputs, partials_ref, row))

    def _collect(self, refs: Any, partials_ref: Any, row: jax.Array) -> Norm:
        """The row's norm, once those of all its chunks have been stored.

        Each word shows by itself whether it is ready, so memory needs no ordering. Nothing promises
        that earlier programs run first, so one that has waited too long does their work itself.
        """
        chunks = self.input_chunks
        # With a slot for every thread each reduction spans the warps, and they share one result.
        slots = positions(max(1 << ceil_log2(chunks), 32 * self.tile.warps), 1)
        used = slots < chunks

        def poll(tries: jax.Array) -> tuple[jax.Array, jax.Array, Norm]:
            words = [
                load(partials_ref, row, field * chunks + slots, used, volatile=True)
                for field in range(self.fields)
            ]
            missing = functools.reduce(jnp.logical_or, [word == self._pending for word in words])
            return jnp.max(missing.astype(jnp.int32)), tries + 1, Norm(*words)

        def compute(chunk: jax.Array, norms: Norm) -> Norm:
            norm = self._store_partial(refs, partials_ref, row, chunk)
            return jax.tree.map(functools.partial(jnp.where, slots == chunk), norm, norms)

        missing, _, norms = jax.lax.while_loop(
            lambda state: (state[0] > 0) & (state[1] < _MAX_POLLS),
            lambda state: poll(state[1]),
            poll(jnp.int32(0)),
        )
        norms = jax.lax.fori_loop(jnp.int32(0), missing * chunks, compute, norms)
        return norms._replace(scale=jnp.where(used, norms.scale, self._nothing[0])).merged()


def _joined(first: Sequence[jax.Array], second: Sequence[jax.Array]) -> list[jax.Array]:
    """The fields of the norm of two parts."""
    scale = jnp.minimum(first[0], second[0])
    parts = [Norm(*fields).rescaled(scale)[1 : len(fields)] for fields in (first, second)]
    return [scale, *map(jnp.add, *parts)]
