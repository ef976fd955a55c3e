"""The arrays behind `HostArray`s: known by number, and kept until no computation can want them."""

import atexit
import functools
import itertools
import queue
import threading
import weakref
from typing import Any

import jax
import numpy as np
from jax.extend.backend import backends

from qdp_jax._upload import native

_POLL_SECONDS = 0.02

arrays: dict[int, np.ndarray] = {}
native.outlive_interpreter(arrays)
_handles: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
_numbers = itertools.count(1)
_dropped: queue.SimpleQueue[int | None] = queue.SimpleQueue()
_exiting = threading.Event()
_starting = threading.Lock()


def add(array: np.ndarray) -> np.ndarray:
    """A handle: an array that holds just the entry's number, and keeps the entry alive."""
    number = next(_numbers)
    # A view, so that giving the caller's array another shape changes nothing here.
    arrays[number] = array = array.view()
    handle = _handles[number] = np.array([number], np.int32)
    handle.flags.writeable = False
    with _starting:
        _start_cleaner()
    # A finalizer may run anywhere, even inside JAX, so it only passes the number on.
    weakref.finalize(handle, _dropped.put, number).atexit = False
    if library := native.library_if_any():
        first_row = native.describe([array[:1] if len(array) else _no_row(array)])
        native.check(library.qdp_add_table(number, len(array), array.strides[0], first_row))
    return handle


def _no_row(array: np.ndarray) -> np.ndarray:
    return np.broadcast_to(np.zeros((), array.dtype), array.shape[1:])


def handle_of(number: int) -> np.ndarray | None:
    return _handles.get(number)


@functools.cache
def _start_cleaner() -> None:
    thread = threading.Thread(target=_remove_dropped, name="qdp_jax.cleaner", daemon=True)
    thread.start()
    # Last in, first out: it has left JAX before JAX shuts down.
    atexit.register(thread.join)
    atexit.register(_dropped.put, None)
    atexit.register(_exiting.set)


def _remove_dropped() -> None:
    while not _exiting.is_set():
        numbers = [_dropped.get()]
        while not _dropped.empty():
            numbers.append(_dropped.get())
        if None in numbers or not _await_work_in_flight():
            return
        for number in filter(None, numbers):
            if library := native.library_if_any():
                library.qdp_remove_table(number)
            del arrays[number]


def _await_work_in_flight() -> bool:
    """Waits for all that was dispatched before now and has a result. False if the process exits.

    JAX does not say when one computation ends, but any that matters leads to a live array.
    """
    pending = None
    while pending is None or pending:
        try:
            pending = [x for x in (pending or _live_arrays()) if not x.is_ready()]
        except RuntimeError:
            pending = None  # One was donated, and its successor stands for it.
        if pending != [] and _exiting.wait(_POLL_SECONDS):
            return False
    return True


def _live_arrays() -> list[Any]:
    return [array for platform in backends() for array in jax.live_arrays(platform)]
