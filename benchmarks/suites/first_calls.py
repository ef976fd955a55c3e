"""Seconds that a first call takes in a new process, with and without the caches.

Without a GPU it has no rows.
"""

import concurrent.futures
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import jax

from benchmarks import cases

_FIRST_CALL = """
import sys, time
import jax
from benchmarks import cases

name, qubits = sys.argv[1], int(sys.argv[2])
host = cases.oracle.sample(name, qubits, (64,))
x = jax.device_put(host)
# What any JAX program pays once: starting the device and the compiler.
(x + 1).block_until_ready()
start = time.perf_counter()
states = cases.encoder(name, qubits)(x).block_until_ready()
print(time.perf_counter() - start)
cases.check(name, states[-1], cases.expected(name, qubits, host[-1]), 5e-6)
"""
_FIRST_STEP = """
import sys, time
import jax
from benchmarks import circuit_models as models, training_step
from benchmarks.suites.circuits import gradient_error

weights, x = jax.device_put(training_step.inputs(int(sys.argv[2]), 256))
(x + 1).block_until_ready()
start = time.perf_counter()
result = jax.block_until_ready(models.step_of(models.ours)(weights, x))
print(time.perf_counter() - start)
plain = models.step_of(lambda weights, x: models.ours(weights, x, "xla"))
gradient_error(result, plain(weights, x), 1e-4)
"""
_JOBS = [
    ("angle", 16),
    ("amplitude", 16),
    ("phase", 16),
    ("iqp", 16),
    ("iqp", 20),
    ("zz_feature_map", 16),
]


def run(quick: bool) -> Iterator[cases.Row]:
    if jax.default_backend() != "gpu":
        return
    # XLA compiles on several threads, so each process gets four cores.
    pool = concurrent.futures.ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 4))
    with tempfile.TemporaryDirectory() as folder, pool:
        # This gives Python's modules their bytecode, as `pip install` does.
        _seconds(folder, "iqp", 6, has_jax_cache=False)
        if not quick:
            _seconds(folder, "training step", 4, has_jax_cache=False)
            # Its kernels compile side by side, so it has the machine to itself.
            yield _row(folder, "training step", 16)
        yield from pool.map(lambda job: _row(folder, *job), _JOBS[:1] if quick else _JOBS)


def _row(folder: str, name: str, qubits: int) -> cases.Row:
    return {
        "encoding": name,
        "qubits": qubits,
        "first process s": _seconds(folder, name, qubits, has_jax_cache=True),
        "second process s": _seconds(folder, name, qubits, has_jax_cache=False),
        "with JAX's cache s": _seconds(folder, name, qubits, has_jax_cache=True),
    }


def _seconds(folder: str, name: str, qubits: int, has_jax_cache: bool) -> float:
    caches = f"{folder}/{name}-{qubits}"
    settings = {
        "QDP_CACHE_DIR": caches,
        "CUDA_CACHE_PATH": f"{caches}-driver",
        "JAX_COMPILATION_CACHE_DIR": f"{caches}-jax",
        "JAX_ENABLE_COMPILATION_CACHE": str(has_jax_cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "PYTHONPYCACHEPREFIX": f"{folder}/python",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    script = _FIRST_STEP if name == "training step" else _FIRST_CALL
    command = [sys.executable, "-c", script, name, str(qubits)]
    return float(subprocess.check_output(command, env=os.environ | settings))
