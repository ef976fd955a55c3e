"""A training step and a readout, beside the best plain JAX. `circuit_peers` has other simulators.

Steps are timed back to back by the wall clock. Temporaries are XLA's, in batches of states.
"""

import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import qdp_jax
from benchmarks import circuit_models as models
from benchmarks import timing, training_step

GPU_SIZES = [(8, 256), (12, 256), (12, 4096), (16, 256), (20, 16)]
# With no peer: plain JAX's blocks divide 13 and 14 qubits badly, and its tables of indices would
# take gigabytes at the largest sizes.
_FURTHER_SIZES = [(13, 2048), (14, 1024), (22, 4), (24, 1)]
CPU_SIZES = [(12, 32)]
_BLOCKS = 4, 6


def sizes(quick: bool) -> list[tuple[int, int]]:
    return [(5, 4)] if quick else GPU_SIZES if jax.default_backend() == "gpu" else CPU_SIZES


def step_ms(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Each step is timed in rounds of about 200 ms."""
    times = {}
    for name, call in calls.items():
        count = int(np.clip(200 / timing.wall_ms(call, 2), 1, 1000))
        times |= timing.back_to_back_ms({name: call}, count, 5, jax.block_until_ready)
    return times


def gradient_error(result: Any, reference: Any, bound: float) -> float:
    """The relative difference between two steps' gradients, which must be within the bound."""
    actual, expected = np.ravel(result[1]), np.ravel(reference[1])
    error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    if not error <= bound:
        raise AssertionError(f"Two steps' gradients differ by {error:.1e}.")
    return error


def run(quick: bool) -> Iterator[dict[str, Any]]:
    is_full = jax.default_backend() == "gpu" and not quick
    yield from _training(sizes(quick), np.float32)
    if quick or is_full:
        yield from _alone(_FURTHER_SIZES if is_full else sizes(quick))
        yield from map(_deep, sizes(quick))
        yield from (_readout(qubits, quick) for qubits in ([5] if quick else [8, 12, 16, 20]))
        with jax.enable_x64(True):
            yield from _training([size for size in sizes(quick) if size[1] < 4096], np.float64)


def _compiled(model: models.Model, arguments: Any, is_wide: bool = False) -> Any:
    with jax.enable_x64(is_wide):
        return models.step_of(model).lower(*arguments).compile()


def _batches(program: Any, x: jax.Array) -> float:
    batch = 2 * x.dtype.itemsize * len(x) << x.shape[1]
    return program.memory_analysis().temp_size_in_bytes / batch


def _training(sizes: list[tuple[int, int]], real: Any) -> Iterator[dict[str, Any]]:
    sides = {"ours": models.ours} | {f"{k}": functools.partial(models.plain, k) for k in _BLOCKS}
    inputs = [[jnp.asarray(x, real) for x in training_step.inputs(*size)] for size in sizes]
    is_wide = real == np.float64
    with ThreadPoolExecutor() as pool:
        pending = [
            {name: pool.submit(_compiled, model, each, is_wide) for name, model in sides.items()}
            for each in inputs
        ]
    for (qubits, rows), arguments, futures in zip(sizes, inputs, pending, strict=True):
        programs = {name: future.result() for name, future in futures.items()}
        calls = {name: functools.partial(each, *arguments) for name, each in programs.items()}
        ms = step_ms(calls)
        best = min(set(ms) - {"ours"}, key=ms.__getitem__)
        yield {
            "job": f"step, {'complex128' if is_wide else 'complex64'}",
            "qubits": qubits,
            "rows": rows,
            "ms": ms["ours"],
            "plain JAX, ms": ms[best],
            "times as fast": ms[best] / ms["ours"],
            "temporaries": _batches(programs["ours"], arguments[1]),
            "plain JAX's": _batches(programs[best], arguments[1]),
            "gradients differ by": gradient_error(
                calls["ours"](), calls[best](), 1e-10 if is_wide else 5e-5
            ),
        }


def _alone(sizes: list[tuple[int, int]]) -> Iterator[dict[str, Any]]:
    """Steps with no peer. The plain-XLA engine checks them."""
    sides = models.ours, functools.partial(models.ours, implementation="xla")
    inputs = [jax.device_put(training_step.inputs(*size)) for size in sizes]
    with ThreadPoolExecutor() as pool:
        pending = [[pool.submit(_compiled, model, each) for model in sides] for each in inputs]
    for (qubits, rows), arguments, futures in zip(sizes, inputs, pending, strict=True):
        ours, plain = (functools.partial(future.result(), *arguments) for future in futures)
        yield {
            "job": "step, complex64",
            "qubits": qubits,
            "rows": rows,
            "ms": step_ms({"ours": ours})["ours"],
            "temporaries": _batches(ours.func, arguments[1]),
            "gradients differ by": gradient_error(ours(), plain(), 5e-4 if qubits > 20 else 5e-5),
        }


def _deep(size: tuple[int, int]) -> dict[str, Any]:
    arguments = jax.device_put(training_step.inputs(*size, layers=100))
    jax.clear_caches()
    start = time.perf_counter()
    program = _compiled(models.ours, arguments)
    _, gradient = jax.block_until_ready(program(*arguments))
    seconds = time.perf_counter() - start
    # Wire 0's first RZ acts on RY(x)|0⟩, but a last RZ comes just before a measurement of Z.
    if not (abs(gradient[0, 0, 0]) > 0 and np.abs(gradient[-1, :, 2]).max() == 0):
        raise AssertionError("The gradient at 100 layers is wrong.")
    return {
        "job": "step, 100 layers",
        "qubits": size[0],
        "rows": size[1],
        "ms": step_ms({"ours": lambda: program(*arguments)})["ours"],
        "temporaries": _batches(program, arguments[1]),
        "first call, s": seconds,
    }


def _readout(qubits: int, quick: bool) -> dict[str, Any]:
    rows = 4 if quick else 1 << 27 - qubits
    x = jax.random.uniform(jax.random.key(0), (rows, qubits), maxval=3)
    states = qdp_jax.Circuit(qubits).ry(x).state()
    ours = jax.jit(lambda states: qdp_jax.expectation(states, models.every_z(qubits)))
    np.testing.assert_allclose(ours(states), np.cos(x), atol=1e-5)
    reads = {
        "by rows": jax.jit(lambda states: jnp.sum(states.real + states.imag, 1)),
        "whole": jax.jit(lambda states: jnp.sum(states.real + states.imag)),
    }
    sides = {"ours": ours, "plain": jax.jit(models.plain_z), **reads}
    ms = timing.device_ms({name: functools.partial(f, states) for name, f in sides.items()})
    return {
        "job": "every ⟨Z⟩",
        "qubits": qubits,
        "rows": rows,
        "ms": ms["ours"],
        "plain JAX, ms": ms["plain"],
        "times as fast": ms["plain"] / ms["ours"],
        "times a read": ms["ours"] / min(ms[name] for name in reads),
    }
