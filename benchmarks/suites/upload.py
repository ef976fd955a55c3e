"""From pageable host memory to the device, against the bus, Mahout QDP and plain JAX."""

import functools
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import qdp_jax
from benchmarks.timing import wall_ms
from qdp_jax._upload import transfer

Row = dict[str, Any]


def run(quick: bool) -> Iterator[Row]:
    qubits = 10 if quick else 16
    rows = np.random.default_rng(0).random((2048, 1 << qubits))
    yield _peak(rows)
    yield _upload(rows.astype(np.float32))
    yield _encode([rows], qubits, rounds=15)
    # Each call gets other rows, so that none finds them in the processor's cache.
    yield _encode(np.split(rows, 32), qubits, rounds=96)
    yield _take(steps=10 if quick else 900)
    for kibibytes in (256,) if quick else (8, 64, 1024):
        yield from _both_paths(kibibytes)
    yield _first_call()
    yield _memory(calls=30 if quick else 10_000)


def _row(job: str, ms: float, peer: str, peer_ms: float | None, **more: Any) -> Row:
    lead = None if peer_ms is None else peer_ms / ms
    return {"job": job, "ms": ms, "peer": peer, "peer ms": peer_ms, "peer / ours": lead, **more}


def _on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def torch_on_gpu() -> Any:
    """PyTorch, if it is installed and sees the GPU."""
    torch = _on_gpu() and importlib.util.find_spec("torch") and importlib.import_module("torch")
    return torch if torch and torch.cuda.is_available() else None


def _check_states(states: Any, rows: np.ndarray) -> None:
    expected = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    error = np.linalg.norm(np.asarray(states) - expected, axis=1).max()
    if not error < 5e-6:
        raise AssertionError(f"The states are off by {error}.")


def _peak(rows: np.ndarray) -> Row:
    """The most that JAX's pool holds beside the states. Unknown if an earlier suite held more."""
    before = jax.devices()[0].memory_stats()
    states = qdp_jax.encode(rows)
    after, extra = jax.devices()[0].memory_stats(), None
    if before and after["peak_bytes_in_use"] > before["peak_bytes_in_use"]:
        extra = (after["peak_bytes_in_use"] - before["bytes_in_use"] - states.nbytes) / 2**20
    return {"job": f"encode, {rows.nbytes >> 20} MiB of float64", "MiB beside the states": extra}


def _bus_ms(x: np.ndarray) -> float | None:
    """One copy from pinned memory, by the faster of JAX and PyTorch."""
    if not _on_gpu():
        return None
    on_device = jax.device_put(0, jax.devices()[0]).sharding
    pinned = jax.device_put(x, on_device.with_memory_kind("pinned_host"))
    times = [wall_ms(lambda: jax.device_put(pinned, on_device))]
    if torch := torch_on_gpu():
        source = torch.from_numpy(x).pin_memory()
        target = torch.empty_like(source, device="cuda")
        times.append(wall_ms(lambda: target.copy_(source, non_blocking=False)))
    return min(times)


def _upload(x: np.ndarray) -> Row:
    if not np.array_equal(qdp_jax.upload(x), x):
        raise AssertionError("The upload changed the array.")
    ms = wall_ms(lambda: qdp_jax.upload(x), 15)
    more = {"plain JAX ms": wall_ms(lambda: jax.device_put(x), 3), "GB/s": x.nbytes / ms / 1e6}
    return _row(f"upload, {x.nbytes >> 20} MiB of float32", ms, "pinned bus", _bus_ms(x), **more)


@jax.jit
def _plain_amplitude(x: jax.Array) -> jax.Array:
    return (x / jnp.linalg.norm(x, axis=1, keepdims=True)).astype(jnp.complex64)


