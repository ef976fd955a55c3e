"""A classifier on its way to hardware: how it bears noise and shots, and its export to Qiskit.

It is trained without noise, and then again under it. Every test uses a finite number of shots.

Data: Breast Cancer Wisconsin (Diagnostic), by W. Wolberg, O. Mangasarian and N. Street, from the
UCI repository, as shipped with scikit-learn.

    pip install optax scikit-learn matplotlib qiskit sympy
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from qiskit import quantum_info
from sklearn.datasets import load_breast_cancer
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import qdp_jax
from qdp_jax.compat.qiskit import to_circuit

QUBITS, LAYERS, STEPS, TRAJECTORIES = 4, 3, 150, 8
RING = [(wire, (wire + 1) % QUBITS) for wire in range(QUBITS)]
# The error rate of a CNOT. One-qubit gates have a tenth of it.
RATES, TRAINING_RATE = [0.0, 0.05, 0.1, 0.2], 0.1
SHOTS, USUAL_SHOTS = [1, 10, 100], 100


def model(weights: jax.Array, x: jax.Array, rate: float = 0.0) -> qdp_jax.Circuit:
    circuit = qdp_jax.Circuit(QUBITS)
    for layer in weights:
        circuit = circuit.ry(x * layer[:, 3]).rot(layer[:, :3]).cx(RING)
    return circuit.with_noise(one_qubit=rate / 10, two_qubit=rate)


def train(weights: jax.Array, x: np.ndarray, signs: np.ndarray, rate: float) -> jax.Array:
    optimiser = optax.adam(0.05)

    def loss(weights: jax.Array, key: jax.Array) -> jax.Array:
        circuit = model(weights, x, rate)
        values = qdp_jax.expectation(circuit, "Z0", key=key, trajectories=TRAJECTORIES)
        return jnp.mean((values - signs) ** 2)

    @jax.jit
    def step(weights: jax.Array, state: optax.OptState, key: jax.Array) -> tuple:
        updates, state = optimiser.update(jax.grad(loss)(weights, key), state)
        return optax.apply_updates(weights, updates), state

    state = optimiser.init(weights)
    for key in jax.random.split(jax.random.key(1), STEPS):
        weights, state = step(weights, state, key)
    return weights


@functools.partial(jax.jit, static_argnames=("rate", "shots"))
def accuracy(
    weights: jax.Array, x: jax.Array, signs: jax.Array, rate: float, shots: int
) -> jax.Array:
    """The mean of several runs on each row. A tie counts as half right."""
    circuit = model(weights, jnp.stack([x] * (1 + 1000 // shots)), rate)
    values = qdp_jax.expectation(circuit, "Z0", key=jax.random.key(2), shots=shots)
    return jnp.mean(1 + jnp.sign(values) * signs) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", default="noise.png", help="where to save the plot")
    path = parser.parse_args().plot

    x, y = load_breast_cancer(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(x, 2 * y - 1, random_state=0, stratify=y)
    features = make_pipeline(StandardScaler(), PCA(QUBITS, random_state=0)).fit(x_train)
    x_train, x_test = features.transform(x_train), features.transform(x_test)

    start = 0.1 * jax.random.normal(jax.random.key(0), (LAYERS, QUBITS, 4))
    plain = train(start, x_train, y_train, 0.0)
    trained = {"without noise": plain, "under noise": train(plain, x_train, y_train, TRAINING_RATE)}

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained", sharey=True)
    for name, weights in trained.items():
        by_rate = [accuracy(weights, x_test, y_test, rate, USUAL_SHOTS) for rate in RATES]
        by_shots = [accuracy(weights, x_test, y_test, TRAINING_RATE, shots) for shots in SHOTS]
        left.plot(RATES, by_rate, marker="o", label=f"Trained {name}")
        right.semilogx(SHOTS, by_shots, marker="o")
        print(f"trained {name}, test accuracy: {by_rate[0]:.3f} without noise")
        print(f"trained {name}, test accuracy: {by_rate[RATES.index(TRAINING_RATE)]:.3f} with it")
    left.set(
        title=f"With {USUAL_SHOTS} shots", xlabel="Error rate of a CNOT", ylabel="Test accuracy"
    )
    left.set_xticks(RATES)
    right.set(title=f"At an error rate of {TRAINING_RATE}", xlabel="Shots")
    left.legend()
    figure.savefig(path, dpi=110)
    print(f"plot: {path}")

    circuit = model(trained["under noise"], x_test[0])
    exported = to_circuit(circuit)
    theirs = quantum_info.Statevector(exported).expectation_value(quantum_info.Pauli("Z"), [0]).real
    np.testing.assert_allclose(qdp_jax.expectation(circuit, "Z0"), theirs, atol=1e-5)
    print(f"exported {dict(exported.count_ops())}, and Qiskit agrees: <Z0> = {theirs:.4f}")


if __name__ == "__main__":
    main()
