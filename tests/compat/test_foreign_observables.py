"""`expectation` of Qiskit's and PennyLane's operators, against those libraries' own matrices."""

import jax
import numpy as np
import pytest

import qdp_jax
from tests.circuits.common import random_states
from tests.interop.common import peer

pytestmark = [
    pytest.mark.usefixtures("peers_broadcast"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
STATES = random_states(0, 2, 3)


def exact(matrix):
    return np.einsum("ri,ij,rj->r", STATES.conj(), matrix, STATES).real


def test_qiskits():
    info = peer("qiskit").quantum_info
    total = info.SparsePauliOp(["XYZ", "IIZ", "III", "XYZ", "-YII"], [0.5, 2, 0.25, 1, 3])
    listed = [total, info.Pauli("-ZXI"), info.SparseObservable.from_label("+0I")]
    matrices = [total.to_matrix(), listed[1].to_matrix()]
    matrices.append(np.kron(np.full((2, 2), 0.5), np.diag([1, 1, 0, 0])))
    expected = np.stack(list(map(exact, matrices)), 1)
    np.testing.assert_allclose(qdp_jax.expectation(STATES, listed), expected, atol=1e-6)
    np.testing.assert_allclose(qdp_jax.expectation(STATES, total), expected[:, 0], atol=1e-6)
    assert qdp_jax.expectation(STATES, list(total.paulis)).shape == (2, 5)
    for bad, message in [
        (info.Pauli("iXII"), "not Hermitian"),
        (info.Operator(np.eye(8)), "SparsePauliOp.from_operator"),
        (info.Pauli("XIII"), "Wires run from 0 to 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            qdp_jax.expectation(STATES, bad)


def test_pennylanes():
    qml = peer("pennylane")
    products = [qml.X(0) @ qml.Y(2), qml.Z(1), qml.I(0), qml.X(1) @ qml.Y(1) @ qml.Z(1) * -1j]

    def values(weights):
        return qdp_jax.expectation(STATES, qml.dot(weights, products), order="big")

    weights = np.float32([0.5, -2, 0.25, 1.5])
    each = np.stack([exact(qml.matrix(product, wire_order=range(3))) for product in products], 1)
    np.testing.assert_allclose(values(weights), each @ weights, atol=1e-6)
    np.testing.assert_allclose(jax.jit(jax.jacrev(values))(weights), each, atol=1e-6)
    for bad, message in [
        (1j * qml.X(0), "not Hermitian"),
        (qml.Hermitian(np.eye(2), 0), "qml.pauli_decompose"),
        (qml.Z("a"), "qml.map_wires"),
    ]:
        with pytest.raises(ValueError, match=message):
            qdp_jax.expectation(STATES, bad)
