"""A variational classifier in JAX and PennyLane that also learns what it encodes.

A linear layer turns 30 measurements of a tumour into 4 features, IQPEmbedding encodes them, and a
trained circuit reads the result. It is an ordinary QNode: only the device's name is qdp_jax's.

Data: Breast Cancer Wisconsin (Diagnostic), by W. H. Wolberg, W. N. Street and O. L. Mangasarian,
from the UCI repository, as shipped with scikit-learn.

PennyLane 0.45 cannot be jitted on a later JAX than this:

    pip install '.[pennylane,sklearn]' optax jax==0.10.2
"""

import jax
import jax.numpy as jnp
import optax
import pennylane as qml
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

QUBITS, LAYERS, STEPS = 4, 2, 200
WIRES = range(QUBITS)
Parameters = dict[str, jax.Array]


@qml.qnode(qml.device("qdp_jax.qubit", wires=QUBITS))
def circuit(features: jax.Array, angles: jax.Array) -> qml.measurements.ExpectationMP:
    qml.IQPEmbedding(features, WIRES)
    qml.StronglyEntanglingLayers(angles, WIRES)
    return qml.expval(qml.Z(0))


def logits(parameters: Parameters, x: jax.Array) -> jax.Array:
    features = x @ parameters["projection"] + parameters["shift"]
    return parameters["scale"] * circuit(features, parameters["angles"])


def loss(parameters: Parameters, x: jax.Array, y: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(logits(parameters, x), y).mean()


def main() -> None:
    x, y = load_breast_cancer(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(x, y, random_state=0, stratify=y)
    scaler = StandardScaler().fit(x_train)
    x_train, x_test = scaler.transform(x_train), scaler.transform(x_test)

    keys = jax.random.split(jax.random.key(0))
    parameters = {
        "projection": 0.01 * jax.random.normal(keys[0], (x.shape[1], QUBITS)),
        "shift": jnp.zeros(QUBITS),
        "angles": jax.random.normal(keys[1], (LAYERS, QUBITS, 3)),
        "scale": jnp.float32(4),
    }
    optimiser = optax.adam(0.01)

    @jax.jit
    def step(parameters: Parameters, state: optax.OptState) -> tuple:
        value, gradients = jax.value_and_grad(loss)(parameters, x_train, y_train)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(parameters, updates), state, value

    state = optimiser.init(parameters)
    for number in range(STEPS + 1):
        parameters, state, value = step(parameters, state)
        if number % 50 == 0:
            print(f"step {number:3}: loss {value:.3f}")
    correct = int(((jax.jit(logits)(parameters, x_test) > 0) == y_test).sum())
    print(f"test accuracy: {correct / len(y_test):.3f} ({correct} of {len(y_test)})")


if __name__ == "__main__":
    main()
