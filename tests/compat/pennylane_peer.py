"""PennyLane, and QNodes on both devices. Importing this skips a module if PennyLane is missing."""

import jax
import numpy as np
import pytest

from qdp_jax.compat import pennylane as compat
from tests.interop.common import peer

qml = peer("pennylane")
MARKS = [
    pytest.mark.usefixtures("peers_broadcast"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning:autograd"),
]
LABELS = ["a", 3, "aux", 0]


def both(function, wires=None, **options):
    devices = compat.QubitDevice(wires, seed=0), qml.device("default.qubit", wires=wires, seed=0)
    return [qml.QNode(function, device, **options) for device in devices]


def ours(function, wires=None, seed=0, **options):
    return qml.QNode(function, compat.QubitDevice(wires, seed=seed), **options)


def agree(found, expected, tolerance=1e-10):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance, equal_nan=False)


def uniform(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-3, 3, shape)


def unitary(qubits, seed=0):
    size = 1 << qubits
    return np.linalg.qr(uniform(size, size, seed=seed) + 1j * uniform(size, size, seed=seed + 1))[0]


def entangled(x):
    qml.AngleEmbedding(x, LABELS[:3], "Y")
    qml.StronglyEntanglingLayers(uniform(1, 3, 3), LABELS[:3])
