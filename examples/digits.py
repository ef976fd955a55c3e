"""Classifies handwritten digits by the fidelity of their amplitude states.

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
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn import datasets, model_selection, svm

import qdp_jax


def median_ms(call: Callable[[], jax.Array]) -> float:
    times = []
    for _ in range(21):
        start = time.perf_counter()
        call().block_until_ready()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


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
    uses_kernel = "triton" in (compiled.as_text() or "")

    fidelities = np.asarray(jnp.abs(jnp.matmul(states.conj(), states.T, precision="highest")) ** 2)
    train, test = model_selection.train_test_split(
        np.arange(len(labels)), test_size=0.25, random_state=0, stratify=labels
    )
    model = svm.SVC(kernel="precomputed", C=1).fit(fidelities[np.ix_(train, train)], labels[train])
    correct = np.sum(model.predict(fidelities[np.ix_(test, train)]) == labels[test])

    print(f"Device:          {states.device.device_kind}")
    print(f"Implementation:  {'Pallas kernels' if uses_kernel else 'plain XLA'}")
    print(f"States:          {len(states):,} of {states.shape[1].bit_length() - 1} qubits")
    print(f"From the file:   {file_ms:.2f} ms, {len(states) / file_ms * 1e3:,.0f} states/s")
    print(f"On the device:   {device_ms:.2f} ms, {len(states) / device_ms * 1e3:,.0f} states/s")
    print(f"Accuracy:        {correct} of {len(test)} ({correct / len(test):.1%})")


if __name__ == "__main__":
    main()
