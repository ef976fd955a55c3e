"""A PyTorch training step around six layers, at 10 qubits and 256 rows, on the default device."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks import circuit_models as models
from benchmarks import timing, training_step


def run(quick: bool) -> Iterator[dict[str, Any]]:
    if all(map(importlib.util.find_spec, ("torch", "pennylane"))):
        for name, ms in timed(steps(*((3, 4) if quick else (10, 256)))).items():
            yield {"step": name, "ms": ms}


def timed(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    return timing.back_to_back_ms(calls, 10, 7, lambda gradient: gradient.cpu())


def steps(qubits: int, rows: int) -> dict[str, Callable[[], Any]]:
    """Each returns the gradient in the weights, which is checked against JAX's."""
    import pennylane as qml
    import torch

    from qdp_jax.torch import as_torch

    wires, device = range(qubits), "cuda" if jax.default_backend() == "gpu" else "cpu"
    start = training_step.inputs(qubits, rows, 6)
    weights, x = (torch.tensor(np.array(each), device=device) for each in start)

    def template(inputs: Any, weights: Any) -> Any:
        qml.AngleEmbedding(inputs, wires, "Y")
        qml.StronglyEntanglingLayers(weights, wires)
        return [qml.expval(qml.Z(wire)) for wire in wires]

    def gate_by_gate(inputs: Any, weights: Any) -> Any:
        qml.AngleEmbedding(inputs, wires, "Y")
        for number, layer in enumerate(weights):
            for wire in wires:
                qml.Rot(layer[wire, 0], layer[wire, 1], layer[wire, 2], wire)
            for pair in models.ring(number, qubits):
                qml.CNOT(pair)
        return [qml.expval(qml.Z(wire)) for wire in wires]

    def step_of(model: Callable[[], Any], trained: Any) -> Callable[[], Any]:
        def step() -> Any:
            trained.grad = None
            model().square().mean().backward()
            return trained.grad

        return step

    function, trained = as_torch(jax.jit(models.ours)), weights.clone().requires_grad_()
    calls = {"as_torch": step_of(lambda: function(trained, x), trained)}
    for name, circuit in ("of a template", template), ("gate by gate", gate_by_gate):
        node = qml.QNode(circuit, qml.device("qdp_jax.qubit", wires=qubits))
        layer = qml.qnn.TorchLayer(node, {"weights": weights.shape}).to(device)
        layer.weights.data.copy_(weights)
        calls[f"TorchLayer {name}"] = step_of(lambda layer=layer: layer(x), layer.weights)  # type: ignore[misc]
    expected = models.step_of(models.ours)(*start)[1]
    for call in calls.values():
        np.testing.assert_allclose(call().cpu(), expected, atol=1e-4 * np.abs(expected).max())
    return calls
