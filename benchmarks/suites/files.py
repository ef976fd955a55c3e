"""From a file in a warm page cache to finished states, against Mahout QDP."""

import collections
import functools
import importlib.util
import pathlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import qdp_jax
from benchmarks.timing import wall_ms

Row = dict[str, Any]
FORMATS = ("parquet", "arrow", "npy")
BATCH_SIZE = 64


def run(quick: bool) -> Iterator[Row]:
    x = np.random.default_rng(0).random((256, 2**8) if quick else (1024, 2**16))
    with tempfile.TemporaryDirectory() as folder:
        paths = [pathlib.Path(folder, f"x.{suffix}") for suffix in FORMATS]
        for path in paths:
            write(path, x)
            yield from _against_mahout(path, x)
        for path in paths:
            for step_ms, copies in [(1, 1)] if quick else [(3, 1), (10, 1), (10, 8)]:
                yield _beside_training(path, x, step_ms, copies)


def write(path: pathlib.Path, x: np.ndarray, repeats: int = 1) -> None:
    """Writes `x` so many times over, with pyarrow's defaults and a batch to a row group."""
    if path.suffix == ".npy":
        stored = np.lib.format.open_memmap(path, "w+", x.dtype, (repeats * len(x), x.shape[1]))
        stored.reshape(repeats, *x.shape)[:] = x
        return
    if path.suffix == ".h5":
        import h5py

        with h5py.File(path, "w") as file:
            stored = file.create_dataset("x", (repeats * len(x), x.shape[1]), x.dtype)
            for start in range(0, len(stored), len(x)):
                stored[start : start + len(x)] = x
        return
    if path.suffix == ".csv":
        table = pa.table({f"x{i}": column for i, column in enumerate(x.T)})
    else:
        table = pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])})
    writers = {".parquet": pq.ParquetWriter, ".arrow": pa.ipc.new_file, ".csv": pa.csv.CSVWriter}
    with writers[path.suffix](str(path), table.schema) as writer:
        for _ in range(repeats):
            writer.write_table(table, BATCH_SIZE)


def check(states: Any, x: np.ndarray) -> None:
    error = np.linalg.norm(states - x / np.linalg.norm(x, axis=1, keepdims=True), axis=1).max()
    if not error < 5e-6:
        raise AssertionError(f"The states are off by {error}.")


def _against_mahout(path: pathlib.Path, x: np.ndarray) -> Iterator[Row]:
    def check_all(batches: list, to_host: Callable = np.asarray) -> None:
        if (rows := sum(map(len, batches))) != len(x):
            raise AssertionError(f"There are {rows} states for {len(x)} rows.")
        check(np.concatenate([to_host(states[7::8]) for states in batches]), x[7::8])

    times = {}
    for name, call in {
        "encode": lambda: [qdp_jax.encode(path)],
        "Loader": lambda: list(qdp_jax.Loader(path, batch_size=BATCH_SIZE)),
    }.items():
        check_all(call())
        times[name] = wall_ms(call, 9)
    # A route of Mahout's that gives wrong states is noted, and its time still counts.
    peer, faults = {}, []
    for route, call in _mahout(path, x.shape[1].bit_length() - 1).items():
        try:
            peer[route] = wall_ms(call, 2)
            check_all(call(), lambda states: states.cpu())
        except (AssertionError, RuntimeError) as error:
            faults.append(f"{route}: {error}")
    for name, ms in times.items():
        row = {"job": f"{path.suffix[1:]}, {name}", "ms": ms, "GB/s": x.nbytes / ms / 1e6}
        row |= {f"Mahout {route} ms": peer_ms for route, peer_ms in peer.items()}
        if peer:
            row["Mahout's best / ours"] = min(peer.values()) / ms
        yield row | ({"Mahout's faults": " ".join(faults)} if faults else {})


def _mahout(path: pathlib.Path, qubits: int) -> dict[str, Callable[[], list]]:
    """Each way that Mahout has to encode this file, where it is installed."""
    if jax.default_backend() != "gpu" or not importlib.util.find_spec("qumat_qdp"):
        return {}
    import torch
    from qumat_qdp import QdpEngine, QuantumDataLoader

    def finished(results: Any) -> list:
        tensors = [torch.from_dlpack(result) for result in results]
        torch.cuda.synchronize()
        return tensors

    def load(streaming: bool) -> list:
        loader = QuantumDataLoader(0, qubits, BATCH_SIZE, encoding_method="amplitude")
        return finished(loader.source_file(str(path), streaming=streaming))

    engine = QdpEngine(0, precision="float32")
    routes = {
        "encode": lambda: finished([engine.encode(str(path), qubits, "amplitude")]),
        "loader": functools.partial(load, False),
    }
    if path.suffix == ".parquet":
        routes["streaming"] = functools.partial(load, True)
    return routes


@functools.partial(jax.jit, static_argnums=2)
def _step(weights: jax.Array, states: jax.Array, layers: int) -> jax.Array:
    """Stands in for training: matrix products that depend on the states and on the last step."""
    hidden = weights
    for _ in range(layers):
        hidden = jnp.tanh(hidden @ weights)
    return weights + 1e-3 * hidden * states.real[:, : len(weights)].sum(0)[None]


def _beside_training(path: pathlib.Path, x: np.ndarray, step_ms: float, copies: int) -> Row:
    """An epoch starts with nothing read ahead, which weighs less in a longer one."""
    side = 4096 if jax.default_backend() == "gpu" else 128
    start = jax.random.normal(jax.random.key(0), (side, side)) / side**0.5
    resident = list(qdp_jax.Loader(path, batch_size=BATCH_SIZE))
    layers = max(1, round(8 * step_ms / wall_ms(lambda: _step(start, resident[0], 8))))

    def epoch(batches: Any) -> jax.Array:
        weights = start
        for states in batches:
            weights = _step(weights, states, layers)
        return weights

    def timed(batches: Any) -> tuple[float, jax.Array]:
        results = collections.deque(maxlen=1)
        ms = wall_ms(lambda: results.append(epoch(batches)) or results[0], 5 if copies == 1 else 1)
        return ms, results[0]

    loader = qdp_jax.Loader([path] * copies, batch_size=BATCH_SIZE)
    (alone, expected), (fed, result) = timed(resident * copies), timed(loader)
    np.testing.assert_allclose(result, expected, atol=1e-7)
    return {
        "job": f"{path.suffix[1:]}, Loader feeding {len(loader)} steps",
        "ms": fed,
        "one upload ms": wall_ms(lambda: qdp_jax.encode(x[:BATCH_SIZE])),
        "one step ms": alone / len(loader),
        "epoch / steps": fed / alone,
    }
