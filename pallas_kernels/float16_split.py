"""Float32 vectors as high and low float16 parts, so that one matrix product gives overlaps."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from qdp_jax.pallas_kernels.arithmetic import hadamard
from qdp_jax.pallas_kernels.arithmetic.pairs import deinterleave
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import below, both, load, positions, store
from qdp_jax.pallas_kernels.backend.target import Target

_TILE = 1024


def split_chunks(
    vectors: jax.Array,
    scale: jax.Array,
    first: jax.Array,
    count: int,
    length: int,
    side: int,
    target: Target,
) -> jax.Array:
    """`count` chunks of each scaled vector, from the `first`, as (planes × count, rows, 3 length).

    The planes of a complex vector are re, im and re ∓ im. Side 0 holds (high, low, high) and side 1
    (low, high, high): the small products come first, when adding them truncates nothing of note.
    """
    rows, width = vectors.shape
    parts = 2 if jnp.iscomplexobj(vectors) else 1
    planes, height = 2 * parts - 1, max(_TILE // length, 1)

    def kernel(vectors_ref: Any, scale_ref: Any, first_ref: Any, out_ref: Any) -> None:
        program = pl.program_id(0)
        chunk = jax.lax.rem(program, jnp.int32(count))
        lines = jax.lax.div(program, jnp.int32(count)) * height + positions(height, 0)
        exists = below(lines, rows, height)
        columns = (load(first_ref, 0, 0) + chunk) * (parts * length) + positions(parts * length, 1)
        mask = both(exists, below(columns, parts * width, parts * length * count))
        values = [load(vectors_ref, lines, columns, mask) * load(scale_ref, lines, 0, exists)]
        if parts == 2:
            pair = deinterleave(values[0])
            values = [pair.re, pair.imag, pair.re + pair.imag if side else pair.re - pair.imag]
        for plane, value in enumerate(values):
            low, high = hadamard.halves(value)
            for k, half in enumerate([low, high, high] if side else [high, low, high]):
                out_lines = (plane * count + chunk) * rows + lines
                store(out_ref, out_lines, k * length + positions(length, 1), half, exists)

    (split,) = launch(
        kernel,
        [vectors, scale, first.reshape(1, 1)],
        [jax.ShapeDtypeStruct((planes * count * rows, 3 * length), jnp.float16)],
        name="float16_split",
        programs=pl.cdiv(rows, height) * count,
        warps=4,
        target=target,
    )
    return split.reshape(planes * count, rows, 3 * length)
