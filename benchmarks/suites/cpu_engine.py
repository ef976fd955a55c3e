"""The native CPU engine: training steps beside plain JAX, first calls, and how its time grows.

The limit is the arithmetic of a step, 8n + 14 multiply-adds for each amplitude and layer, at the
rate of this machine's large matrix products. `cpu_peers` has other simulators.
"""

import contextlib
import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import qdp_jax
from benchmarks import circuit_models as models
from benchmarks import timing, training_step
from benchmarks.suites.circuits import gradient_error, step_ms
from qdp_jax._core import cpu_engine

SIZES = [(4, 256), (8, 256), (12, 32), (16, 8), (20, 1)]
_SIZES_BETWEEN = [(6, 256), (10, 64), (14, 16), (18, 2)]
Row = dict[str, Any]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run(quick: bool) -> Iterator[Row]:
    with jax.default_device(jax.devices("cpu")[0]):
        yield from _new_circuits()
        yield from map(_first_gradient, [10] if quick else [10, 1000])
        yield from _steps([(5, 4)] if quick else sorted(SIZES + _SIZES_BETWEEN))
        yield _iqp(*((5, 4) if quick else (16, 512)))
        yield from _growth(1 if quick else 10)
        yield on_all_cores(*((5, 4) if quick else (12, 4096)))


@contextlib.contextmanager
def _configured(**changes: Any) -> Iterator[None]:
    cpu_engine.configure(cpu_engine.default_settings()._replace(**changes))
    try:
        yield
    finally:
        cpu_engine.configure(cpu_engine.default_settings())


def step(model: models.Model, qubits: int, rows: int, is_wide: bool = False) -> Any:
    """A compiled step, with its arguments."""
    with jax.enable_x64(is_wide):
        real = np.float64 if is_wide else np.float32
        arguments = [jnp.asarray(x, real) for x in training_step.inputs(qubits, rows)]
        return functools.partial(models.step_of(model).lower(*arguments).compile(), *arguments)


def ms_of(call: Callable[[], Any], is_wide: bool = False) -> float:
    with jax.enable_x64(is_wide):
        return step_ms({"": call})[""]


class _Side(NamedTuple):
    """A call, and what gives the settings that it runs under."""

    call: Callable[[], Any]
    scope: Callable[[], Any] = contextlib.nullcontext

    def run(self, count: int = 1) -> Any:
        with self.scope():
            for _ in range(count):
                result = self.call()
            return jax.block_until_ready(result)


def _in_turns(sides: dict[str, _Side]) -> dict[str, float]:
    """Rounds of about 100 ms, taken in turn, since a shared host's speed drifts."""
    counts = {name: int(100 / timing.wall_ms(side.run, 1)) + 1 for name, side in sides.items()}
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(7):
        for name, side in sides.items():
            start = time.perf_counter()
            side.run(counts[name])
            times[name].append(1e3 * (time.perf_counter() - start) / counts[name])
    return {name: statistics.median(each) for name, each in times.items()}


