"""The handler's inner counters and settings, for tests and benchmarks."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import NamedTuple

from qdp_jax._upload import native

_TUNABLE = ("threads", "prefetch", "stores")


class Counters(NamedTuple):
    """Totals for this process. ffi/stats.h says what each is."""

    unstaged_bytes: int
    transfers: int
    threads: int
    hold_ups: int
    slowest_slice_nanoseconds: int
    busy_nanoseconds: int

    def since(self, earlier: "Counters") -> "Counters":
        return Counters(*(now - then for now, then in zip(self, earlier, strict=True)))


def counters() -> Counters:
    values = (ctypes.c_int64 * len(Counters._fields))()
    native.library().qdp_counters(values)
    return Counters(*values)


@contextlib.contextmanager
def tuned(**settings: int) -> Iterator[None]:
    """Changes settings of ffi/tuning.h, for all threads. No upload may be under way."""

    def exchange(name: str, value: int) -> int:
        return native.library().qdp_tune(_TUNABLE.index(name), ctypes.c_int64(value))

    previous = {name: exchange(name, value) for name, value in settings.items()}
    try:
        yield
    finally:
        for name, value in previous.items():
            exchange(name, value)
