"""The same kernels by qdp_jax's own lowering and by JAX's: their speed, and their first calls.

It needs a GPU, Triton, and a JAX before 0.12.2. Without a GPU it has no rows.
"""

import concurrent.futures
import dataclasses
import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable

import qdp_jax
from benchmarks import cases
from benchmarks.timing import back_to_back_ms, device_ms
from qdp_jax.pallas_kernels.backend import launchers
from tests import oracle

LAUNCHERS = {"own": (launchers.XLA, launchers.JAXLIB), "jax": ("__gpu$xla.gpu.triton",)}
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


@dataclasses.dataclass(frozen=True)
class Case:
    job: str  # "forward", "backward", "fidelity" or "64 rows"
    name: str
    qubits: int
    rows: int
    real: str = "float32"

    def types(self) -> list[jax.ShapeDtypeStruct]:
        x = oracle.sample(self.name, self.qubits, (0,), dtype=self.real)
        types = [jax.ShapeDtypeStruct((self.rows, *x.shape[1:]), x.dtype)]
        cotangent = jax.ShapeDtypeStruct((self.rows, 1 << self.qubits), self.complex)
        return [*types, cotangent] if self.job == "backward" else types

    @property
    def complex(self) -> np.dtype:
        return np.result_type(self.real, np.complex64)

    def scope(self) -> Any:
        return jax.enable_x64(self.real == "float64")

    def function(self, x: jax.Array, *cotangent: jax.Array) -> jax.Array:
        if self.job == "fidelity":
            return qdp_jax.fidelity_kernel(x, encoding=self.name)
        encode = cases.encoder(self.name, self.qubits, dtype=self.complex)
        return jax.vjp(encode, x)[1](*cotangent)[0] if cotangent else encode(x)

    def lowered(self, lowering: str) -> Any:
        with mock.patch.dict(os.environ, QDP_LOWERING=lowering), self.scope():
            lowered = jax.jit(lambda *given: self.function(*given)).lower(*self.types())
        text = lowered.as_text()
        if {way for way, names in LAUNCHERS.items() for name in names if name in text} != {
            lowering
        }:
            raise AssertionError(f"{self} did not go through the lowering {lowering!r}.")
        return lowered


def _cases(quick: bool) -> list[Case]:
    if quick:
        return [Case("forward", "iqp", 8, 512), Case("backward", "angle", 10, 512)]
    narrow = {
        "amplitude": (4, 10, 14, 16, 22),
        "angle": (4, 10, 16),
        "basis": (8, 16),
        "phase": (8, 16),
        "iqp_z": (8, 16),
        "iqp": (4, 6, 7, 10, 12, 16, 20, 22),
        "zz_feature_map": (6, 12, 16),
    }
    wide = {
        "amplitude": (10, 16),
        "angle": (6, 16),
        "phase": (16,),
        "iqp": (4, 5, 6, 7, 10, 16),
        "zz_feature_map": (6, 7, 15, 16, 17),
    }
    backward = {"amplitude": (12, 16), "angle": (16,), "phase": (12,), "iqp": (12, 16)}
    wide_backward = {"amplitude": (12,), "angle": (12,), "iqp": (10,)}
    return [
        *(
            Case(job, name, qubits, (1 << 27 >> qubits) >> (real == "float64"), real)
            for job, real, sizes in [
                ("forward", "float32", narrow),
                ("forward", "float64", wide),
                ("backward", "float32", backward),
                ("backward", "float64", wide_backward),
            ]
            for name, counts in sizes.items()
            for qubits in counts
        ),
        *(Case("fidelity", name, 16, 2048) for name in ("amplitude", "iqp")),
        *(Case("64 rows", name, 16, 64) for name in ("amplitude", "angle", "iqp")),
    ]


def run(quick: bool) -> Iterator[cases.Row]:
    if jax.default_backend() != "gpu":
        return
    names = ["angle"] if quick else ["amplitude", "angle", "phase", "iqp", "zz_feature_map"]
    yield from _first_calls([(name, 16) for name in names] + [("iqp", 20)] * (not quick))
    every = _cases(quick)
    compiled = _compiled(every)
    for start in range(0, len(every), 12):
        group = every[start : start + 12]
        ready = cases.in_parallel(lambda case: _checked_calls(case, compiled[case]), group)
        calls = dict(zip(group, ready, strict=True))
        times = device_ms({(c, way): calls[c][way] for c in group for way in LAUNCHERS}, rounds=9)
        for case in group:
            ms = {way: times[case, way] for way in LAUNCHERS}
            if case.job == "64 rows":
                ms = back_to_back_ms(calls[case], 200, 11, jax.block_until_ready)
            row = {"job": case.job, "encoding": case.name, "qubits": case.qubits, "type": case.real}
            yield row | {
                "own ms": ms["own"],
                "jax ms": ms["jax"],
                "own / jax": ms["own"] / ms["jax"],
            }


