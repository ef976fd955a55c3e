"""The training step of `circuits` in PennyLane, TensorCircuit-NG and triton-qml, where installed.

The first two take minutes to compile it, and a hundred batches of memory, so they run small sizes.
"""

import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import jax

from benchmarks import circuit_models as models
from benchmarks import training_step
from benchmarks.suites.circuits import gradient_error, sizes, step_ms


def run(quick: bool) -> Iterator[dict[str, Any]]:
    has = importlib.util.find_spec
    for qubits, rows in sizes(quick):
        inputs = training_step.inputs(qubits, rows)
        arguments, is_small = jax.device_put(inputs), rows << qubits <= 1 << 20
        calls = {"qdp_jax": functools.partial(models.step_of(models.ours), *arguments)}
        if has("pennylane") and is_small:
            steps = training_step.peer_steps(qubits, rows)
            calls |= {f"PennyLane by {way}": step.call for way, step in steps.items()}
        if has("tensorcircuit") and is_small:
            step = models.step_of(models.tensorcircuit)
            calls["TensorCircuit-NG"] = functools.partial(step, *arguments)
        if has("triton_qml") and jax.default_backend() == "gpu":
            calls["triton-qml"] = models.triton_qml_step(*inputs)
        for call in calls.values():
            # Peers that multiply in TensorFloat-32 keep three digits.
            gradient_error(call(), calls["qdp_jax"](), 2e-2)
        yield {"qubits": qubits, "rows": rows} | {f"{k}, ms": v for k, v in step_ms(calls).items()}
