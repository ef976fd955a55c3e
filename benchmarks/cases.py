"""What the kernel suites share: their inputs, oracle checks and compilation."""

import concurrent.futures
import functools
import multiprocessing
import os
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

import qdp_jax
from qdp_jax.compat import pennylane, qiskit
from tests import oracle

Row = dict[str, Any]
PRESETS = {
    "iqp_embedding": (pennylane.iqp_embedding, {"n_repeats": 2}),
    "zz_feature_map": (qiskit.zz_feature_map, {"reps": 2}),
}


def encoder(name: str, qubits: int, **options: Any) -> Callable[[jax.Array], jax.Array]:
    if name in PRESETS:
        return functools.partial(PRESETS[name][0], **PRESETS[name][1], **options)
    sized = {"num_qubits": qubits} if name in ("amplitude", "basis") else {}
    return functools.partial(getattr(qdp_jax, name), **sized, **options)


def expected(name: str, qubits: int, x: np.ndarray) -> np.ndarray:
    return oracle.state(name, x, qubits, **(PRESETS[name][1] if name in PRESETS else {}))


@functools.cache
def _noise(dtype: str) -> np.ndarray:
    return (np.random.default_rng(0).random((1 << 24) + 1, np.dtype(dtype)) - 0.5) * (4 * np.pi)


def rows(name: str, qubits: int, count: int, width: int = 0, dtype: str = "float32") -> np.ndarray:
    """Random input, within ±2π. Long inputs repeat, at an odd period."""
    if name == "basis":
        return oracle.sample(name, qubits, (count,))
    return np.resize(_noise(dtype), (count, width or oracle.sample(name, qubits, (0,)).shape[1]))


def check(who: str, result: Any, wanted: np.ndarray, bound: float) -> float:
    error = oracle.error(result, wanted)
    if not error < bound:
        raise AssertionError(f"{who} is off by {error}.")
    return error


def fill_kernel_cache(lower: Callable[[Any], None], items: Iterable[Any]) -> None:
    """Triton compiles one kernel at a time, so other processes `lower` the items first."""
    if jax.default_backend() == "gpu":
        workers, spawn = (
            max((os.cpu_count() or 1) * 3 // 4, 1),
            multiprocessing.get_context("spawn"),
        )
        with concurrent.futures.ProcessPoolExecutor(workers, spawn) as pool:
            list(pool.map(lower, items))


def in_parallel(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """For compiling and for the oracle, which must be over before anything is timed."""
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))
