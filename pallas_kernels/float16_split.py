"""Float32 vectors as high and low float16 parts, so that one matrix product gives overlaps."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from qdp_jax._arithmetic import hadamard
from qdp_jax._arithmetic.pairs import Pair, deinterleave
from qdp_jax._arithmetic.planes import PLANES, Operand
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
    layouts: Sequence[Operand],
    target: Target,
) -> list[jax.Array]:
    """`count` chunks of each scaled vector, from the `first`, in each layout.

    Each result is (planes × count, rows, halves × length).
    """
    rows, width = vectors.shape
    parts, height = 2 if jnp.iscomplexobj(vectors) else 1, max(_TILE // length, 1)

    def kernel(vectors_ref: Any, scale_ref: Any, first_ref: Any, *out_refs: Any) -> None:
        program = pl.program_id(0)
        chunk = jax.lax.rem(program, jnp.int32(count))
        lines = jax.lax.div(program, jnp.int32(count)) * height + positions(height, 0)
        exists = below(lines, rows, height)
        columns = (load(first_ref, 0, 0) + chunk) * (parts * length) + positions(parts * length, 1)
        mask = both(exists, below(columns, parts * width, parts * length * count))
        values = load(vectors_ref, lines, columns, mask) * load(scale_ref, lines, 0, exists)
        pair = deinterleave(values) if parts == 2 else Pair(values)
        for layout, out_ref in zip(layouts, out_refs, strict=True):
            for number, name in enumerate(layout.planes):
                plane = PLANES[name](pair.re, pair.im)
                low, high = hadamard.halves(plane)
                if "twice low" in layout.halves:
                    low, _ = hadamard.halves(plane + plane)
                out_lines = (number * count + chunk) * rows + lines
                for k, half in enumerate(layout.halves):
                    out_columns = k * length + positions(length, 1)
                    store(out_ref, out_lines, out_columns, high if half == "high" else low, exists)

    shapes = [(len(planes) * count * rows, len(halves) * length) for planes, halves in layouts]
    results = launch(
        kernel,
        [vectors, scale, first.reshape(1, 1)],
        [jax.ShapeDtypeStruct(shape, jnp.float16) for shape in shapes],
        name="float16_split",
        programs=pl.cdiv(rows, height) * count,
        warps=4,
        target=target,
    )
    return [result.reshape(-1, rows, result.shape[1]) for result in results]
