"""The gradient of a phase polynomial's terms, from the cotangent of the state at its phases."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from qdp_jax._arithmetic import hadamard
from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax._arithmetic.pairs import deinterleave
from qdp_jax._arithmetic.scaling import scale_for
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import below, load, positions, store
from qdp_jax.pallas_kernels.backend.target import Target

_LINES = 32


def phase_moments(
    cotangent: jax.Array, before: jax.Array | None, counts: np.ndarray, target: Target
) -> jax.Array:
    """For each block of amplitudes, −Im(cotangent·before) summed under each row of `counts`.

    `counts` is a (terms, block) table of 0 and 1. Without `before`, the cotangent stands alone.
    """
    terms, size = counts.shape
    real = cotangent.real.dtype
    table = np.pad(counts.T, ((0, 0), (0, (1 << ceil_log2(terms)) - terms)))
    arrays = [x.reshape(-1, size) for x in (cotangent, before) if x is not None]
    blocks = len(arrays[0])

    def kernel(table_ref: Any, *refs: Any) -> None:
        lines = pl.program_id(0) * _LINES + positions(_LINES, 0)
        exists = below(lines, blocks, _LINES)
        pairs = [
            deinterleave(load(ref, lines, positions(2 * size, 1), exists)) for ref in refs[:-1]
        ]
        pull = -(pairs[0] if before is None else pairs[0].times(pairs[1])).imag
        if table_ref.dtype == real:
            sums = hadamard.multiply(table_ref[...], pull, 1)
        else:
            # Each line is brought into float16's range.
            scale = scale_for(jnp.abs(pull).max(1, keepdims=True))
            sums = hadamard.multiply(table_ref[...], pull * scale, 1) * scale_for(scale)
        store(refs[-1], lines, positions(table.shape[1], 1), sums, exists)

    (sums,) = launch(
        kernel,
        [jnp.asarray(table, hadamard.matrix_dtype(real)), *arrays],
        [jax.ShapeDtypeStruct((blocks, table.shape[1]), real)],
        name="phase_moments",
        programs=pl.cdiv(blocks, _LINES),
        warps=4,
        target=target,
    )
    return sums[:, :terms]
