"""The training step of `cpu_engine` in lightning.qubit, Qulacs and Scaluq, where installed."""

import importlib.util
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks import circuit_models as models
from benchmarks import cpu_peers, training_step
from benchmarks.suites import cpu_engine
from benchmarks.suites.circuits import gradient_error


def run(quick: bool) -> Iterator[dict[str, Any]]:
    with jax.default_device(jax.devices("cpu")[0]):
        for qubits, rows in [(5, 4)] if quick else cpu_engine.SIZES:
            yield _row(qubits, rows, False)
            yield _row(qubits, rows, True)


def _row(qubits: int, rows: int, is_wide: bool) -> dict[str, Any]:
    weights, x = training_step.inputs(qubits, rows)
    coefficients = 2 * np.asarray(models.ours(weights, x), float) / x.size
    rings = [models.ring(layer, qubits) for layer in range(len(weights))]
    job = cpu_peers.Job(weights, x, coefficients, rings, is_wide)
    ours = cpu_engine.step(models.ours, qubits, rows, is_wide)
    with jax.enable_x64(is_wide):
        reference = ours()
    ms, theirs = cpu_engine.ms_of(ours, is_wide), {}
    for name, peer in cpu_peers.PEERS.items():
        if importlib.util.find_spec(peer.module) and (is_wide or peer.has_complex64):
            theirs[f"{name}, ms"], gradient = cpu_peers.best_ms(name, job, cpu_engine.cores())
            gradient_error((None, gradient), reference, 1e-3)
    row = {"qubits": qubits, "rows": rows, "dtype": "complex128" if is_wide else "complex64"}
    gain = {"times as fast as the best": min(theirs.values()) / ms} if theirs else {}
    return row | {"ms": ms} | theirs | gain
