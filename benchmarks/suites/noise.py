"""The training step with noise after every gate, beside as many rows without noise.

`default.mixed` and Qiskit Aer, where installed, are timed on a CPU for one row. Aer has no
gradient, so its figure is that of the expectations alone, over as many trajectories.
"""

import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import qdp_jax
from benchmarks import circuit_models as models
from benchmarks import timing, training_step
from benchmarks.suites.circuit_shapes import compiled_step
from benchmarks.suites.circuits import step_ms

ONE_QUBIT, TWO_QUBIT = 0.001, 0.01
Row = dict[str, Any]


def run(quick: bool) -> Iterator[Row]:
    if quick:
        yield from map(beside_rows, [(3, 2, 4)])
    elif jax.default_backend() == "gpu":
        yield from map(beside_rows, [(10, 32, 256), (12, 32, 128), (20, 1, 64)])
    else:
        yield from map(beside_rows, [(10, 8, 64), (12, 4, 32), (20, 1, 4)])
    if jax.default_backend() == "cpu":
        yield from _peers(*((3, 64) if quick else (10, 1000)))


def noisy(trajectories: int, weights: jax.Array, x: jax.Array) -> jax.Array:
    qubits = x.shape[1]
    circuit = qdp_jax.Circuit(qubits).ry(x)
    for number, layer in enumerate(weights):
        circuit = circuit.rot(layer).cx(models.ring(number, qubits))
    circuit = circuit.with_noise(one_qubit=ONE_QUBIT, two_qubit=TWO_QUBIT)
    key = jax.random.key(0)
    return qdp_jax.expectation(circuit, models.every_z(qubits), key=key, trajectories=trajectories)


def beside_rows(size: tuple[int, int, int]) -> Row:
    qubits, rows, trajectories = size
    weights, x = jax.device_put(training_step.inputs(qubits, rows * trajectories))
    calls = {
        "noisy": compiled_step(functools.partial(noisy, trajectories), (weights, x[:rows])),
        "exact": compiled_step(models.ours, (weights, x)),
    }
    if not np.isfinite(calls["noisy"]()[1]).all():
        raise AssertionError("The noisy gradient is not finite.")
    ms = step_ms(calls)
    return {
        "job": "step",
        "qubits": qubits,
        "rows": rows,
        "trajectories": trajectories,
        "ms": ms["noisy"],
        "as many rows without noise, ms": ms["exact"],
        "times as long": ms["noisy"] / ms["exact"],
    }


def _peers(qubits: int, trajectories: int) -> Iterator[Row]:
    weights, x = training_step.inputs(qubits, 1)
    model = functools.partial(noisy, trajectories)
    values = jax.jit(model)
    row = {"qubits": qubits, "rows": 1, "trajectories": trajectories}
    peers = {
        "default.mixed": ("pennylane", "step", compiled_step(model, (weights, x)), _mixed),
        "Qiskit Aer": ("qiskit_aer", "expectations", lambda: values(weights, x), _aer),
    }
    for name, (package, job, ours, peer) in peers.items():
        if importlib.util.find_spec(package):
            theirs = peer(np.asarray(weights, float), np.asarray(x[0], float), trajectories)
            np.testing.assert_allclose(theirs(), values(weights, x)[0], atol=4 * trajectories**-0.5)
            times = {"ms": timing.wall_ms(ours), f"{name}, ms": timing.wall_ms(theirs, 1)}
            yield {"job": job, **row, **times}


def _mixed(weights: np.ndarray, x: np.ndarray, _: int) -> Any:
    """The exact values and gradient, by backpropagation in PyTorch."""
    import pennylane as qml
    import torch

    wires, rate = range(len(x)), TWO_QUBIT / 15
    paulis = [qml.matrix(p, wire_order=[0, 1]) for p in qml.pauli.pauli_group(2)]
    kraus = [np.sqrt(1 - TWO_QUBIT) * np.eye(4), *(np.sqrt(rate) * p for p in paulis[1:])]

    @qml.qnode(qml.device("default.mixed", wires=len(x)))
    def circuit(weights: Any) -> Any:
        for wire in wires:
            qml.RY(x[wire], wire)
            qml.DepolarizingChannel(ONE_QUBIT, wire)
        for number, layer in enumerate(weights):
            for wire in wires:
                qml.Rot(*layer[wire], wire)
                qml.DepolarizingChannel(ONE_QUBIT, wire)
            for pair in models.ring(number, len(x)):
                qml.CNOT(pair)
                qml.QubitChannel(kraus, pair)
        return [qml.expval(qml.Z(wire)) for wire in wires]

    def step() -> np.ndarray:
        values = torch.stack(circuit(torch.tensor(weights, requires_grad=True)))
        values.square().mean().backward()
        return values.detach().numpy()

    return step


def _aer(weights: np.ndarray, x: np.ndarray, trajectories: int) -> Any:
    from qiskit import QuantumCircuit, quantum_info
    from qiskit_aer import AerSimulator, noise

    model, circuit = noise.NoiseModel(), QuantumCircuit(len(x))
    # Aer's parameter counts the identity among the errors.
    model.add_all_qubit_quantum_error(noise.depolarizing_error(ONE_QUBIT * 4 / 3, 1), ["ry", "u"])
    model.add_all_qubit_quantum_error(noise.depolarizing_error(TWO_QUBIT * 16 / 15, 2), ["cx"])
    for wire, angle in enumerate(x):
        circuit.ry(angle, wire)
    for number, layer in enumerate(weights):
        for wire, (before, middle, after) in enumerate(layer):
            circuit.u(middle, after, before, wire)
        for pair in models.ring(number, len(x)):
            circuit.cx(*pair)
    for wire in range(len(x)):
        circuit.save_expectation_value(quantum_info.Pauli("Z"), [wire], label=f"{wire}")
    simulator = AerSimulator(method="statevector", precision="single", noise_model=model)

    def values() -> list[float]:
        data = simulator.run(circuit, shots=trajectories, seed_simulator=0).result().data()
        return [data[f"{wire}"] for wire in range(len(x))]

    return values
