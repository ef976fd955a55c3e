"""Amplitude states, each row over its norm and padded with zeros, and their gradient."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from qdp_jax._arithmetic.pairs import deinterleave, interleave
from qdp_jax._arithmetic.scaling import Norm
from qdp_jax.pallas_kernels.backend.ops import below, both, load, max_contiguous, positions, store
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.normalise import tiles
from qdp_jax.pallas_kernels.normalise.row_norms import NormThenWrite
from qdp_jax.pallas_kernels.normalise.tiles import NormaliseTile


def normalised_states(
    x: jax.Array,
    out: jax.ShapeDtypeStruct,
    *,
    working_dtype: Any,
    tolerance: float | None,
    fill: float,
    target: Target,
) -> jax.Array:
    """Encodes the rows of `x`; an invalid row becomes `fill`.

    With a `tolerance`, rows are not divided but must have a norm that close to 1.
    """
    held = _value_bytes(x, working_dtype)
    tile = tiles.normalise_tile(len(x), x.shape[1], out.shape[1], held, target)
    chunks = _Chunks(x, out, working_dtype, tile, out.shape[1] // tile.columns)

    def write(out_ref: Any, rows: jax.Array, chunk: Any, values: jax.Array, norm: Norm) -> None:
        valid = norm.is_valid(tolerance)
        values = jnp.where(valid, norm.divide(values) if tolerance is None else values, fill)
        if _parts(out) > _parts(x):
            values = interleave(values, jnp.where(valid, jnp.zeros_like(values), fill))
        columns, mask = chunks.columns(out_ref, rows, chunk, out)
        store(out_ref, rows, columns, values, mask, eviction_policy=chunks.policy(True))

    kernel = chunks.kernel("normalise", chunks.read_input, Norm.of, write, 2, target)
    return kernel([x], out, lambda: row_norms(x, working_dtype, target))


def row_norms(x: jax.Array, working_dtype: Any, target: Target) -> Norm:
    """The norm of each row, in one pass."""
    tile = tiles.norms_tile(x.shape[1])
    chunks = _Chunks(x, x, working_dtype, tile, pl.cdiv(x.shape[1], tile.columns))
    return chunks.kernel("row", chunks.read_input, Norm.of, None, 2, target).norms([x])


def normalise_gradient(
    x: jax.Array, cotangent: jax.Array, working_dtype: Any, target: Target
) -> jax.Array:
    """The cotangent of `x`: what of the state's is orthogonal to the state, over the norm."""
    tile = tiles.normalise_gradient_tile(len(x), x.shape[1], _value_bytes(x, working_dtype), target)
    chunks = _Chunks(x, cotangent, working_dtype, tile, pl.cdiv(x.shape[1], tile.columns))

    def conjugate(values: jax.Array) -> jax.Array:
        """JAX's cotangent of a complex value is the conjugate of the gradient in its parts."""
        is_imaginary = positions(values.shape[1], 1) & 1 == 1
        return jnp.where(is_imaginary, -values, values) if _parts(x) == 2 else values

    def read(refs: Any, rows: jax.Array, chunk: Any, is_last_read: bool) -> Any:
        values = chunks.read_input(refs, rows, chunk, is_last_read)
        pull = chunks.read(refs[1], rows, chunk, cotangent, is_last_read)
        return values, deinterleave(pull).re if _parts(cotangent) > _parts(x) else conjugate(pull)

    def write(out_ref: Any, rows: jax.Array, chunk: Any, pair: Any, norm: Norm) -> None:
        values, pull = pair
        along = (values * norm.scale) * (norm.overlap / norm.squares)
        gradient = ((pull - along) * jax.lax.rsqrt(norm.squares)) * norm.scale
        columns, mask = chunks.columns(out_ref, rows, chunk, x)
        gradient = jnp.where(norm.is_valid(), conjugate(gradient), 0)
        store(out_ref, rows, columns, gradient, mask, eviction_policy=chunks.policy(True))

    kernel = chunks.kernel(
        "normalise_gradient", read, lambda pair: Norm.of(*pair), write, 3, target
    )
    return kernel([x, cotangent], jax.ShapeDtypeStruct(x.shape, x.dtype))


def _parts(array: Any) -> int:
    return 2 if jnp.issubdtype(array.dtype, jnp.complexfloating) else 1


def _value_bytes(x: jax.Array, working_dtype: Any) -> int:
    return _parts(x) * jnp.dtype(working_dtype).itemsize


class _Chunks:
    """Cuts the rows of an input and of its states into `count` chunks at the same amplitudes."""

    def __init__(self, x: Any, states: Any, dtype: Any, tile: NormaliseTile, count: int) -> None:
        self.x, self.states, self.dtype, self.tile, self.count = x, states, dtype, tile, count

    def columns(self, ref: Any, rows: jax.Array, chunk: Any, array: Any) -> tuple[jax.Array, Any]:
        """A chunk's real columns in `ref`, which holds `array`, and the mask of those in it."""
        block = _parts(array) * self.tile.columns
        columns = positions(block, 1) if chunk is None else chunk * block + positions(block, 1)
        # If a thread holds 16 bytes' worth of states, interleaving moves nothing between threads.
        run = _parts(array) * 16 // self.states.dtype.itemsize
        columns = max_contiguous(columns, (1, min(run, block)))
        in_row = columns < ref.shape[1] if ref.shape[1] < self.count * block else None
        return columns, both(below(rows, ref.shape[0], self.tile.rows), in_row)

    def read(self, ref: Any, rows: jax.Array, chunk: Any, array: Any, is_last: bool) -> jax.Array:
        columns, mask = self.columns(ref, rows, chunk, array)
        return load(ref, rows, columns, mask, eviction_policy=self.policy(is_last)).astype(
            self.dtype
        )

    def read_input(self, refs: Any, rows: jax.Array, chunk: Any, is_last: bool) -> jax.Array:
        return self.read(refs[0], rows, chunk, self.x, is_last)

    def policy(self, is_last_use: bool) -> str | None:
        """Keeps the L2 cache for what a lagged kernel will read again."""
        if self.tile.lag is None:
            return None
        return "evict_first" if is_last_use else "evict_last"

    def kernel(
        self, name: str, read: Any, measure: Any, write: Any, fields: int, target: Target
    ) -> NormThenWrite:
        rows, width = self.x.shape
        counts = pl.cdiv(width, self.tile.columns), self.count
        return NormThenWrite(
            name, read, measure, write, fields, self.dtype, rows, *counts, self.tile, target
        )
