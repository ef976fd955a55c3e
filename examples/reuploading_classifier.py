"""A data re-uploading classifier, trained with optax, and a plot of what it learned.

Each layer encodes the same two measurements of a wine again, with learned scales, so the model is a
Fourier series in them. Each of three wires then votes for one cultivar with its ⟨Z⟩.

Data: Wine, by M. Forina and others, from the UCI repository, as shipped with scikit-learn.

    pip install optax scikit-learn matplotlib
"""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from matplotlib.colors import ListedColormap
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import qdp_jax

QUBITS, LAYERS, STEPS = 3, 3, 200
FEATURES = {"Alcohol, %": 0, "Flavanoids": 6}
RING = [(wire, (wire + 1) % QUBITS) for wire in range(QUBITS)]
COLOURS = ["#0072b2", "#e69f00", "#009e73"]
Parameters = dict[str, jax.Array]


def logits(parameters: Parameters, x: jax.Array) -> jax.Array:
    circuit = qdp_jax.Circuit(QUBITS)
    for scales, angles in zip(parameters["scales"], parameters["angles"], strict=True):
        circuit = circuit.ry(x @ scales).rot(angles).cx(RING)
    return 4 * qdp_jax.expectation(circuit, ["Z0", "Z1", "Z2"])


def loss(parameters: Parameters, x: jax.Array, y: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits(parameters, x), y).mean()


def train(x: np.ndarray, y: np.ndarray) -> tuple[Parameters, np.ndarray]:
    """The trained parameters, and the loss at each step."""
    first, second = jax.random.split(jax.random.key(0))
    parameters = {
        "scales": 0.1 * jax.random.normal(first, (LAYERS, x.shape[1], QUBITS)),
        "angles": jax.random.normal(second, (LAYERS, QUBITS, 3)),
    }
    optimiser = optax.adam(0.02)

    @jax.jit
    def step(parameters: Parameters, state: optax.OptState) -> tuple:
        value, gradients = jax.value_and_grad(loss)(parameters, x, y)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(parameters, updates), state, value

    state, losses = optimiser.init(parameters), []
    for _ in range(STEPS):
        parameters, state, value = step(parameters, state)
        losses.append(value)
    return parameters, np.array(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", default="reuploading.png", help="where to save the plot")
    path = parser.parse_args().plot

    x, y = load_wine(return_X_y=True)
    x = x[:, [*FEATURES.values()]]
    x_train, x_test, y_train, y_test = train_test_split(x, y, random_state=0, stratify=y)
    scaler = StandardScaler().fit(x_train)
    parameters, losses = train(scaler.transform(x_train), y_train)

    def predict(points: np.ndarray) -> jax.Array:
        return jnp.argmax(jax.jit(logits)(parameters, scaler.transform(points)), -1)

    correct = int((predict(x_test) == y_test).sum())
    print(f"test accuracy: {correct / len(y_test):.3f} ({correct} of {len(y_test)})")

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    left.plot(losses, color="black")
    left.set(title="Training", xlabel="Step", ylabel="Cross-entropy", ylim=0)
    grid = np.meshgrid(*np.linspace(x.min(0) - 0.2, x.max(0) + 0.2, 200).T)
    regions = predict(np.stack(grid, -1).reshape(-1, 2)).reshape(grid[0].shape)
    right.pcolormesh(*grid, regions, cmap=ListedColormap(COLOURS), alpha=0.2, vmin=0, vmax=2)
    for cultivar, colour in enumerate(COLOURS):
        points = x_test[y_test == cultivar].T
        right.scatter(*points, color=colour, s=18, label=f"Cultivar {cultivar + 1}")
    across, up = FEATURES
    right.set(title="Predicted regions, and the test wines", xlabel=across, ylabel=up)
    right.legend(loc="upper left")
    figure.savefig(path, dpi=110)
    print(f"plot: {path}")


if __name__ == "__main__":
    main()
