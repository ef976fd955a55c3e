"""Matrix gates, excitations, batches that do not fit, long sums and new circuits."""

import functools
import importlib.util
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import qdp_jax
from benchmarks import circuit_models as models
from benchmarks import timing, training_step
from benchmarks.suites import circuit_shapes, cpu_engine
from benchmarks.suites.circuits import gradient_error, step_ms

Row = dict[str, Any]
GATES = 33


def run(quick: bool) -> Iterator[Row]:
    is_gpu = jax.default_backend() == "gpu"
    yield new_circuits(3 if quick else 10)
    yield from bricks([(4, 2)] if quick else [(12, 256), (18, 16)] if is_gpu else [(12, 32)])
    yield from map(long_sum, [20] if quick else [100, 10_000])
    if is_gpu and not quick:
        yield from chunked(20, 16, 16_384)
    elif importlib.util.find_spec("pennylane") and importlib.util.find_spec("torch"):
        yield _chemistry()


def _layers(qubits: int, count: int) -> list[list[int]]:
    """The lower wire of each gate, in layers that start at wire 0 and 1 in turn."""
    layers: list[list[int]] = []
    while (left := count - sum(map(len, layers))) > 0:
        layers.append(list(range(len(layers) % 2, qubits - 1, 2))[:left])
    return layers


def _ours(layers: list[list[int]], matrices: jax.Array, x: jax.Array) -> jax.Array:
    circuit, wires = qdp_jax.Circuit(x.shape[1]).ry(x), [w for layer in layers for w in layer]
    for matrix, wire in zip(jnp.unstack(matrices), wires, strict=True):
        circuit = circuit.unitary(matrix, (wire, wire + 1))
    return qdp_jax.expectation(circuit, models.every_z(x.shape[1]))


def _plain(fused: int, layers: list[list[int]], matrices: jax.Array, x: jax.Array) -> jax.Array:
    """A matrix product for each `fused` gates of a layer, or with 0 sums that XLA fuses."""
    states, remaining = models.plain_start(x), iter(jnp.unstack(matrices))
    for layer in layers:
        for first in range(0, len(layer), fused or 1):
            wires = layer[first : first + (fused or 1)]
            matrix = functools.reduce(jnp.kron, [next(remaining) for _ in wires][::-1])
            if fused:
                tensor = states.reshape(len(x), -1, len(matrix), 1 << wires[0])
                tensor = jnp.einsum("ab,rhbl->rhal", matrix, tensor, precision="highest")
                states = tensor.reshape(states.shape)
            else:
                states = circuit_shapes.applied("sum", matrix, (wires[0] + 1, wires[0]), states)
    return models.plain_z(states)


def bricks(sizes: list[tuple[int, int]], forms: tuple[int, ...] = (0, 1, 2, 3)) -> Iterator[Row]:
    random, pending = np.random.default_rng(0), []
    with ThreadPoolExecutor() as pool:
        for qubits, rows in sizes:
            layers = _layers(qubits, GATES if qubits > 4 else 3)
            entries = random.normal(size=(sum(map(len, layers)), 4, 8)).view(complex)
            x = random.uniform(0, 3, (rows, qubits))
            arguments = jnp.asarray(np.linalg.qr(entries)[0], "F"), jnp.asarray(x, "f")
            sides = {"ours": functools.partial(_ours, layers)}
            sides |= {f"{form}": functools.partial(_plain, form, layers) for form in forms}
            compile_step = circuit_shapes.compiled_step
            pending.append({k: pool.submit(compile_step, f, arguments) for k, f in sides.items()})
    for (qubits, rows), futures in zip(sizes, pending, strict=True):
        calls = {name: future.result() for name, future in futures.items()}
        ms = step_ms(calls)
        best = min(set(ms) - {"ours"}, key=ms.__getitem__)
        memory = calls["ours"].func.memory_analysis().temp_size_in_bytes
        yield {
            "job": f"{GATES} two-qubit matrices",
            "qubits": qubits,
            "rows": rows,
            "ms": ms["ours"],
            "the other, ms": ms[best],
            "the other": "plain JAX",
            "times as fast": ms[best] / ms["ours"],
            "temporaries": memory / (8 * rows << qubits),
            "gradients differ by": gradient_error(calls["ours"](), calls[best](), 2e-4),
        }


