"""Whether a device has the memory that a result needs."""

import functools
import os
import resource
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax

from qdp_jax._core.devices import default_device

_Function = TypeVar("_Function", bound=Callable[..., Any])
# Results below this size are not worth the call that asks what is free.
_ALWAYS_FITS = 64 << 20
_FEWER_ROWS = "Encode fewer rows at a time (qdp_jax.Loader does), or spread them over devices."


def free_bytes(device: Any) -> int | None:
    """What a new array on this device can take, or None where the system does not say."""
    stats = device.memory_stats()
    if stats and stats.get("bytes_limit"):
        return stats["bytes_limit"] - stats["bytes_in_use"]
    if device.platform != "cpu":
        return None
    try:
        free = [_proc_bytes("/proc/meminfo", "MemAvailable")]
        for limit, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
            if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
                free.append(max(0, most - _proc_bytes("/proc/self/status", used)))
    except (OSError, StopIteration):
        return _physical_bytes()
    return min(free)


def _proc_bytes(path: str, name: str) -> int:
    with open(path, "rb") as lines:
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(name.encode()))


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


def require(needed: int, device: jax.Device, what: str, advice: str = _FEWER_ROWS) -> None:
    if (free := free_if_short(needed, device)) is not None:
        raise MemoryError(
            f"{what} need {needed:,} bytes on {device}, and {free:,} are free. {advice}"
        )


def require_beside(
    operands: Sequence[Any], needed: int, what: str, advice: str = _FEWER_ROWS
) -> None:
    """The same for a result that is split as its operands are. Tracers are on no device yet."""
    if needed <= _ALWAYS_FITS or any(isinstance(x, jax.core.Tracer) for x in operands):
        return
    placed = [x.devices() for x in operands if isinstance(x, jax.Array) and x.committed]
    devices = max(placed, key=len) if placed else {default_device()}
    if local := [device for device in devices if device.process_index == jax.process_index()]:
        require(needed // len(devices), local[0], what, advice)


def raises_memory_error(function: _Function) -> _Function:
    """Turns XLA's failure to allocate, which `require` cannot always foresee, into MemoryError."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except jax.errors.JaxRuntimeError as error:
            if not str(error).startswith("RESOURCE_EXHAUSTED"):
                raise
            raise MemoryError(f"{str(error).splitlines()[0]} Use fewer rows at a time.") from error

    return cast(_Function, wrapper)
