"""Three whole fits of Qiskit Machine Learning on a CPU, beside its reference primitives.

The model is `zz_feature_map(4)` and `real_amplitudes(4)`, on 100 rows of the iris data. Each side
runs once in a fresh process, and is timed from after the imports, first calls included. The
samplers take 1,024 shots, while qdp_jax's networks are exact, as they are by default.
"""

import concurrent.futures
import importlib.util
import multiprocessing
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

QUBITS = 4
VQC, CLASSIFIER, TORCH = "VQC, Sampler", "classifier, SamplerQNN", "TorchConnector, EstimatorQNN"
BARS = {VQC: 4, CLASSIFIER: 40, TORCH: 100}


class Size(NamedTuple):
    rows: int
    cobyla_evaluations: int
    adam_steps: int


class Fit(NamedTuple):
    seconds: float
    cpu_seconds: float
    weights: np.ndarray
    loss: float


def problem(rows: int) -> tuple[Any, Any, np.ndarray, np.ndarray, np.ndarray]:
    """The feature map, the ansatz, the rows, their labels of 0 or 1, and the first weights."""
    from qiskit.circuit import library
    from sklearn import datasets, preprocessing

    x, y = datasets.load_iris(return_X_y=True)
    random, ansatz = np.random.default_rng(0), library.real_amplitudes(QUBITS)
    chosen = random.permutation(100)[:rows]
    start = random.random(ansatz.num_parameters)
    x = preprocessing.minmax_scale(x)[chosen]
    return library.zz_feature_map(QUBITS), ansatz, x, y[chosen], start


def fit(program: str, is_ours: bool, size: Size) -> Fit:
    import torch
    from qiskit.primitives import StatevectorEstimator, StatevectorSampler
    from qiskit_machine_learning import algorithms, connectors, neural_networks, optimizers

    from qdp_jax.compat.qiskit import EstimatorQNN, Sampler, SamplerQNN

    jax.config.update("jax_platforms", "cpu")
    features, ansatz, x, y, start = problem(size.rows)
    # PyTorch imports much of itself when the first optimiser is made.
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    began, busy = time.perf_counter(), time.process_time()
    parts = {
        "circuit": features.compose(ansatz),
        "input_params": features.parameters,
        "weight_params": ansatz.parameters,
    }
    if program == TORCH:
        if is_ours:
            network = EstimatorQNN(**parts)
        else:
            exact = {"estimator": StatevectorEstimator(), "default_precision": 0}
            network = neural_networks.EstimatorQNN(**parts, **exact)
        weights, loss = train(connectors.TorchConnector(network, start), x, y, size.adam_steps)
    else:
        sampler = (Sampler if is_ours else StatevectorSampler)(seed=np.random.default_rng(0))
        options = {"optimizer": optimizers.COBYLA(size.cobyla_evaluations), "initial_point": start}
        if program == VQC:
            model = algorithms.VQC(feature_map=features, ansatz=ansatz, sampler=sampler, **options)
        else:
            parts |= {"interpret": lambda outcome: outcome % 2, "output_shape": 2}
            if is_ours:
                network = SamplerQNN(**parts)
            else:
                network = neural_networks.SamplerQNN(**parts, sampler=sampler)
            model = algorithms.NeuralNetworkClassifier(network, "cross_entropy", True, **options)
        result = model.fit(x, y).fit_result
        weights, loss = result.x, result.fun
    return Fit(time.perf_counter() - began, time.process_time() - busy, weights, float(loss))


def train(layer: Any, x: np.ndarray, y: np.ndarray, steps: int) -> tuple[np.ndarray, float]:
    import torch

    inputs, targets = torch.tensor(x).float(), torch.tensor(2.0 * y - 1).float()
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(layer(inputs)[:, 0], targets)
        loss.backward()
        optimizer.step()
    return layer.weight.detach().numpy(), loss.item()


def exact_cross_entropy(weights: np.ndarray, rows: int) -> float:
    """The classifiers' loss in bits, by Qiskit's `Statevector`."""
    from qiskit.quantum_info import Statevector

    features, ansatz, x, y, _ = problem(rows)
    bound = ansatz.assign_parameters(weights)
    states = (Statevector(features.assign_parameters(row).compose(bound)) for row in x)
    chances = [state.probabilities([0])[label] for state, label in zip(states, y, strict=True)]
    return -float(np.log2(chances).mean())


def check(program: str, ours: Fit, theirs: Fit, size: Size) -> None:
    if program == TORCH:
        np.testing.assert_allclose(ours.weights, theirs.weights, atol=1e-4)
        return
    # Shots send the two optimisers down different paths, so each is checked where it ended.
    noise = 0.25 / size.rows**0.5
    for side in ours, theirs:
        np.testing.assert_allclose(
            side.loss, exact_cross_entropy(side.weights, size.rows), atol=noise
        )
    np.testing.assert_allclose(ours.loss, theirs.loss, atol=4 * noise)


def in_a_fresh_process(program: str, is_ours: bool, size: Size) -> Fit:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(fit, program, is_ours, size).result()


def run(quick: bool) -> Iterator[dict[str, Any]]:
    if not all(map(importlib.util.find_spec, ("qiskit_machine_learning", "torch"))):
        needs = "Qiskit Machine Learning and PyTorch"
        print(f"qiskit_programs needs {needs}; nothing was timed.", file=sys.stderr)
        return
    size = Size(6, 18, 2) if quick else Size(100, 100, 20)
    for program, bar in BARS.items():
        ours, theirs = (in_a_fresh_process(program, is_ours, size) for is_ours in (True, False))
        check(program, ours, theirs, size)
        steps = (
            f"{size.adam_steps} Adam" if program == TORCH else f"{size.cobyla_evaluations} COBYLA"
        )
        yield {
            "program": program,
            "job": f"{QUBITS} qubits, {size.rows} rows, {steps} steps",
            "qdp_jax s": ours.seconds,
            "qdp_jax CPU s": ours.cpu_seconds,
            "Qiskit s": theirs.seconds,
            "Qiskit CPU s": theirs.cpu_seconds,
            "speed-up": theirs.seconds / ours.seconds,
            "bar": bar,
            "qdp_jax loss": ours.loss,
            "Qiskit loss": theirs.loss,
        }
