"""Three PyTorch training loops on handwritten digits, on a GPU if both frameworks have one.

The first streams amplitude states from a Parquet file with `Loader`, and learns a measurement. The
second learns a layer before the encoding too, with autograd flowing through `Encoder`. The third
trains a whole circuit, which `as_torch` makes a PyTorch function.

Data: Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak, from the UCI
repository, as shipped with scikit-learn.

    pip install '.[torch]' scikit-learn
"""

import pathlib
import tempfile
from collections.abc import Iterable

import jax
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch.utils.data import DataLoader, TensorDataset

import qdp_jax
from qdp_jax.torch import Encoder, Loader, as_torch

QUBITS, CLASSES, EPOCHS, BATCH_SIZE = 6, 10, 10, 64
Batches = Iterable[tuple[torch.Tensor, torch.Tensor]]


class Measurement(torch.nn.Module):
    """Scores each class by the state's squared overlap with a learned vector."""

    def __init__(self) -> None:
        super().__init__()
        self.vectors = torch.nn.Parameter(torch.randn(1 << QUBITS, CLASSES, dtype=torch.cfloat))

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return (states @ self.vectors).abs().square()


@as_torch
@jax.jit
def bloch_coordinates(weights: jax.Array, angles: jax.Array) -> jax.Array:
    circuit = qdp_jax.Circuit(QUBITS).ry(angles)
    for layer in weights:
        circuit = circuit.cz([(wire, wire + 1) for wire in range(0, QUBITS, 2)]).rot(layer)
    return qdp_jax.bloch_vectors(circuit).reshape(-1, 3 * QUBITS)


class TrainedCircuit(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = torch.nn.Parameter(torch.randn(2, QUBITS, 3))

    def forward(self, angles: torch.Tensor) -> torch.Tensor:
        return bloch_coordinates(self.weights, angles)


def fit(name: str, model: torch.nn.Module, train: Batches, test: Batches) -> None:
    optimiser = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(EPOCHS):
        for inputs, labels in train:
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimiser.step()
    with torch.no_grad():
        hits = torch.cat([model(inputs).argmax(1) == labels for inputs, labels in test])
    print(f"{name}, test accuracy: {hits.float().mean():.3f} ({hits.sum()} of {len(hits)})")


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() and jax.default_backend() == "gpu" else "cpu"
    x, y = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(x, y, random_state=0, stratify=y)
    splits = {"train": (x_train, y_train), "test": (x_test, y_test)}

    with tempfile.TemporaryDirectory() as folder:
        loaders = []
        for name, (pixels, digits) in splits.items():
            path = pathlib.Path(folder, f"{name}.parquet")
            pq.write_table(pa.table({"pixels": list(pixels), "digit": digits}), path)
            loaders.append(
                Loader(path, batch_size=BATCH_SIZE, labels="digit", shuffle=True, device=device)
            )
        fit("amplitude states from a file", Measurement().to(device), *loaders)

    def batches(name: str) -> Batches:
        pixels, digits = (torch.as_tensor(array, device=device) for array in splits[name])
        return DataLoader(TensorDataset(pixels.float() / 64, digits), BATCH_SIZE, shuffle=True)

    model = torch.nn.Sequential(torch.nn.Linear(64, QUBITS), Encoder("angle"), Measurement())
    fit("learned angles", model.to(device), batches("train"), batches("test"))

    layers = torch.nn.Linear(64, QUBITS), TrainedCircuit(), torch.nn.Linear(3 * QUBITS, CLASSES)
    fit("a circuit", torch.nn.Sequential(*layers).to(device), batches("train"), batches("test"))


if __name__ == "__main__":
    main()
