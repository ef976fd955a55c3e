"""Whether a device has the memory that a result needs."""

import functools
import os
from typing import Any

import jax

# Results below this size are not worth the call that asks what is free.
_ALWAYS_FITS = 64 << 20


def free_bytes(device: Any) -> int | None:
    """What a new array on this device can take, or None where the system does not say."""
    stats = device.memory_stats()
    if stats and stats.get("bytes_limit"):
        return stats["bytes_limit"] - stats["bytes_in_use"]
    if device.platform != "cpu":
        return None
    try:
        with open("/proc/meminfo") as lines:
            return next(int(row.split()[1]) << 10 for row in lines if "MemAvailable" in row)
    except (OSError, StopIteration):
        return _physical_bytes()


@functools.cache
def _physical_bytes() -> int | None:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):
        return None


def capacity(device: Any) -> int:
    """All the memory that JAX may use on this device; a modest guess where nothing says."""
    return (device.memory_stats() or {}).get("bytes_limit") or _physical_bytes() or 8 << 30


def free_if_short(needed: int, device: jax.Device) -> int | None:
    """The free bytes if they are too few, and otherwise None."""
    free = free_bytes(device) if needed > _ALWAYS_FITS else None
    return free if free is not None and needed > free else None


def require(needed: int, device: jax.Device, what: str) -> None:
    if (free := free_if_short(needed, device)) is not None:
        raise MemoryError(
            f"{what} need {needed:,} bytes on {device}, and {free:,} are free. Encode fewer rows "
            "at a time (qdp_jax.Loader does), or spread them over devices."
        )
