"""Compiles a kernel that will soon be wanted, while the caller's own is compiled.

JAX lowers one operation at a time, and each must have its code before the next is looked at.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from typing import Any

_waiting = contextvars.ContextVar[Callable[[], Any] | None]("waiting", default=None)


@contextlib.contextmanager
def if_compiling(function: Callable[[], Any] | None) -> Iterator[None]:
    """Calls `function` in another thread as soon as a kernel is not found in the cache."""
    token = _waiting.set(function)
    try:
        yield
    finally:
        _waiting.reset(token)


def start() -> None:
    if (function := _waiting.get()) is not None:
        _waiting.set(None)
        threading.Thread(target=_quietly, args=[function], name="qdp_jax compiler").start()


def _quietly(function: Callable[[], Any]) -> None:
    # Whoever then asks for the kernel meets the same error, and reports it.
    with contextlib.suppress(Exception):
        function()
