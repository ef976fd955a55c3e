"""Encodes rows that are in host memory."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from qdp_jax._job import Job
from qdp_jax._narrowing import narrow


def encode_blocks(blocks: Iterable[np.ndarray], num_rows: int, job: Job, device: Any) -> jax.Array:
    """Encodes consecutive (rows, width) blocks, `num_rows` in all, as (num_rows, state_size).

    Returns once the blocks may be overwritten. Raises MemoryError before allocating, and
    `InvalidRowError`, numbered from the first block's first row, if the job says so.
    """
    job.require_memory(num_rows, device, input_rows=num_rows)
    rows = np.concatenate([np.empty((0, job.width), job.row_dtype), *blocks])
    with job.scope():
        placed = jax.device_put(
            narrow(rows, job.narrowing, job.row_dtype), job.row_placement(device)
        )
    states, first_invalid = job.run(placed)
    if first_invalid is not None and (number := int(first_invalid)) >= 0:
        raise job.error(number, rows[number])
    return states
