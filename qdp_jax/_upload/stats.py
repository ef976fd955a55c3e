"""`upload_stats`."""

import ctypes
import threading
from typing import NamedTuple

from qdp_jax._upload import native

_counting = threading.Lock()
_direct_bytes = 0


class UploadStats(NamedTuple):
    """Totals for this process. Bytes are counted in the type that the device gets.

    Attributes:
        bytes_moved: Everything uploaded by `upload`, `encode`, `Loader` and `HostArray.take`.
        staged_bytes: The part that went through the handler. The rest was small, or fell back.
        pool_waits: How often a thread waited for a pinned buffer. Many mean the bus is the limit.
        bytes_per_second: `staged_bytes` over the time during which anything was being staged.
        pinned_bytes: The size of the pinned pools.

    Example:
        >>> import qdp_jax
        >>> stats = qdp_jax.upload_stats()
        >>> stats.staged_bytes <= stats.bytes_moved
        True
    """

    bytes_moved: int
    staged_bytes: int
    pool_waits: int
    bytes_per_second: float
    pinned_bytes: int


def count_direct(size: int) -> None:
    global _direct_bytes
    with _counting:
        _direct_bytes += size


def upload_stats() -> UploadStats:
    """The bytes moved, the waits for a pinned buffer, and the throughput, so far.

    Returns:
        An `UploadStats` of totals for this process. Subtract two to measure part of a program.

    Example:
        >>> import numpy as np, qdp_jax
        >>> before = qdp_jax.upload_stats()
        >>> _ = qdp_jax.upload(np.ones(256, np.float32))
        >>> qdp_jax.upload_stats().bytes_moved - before.bytes_moved
        1024
    """
    counters = (ctypes.c_int64 * 4)()
    if library := native.library_if_any():
        library.qdp_stats(counters)
    staged, nanoseconds, waits, pinned = counters
    rate = 1e9 * staged / nanoseconds if nanoseconds else 0.0
    return UploadStats(staged + _direct_bytes, staged, waits, rate, pinned)
