"""The host's share: small batches, pinned and pageable uploads, and a host with other work to do.

Each row's "peer / ours" is the peer's time over ours, so more is better.
"""

import concurrent.futures
import contextlib
import functools
import importlib.util
import itertools
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import qdp_jax
from benchmarks.suites.files import check
from benchmarks.suites.upload import torch_on_gpu
from benchmarks.timing import wall_ms
from qdp_jax._upload import diagnostics

Row = dict[str, Any]
BATCH_SIZE = 64
_BURST_CALLS = 10
_PAUSE_SECONDS = 0.1
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run(quick: bool) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    images = rng.integers(1, 256, (640 if quick else 60_032, 784), np.uint8)
    for device in dict.fromkeys([jax.devices()[0], jax.devices("cpu")[0]]):
        with jax.default_device(device):
            yield from _loaders(images, device.platform, rounds=1 if quick else 3)
    if jax.default_backend() != "gpu" and not quick:
        return  # The other rows are about the bus.
    yield from _uploads(rng.random(2**20 if quick else 2**27, np.float32))
    # Each call gets other rows, so that none finds them in the processor's cache.
    batches = list(rng.random((2, BATCH_SIZE, 2**10) if quick else (12, BATCH_SIZE, 2**16)))
    mahout = _mahout(batches[0].shape[1].bit_length() - 1)
    yield _bursts(batches, mahout, rounds=1 if quick else 11)
    for busy_cores in (0, _CORES // 2):
        job = f"encode, {BATCH_SIZE} float64 rows, {busy_cores} of {_CORES} cores busy"
        with busy(busy_cores):
            yield _small_encodes(job, batches, mahout, calls=4 if quick else 288)


def _row(job: str, ms: float, peer: str, peer_ms: float | None, **more: Any) -> Row:
    lead = None if peer_ms is None else peer_ms / ms
    return {"job": job, "ms": ms, "peer": peer, "peer ms": peer_ms, "peer / ours": lead, **more}


def _in_turns_ms(calls: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """The median time of each call. All must be warm."""
    times: dict[str, list[float]] = {label: [] for label in calls}
    for _, (label, call) in itertools.product(range(rounds), calls.items()):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times[label].append(1e3 * (time.perf_counter() - start))
    return {label: statistics.median(ms) for label, ms in times.items()}


def _loaders(images: np.ndarray, platform: str, rounds: int) -> Iterator[Row]:
    numbers = np.arange(len(images))
    encode, rng = jax.jit(qdp_jax.amplitude), np.random.default_rng(0)

    def loop(rows: np.ndarray) -> Iterator[tuple[jax.Array, np.ndarray]]:
        for index in rng.permutation(len(rows)).reshape(-1, BATCH_SIZE):
            yield encode(rows[index]), numbers[index]

    def epoch(batches: Any) -> jax.Array:
        for batch in batches:
            states, _ = batch
        return states

    with tempfile.TemporaryDirectory() as folder:
        np.save(path := pathlib.Path(folder, "images.npy"), images)
        mapped = np.asarray(np.load(path, mmap_mode="r"))
        for name, source, rows in [("memory", images, images), (".npy", path, mapped)]:
            loader = qdp_jax.Loader(source, batch_size=BATCH_SIZE, labels=numbers, shuffle=True)
            for batches in (loader, loop(rows)):
                for states, labels in itertools.islice(batches, 0, 200, 37):
                    check(np.asarray(states), np.pad(images[labels], [(0, 0), (0, 240)]))
            calls = {"ours": lambda s=loader: epoch(s), "loop": lambda r=rows: epoch(loop(r))}
            times = _in_turns_ms(calls, rounds)
            ours, peer = (ms / len(loader) for ms in times.values())
            job = f"Loader on a {platform.upper()}, a batch of 64 × 784 uint8 from {name}"
            first = wall_ms(lambda s=loader: next(iter(s))[0], rounds)
            yield _row(job, ours, "jit in a loop", peer, **{"an epoch's first ms": first})


def _uploads(x: np.ndarray) -> Iterator[Row]:
    """The bus is one copy by PyTorch of the array that is pinned."""
    job, torch = f"upload, {x.nbytes >> 20} MiB", torch_on_gpu()
    pinned = torch.from_numpy(x).pin_memory() if torch else x.copy()
    calls = {
        "pageable": lambda: qdp_jax.upload(x),
        "pinned": lambda: qdp_jax.upload(np.asarray(pinned)),
    }
    before, expected = diagnostics.counters(), jax.device_put(x)
    if not all(jnp.array_equal(call(), expected) for call in calls.values()):
        raise AssertionError("The upload changed the array.")
    bus = None
    if torch:
        if diagnostics.counters().since(before).unstaged_bytes != x.nbytes:
            raise AssertionError("The pinned array was staged.")
        copy = functools.partial(torch.empty_like(pinned, device="cuda").copy_, pinned)
        ms, bus = _in_turns_ms({"ours": calls["pinned"], "bus": copy}, 11).values()
        yield _row(f"{job}, pinned", ms, "the bus", bus)
    ms, host = wall_ms(calls["pageable"], 11), _threaded_copy_ms(x, np.asarray(pinned))
    yield _row(f"{job}, pageable", ms, "the bus", bus)
    yield _row(f"{job}, pageable", ms, "the host's threaded copy", host)


def _threaded_copy_ms(x: np.ndarray, target: np.ndarray) -> float:
    """`memcpy` from host to host, on all cores or on half, whichever is faster."""

    def on(threads: int) -> float:
        pieces = np.array_split(target, threads), np.array_split(x, threads)
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            return wall_ms(lambda: list(pool.map(np.copyto, *pieces)))

    return min(on(_CORES), on(max(1, _CORES // 2)))


@contextlib.contextmanager
def busy(cores: int) -> Iterator[None]:
    """Keeps so many cores busy, by processes that also end if this one does."""
    script = f"import os\nprint(flush=True)\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))"
    with contextlib.ExitStack() as stack:
        for _ in range(cores):
            process = subprocess.Popen([sys.executable, "-Sc", script], stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            process.stdout.readline()  # type: ignore[union-attr]
        yield


def _bursts(
    batches: list[np.ndarray], mahout: Callable[[np.ndarray], Any] | None, rounds: int
) -> Row:
    """A call's mean time in a burst that starts with threads asleep and caches cold.

    Only a burst's end is awaited, since Mahout gives its memory back at each synchronisation.
    """
    turns = itertools.cycle(batches)

    def burst_ms(encode: Callable[[np.ndarray], Any], wait: Callable, pause: float) -> float:
        time.sleep(pause)
        start = time.perf_counter()
        for _ in range(_BURST_CALLS):
            states = encode(next(turns))
        wait(states)
        return 1e3 * (time.perf_counter() - start) / _BURST_CALLS

    check(np.asarray(qdp_jax.encode(batches[0]))[::7], batches[0][::7])
    sides = {"ours": (qdp_jax.encode, jax.block_until_ready, _PAUSE_SECONDS)}
    if mahout:
        check(mahout(batches[0])[::7].cpu().numpy(), batches[0][::7])
        sides["peer"] = mahout, _synchronize, _PAUSE_SECONDS
        sides["warm peer"] = mahout, _synchronize, 0
    times = [[burst_ms(*side) for side in sides.values()] for _ in range(rounds)]
    ms = dict(zip(sides, np.median(times, 0).tolist(), strict=True))
    job = f"encode, {BATCH_SIZE} float64 rows, in bursts of {_BURST_CALLS} after a pause"
    more = {"peer with no pause, ms": ms.get("warm peer")}
    return _row(job, ms["ours"], "Mahout", ms.get("peer"), **more)


def _synchronize(_: Any) -> None:
    sys.modules["torch"].cuda.synchronize()


def _small_encodes(
    job: str, batches: list[np.ndarray], mahout: Callable[[np.ndarray], Any] | None, calls: int
) -> Row:
    peer = {}
    if mahout:
        check(mahout(batches[0])[::7].cpu().numpy(), batches[0][::7])
        peer = _call_times(lambda x: _synchronize(mahout(x)), batches, calls // 6 + 1)
    check(np.asarray(qdp_jax.encode(batches[0]))[::7], batches[0][::7])
    more = _staging_times(batches, calls) | {"peer mean ms": peer.get("mean ms")}
    return _row(job, more.pop("ms"), "Mahout", peer.get("ms"), **more)


def _call_times(encode: Callable[[np.ndarray], Any], batches: list[np.ndarray], calls: int) -> Row:
    times = []
    for batch in itertools.islice(itertools.cycle(batches), calls + 1):
        start = time.perf_counter()
        jax.block_until_ready(encode(batch))
        times.append(1e3 * (time.perf_counter() - start))
    return {"ms": statistics.median(times[1:]), "mean ms": statistics.mean(times[1:])}


def _staging_times(batches: list[np.ndarray], calls: int) -> Row:
    """The time of `encode`, and the means of what its staging threads did."""
    _call_times(qdp_jax.encode, batches, calls // 8 + 1)
    before = diagnostics.counters()
    times = _call_times(qdp_jax.encode, batches, calls)
    counted = diagnostics.counters().since(before)
    return times | {
        "staging ms": counted.busy_nanoseconds / counted.transfers / 1e6,
        "slowest slice ms": counted.slowest_slice_nanoseconds / counted.transfers / 1e6,
        "held up": counted.hold_ups / counted.transfers,
        "threads": counted.threads / counted.transfers,
    }


def _mahout(qubits: int) -> Callable[[np.ndarray], Any] | None:
    if not (torch := torch_on_gpu()) or not importlib.util.find_spec("qumat_qdp"):
        return None
    from qumat_qdp import QdpEngine

    engine = QdpEngine(0, precision="float32")
    return lambda x: torch.from_dlpack(engine.encode(x, qubits, "amplitude"))
