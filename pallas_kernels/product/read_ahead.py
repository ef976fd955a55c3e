"""Fetches a small input into the L2 cache in bursts, for kernels that mostly write.

Memory loses time whenever it turns from writing to reading. Left to trickle in among the writes,
an input a hundredth the size of the output costs a tenth of the speed.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from qdp_jax.pallas_kernels.backend.ops import load, positions, store
from qdp_jax.pallas_kernels.product.tiles import Bursts

_SECTOR_BYTES = 32


def read_ahead(
    x_ref: Any, out_ref: Any, row: jax.Array, starts_row: Any, step: int, bursts: Bursts
) -> None:
    """For a program whose rows begin at `row`, where the next rows begin `step` further on."""
    (rows, width), size = x_ref.shape, x_ref.dtype.itemsize
    lead = bursts.lead_bytes // (out_ref.shape[1] * out_ref.dtype.itemsize)
    period = 1 << (bursts.period_bytes // (width * size)).bit_length() - 1
    slab_rows = bursts.sectors * _SECTOR_BYTES // (width * size)
    if lead >= rows or slab_rows <= step:
        return
    # The first programs of each period fetch a slab each of the rows that the period will need.
    program, slab = pl.program_id(0), (row & period - 1) >> step.bit_length() - 1

    @pl.when(starts_row & (slab < pl.cdiv(min(period, rows - lead), slab_rows)))
    def fetch() -> None:
        offsets, columns = positions(bursts.sectors, 1) * (_SECTOR_BYTES // size), jnp.int32(width)
        lines = (row & -period) + lead + slab * slab_rows + jax.lax.div(offsets, columns)
        exists = (lines >= 0) & (lines < rows)
        values = load(
            x_ref, lines, jax.lax.rem(offsets, columns), exists, eviction_policy="evict_last"
        )
        # No square ends in these bits, but compilers do not see that, and so keep the load.
        store(out_ref, 0, 0, values, program * program & 7 == 5)
