"""Encodes rows that are already on a device."""

from typing import Any

import jax
import numpy as np

from qdp_jax import _tensors
from qdp_jax._job import Job


def encode_rows(rows: Any, job: Job, device: Any = None, *, wait: bool = False) -> jax.Array:
    """Encodes (rows, width) as (rows, state_size), where they are unless `device` is given.

    With `wait`, it returns only once the rows have been read.
    """
    job.require_memory(len(rows), device or getattr(rows, "sharding", None))
    moves = device is not None and not (rows.committed and rows.devices() == {device})
    placed = rows
    if moves or rows.dtype != job.row_dtype:
        with _tensors.admitting(rows.dtype):
            placed = rows.astype(job.row_dtype)
            placed = jax.device_put(placed, job.row_placement(device)) if moves else placed
    states, first_invalid = job.run(placed)
    if first_invalid is None:
        return states.block_until_ready() if wait else states
    if (number := int(first_invalid)) >= 0:
        with _tensors.admitting(rows.dtype):
            raise job.error(number, np.asarray(rows[number]))
    return states
