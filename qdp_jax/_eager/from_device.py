"""Encodes rows that are already on a device."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from qdp_jax._core import memory
from qdp_jax._core.arrays import require_fit
from qdp_jax._core.errors import InvalidRowError
from qdp_jax._core.row_counts import resized
from qdp_jax._eager import invalid_rows, pinned_flag
from qdp_jax._eager.invalid_rows import NO_ROW
from qdp_jax._eager.job import Job
from qdp_jax._interop import tensors_in
from qdp_jax._upload.arrays import refuse_tracer


@memory.raises_memory_error
def encode_rows(rows: Any, job: Job, device: Any = None, *, wait: bool = False) -> jax.Array:
    """Encodes (rows, width) as (rows, state_size), where they are unless `device` is given.

    With `wait`, it returns only once the rows have been read.
    """
    refuse_tracer(rows, "encode")
    count = rows.shape[0]
    current_device = rows.device if isinstance(rows, jax.Array) else None
    job.require_memory(count, device or current_device)
    must_move = device is not None and not (current_device == device and rows.committed)
    padded_count = job.rounded(count, device or current_device)
    placed = rows
    if must_move or rows.dtype != job.row_dtype or padded_count > count:
        with tensors_in.x64_scope(rows.dtype):
            require_fit(rows, job.row_dtype)
            placed = resized(rows, padded_count).astype(job.row_dtype)
            if must_move:
                placed = jax.device_put(placed, job.row_placement(device))
    invalid_row = NO_ROW
    if (job.raises or wait) and pinned_flag.can_encode(job, placed):
        states, flag = pinned_flag.encoder(job, placed.device, padded_count)(placed)
        invalid_row = flag.take(states)
        refuse_tracer(states, "encode")
    else:
        states, found = invalid_rows.run(job, placed)
        refuse_tracer(states, "encode")
        if found is not None:
            invalid_row = invalid_rows.read(found, states)
        elif wait:
            states.block_until_ready()
    if invalid_row != NO_ROW:
        with tensors_in.x64_scope(rows.dtype):
            raise InvalidRowError(invalid_row, job.spec.fault(_row(rows, invalid_row)))
    if padded_count > count or job.spec.is_opaque:
        with job.scope():
            states = resized(states, count)
            local_states = states.addressable_data(0)
            if local_states.shape[1] == job.state_size:
                job.spec.check_states(local_states)
    return states


def _row(rows: Any, number: int) -> np.ndarray:
    sharding = getattr(rows, "sharding", None)
    if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes:
        return np.asarray(rows.at[number].get(out_sharding=sharding.update(spec=PartitionSpec())))
    return np.asarray(rows[number])