def _chemistry() -> Row:
    """In complex128. The peer's time is that of its device alone, on a tape that is ready."""
    import pennylane as qml

    from benchmarks.pennylane_programs import molecule

    random = np.random.default_rng(0)
    singles, doubles, energy = molecule(random)
    angles = 0.3 * random.random(len(singles) + len(doubles))

    def ours(angles: jax.Array) -> jax.Array:
        circuit = qdp_jax.Circuit(12, order="big").x(range(4))
        circuit = circuit.double_excitation(angles[: len(doubles)], doubles)
        return qdp_jax.expectation(
            circuit.single_excitation(angles[len(doubles) :], singles), energy
        )

    gates = [qml.X(wire) for wire in range(4)]
    for angle, wires in zip(angles, doubles + singles, strict=True):
        gates.append(
            (qml.SingleExcitation if len(wires) == 2 else qml.DoubleExcitation)(angle, wires)
        )
    tape = qml.tape.QuantumScript(gates, [qml.expval(energy)], trainable_params=range(len(angles)))
    device = qml.device("lightning.qubit", wires=12)
    with jax.enable_x64(True):
        calls = {
            "ours": functools.partial(jax.jit(jax.value_and_grad(ours)), jnp.asarray(angles)),
            "peer": functools.partial(device.execute_and_compute_derivatives, [tape]),
        }
        ms, error = step_ms(calls), gradient_error(calls["ours"](), calls["peer"](), 1e-10)
    return {
        "job": "singles and doubles, 200 terms",
        "qubits": 12,
        "ms": ms["ours"],
        "the other, ms": ms["peer"],
        "the other": "lightning.qubit",
        "times as fast": ms["peer"] / ms["ours"],
        "gradients differ by": error,
    }


def chunked(qubits: int, few: int, many: int) -> Iterator[Row]:
    """A loss that is linear in the results needs no forward pass before its backward one."""
    weights, x = jax.device_put(training_step.inputs(qubits, few))
    repeated = jnp.tile(x, (many // few, 1))
    steps = {
        "a training step in chunks": models.step_of(models.ours),
        "a mean's gradient in chunks": jax.jit(
            lambda weights, x: (0, jax.grad(lambda w: models.ours(w, x).mean())(weights))
        ),
    }
    for job, step in steps.items():
        small, large = (step.lower(weights, rows).compile() for rows in (x, repeated))
        error = gradient_error(large(weights, repeated), small(weights, x), 1e-4)
        start = time.perf_counter()
        jax.block_until_ready(large(weights, repeated))
        ms = 1e3 * (time.perf_counter() - start)
        in_small_batches = step_ms({"": functools.partial(small, weights, x)})[""] * many / few
        yield {
            "job": job,
            "qubits": qubits,
            "rows": many,
            "ms": ms,
            "the other, ms": in_small_batches,
            "the other": f"{few} rows at a time",
            "times as fast": in_small_batches / ms,
            "temporaries": large.memory_analysis().temp_size_in_bytes / (8 * many << qubits),
            "gradients differ by": error,
        }


def long_sum(terms: int) -> Row:
    random = np.random.default_rng(0)
    words = random.choice(list("IIXZ"), (terms, 12))
    total = {" ".join(f"{p}{k}" for k, p in enumerate(word)): 1.0 for word in words}
    x = random.uniform(0, 3, (8, 12)).astype("f")
    step = jax.jit(
        jax.value_and_grad(lambda x: qdp_jax.expectation(qdp_jax.Circuit(12).ry(x), total).sum())
    )
    start = time.perf_counter()
    value = float(step(x)[0])
    first = 1e3 * (time.perf_counter() - start)
    factors = {"I": np.ones_like(x), "X": np.sin(x), "Z": np.cos(x)}
    expected = sum(np.prod([factors[f[0]][:, int(f[1:])] for f in t.split()], 0) for t in total)
    np.testing.assert_allclose(value, np.sum(expected), rtol=1e-3)
    row = {"job": f"a sum of {terms:,} terms", "qubits": 12, "rows": 8}
    return row | {"ms": timing.wall_ms(lambda: step(x)), "first, ms": first}


def new_circuits(qubits: int) -> Row:
    angles, times = np.random.default_rng(0).uniform(0, 6, 60).tolist(), []
    for seed in range(20):
        start = time.perf_counter()
        circuit = cpu_engine.random_circuit(seed, angles, qubits)
        value = float(qdp_jax.expectation(circuit, "Z0"))
        times.append(1e3 * (time.perf_counter() - start))
    with jax.default_device(jax.devices("cpu")[0]):
        probabilities = qdp_jax.probabilities(circuit, 0)
    np.testing.assert_allclose(value, probabilities[0] - probabilities[1], atol=1e-5)
    row = {"job": "a new circuit of 80 gates", "qubits": qubits, "ms": statistics.median(times)}
    return row | {"first, ms": times[0], "slowest after it, ms": max(times[1:])}
