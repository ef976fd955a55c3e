"""Whether a Loader's time grows with the file and its memory does not.

Each run has a process of its own, whose peak resident memory includes the pages of mapped files.
"""

import concurrent.futures
import multiprocessing
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import qdp_jax
from benchmarks.suites.files import BATCH_SIZE, FORMATS, Row, check, write


def run(quick: bool) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for suffix in (*FORMATS, "h5", "csv")[: 1 if quick else None]:
            yield _growth(pathlib.Path(folder, f"x.{suffix}"), quick)


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def _rows(path: pathlib.Path, quick: bool) -> np.ndarray:
    shape = (2**12, 2**10) if path.suffix == ".csv" else (2**10, 2**16)
    return np.random.default_rng(0).random((256, 16) if quick else shape)


def _growth(path: pathlib.Path, quick: bool) -> Row:
    x = _rows(path, quick)
    runs, sizes = [], []
    for repeats in (1, 10):
        write(path, x, repeats)
        sizes.append(path.stat().st_size >> 20)
        runs.append(_apart(_stream, path, repeats * len(x), x[-1:]))
    path.unlink()
    (small_ms, small_peak), (large_ms, large_peak) = runs
    return {
        "job": f"{path.suffix[1:]}, {sizes[0]} and {sizes[1]} MiB",
        "small ms": small_ms,
        "large ms": large_ms,
        "time ratio": large_ms / small_ms,
        "small peak MiB": small_peak,
        "large peak MiB": large_peak,
        "memory ratio": large_peak / small_peak,
    }


def _stream(path: pathlib.Path, rows: int, last_row: np.ndarray) -> tuple[float, float]:
    """The median time to open the file and go through it, and the process's peak memory."""
    times = []
    for _ in range(4):
        start, seen = time.perf_counter(), 0
        for states in qdp_jax.Loader(path, batch_size=BATCH_SIZE):
            seen += len(states.block_until_ready())
        times.append(time.perf_counter() - start)
        if seen != rows:
            raise AssertionError(f"The loader gave {seen} of {rows} rows.")
        check(np.asarray(states)[-1:], last_row)
    # Unlike getrusage, this starts afresh in a new process.
    status = pathlib.Path("/proc/self/status").read_text()
    return 1e3 * statistics.median(times[1:]), int(status.partition("VmHWM:")[2].split()[0]) / 2**10