def _encode(batches: list[np.ndarray], qubits: int, rounds: int) -> Row:
    def timed(encode: Callable[[np.ndarray], Any], rounds: int, to_host: Any = np.asarray) -> float:
        _check_states(to_host(encode(batches[-1])[::7]), batches[-1][::7])
        turns = itertools.cycle(batches)
        return wall_ms(lambda: encode(next(turns)), rounds)

    ms, mahout_ms = timed(qdp_jax.encode, rounds), None
    if (torch := torch_on_gpu()) and importlib.util.find_spec("qumat_qdp"):
        from qumat_qdp import QdpEngine

        engine = QdpEngine(0, precision="float32")

        def mahout(x: np.ndarray) -> Any:
            states = torch.from_dlpack(engine.encode(x, qubits, "amplitude"))
            torch.cuda.synchronize()
            return states

        mahout_ms = timed(mahout, rounds // 3, lambda states: states.cpu())
    plain = {"plain JAX ms": timed(_plain_amplitude, rounds // 5)}
    return _row(f"encode, {len(batches[0])} float64 rows", ms, "Mahout", mahout_ms, **plain)


def _take(steps: int) -> Row:
    rng = np.random.default_rng(0)
    x = rng.random((64 * steps, 784), np.float32)
    batches = rng.permutation(len(x)).reshape(steps, 64)

    def callback(indices: jax.Array) -> jax.Array:
        result = jax.ShapeDtypeStruct((64, 784), np.float32)
        return jax.pure_callback(lambda chosen: x.take(np.asarray(chosen), 0), result, indices)

    def step_ms(take: Callable[[jax.Array], jax.Array]) -> float:
        epoch = jax.jit(functools.partial(jax.lax.map, lambda indices: take(indices).max(1)))
        if not np.array_equal(epoch(batches), x.max(1)[batches]):
            raise AssertionError("The wrong rows were taken.")
        return wall_ms(functools.partial(epoch, jnp.asarray(batches))) / steps

    ms = step_ms(qdp_jax.HostArray(x).take)
    return _row("take in scan, 64 × 784 a step", ms, "pure_callback", step_ms(callback))


def _both_paths(kibibytes: int) -> Iterator[Row]:
    """The handler against the direct path, which shows where the threshold belongs."""
    wide = np.random.default_rng(0).random((kibibytes // 8, 1024))
    narrow = np.tile(wide, (2, 1)).astype(np.float32)
    for function, x in [(qdp_jax.upload, narrow), (qdp_jax.encode, wide)]:
        times, results = [], []
        for threshold in (1, 1 << 40):
            with mock.patch.object(transfer, "DIRECT_BYTES", threshold):
                results.append(function(x))
                times.append(wall_ms(functools.partial(function, x), 101))
        np.testing.assert_allclose(*results, atol=1e-7)
        job = f"{function.__name__}, {kibibytes} KiB of {x.dtype}, by the handler"
        yield _row(job, times[0], "direct path", times[1])


def _first_call() -> Row:
    """What the handler costs for a shape that it has not been compiled for."""
    sizes = itertools.count(transfer.DIRECT_BYTES)
    ms = wall_ms(lambda: qdp_jax.upload(np.ones(next(sizes), np.uint8)))
    return {"job": "upload of a new shape, by the handler", "ms": ms}


def _memory(calls: int) -> Row:
    x = np.random.default_rng(0).random((128, 1024))

    def used_after(calls: int) -> np.ndarray:
        for _ in range(calls):
            results = qdp_jax.upload(x), qdp_jax.encode(x), qdp_jax.HostArray(x).take([1, 2])
        _check_states(jax.block_until_ready(results)[1], x)
        pool = (jax.devices()[0].memory_stats() or {}).get("bytes_in_use", 0)
        return np.array([psutil.Process().memory_info().rss, pool, _driver_bytes()]) / 2**20

    before = used_after(calls // 10)
    host, pool, driver = (used_after(calls) - before).tolist()
    return {
        "job": f"{calls:,} calls each of upload, encode and take",
        "host growth MiB": host,
        "JAX pool growth MiB": pool if _on_gpu() else None,
        "GPU growth MiB": driver if _driver_bytes() else None,
        "pinned MiB": qdp_jax.upload_stats().pinned_bytes >> 20,
    }


def _driver_bytes() -> int:
    """All that is in use on the GPU, also outside JAX's pool. Zero if PyTorch cannot tell."""
    free, total = torch.cuda.mem_get_info() if (torch := torch_on_gpu()) else (0, 0)
    return total - free
