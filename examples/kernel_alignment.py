"""Trains a quantum kernel by target alignment, and then classifies with it.

Each wine's 13 measurements are mixed into the angles of a 4-qubit circuit. Gradient ascent makes
the circuit's fidelity matrix resemble the ideal one, which is 1 within a cultivar and 0 between
two. A support vector machine then uses the kernel, before and after.

Data: Wine, by M. Forina and colleagues, donated by S. Aeberhard, from the UCI repository, as
shipped with scikit-learn.

    pip install '.[sklearn]' optax
"""

import functools

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import qdp_jax
from qdp_jax.sklearn import FidelityKernel

QUBITS, LAYERS, STEPS = 4, 2, 100
CHAIN = [(wire, wire + 1) for wire in range(QUBITS - 1)]


def feature_map(weights: jax.Array, x: jax.Array) -> qdp_jax.Circuit:
    circuit = qdp_jax.Circuit(QUBITS)
    for layer in weights:
        circuit = circuit.ry(x @ layer).cx(CHAIN)
    return circuit


def alignment(weights: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    """The cosine between the centred kernel matrix and the centred ideal one."""

    def direction(matrix: jax.Array) -> jax.Array:
        matrix = matrix - matrix.mean(0) - matrix.mean(1, keepdims=True) + matrix.mean()
        return matrix / jnp.linalg.norm(matrix)

    kernel = qdp_jax.fidelity_kernel(x, encoding=functools.partial(feature_map, weights))
    return jnp.vdot(direction(kernel), direction(jnp.float32(y[:, None] == y)))


def main() -> None:
    x, y = load_wine(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(x, y, random_state=0, stratify=y)
    scaler = StandardScaler().fit(x_train)
    x_train, x_test = scaler.transform(x_train), scaler.transform(x_test)
    optimiser = optax.adam(0.03)

    @jax.jit
    def step(weights: jax.Array, state: optax.OptState) -> tuple:
        value, gradient = jax.value_and_grad(alignment)(weights, x_train, y_train)
        updates, state = optimiser.update(-gradient, state)
        return optax.apply_updates(weights, updates), state, value

    def report(name: str, weights: jax.Array) -> None:
        machine = SVC(kernel=FidelityKernel(functools.partial(feature_map, weights)))
        hits = machine.fit(x_train, y_train).predict(x_test) == y_test
        print(f"{name}, test accuracy: {hits.mean():.3f} ({hits.sum()} of {len(hits)})")

    weights = 0.4 * jax.random.normal(jax.random.key(0), (LAYERS, x.shape[1], QUBITS))
    report("random kernel", weights)
    state = optimiser.init(weights)
    for number in range(STEPS + 1):
        weights, state, value = step(weights, state)
        if number % 25 == 0:
            print(f"step {number:3}: alignment {value:.3f}")
    report("aligned kernel", weights)


if __name__ == "__main__":
    main()
