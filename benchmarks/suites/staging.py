"""The upload handler under other settings than its own, to see which suit a host."""

import os
from collections.abc import Iterator
from unittest import mock

import jax
import numpy as np

from benchmarks.suites.data_path import Row, busy, loaders, staging_times
from qdp_jax._loader import small_batches
from qdp_jax._upload import diagnostics


def run(quick: bool) -> Iterator[Row]:
    rng, cores = np.random.default_rng(0), os.cpu_count() or 1
    batches = list(rng.random((2, 64, 2**10) if quick else (16, 64, 2**16)))
    for busy_cores in (0, cores // 2):
        with busy(busy_cores):
            for stores, prefetch in [
                (0, 0),
                (0, 1),
                (0, 2),
                (0, 4),
                (0, 8),
                (1, 0),
                (2, 0),
                (0, 0),
            ]:
                with diagnostics.tuned(stores=stores, prefetch=prefetch):
                    job = f"encode, {busy_cores} busy, stores {stores}, prefetch {prefetch}"
                    yield {"job": job} | staging_times(batches, 4 if quick else 96)
    images = rng.integers(1, 256, (640 if quick else 12_800, 784), np.uint8)
    device = jax.devices("cpu")[0]
    for each, most in [(True, 8), (False, 32)]:
        with (
            jax.default_device(device),
            mock.patch.object(small_batches, "_shares_host_memory", lambda _, each=each: each),
            mock.patch.object(small_batches, "_GROUP_BATCHES", most),
        ):
            row = next(loaders(images, device.platform, 3))
        way = "a call each" if each else "one call"
        yield {"job": f"CPU Loader, {most} batches, {way}", "ms": row["ms"], "loop": row["peer ms"]}
