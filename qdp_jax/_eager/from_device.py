"""Encodes rows that are already on a device."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from qdp_jax._eager import invalid_rows
from qdp_jax._eager.job import Job
from qdp_jax._eager.job import prepare as prepare_anew
from qdp_jax._interop import tensors_in
from qdp_jax._upload.slots import read_scalar
from qdp_jax._upload.transfer import require_fit

TRACED = (
    "`encode` reads host memory, so it cannot be traced. Under jit, vmap or grad call a pure "
    "function such as qdp_jax.amplitude, and upload with HostArray.take."
)


def prepare(function: Any, width: int, input_dtype: np.dtype, **keywords: Any) -> Job:
    """`job.prepare`, remembered: a small batch takes no longer to encode than to check."""
    # What a sharding means can depend on the mesh that is set.
    if getattr(function, "out_sharding", None) is None:
        try:
            x64 = jax.config.read("jax_enable_x64")
            return _remembered(x64, function, width, input_dtype, **keywords)
        except TypeError:
            pass  # Perhaps an unhashable argument, for which the checks have better words.
    return prepare_anew(function, width, input_dtype, **keywords)


@functools.lru_cache(256, typed=True)
def _remembered(x64: bool, *arguments: Any, **keywords: Any) -> Job:
    return prepare_anew(*arguments, **keywords)


def encode_rows(rows: Any, job: Job, device: Any = None, *, wait: bool = False) -> jax.Array:
    """Encodes (rows, width) as (rows, state_size), where they are unless `device` is given.

    With `wait`, it returns only once the rows have been read.
    """
    own = rows.device if isinstance(rows, jax.Array) else None
    job.require_memory(rows.shape[0], device or own)
    moves = device is not None and not (own == device and rows.committed)
    placed = rows
    if moves or rows.dtype != job.row_dtype:
        with tensors_in.x64_scope(rows.dtype):
            require_fit(rows, job.row_dtype)
            placed = rows.astype(job.row_dtype)
            placed = jax.device_put(placed, job.row_placement(device)) if moves else placed
    if (job.raises or wait) and invalid_rows.can_encode(job, placed):
        states, reply = invalid_rows.encoder(job, placed.device)(placed)
        number = reply.take(states)
    else:
        states, number = _run(placed, job, wait)
    if isinstance(states, jax.core.Tracer):
        raise TypeError(TRACED)
    if number >= 0:
        with tensors_in.x64_scope(rows.dtype):
            raise job.error(number, _row(rows, number))
    return states


def _run(rows: Any, job: Job, wait: bool) -> tuple[jax.Array, int]:
    states, first_invalid = job.run(rows)
    if isinstance(states, jax.core.Tracer):
        return states, -1
    if first_invalid is None:
        return states.block_until_ready() if wait else states, -1
    return states, read_scalar(first_invalid)


def _row(rows: Any, number: int) -> np.ndarray:
    sharding = getattr(rows, "sharding", None)
    if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes:
        return np.asarray(rows.at[number].get(out_sharding=sharding.update(spec=PartitionSpec())))
    return np.asarray(rows[number])
