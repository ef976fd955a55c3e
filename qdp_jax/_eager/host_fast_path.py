"""Repeats `encode` on a NumPy matrix, without the checks that the last one of its form passed.

Nothing is staged while they run, and they take about a seventh of the time of 64 rows at 16
qubits. After a pause, when the processor's caches are cold, they take more.
"""

import contextlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from qdp_jax._core import forking, memory
from qdp_jax._core.devices import default_device
from qdp_jax._eager import from_host
from qdp_jax._eager.job import Job

_MAX_REMEMBERED = 256


class _Shortcut(NamedTuple):
    job: Job
    local: jax.Device
    needed_bytes: int


_remembered: dict[Hashable, _Shortcut] = {}


def key_of(
    data: Any, x64: bool, encoding: Any, num_qubits: Any, dtype: Any, invalid: Any, device: Any
) -> Any:
    """What tells a call from others. None unless it is on a plain NumPy array."""
    # A subclass may have a mask, and a function may close over values that change.
    if type(data) is not np.ndarray or not isinstance(encoding, str):
        return None
    forking.refuse_child()
    # The type tells 1 from 1.0 and True.
    options = encoding, num_qubits, type(num_qubits), dtype, invalid
    return data.shape, data.dtype, x64, options, default_device() if device is None else device


@memory.raises_memory_error
def repeat(key: Any, rows: np.ndarray, device: Any) -> jax.Array | None:
    """The states, or None if the call must go the long way."""
    try:
        job, local, needed_bytes = _remembered[key]
    except (KeyError, TypeError):  # A keyword may not be hashable.
        return None
    if memory.free_if_short(needed_bytes, local) is not None:
        return None
    with job.scope():
        return from_host.encode_at_once([rows], len(rows), job, local, device)


def remember(key: Any, job: Job, count: int, device: Any) -> None:
    """Records that the call came to encoding its `count` rows, as they were, on `device`."""
    if from_host.is_one_call(count, job, device) and job.row_counts.size(count) == count:
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        needed_bytes = count * (job.state_bytes + job.row_bytes)
        with contextlib.suppress(TypeError):  # A keyword may not be hashable.
            _remembered[key] = _Shortcut(job, device or default_device(), needed_bytes)
