"""Whether a Loader leaks memory, threads or files over many shuffled epochs."""

import pathlib
import tempfile
from collections.abc import Iterator

import numpy as np
import psutil

import qdp_jax
from benchmarks.suites.files import FORMATS, Row, check, write


def run(quick: bool) -> Iterator[Row]:
    total = 1_200 if quick else 100_000
    x, process = np.random.default_rng(0).random((200, 64)), psutil.Process()
    with tempfile.TemporaryDirectory() as folder:
        paths = [pathlib.Path(folder, f"x.{suffix}") for suffix in FORMATS]
        for path in paths:
            write(path, x)
        labels = np.tile(np.arange(len(x)), len(paths))
        loader = qdp_jax.Loader(
            paths, batch_size=6, labels=labels, shuffle=True, shuffle_buffer=400
        )
        epochs = total // len(loader)
        for epoch in range(1, epochs + 1):
            *_, (states, rows) = loader
            check(np.asarray(states), x[rows])
            if epoch % (epochs // 4) == 0 or epoch == epochs // 10:
                yield {
                    "batches": epoch * len(loader),
                    "resident MiB": process.memory_info().rss >> 20,
                    "threads": process.num_threads(),
                    "open files": process.num_fds(),
                }
