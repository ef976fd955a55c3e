"""Time the encoders on this machine, or time an epoch over your own files."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._cli import options
from qdp_jax._core import checks, memory
from qdp_jax._eager.api import encode
from qdp_jax._encodings.registry import NAMED, resolve_name
from qdp_jax._loader import Loader

_ROUNDS = 5
_DEFAULT_QUBITS = 16
_BATCH_BYTES = {"gpu": 2**30, "cpu": 2**26}
_FILE_BATCH_SIZE = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", nargs="*", help="files to load (default: random rows)")
    parser.add_argument("-e", "--encoding", help="(default: all, or amplitude for files)")
    parser.add_argument("-n", "--qubits", type=int, help="(default: 16, or as the files give)")
    parser.add_argument(
        "--batch-size",
        type=options.positive,
        metavar="ROWS",
        help="(default: 1 GiB of states on a GPU and 64 MiB elsewhere, or 64 for files)",
    )
    options.add_reading(parser)


def run(arguments: argparse.Namespace) -> int:
    (_time_files if arguments.input else _time_encoders)(arguments)
    return 0


def _time_files(arguments: argparse.Namespace) -> None:
    start = time.perf_counter()
    loader = Loader(
        arguments.input,
        arguments.encoding or "amplitude",
        batch_size=arguments.batch_size or _FILE_BATCH_SIZE,
        num_qubits=arguments.qubits,
        **options.reading(arguments),
    )
    print(f"Opened in {time.perf_counter() - start:.3f} s. On {_device_kind()}:", flush=True)
    for epoch in ("First epoch, with compilation", "Second epoch"):
        start = time.perf_counter()
        rows = sum(len(states.block_until_ready()) for states in loader)
        seconds = time.perf_counter() - start
        print(
            f"{epoch}: {rows:,} rows in {seconds:.3f} s, {rows / seconds:,.0f} rows/s", flush=True
        )


def _time_encoders(arguments: argparse.Namespace) -> None:
    qubits = checks.qubit_count(_DEFAULT_QUBITS if arguments.qubits is None else arguments.qubits)
    names = [arguments.encoding] if arguments.encoding else NAMED
    specs = {name: resolve_name(name, qubits) for name in names}
    budget = _BATCH_BYTES.get(jax.default_backend(), _BATCH_BYTES["cpu"])
    rows = arguments.batch_size or max(1, budget // (8 << qubits))
    memory.require(rows * 16 << qubits, jax.local_devices()[0], "The states and their input")
    print(f"{rows:,} complex64 states of {qubits} qubits on {_device_kind()}; median wall times.")
    print(
        f"{'encoding':<10}{'device ms':>11}{'GB/s':>9}{'fill ms':>10}{'host ms':>10}{'rows/s':>14}"
    )
    rng = np.random.default_rng(0)
    for name, spec in specs.items():
        x: np.ndarray
        if spec.encoding.row_axes == 0:
            x = rng.integers(2**qubits, size=rows, dtype=np.int32)
        else:
            x = rng.random((rows, spec.encoding.width(qubits)), np.float32) + np.float32(0.01)
        from_host = functools.partial(encode, x, qubits, name)
        on_device = functools.partial(jax.jit(spec.__call__), jax.device_put(x))
        expected = np.asarray(spec.replace(implementation="xla")(x[-1:]))
        for call in (from_host, on_device):
            if not np.linalg.norm(np.asarray(call()[-1:]) - expected) <= 1e-5:
                raise RuntimeError(f"{name} disagrees with its plain-XLA form. Run qdp-jax doctor.")
        fill = _seconds(functools.partial(_fill, jnp.float32(1), (rows, 2 << qubits)))
        device, host = _seconds(on_device), _seconds(from_host)
        print(
            f"{name:<10}{1e3 * device:>11.3f}{(rows * 8 << qubits) / device / 1e9:>9.1f}"
            f"{1e3 * fill:>10.3f}{1e3 * host:>10.3f}{rows / host:>14,.0f}",
            flush=True,
        )


@functools.partial(jax.jit, static_argnums=1)
def _fill(value: jax.Array, shape: tuple[int, int]) -> jax.Array:
    return jnp.full(shape, value)


def _seconds(call: Callable[[], Any]) -> float:
    times = []
    for _ in range(_ROUNDS + 1):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _device_kind() -> str:
    return jax.local_devices()[0].device_kind
