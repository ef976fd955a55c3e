"""The handler's inner counters, for tests and benchmarks."""

import ctypes
from typing import NamedTuple

from qdp_jax._upload import native


class Counters(NamedTuple):
    """Totals for this process. ffi/upload/stats.h says what each is."""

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
