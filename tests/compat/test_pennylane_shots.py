"""Measurements with shots on `qdp_jax.qubit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.compat.pennylane_peer import (
    MARKS,
    agree,
    both,
    entangled,
    ours,
    qml,
    uniform,
)

pytestmark = MARKS


def test_shots():
    def circuit(x):
        entangled(x)
        return qml.expval(qml.Y("a") @ qml.X(3)), qml.var(qml.X(3)), qml.probs("aux")

    def clashing(x):
        entangled(x)
        return qml.expval(qml.X("a") + 0.5 * qml.Z("a")), qml.probs([3, "a"]), qml.var(qml.H(3))

    for function in (circuit, clashing):
        mine, theirs = both(function)
        x = uniform(2, 3).astype(np.float32)
        first, second = qml.set_shots(mine, [40_000, 40_000])(x)
        agree((first, second), (theirs(x),) * 2, 0.03)
        assert not np.array_equal(first[0], second[0])


def test_samples_are_joint_seeded_and_in_the_order_asked():
    def circuit():
        qml.H("a")
        qml.CNOT(["a", "b"])
        qml.X("c")
        return qml.sample(qml.Z("a")), qml.sample(wires=["c", "b"]), qml.counts()

    node = qml.set_shots(ours(circuit, ["c", "a", "b"]), 200)
    z, bits, counts = node()
    np.testing.assert_array_equal(bits, np.stack([np.ones(200), z == -1], 1))
    assert counts == {"100": (z == 1).sum(), "111": (z == -1).sum()}
    assert 60 < counts["111"] < 140
    assert not np.array_equal(node()[0], z)
    np.testing.assert_array_equal(qml.set_shots(ours(circuit, ["c", "a", "b"]), 200)()[0], z)


def clashing_samples(angle=1.0):
    qml.RY(angle, 0)
    return qml.sample(qml.X(0)), qml.sample(qml.Z(0))


def test_a_key_fixes_the_samples_of_measurements_that_do_not_commute():
    first, again, other = (
        qml.set_shots(ours(clashing_samples, seed=jax.random.key(k)), 200)() for k in (0, 0, 1)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_shots_follow_a_traced_key_or_coefficient_when_the_gates_are_constant():
    keyed = jax.jit(lambda key: qml.set_shots(ours(clashing_samples, seed=key), 200)())
    assert not np.array_equal(keyed(jax.random.key(0)), keyed(jax.random.key(1)))
    scaled = jax.jit(qml.set_shots(ours(lambda weight: qml.expval(weight * qml.X(0))), 200))
    assert len({float(scaled(1.0)) for _ in range(5)}) > 1


def test_shadows_measure_the_wires_that_they_name():
    def circuit():
        qml.X(2)
        qml.H(1)
        return qml.shadow_expval(qml.Z(2)), qml.shadow_expval([qml.Z(0), qml.X(1) @ qml.Z(2)])

    agree(qml.set_shots(ours(circuit, 3), 4000)(), (-1, np.array([1, -1])), 0.2)


def test_a_state_that_is_not_finite_has_no_samples_in_any_basis():
    def circuit(x):
        qml.RY(x, 0)
        return qml.expval(qml.Z(0) + qml.X(0)), qml.sample(wires=0)

    node = qml.set_shots(ours(circuit), 2000)
    means, bits = jax.jit(node)(jnp.array([0, np.nan]))
    np.testing.assert_allclose(means, [1, np.nan], atol=0.1)
    assert [np.unique(row).tolist() for row in bits] == [[0], [-1]]
    with pytest.raises(ValueError, match="not finite"):
        node(np.nan)
