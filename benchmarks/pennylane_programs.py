"""Whole PennyLane programs as tutorials write them. Each takes a function from wires to a device.

`python -m benchmarks.pennylane_programs PROGRAM DEVICE` prints the seconds that one takes, first
calls included, and its result. The clock starts after the imports and one circuit of one gate.
"""

import gc
import itertools
import json
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import networkx
import numpy as np
import pennylane as qml
import torch

Device = Callable[[int], Any]
Random = np.random.Generator


def random_circuits(device: Device, random: Random) -> Any:
    """The gradients of 30 circuits, each new, as in a study of barren plateaus."""

    @qml.qnode(device(6))
    def circuit(angles: Any, axes: np.ndarray) -> Any:
        for layer, layer_axes in zip(angles, axes, strict=True):
            for wire, axis in enumerate(layer_axes):
                [qml.RX, qml.RY, qml.RZ][axis](layer[wire], wire)
            for pair in itertools.pairwise(range(6)):
                qml.CZ(pair)
        return qml.expval(qml.Z(0) @ qml.Z(1))

    gradient = qml.grad(circuit, 0)
    every_axes = random.integers(3, size=(30, 4, 6))
    return [gradient(qml.numpy.array(random.random((4, 6))), axes=axes) for axes in every_axes]


def natural_gradient(device: Device, random: Random) -> Any:
    """Ten steps of quantum natural gradient descent, and then the whole metric tensor."""

    @qml.qnode(device(5))
    def circuit(angles: Any) -> Any:
        for layer in angles:
            for wire in range(4):
                qml.RY(layer[wire], wire)
            for pair in itertools.pairwise(range(4)):
                qml.CNOT(pair)
        return qml.expval(qml.X(0) @ qml.X(1) + 0.5 * qml.Z(2) + qml.Z(3))

    angles = _descended(qml.QNGOptimizer(0.05, lam=0.01), circuit, random.random((3, 4)))
    return qml.metric_tensor(circuit, aux_wire=4)(angles)


def quanvolution(device: Device, random: Random) -> Any:
    """A small circuit for each of the 392 patches of two images."""
    weights = random.random((1, 4))

    @qml.qnode(device(4))
    def circuit(patch: np.ndarray) -> Any:
        for wire in range(4):
            qml.RY(patch[wire], wire)
        qml.RandomLayers(weights, range(4))
        return [qml.expval(qml.Z(wire)) for wire in range(4)]

    return list(map(circuit, random.random((392, 4))))


def qaoa(device: Device, random: Random) -> Any:
    """Ten steps towards the largest cut of a graph of 14 nodes."""
    cost, mixer = qml.qaoa.maxcut(networkx.random_regular_graph(3, 14, int(random.integers(99))))

    @qml.qnode(device(14))
    def circuit(angles: Any) -> Any:
        for wire in range(14):
            qml.H(wire)
        for gamma, beta in angles:
            qml.qaoa.cost_layer(gamma, cost)
            qml.qaoa.mixer_layer(beta, mixer)
        return qml.expval(cost)

    return _descended(qml.GradientDescentOptimizer(0.02), circuit, random.random((3, 2)))


def molecule(random: Random) -> tuple[Any, Any, Any]:
    """The singles and doubles of 4 electrons in 12 orbitals, and an energy of 200 terms."""
    products = []
    for letters in random.choice(["Z", "ZZ", "XX", "YY", "XXYY", "XZX"], 200):
        wires = random.choice(12, len(letters), replace=False).tolist()
        products.append(qml.pauli.PauliWord(dict(zip(wires, letters, strict=True))).operation())
    return *qml.qchem.excitations(4, 12), qml.Hamiltonian(random.normal(size=200), products)


def chemistry(device: Device, random: Random) -> Any:
    """Ten steps of a variational eigensolver."""
    singles, doubles, energy = molecule(random)

    @qml.qnode(device(12))
    def circuit(angles: Any) -> Any:
        qml.AllSinglesDoubles(angles, range(12), qml.qchem.hf_state(4, 12), singles, doubles)
        return qml.expval(energy)

    start = 0.3 * random.random(len(singles) + len(doubles))
    return _descended(qml.GradientDescentOptimizer(0.02), circuit, start)


def hybrid(device: Device, random: Random) -> Any:
    """A PyTorch model around a layer that is written gate by gate."""

    @qml.qnode(device(8))
    def circuit(inputs: Any, weights: Any) -> Any:
        qml.AngleEmbedding(inputs, range(8))
        for layer in weights:
            for wire in range(8):
                qml.RY(layer[wire, 0], wire)
                qml.RZ(layer[wire, 1], wire)
                qml.CNOT([wire, (wire + 1) % 8])
        return [qml.expval(qml.Z(wire)) for wire in range(8)]

    return _trained(circuit, (4, 8, 2), random)


def convolutional(device: Device, random: Random) -> Any:
    """The same around general two-qubit gates, and pooling by controlled rotations."""

    @qml.qnode(device(8))
    def circuit(inputs: Any, weights: Any) -> Any:
        wires = list(range(8))
        qml.AngleEmbedding(inputs, wires)
        for layer in weights:
            neighbours = list(itertools.pairwise(wires))
            for pair in neighbours[::2] + neighbours[1::2]:
                qml.SpecialUnitary(layer[:15], pair)
            for kept, pooled in neighbours[::2]:
                qml.CRot(*layer[15:], [pooled, kept])
            wires = wires[::2]
        return [qml.expval(qml.Z(0))]

    return _trained(circuit, (3, 18), random)


def _descended(optimiser: Any, circuit: Any, start: np.ndarray) -> Any:
    angles = qml.numpy.array(start)
    for _ in range(10):
        angles = optimiser.step(circuit, angles)
    return angles


def _trained(circuit: Any, shape: Sequence[int], random: Random) -> Any:
    """The circuit's weights after 20 batches of 32 rows."""
    torch.manual_seed(0)
    first, layer = torch.nn.Linear(20, 8), qml.qnn.TorchLayer(circuit, {"weights": shape})
    model = torch.nn.Sequential(first, layer)
    optimiser = torch.optim.SGD(model.parameters(), 0.05)
    for batch in torch.tensor(random.random((20, 32, 20)), dtype=torch.float32):
        optimiser.zero_grad()
        model(batch).square().mean().backward()
        optimiser.step()
    return layer.weights.detach()


def main(program: str, name: str) -> None:
    warnings.simplefilter("ignore")
    # PyTorch's optimisers import this at their first use.
    import torch._dynamo  # noqa: F401

    def device(wires: int) -> Any:
        return qml.device(name, wires=wires)

    qml.QNode(lambda: [qml.H(0), qml.expval(qml.X(0))][1], device(1))()
    # Or a collection of all that was imported falls into one device's time and not another's.
    gc.collect()
    start = time.perf_counter()
    result = globals()[program](device, np.random.default_rng(0))
    print(json.dumps([time.perf_counter() - start, np.asarray(result, float).ravel().tolist()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
