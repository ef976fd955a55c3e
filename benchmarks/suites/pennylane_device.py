"""One QNode's training step on `qdp_jax.qubit` and on `default.qubit`, both jitted.

Each device is timed with broadcasting and under `vmap`. The last row sets the peer's best time
against our best, and its shortest compilation against our first. `benchmarks/training_step.py` says
how to compile the peer ahead.
"""

import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks import training_step
from benchmarks.timing import back_to_back_ms

OURS, PEER = "qdp_jax.qubit", "default.qubit"
# On a GPU the peer's float32 products run at reduced precision.
BOUNDS = {OURS: 1e-4, PEER: 2e-2}


def run(quick: bool) -> Iterator[dict[str, Any]]:
    if not importlib.util.find_spec("pennylane"):
        print("pennylane_device needs PennyLane; nothing was timed.", file=sys.stderr)
        return
    rows = 256 if jax.default_backend() == "gpu" else 32
    size = (3, 4, 2) if quick else (12, rows, training_step.LAYERS)
    steps = {}
    for way in training_step.WAYS:
        # Or the second way would reuse what the first has traced.
        jax.clear_caches()
        steps[OURS, way] = training_step.step(OURS, way, *size)
    wanted_loss, wanted_gradient = _in_float64(*size)
    steps |= {(PEER, way): step for way, step in training_step.peer_steps(*size).items()}
    calls: Any = {key: step.call for key, step in steps.items()}
    times: Any = back_to_back_ms(calls, 1, 9, jax.block_until_ready)

    job, results = "{} qubits, {} rows, {} layers".format(*size), []
    for (name, way), step in steps.items():
        loss, gradient = jax.device_get(step.call())
        error = max(
            abs(loss / wanted_loss - 1),
            np.linalg.norm(gradient - wanted_gradient) / np.linalg.norm(wanted_gradient),
        )
        if not error < BOUNDS[name]:
            raise AssertionError(f"{name} by {way} is off by {error}.")
        results.append(
            {"job": job, "device": name, "batch by": way, "ms": times[name, way]}
            | {"compile s": step.compile_seconds, "error": float(error)}
        )
        yield results[-1]

    def best(name: str, column: str) -> float:
        return min(row[column] for row in results if row["device"] == name)

    # Our second way reuses the GPU kernels that the first has compiled.
    sooner = best(PEER, "compile s") / steps[OURS, training_step.WAYS[0]].compile_seconds
    faster = best(PEER, "ms") / best(OURS, "ms")
    yield {"job": job, "device": "ratio", "ms": faster, "compile s": sooner}


def _in_float64(qubits: int, rows: int, layers: int) -> tuple[float, np.ndarray]:
    """The loss and its gradient by the adjoint method, in NumPy, with PennyLane's gates."""
    import pennylane as qml

    weights, x = (array.astype(float) for array in training_step.inputs(qubits, rows, layers))
    index = np.arange(1 << qubits)
    bits = index[:, None] >> np.arange(qubits)[::-1] & 1
    gates = [
        part
        for gate in qml.StronglyEntanglingLayers(weights, range(qubits)).decomposition()
        for part in (gate.decomposition() if gate.name == "Rot" else [gate])
    ]

    def applied(matrix: np.ndarray, wire: int, states: np.ndarray) -> np.ndarray:
        return (matrix @ states.reshape(1 << wire, 2, -1)).reshape(states.shape)

    def moved(gate: Any, states: np.ndarray, undo: bool = False) -> np.ndarray:
        if gate.name == "CNOT":
            return states[index ^ bits[:, gate.wires[0]] << qubits - 1 - gate.wires[1]]
        return applied(gate.matrix().conj().T if undo else gate.matrix(), gate.wires[0], states)

    # (amplitudes, rows).
    states = np.where(bits[..., None], np.sin(x.T / 2), np.cos(x.T / 2)).prod(1).astype(complex)
    for gate in gates:
        states = moved(gate, states)
    z = np.abs(states.T) ** 2 @ (1 - 2 * bits)
    pull, slopes = states * ((1 - 2 * bits) @ z.T) * 2 / z.size, []
    for gate in reversed(gates):
        if gate.name != "CNOT":
            turned = applied(qml.matrix(gate.generator(), gate.wires), gate.wires[0], states)
            slopes.append(-2 * np.vdot(pull, turned).imag)
        states, pull = moved(gate, states, True), moved(gate, pull, True)
    return np.mean(z**2), np.reshape(slopes[::-1], weights.shape)