def _serialized(case: Case, lowering: str) -> tuple[Any, ...]:
    return serialize_executable.serialize(case.lowered(lowering).compile())


def _compiled(every: list[Case]) -> dict[Case, dict[str, Any]]:
    """Other processes compile, since tracing and Triton each take one kernel at a time."""

    def load(case: Case) -> dict[str, Any]:
        results = {way: jobs[case, way].result() for way in LAUNCHERS}
        with case.scope():
            return {
                way: serialize_executable.deserialize_and_load(*result, execution_devices=devices)
                for way, result in results.items()
            }

    devices, spawn = jax.devices()[:1], multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(os.cpu_count(), spawn) as pool:
        jobs = {(c, way): pool.submit(_serialized, c, way) for way in LAUNCHERS for c in every}
        return dict(zip(every, cases.in_parallel(load, every), strict=True))


@functools.partial(jax.jit, static_argnums=1)
def _repeated(rows: jax.Array, times: int) -> jax.Array:
    return jnp.broadcast_to(rows, (times, *rows.shape)).reshape(-1, *rows.shape[1:])


def _checked_calls(case: Case, compiled: dict[str, Any]) -> dict[str, Callable[[], Any]]:
    """States must agree with the oracle, and other results with those of the other lowering."""

    def call(way: str) -> jax.Array:
        with case.scope():
            return compiled[way](*arguments)

    x, *cotangent = case.types()
    # The host makes a few rows, which the device repeats.
    count = min(case.rows, max(1 << 22 >> case.qubits, 1))
    host = [cases.rows(case.name, case.qubits, count, dtype=case.real).astype(x.dtype)]
    for kind in cotangent:
        host.append(cases.rows("angle", 1, count, 2 * kind.shape[1], case.real).view(kind.dtype))
    with case.scope():
        arguments = [_repeated(rows, case.rows // count) for rows in host]
        last = {way: np.asarray(call(way)[-1]) for way in LAUNCHERS}
    is_state = case.job in ("forward", "64 rows")
    wanted = cases.expected(case.name, case.qubits, host[0][-1]) if is_state else last["jax"]
    bound = (1e-11 if case.real == "float64" else 5e-6 if is_state else 3e-5) * np.linalg.norm(
        wanted
    )
    for way in LAUNCHERS:
        cases.check(f"{case}, by {way}", last[way], wanted, bound)
    return {way: functools.partial(call, way) for way in LAUNCHERS}


def _first_calls(sizes: list[tuple[str, int]]) -> Iterator[cases.Row]:
    """Seconds in new processes: with no cache, with the default ones, and with JAX's as well.

    Python's modules have their bytecode, as after `pip install`.
    """

    def seconds(size: tuple[str, int], folder: str, lowering: str, has_jax_cache: bool) -> float:
        name, qubits = size
        settings = {"QDP_LOWERING": lowering, "QDP_CACHE_DIR": f"{folder}/{name}-{qubits}"}
        settings["CUDA_CACHE_PATH"] = f"{folder}/{name}-{qubits}-driver"
        settings |= {"PYTHONPYCACHEPREFIX": f"{folder}/python", "PYTHONDONTWRITEBYTECODE": ""}
        settings["JAX_COMPILATION_CACHE_DIR"] = f"{folder}/{name}-{qubits}-jax"
        settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        settings["JAX_ENABLE_COMPILATION_CACHE"] = str(has_jax_cache)
        command = [sys.executable, "-c", _FIRST_CALL, name, str(qubits)]
        return float(subprocess.check_output(command, env=os.environ | settings))

    times: dict[tuple[str, int], dict[str, float]] = {size: {} for size in sizes}
    # XLA compiles on several threads, so each process gets four cores.
    at_once = concurrent.futures.ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 4))
    with tempfile.TemporaryDirectory() as folder, at_once:
        # These write the bytecode.
        [*at_once.map(lambda way: seconds(("iqp", 6), folder, way, False), LAUNCHERS)]
        for stage in [
            {"first process s": ("own", True), "by JAX's lowering s": ("jax", False)},
            {"second process s": ("own", False), "with JAX's cache s": ("own", True)},
        ]:
            jobs = [(size, label, way) for size in sizes for label, way in stage.items()]
            results = at_once.map(lambda job: seconds(job[0], folder, *job[2]), jobs)
            for (size, label, _), result in zip(jobs, results, strict=True):
                times[size][label] = result
    for (name, qubits), row in times.items():
        yield {"job": "first call", "encoding": name, "qubits": qubits, **row}
