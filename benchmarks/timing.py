"""Clocks. Every figure is a median in milliseconds, taken after a warm-up."""

import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np


def wall_ms(call: Callable[[], Any], rounds: int = 7) -> float:
    """Times `call` end to end. JAX results are awaited; other work must be done on return."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def back_to_back_ms(
    calls: Mapping[str, Callable[[], Any]], count: int, rounds: int, wait: Callable[[Any], Any]
) -> dict[str, float]:
    """Times rounds of `count` calls, after which it `wait`s for the last result.

    The calls take their rounds in turn, so that all see the same machine. An untimed call opens
    each round: it pays for the memory that the last side gives back, and that this one takes.
    """
    times: dict[str, list[float]] = {label: [] for label in calls}
    for _ in range(1 + rounds):
        for label, call in calls.items():
            wait(call())
            start = time.perf_counter()
            for _ in range(count - 1):
                call()
            wait(call())
            times[label].append(1e3 * (time.perf_counter() - start) / count)
    return {label: statistics.median(ms[1:]) for label, ms in times.items()}


def device_ms(calls: Mapping[Any, Callable[[], Any]], rounds: int = 7) -> dict[Any, float]:
    """Times the GPU work of each call by the device's own clock, through JAX's profiler.

    The profiler sees every kernel and copy of the process, so peers are timed alike. Gaps between
    kernels do not count. Without a GPU this is `wall_ms`.
    """
    if jax.default_backend() != "gpu":
        return {name: wall_ms(call, rounds) for name, call in calls.items()}
    for call in calls.values():
        jax.block_until_ready(call())
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for number, call in enumerate(calls.values()):
                for _ in range(rounds):
                    with jax.profiler.TraceAnnotation(f"timed {number}"):
                        # The pauses absorb the skew between the host's and the device's clock.
                        time.sleep(1e-3)
                        jax.block_until_ready(call())
                        time.sleep(1e-3)
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    windows, work = [], []
    for plane in profile.planes:
        for line in plane.lines:
            if plane.name.startswith("/host"):
                windows += [event for event in line.events if event.name.startswith("timed ")]
            elif plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                work += [(event.start_ns, event.duration_ns) for event in line.events]

    starts, durations = np.array(work).reshape(-1, 2).T

    def busy_ms(window: Any) -> float:
        inside = durations[(window.start_ns <= starts) & (starts < window.end_ns)]
        if not inside.size:
            raise RuntimeError(
                f"The profiler saw no GPU work in {window.name!r}. If it logged a CUPTI error, as "
                "JAX 0.12.1 does with CUDA 13.0's, set "
                "XLA_FLAGS=--xla_gpu_enable_cupti_multi_subscriber=false."
            )
        return float(inside.sum()) / 1e6

    return {
        name: statistics.median(busy_ms(w) for w in windows if w.name == f"timed {number}")
        for number, name in enumerate(calls)
    }
