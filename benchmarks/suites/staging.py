"""The upload handler under other settings than its own, to see which suit a host."""

import itertools
import os
import time
from collections.abc import Iterator
from unittest import mock

import jax
import numpy as np

import qdp_jax
from benchmarks.suites.data_path import Row, busy, loaders, staging_times, threaded_copy_ms
from benchmarks.suites.upload import bus_ms
from benchmarks.timing import wall_ms
from qdp_jax._loader import small_batches
from qdp_jax._upload import diagnostics

_STORES = ("cached", "streamed", "streamed copy", "whole copy", "demoted")


def run(quick: bool) -> Iterator[Row]:
    rng, cores = np.random.default_rng(0), os.cpu_count() or 1
    x = rng.random(2**24 if quick else 2**27, np.float32)
    wide = rng.random((128, 2**10) if quick else (2048, 2**16))
    yield {"job": "the bus", "ms": bus_ms(x)}
    yield {"job": "threaded copy", "ms": threaded_copy_ms(x, x.copy())}
    pools = [(8, 12)] if quick else [(8, 12), (8, 3), (4, 4), (2, 6), (2, 12)]
    for stores, (chunk, buffers) in itertools.product(range(len(_STORES)), pools):
        row: Row = {"job": f"upload, {_STORES[stores]}, {buffers} buffers of {chunk} MiB"}
        with diagnostics.tuned(stores=stores, chunk=chunk, buffers=buffers):
            if buffers == 12 and not np.array_equal(qdp_jax.upload(x)[::1021], x[::1021]):
                raise AssertionError("The upload changed the array.")
            for name, threads in [("ms", cores), ("ms on half the threads", cores // 2)]:
                with diagnostics.tuned(threads=threads):
                    row[name] = wall_ms(lambda: qdp_jax.upload(x), 1 if quick else 7)
            if "copy" not in _STORES[stores]:
                row["encode of float64 ms"] = wall_ms(lambda: qdp_jax.encode(wide), 3)
        yield row
    images = rng.integers(1, 256, (640 if quick else 30_016, 784), np.uint8)
    device = jax.devices("cpu")[0]
    for each, most in [(True, 8), (False, 8), (False, 32)]:
        with (
            jax.default_device(device),
            mock.patch.object(small_batches, "_shares_host_memory", lambda _, each=each: each),
            mock.patch.object(small_batches, "_GROUP_BATCHES", most),
        ):
            row = next(loaders(images, device.platform, 3))
        way = "a call each" if each else "one call"
        yield {"job": f"CPU Loader, {most} batches, {way}", "ms": row["ms"], "loop": row["peer ms"]}
    batches = np.split(wide, len(wide) // 64)
    settings = [
        {"threads": threads, "yields": yields, "linger": linger}
        for threads in ([0] if quick else [cores, cores * 3 // 4, cores // 2 - 1, cores // 4, 0])
        for yields, linger in [(1, 500), (0, 500), (0, 0), (0, 2000)]
    ]
    for busy_cores in (0, cores // 2, cores):
        with busy(busy_cores):
            time.sleep(0 if quick else 0.5)
            for setting in settings if busy_cores < cores else settings[:2] + settings[-4:]:
                with diagnostics.tuned(**setting):
                    job = f"encode, {busy_cores} busy, {setting}"
                    yield {"job": job} | staging_times(batches, 4 if quick else 96)
