"""The presets beside the same circuits in jitted PennyLane, both on the CPU.

PennyLane is timed in each of its ways to run a batch, and the fastest counts. It must be installed,
and 0.45 can be jitted only on JAX 0.10.2.
"""

import contextlib
import functools
import importlib.util
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.timing import wall_ms
from qdp_jax.compat.pennylane import angle_embedding, iqp_embedding
from qdp_jax.compat.qiskit import zz_feature_map
from tests import oracle


@contextlib.contextmanager
def _x64_on_every_thread(value: bool) -> Iterator[None]:
    """Lightning runs in a callback, whose thread would not see `jax.enable_x64`."""
    before = jax.config.read("jax_enable_x64")
    jax.config.update("jax_enable_x64", value)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)


def run(quick: bool) -> Iterator[dict[str, Any]]:
    if not importlib.util.find_spec("pennylane"):
        print("presets needs PennyLane; nothing was timed.", file=sys.stderr)
        return
    import pennylane as qml

    def zz_circuit(x: jax.Array, wires: range) -> None:
        """Qiskit's circuit, with each CNOT, phase, CNOT fused into one gate."""
        wires = wires[::-1]
        for _ in range(2):
            total = 0
            for k, wire in enumerate(wires):
                qml.Hadamard(wire)
                qml.PhaseShift(2 * x[..., k], wire)
            for i, j in itertools.combinations(range(len(wires)), 2):
                angle = 2 * (math.pi - x[..., i]) * (math.pi - x[..., j])
                qml.IsingZZ(angle, [wires[i], wires[j]])
                total += angle
            qml.GlobalPhase(-total / 2)

    def peer(template: Callable[..., Any], qubits: int, simulator: str) -> Callable[..., Any]:
        @qml.qnode(qml.device(simulator, wires=qubits))
        def circuit(x: Any) -> Any:
            template(x, wires=range(qubits))
            return qml.state()

        return circuit

    cases = [
        (iqp_embedding, qml.IQPEmbedding, 12, 256),
        (zz_feature_map, zz_circuit, 12, 256),
        (angle_embedding, qml.AngleEmbedding, 16, 64),
    ]
    for (preset, template, qubits, rows), wide in itertools.product(cases, (False, True)):
        qubits, rows = (2, 4) if quick else (qubits, rows)
        sample = oracle.sample("angle", qubits, (rows,))
        circuit = peer(template, qubits, "default.qubit")
        expected = circuit(sample[-2:].astype(np.float64))
        ways = {"qdp_jax": preset, "broadcast": circuit, "vmap": jax.vmap(circuit)}
        if wide:
            ways["lightning"] = jax.vmap(peer(template, qubits, "lightning.qubit"))
        times = {}
        with _x64_on_every_thread(wide), jax.default_device(jax.devices("cpu")[0]):
            x = jax.device_put(sample.astype(np.float64) if wide else sample)
            for name, way in ways.items():
                call = functools.partial(jax.jit(way), x)
                # PennyLane's float32 phases are far less accurate than the presets'.
                bound = 1e-11 if wide else 5e-6 if name == "qdp_jax" else 1e-2
                if not (error := oracle.error(call()[-2:], expected)) < bound:
                    raise AssertionError(f"{name} is off by {error} for {preset.__name__}.")
                times[name] = wall_ms(call, 15 if name == "qdp_jax" else 3)
        ours = times.pop("qdp_jax")
        best = min(times, key=times.__getitem__)
        yield {
            "preset": preset.__name__,
            "qubits": qubits,
            "rows": rows,
            "dtype": "complex128" if wide else "complex64",
            "qdp_jax ms": ours,
            "pennylane ms": times[best],
            "at its best by": best,
            "speed-up": times[best] / ours,
        }
