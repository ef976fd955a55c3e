"""Runs iterators ahead of their consumer, in order and within a budget of memory.

Workers never wait for the consumer, so an abandoned iterator cannot hold up the interpreter's exit.
"""

import collections
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

from qdp_jax._readers.reader import BLOCK_BYTES

T = TypeVar("T")

_NAME = "qdp_jax.reader"
_this_thread = threading.local()


def num_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(2, min(cores or 1, 16))


def chain_ahead(tasks: Iterable[tuple[Iterator[T], int]]) -> Generator[T]:
    """Chains iterators, each given with the bytes that it will yield, running several at once.

    An iterator too large for the budget runs alone, one item ahead. An error is raised in its
    place, after the items before it.
    """
    workers = num_workers()
    budget = workers * BLOCK_BYTES
    pending: collections.deque = collections.deque()
    held = 0

    def finish_oldest() -> Iterator[T]:
        nonlocal held
        future, nbytes = pending.popleft()
        items, error = future.result()
        while items:
            yield items.popleft()
        if error is not None:
            raise error
        held -= nbytes

    with _pool(workers) as pool:
        for task, nbytes in tasks:
            # Two tasks may run whatever their size, so that one is ready when the other ends.
            while len(pending) >= 2 * workers or (len(pending) > 1 and held + nbytes > budget):
                yield from finish_oldest()
            if nbytes > max(budget // 2, 4 * BLOCK_BYTES):
                while pending:
                    yield from finish_oldest()
                yield from run_ahead(task, 1)
            else:
                pending.append((pool.submit(_drain, task), nbytes))
                held += nbytes
        while pending:
            yield from finish_oldest()


def run_ahead(items: Iterator[T], depth: int) -> Generator[T]:
    """Yields `items`, which a thread computes up to `depth` ahead, and closes them at the end."""
    end: Any = object()
    # After Ctrl-C in `submit`, the pool may have started a thread that it will not wait for.
    running = threading.Lock()

    def advance() -> T:
        with running:
            return next(items, end)

    def close() -> None:
        with running:
            if isinstance(items, Generator):
                items.close()

    with _pool(1, close) as pool:
        pending = collections.deque(pool.submit(advance) for _ in range(depth))
        while (item := pending.popleft().result()) is not end:
            pending.append(pool.submit(advance))
            yield item
            del item


def _drain(task: Iterator[T]) -> tuple[collections.deque[T], Exception | None]:
    items: collections.deque[T] = collections.deque()
    try:
        items.extend(task)
    except Exception as error:
        return items, error
    return items, None


@contextlib.contextmanager
def _pool(
    workers: int, close: Callable[[], None] = lambda: None
) -> Iterator[concurrent.futures.Executor]:
    owner = threading.current_thread()
    pool = concurrent.futures.ThreadPoolExecutor(workers, thread_name_prefix=_NAME)

    def stop() -> None:
        pool.shutdown(cancel_futures=True)
        # No worker is left, so the pools that they started can be waited for from here too.
        was_stopping, _this_thread.is_stopping = getattr(_this_thread, "is_stopping", False), True
        try:
            close()
        finally:
            _this_thread.is_stopping = was_stopping

    try:
        yield pool
    finally:
        here = threading.current_thread()
        may_wait = here is owner or getattr(_this_thread, "is_stopping", False)
        if not may_wait and here.name.startswith(_NAME):
            # The garbage collector can close an iterator on a worker that it is waiting for.
            threading.Thread(target=stop, name="qdp_jax.close").start()
        else:
            stop()
