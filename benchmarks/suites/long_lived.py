"""Whether a process stays fast and small when each call brings a new function or number of rows.

A call is timed by the wall clock, and by the CPU time of all threads, which other processes disturb
less. The last rows follow memory and memory mappings, of which Linux allows 65,530, over 3,000
calls. Run it alone, so that no other suite has filled the caches.
"""

import functools
import gc
import pathlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import psutil

import qdp_jax
from benchmarks.cases import Row, check
from tests import oracle

QUBITS = 4
ROWS = np.random.default_rng(0).uniform(0, 3, (3_000, QUBITS))
# Takes a number, and returns a result and the one that is expected.
Call = Callable[[Any], tuple[jax.Array, np.ndarray]]


def run(quick: bool) -> Iterator[Row]:
    timed, calls = (3, 4) if quick else (200, 3_000)
    counts = np.random.default_rng(0).permutation(timed) + 1
    for name, entry in [("encode", _encode), ("fidelity_kernel", _kernel)]:
        same = functools.partial(entry, ROWS[:32], _closure(0.5), 0.5)
        same()
        yield _timed(f"{name}, the same function again", lambda _, same=same: same(), counts)
        yield _timed(f"{name}, new row counts", functools.partial(_new_count, entry), counts)
    if quick:
        yield from _followed("encode, new closures", _new_closure, range(calls))
        return
    on_device = functools.partial(_new_count, _encode, place=jax.device_put)
    yield _timed("encode, new row counts on the device", on_device, counts + timed)
    with_function = functools.partial(_new_count, _encode, encoding=_closure(1.0))
    yield _timed("encode, new row counts and a function", with_function, counts)
    yield from _followed("encode and fidelity_kernel, new closures", _new_closure, range(calls))
    counts = np.random.default_rng(0).permutation(calls) + 1
    yield from _followed("encode, new row counts", functools.partial(_new_count, _encode), counts)


def _encode(x: Any, encoding: Any, scale: float) -> tuple[jax.Array, np.ndarray]:
    return qdp_jax.encode(x, encoding=encoding), oracle.phase(scale * np.asarray(x)[-1])


def _kernel(x: Any, encoding: Any, scale: float) -> tuple[jax.Array, np.ndarray]:
    expected = abs(oracle.phase(scale * ROWS[:2]) @ oracle.phase(scale * x[-1]).conj()) ** 2
    return qdp_jax.fidelity_kernel(x, ROWS[:2], encoding=encoding), expected


def _closure(scale: float) -> Callable[[jax.Array], jax.Array]:
    """It holds a number, and a MiB of weights that must not outlive it."""
    weights = np.ones((1 << 16, QUBITS), np.float32)
    return lambda rows: qdp_jax.phase(scale * (rows[:, None] * weights[None])[:, 0])


def _new_closure(number: int) -> tuple[jax.Array, np.ndarray]:
    scale = 1 / (2 + number)
    return (_kernel if number % 2 else _encode)(ROWS[:32], _closure(scale), scale)


def _new_count(
    entry: Any, count: int, place: Any = np.asarray, encoding: Any = "phase"
) -> tuple[jax.Array, np.ndarray]:
    return entry(place(ROWS[:count]), encoding, 1.0)


def _timed(job: str, call: Call, arguments: Any) -> Row:
    """Compilation is included, and so is the check of each result's last row."""
    start, cpu_start = time.perf_counter(), time.process_time()
    for argument in arguments:
        result, expected = call(argument)
        check(job, np.asarray(result)[-1], expected, 1e-5)
    return {
        "job": job,
        "calls": len(arguments),
        "ms a call": 1e3 * (time.perf_counter() - start) / len(arguments),
        "CPU ms a call": 1e3 * (time.process_time() - cpu_start) / len(arguments),
        "load average": psutil.getloadavg()[0],
    }


def _followed(job: str, call: Call, arguments: Any) -> Iterator[Row]:
    step, maps = len(arguments) // 4, pathlib.Path("/proc/self/maps")
    for done in range(step, len(arguments) + 1, step):
        row = _timed(job, call, arguments[done - step : done])
        gc.collect()
        yield row | {
            "calls": done,
            "resident MiB": psutil.Process().memory_info().rss >> 20,
            "mappings": len(maps.read_text().splitlines()) if maps.exists() else None,
        }
