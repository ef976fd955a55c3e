"""Measurements without shots on `qdp_jax.qubit`, against `default.qubit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.compat.pennylane_peer import (
    LABELS,
    MARKS,
    agree,
    both,
    entangled,
    ours,
    qml,
    uniform,
    unitary,
)

pytestmark = MARKS


@pytest.mark.parametrize("batch", [(), (1,), (3,)])
def test_measurements(batch):
    hermitian = unitary(2) + unitary(2).conj().T
    total = 0.5 * qml.X("a") @ qml.Y(3) - 2 * qml.Z("a") + qml.Y("aux") + 0.3 * qml.I(0)
    sparse = qml.SparseHamiltonian(total.sparse_matrix(LABELS), LABELS)

    def circuit(x):
        entangled(x)
        observables = qml.Z(3), qml.Y("a") @ qml.X("aux"), total, qml.H("a"), qml.I(0)
        observables += qml.Hermitian(hermitian, [3, "a"]), qml.Projector([1], "aux")
        return (
            *(measure(o) for measure in (qml.expval, qml.var) for o in observables),
            *(qml.probs(), qml.probs(["aux", "a"]), qml.probs(op=qml.X(3)), qml.expval(sparse)),
            *(qml.state(), qml.density_matrix([3, "a"]), qml.purity(3), qml.vn_entropy("a")),
        )

    mine, theirs = both(circuit, LABELS[::-1], diff_method=None)
    found, expected = mine(uniform(*batch, 3)), theirs(uniform(*batch, 3))
    # default.qubit drops a batch axis of 1 from sums.
    agree(found, tuple(np.reshape(b, np.shape(a)) for a, b in zip(found, expected, strict=True)))
    assert all(np.shape(value)[: len(batch)] == batch for value in found)


@pytest.mark.parametrize("wires", [["c", "a", "b"], [2, 0, 1], [5, 0, 1]])
def test_a_device_without_wires_orders_them_as_default_qubit_does(wires):
    def circuit():
        qml.CSWAP(wires)
        qml.AngleEmbedding(uniform(3), wires)
        return qml.probs()

    agree(*(node() for node in both(circuit)))


@pytest.mark.parametrize("shots", [None, 10])
@pytest.mark.parametrize(
    "measurement", [lambda: qml.expval(qml.X(0) @ qml.Y(0)), lambda: qml.var((1 + 2j) * qml.Z(0))]
)
def test_an_observable_that_is_not_hermitian_is_refused(measurement, shots):
    with pytest.raises(qml.exceptions.DeviceError, match="not Hermitian"):
        qml.set_shots(ours(measurement), shots)()


def test_complex_weights_count_only_where_the_observable_is_hermitian():
    def circuit(weight):
        qml.RY(1.0, 0)
        observable = weight * (qml.X(0) @ qml.Y(0))
        return qml.expval(observable), qml.var(observable)

    node, expected = ours(circuit), (-2 * np.cos(1), 4 * np.sin(1) ** 2)
    agree(node(2j), expected)
    agree(jax.jit(node)(2j), expected, 1e-5)
    assert np.isnan(jax.jit(node)(1 + 2j)).all()


def test_a_large_constant_does_not_swamp_a_variance():
    def circuit(x):
        qml.RY(x, 0)
        qml.X(1)
        return qml.var(-75 * qml.I(0) + 0.2 * qml.Z(0) + 0.1 * qml.Z(1))

    agree(ours(circuit)(jnp.array([0.0, 1.0])), np.array([0, 0.04 * np.sin(1) ** 2]), 1e-7)


def test_snapshots_cover_the_wires_that_are_used_later():
    def circuit():
        qml.H(1)
        qml.Snapshot()
        qml.Snapshot("twice", qml.probs())
        qml.CNOT([1, 0])
        qml.Snapshot("twice", qml.probs())
        return qml.probs()

    found, expected = (qml.snapshots(node)() for node in both(circuit))
    assert list(found) == list(expected) == [0, "twice", "execution_results"]
    agree(list(found.values()), list(expected.values()))
