"""Encodes handwritten digits as states, classifies them by fidelity, and trains a circuit on them.

The 1,797 images are the test set of UCI's Optical Recognition of Handwritten Digits, by E. Alpaydin
and C. Kaynak, as scikit-learn ships it.
"""

import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn import datasets, model_selection, svm
from tqdm import trange

import qdp_jax

QUBITS, LAYERS, EPOCHS = 6, 12, 12
RING = [(wire, (wire + 1) % QUBITS) for wire in range(QUBITS)]


def median_ms(call: Callable[[], jax.Array]) -> float:
    times = []
    for _ in range(21):
        start = time.perf_counter()
        call().block_until_ready()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def logits(weights: jax.Array, states: jax.Array) -> jax.Array:
    """Four wires are measured, and the first ten of their outcomes stand for the digits."""
    circuit = qdp_jax.Circuit(QUBITS, initial=states)
    for layer in weights:
        circuit = circuit.cx(RING).rot(layer)
    return 50 * qdp_jax.probabilities(circuit, range(4))[:, :10]


def trained_weights(images: np.ndarray, labels: np.ndarray) -> jax.Array:
    def loss(weights: jax.Array, states: jax.Array, digits: jax.Array) -> jax.Array:
        scores = logits(weights, states)
        return optax.softmax_cross_entropy_with_integer_labels(scores, digits).mean()

    @jax.jit
    def step(weights: jax.Array, moments: optax.OptState, *batch: jax.Array) -> tuple:
        value, gradient = jax.value_and_grad(loss)(weights, *batch)
        updates, moments = optimiser.update(gradient, moments)
        return weights + updates, moments, value

    loader = qdp_jax.Loader(images, labels=labels, batch_size=64, shuffle=True, drop_last=True)
    optimiser = optax.adam(optax.cosine_decay_schedule(0.05, EPOCHS * len(loader)))
    weights = jax.random.normal(jax.random.key(0), (LAYERS, QUBITS, 3))
    moments = optimiser.init(weights)
    for _ in (bar := trange(EPOCHS, desc="Training", unit="epoch")):
        for states, digits in loader:
            weights, moments, value = step(weights, moments, states, digits)
        bar.set_postfix(loss=f"{value:.3f}")
    return weights


def score(predicted: np.ndarray, labels: np.ndarray) -> str:
    hits = predicted == labels
    return f"{hits.sum()} of {len(hits)} test digits ({hits.mean():.1%})"


def main() -> None:
    images, labels = datasets.load_digits(return_X_y=True)
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "digits.parquet")
        pq.write_table(pa.table({"pixels": list(images), "digit": labels}), path)
        states = qdp_jax.encode(path, columns="pixels")
        file_ms = median_ms(lambda: qdp_jax.encode(path, columns="pixels"))
        pixels = jnp.asarray(qdp_jax.read(path, columns="pixels"))

    compiled = jax.jit(qdp_jax.amplitude).lower(pixels).compile()
    device_ms = median_ms(lambda: compiled(pixels))
    uses_kernel = "custom_call_target" in (compiled.as_text() or "")

    fidelities = np.asarray(jnp.abs(jnp.matmul(states.conj(), states.T, precision="highest")) ** 2)
    train, test = model_selection.train_test_split(
        np.arange(len(labels)), test_size=0.25, random_state=0, stratify=labels
    )
    model = svm.SVC(kernel="precomputed", C=1).fit(fidelities[np.ix_(train, train)], labels[train])
    predicted = model.predict(fidelities[np.ix_(test, train)])

    print(f"Device:          {states.device.device_kind}")
    print(f"Encoder:         {'Pallas kernels' if uses_kernel else 'plain XLA'}")
    print(f"States:          {len(states):,} of {states.shape[1].bit_length() - 1} qubits")
    print(f"From the file:   {file_ms:.2f} ms, {len(states) / file_ms * 1e3:,.0f} states/s")
    print(f"On the device:   {device_ms:.2f} ms, {len(states) / device_ms * 1e3:,.0f} states/s")
    print(f"Kernel SVM:      {score(predicted, labels[test])}", flush=True)

    weights = trained_weights(images[train], labels[train])
    predicted = np.argmax(jax.jit(logits)(weights, states[test]), 1)
    print(f"Trained circuit: {score(predicted, labels[test])}, with {weights.size} angles")


if __name__ == "__main__":
    main()