def _steps(sizes: list[tuple[int, int]]) -> Iterator[Row]:
    matrix = np.random.default_rng(0).random((2048, 2048), np.float32)
    multiply_adds_per_ms = len(matrix) ** 3 / timing.wall_ms(lambda: matrix @ matrix)
    for qubits, rows in sizes:
        ours = step(models.ours, qubits, rows)
        wide = _Side(step(models.ours, qubits, rows, True), lambda: jax.enable_x64(True))
        narrower = {
            name: _Side(ours, functools.partial(_configured, instructions=name))
            for name in cpu_engine.instruction_sets()[1:]
        }
        blocks = [block for block in (2, 4, 5, 6) if block <= qubits and qubits // block < 7]
        plain = [step(functools.partial(models.plain, block), qubits, rows) for block in blocks]
        reference = wide.run()
        for side in narrower.values():
            gradient_error(side.run(), reference, 2e-5)
        for call in plain:
            # Its sums of a million float32 terms keep three digits.
            gradient_error(call(), reference, 1e-2)
        best = min(plain, key=lambda call: timing.wall_ms(call, 3))
        ms = _in_turns(
            {"ours": _Side(ours), "plain JAX": _Side(best), "complex128": wide, **narrower}
        )
        limit = training_step.LAYERS * (8 * qubits + 14) * (rows << qubits) / multiply_adds_per_ms
        own = ms.pop("ours")
        yield {
            "job": "step",
            "qubits": qubits,
            "rows": rows,
            "ms": own,
            **{f"{name}, ms": value for name, value in ms.items()},
            "times as fast": ms["plain JAX"] / own,
            "times the limit": own / limit,
            "temporaries": ours.func.memory_analysis().temp_size_in_bytes / (8 * rows << qubits),
            "gradient's error": gradient_error(ours(), reference, 2e-5),
        }


def random_circuit(seed: int, angles: Any, qubits: int = 5) -> qdp_jax.Circuit:
    """80 gates, 60 of them with one of the angles."""
    random, circuit = np.random.default_rng(seed), qdp_jax.Circuit(qubits)
    wires, names = random.integers(qubits, size=80).tolist(), random.choice(["rx", "ry", "rz"], 60)
    for number, wire in enumerate(wires):
        if number % 4 == 3:
            circuit = circuit.cx((wire, (wire + 1 + number % min(3, qubits - 1)) % qubits))
        else:
            column = number - number // 4
            circuit = getattr(circuit, names[column])(angles[column], wire)
    return circuit


def _new_circuits() -> Iterator[Row]:
    angles = np.random.default_rng(0).uniform(0, 6, 60).tolist()

    def value(seed: int, angles: Any) -> jax.Array:
        return qdp_jax.expectation(random_circuit(seed, angles), "Z0")

    jobs = {"a new circuit": value, "a new circuit's gradient": jax.grad(value, 1)}
    for job, function in jobs.items():
        times = []
        for seed in range(30):
            start = time.perf_counter()
            jax.block_until_ready(function(seed, angles))
            times.append(1e3 * (time.perf_counter() - start))
        yield {"job": job, "qubits": 5, "ms": statistics.median(times), "first, ms": times[0]}


def _first_gradient(layers: int) -> Row:
    arguments = jax.device_put(training_step.inputs(12, 32, layers))
    jax.clear_caches()
    start = time.perf_counter()
    program = models.step_of(models.ours).lower(*arguments).compile()
    jax.block_until_ready(program(*arguments))
    return {
        "job": f"step, {layers} layers",
        "qubits": 12,
        "rows": 32,
        "first, ms": 1e3 * (time.perf_counter() - start),
        "ms": ms_of(lambda: program(*arguments)),
        "temporaries": program.memory_analysis().temp_size_in_bytes / (8 * 32 << 12),
    }


def _iqp(qubits: int, rows: int) -> Row:
    """The floor is XLA's time to fill as many bytes."""
    x = jax.random.uniform(jax.random.key(0), (rows, qubits * (qubits + 1) // 2), maxval=6)
    ours, plain = (
        jax.jit(qdp_jax.iqp),
        jax.jit(functools.partial(qdp_jax.iqp, implementation="xla")),
    )
    fill = jax.jit(lambda x: jnp.full(rows << qubits + 1, x[0, 0]))
    np.testing.assert_allclose(ours(x)[-1], plain(x)[-1], atol=1e-6)
    sides = {"ours": ours, "plain": plain, "fill": fill}
    times = _in_turns({name: _Side(functools.partial(f, x)) for name, f in sides.items()})
    ms, plain_ms, floor = times.values()
    row = {"job": "iqp", "qubits": qubits, "rows": rows, "ms": ms, "plain JAX, ms": plain_ms}
    return row | {"times as fast": plain_ms / ms, "times the limit": ms / floor}


def _growth(scale: int) -> Iterator[Row]:
    """How much longer ten times as much takes."""

    def training(rows: int, layers: int) -> Callable[[], Any]:
        arguments = jax.device_put(training_step.inputs(12, rows, layers))
        return functools.partial(models.step_of(models.ours), *arguments)

    def terms(count: int) -> Callable[[], Any]:
        words = np.random.default_rng(0).choice(list("IXYZ"), (count, 12))
        total = {" ".join(f"{p}{k}" for k, p in enumerate(word)): 1.0 for word in words}
        states = qdp_jax.Circuit(12).ry(training_step.inputs(12, 32)[1]).state()
        return functools.partial(jax.jit(lambda x: qdp_jax.expectation(x, total)), states)

    def building(gates: int) -> Callable[[], Any]:
        def build() -> None:
            circuit = qdp_jax.Circuit(4)
            for number in range(gates // 2):
                circuit = circuit.ry(0.1, number % 4).cx((number % 4, (number + 1) % 4))

        return build

    jobs: dict[str, tuple[Callable[[int], Any], int]] = {
        "rows": (lambda rows: training(rows, 10), 3 * scale),
        "layers": (lambda layers: training(32, layers), scale),
        "terms": (terms, 20 * scale),
        "gates to build": (building, 1000 * scale),
    }
    for what, (call_for, count) in jobs.items():
        calls = {"few": _Side(call_for(count)), "many": _Side(call_for(10 * count))}
        ms = _in_turns(calls)
        job = f"{10 * count:,} {what}"
        yield {"job": job, "ms": ms["many"], "times a tenth of it": ms["many"] / ms["few"]}


def on_all_cores(qubits: int, rows: int) -> Row:
    call = step(models.ours, qubits, rows)
    with _configured(threads=1):
        alone = ms_of(call)
    row = {"job": f"step on {cores()} cores", "qubits": qubits, "rows": rows, "ms": ms_of(call)}
    return row | {"on one, ms": alone}
