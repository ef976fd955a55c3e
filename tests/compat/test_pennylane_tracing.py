"""The device and the presets under `jit` and `grad`. CI runs this on the newest JAX too."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qdp_jax.compat.qiskit import pauli_feature_map
from tests.compat.pennylane_peer import (
    LABELS,
    MARKS,
    agree,
    both,
    ours,
    qml,
    uniform,
)
from tests.interop.common import ROOT, python

pytestmark = MARKS

AFTERWARDS = """
import json

peer = qml.QNode(circuit.func, qml.device("default.qubit"))
expected = qml.grad(lambda weights: peer(weights, x).mean())
x = qml.numpy.array(x, requires_grad=False)
print(json.dumps([gradient.tolist(), expected(qml.numpy.array(weights)).tolist()]))
"""


def test_the_first_example_of_the_manual_in_a_new_process():
    page = (ROOT / "docs/pennylane.md").read_text()
    example = re.search(r"^```python\n(.*?)^```", page, re.M | re.S)[1]
    assert "jax.jit(jax.grad(" in example
    found, expected = np.array(json.loads(python("-c", example + AFTERWARDS, cwd=ROOT)))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
    assert np.abs(expected).max() > 0.01


def test_jit_vmap_and_grad_in_single_precision():
    def circuit(weights, coefficients, x):
        for k, wire in enumerate(LABELS):
            qml.RY(x[k], wire)
            qml.RZ(0.3, wire)
        qml.StronglyEntanglingLayers(weights, LABELS)
        return qml.expval(qml.dot(coefficients, [qml.Z("a"), qml.X(3) @ qml.Y(0)]))

    mine, theirs = both(circuit, diff_method="adjoint")[0], both(circuit)[1]
    arguments = uniform(2, 4, 3), uniform(2), uniform(3, 4)

    def loss(*arguments):
        return jax.vmap(mine, (None, None, 0))(*arguments).sum()

    step = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))
    value, gradients = step(*arguments)
    assert value.dtype == np.float32
    expected = qml.grad(lambda w, c, x: sum(theirs(w, c, row) for row in x))
    agree(gradients, tuple(map(np.asarray, expected(*map(qml.numpy.array, arguments)))), 3e-5)
    # The gradient is the circuit's own adjoint operation, with no callback and no shifted circuits.
    text = str(step.trace(*arguments).jaxpr)
    assert "callback" not in text
    assert "transposed=True" in text


def test_shots_under_jit_are_new_at_each_call_and_in_each_row():
    def circuit(x):
        qml.RX(x, 0)
        return qml.expval(qml.Z(0))

    node = qml.set_shots(ours(circuit), 20_000)
    step = jax.jit(jax.vmap(jax.value_and_grad(node)))
    (values, slopes), (again, _) = step(jnp.ones(4)), step(jnp.ones(4))
    agree([values, slopes], [np.full(4, np.cos(1)), np.full(4, -np.sin(1))], 0.03)
    assert len({*values.tolist(), *again.tolist()}) > 5
    assert np.isnan(step(jnp.array([1, 1, 1, np.nan]))[0]).tolist() == [False] * 3 + [True]
    keyed = jax.jit(lambda key: qml.set_shots(ours(circuit, seed=key), 20_000)(jnp.ones(())))
    assert keyed(jax.random.key(0)) == keyed(jax.random.key(0)) != keyed(jax.random.key(1))


def coin_tosses(x):
    qml.RY(x, 0)
    return qml.sample(wires=0)


def distinct(samples):
    return len({row.tobytes() for row in np.asarray(samples)})


@pytest.mark.parametrize("kind", [float, jnp.float32])
def test_samples_are_new_at_each_step_of_a_loop_with_the_same_arguments(kind):
    def run(seed):
        node, angle = qml.set_shots(ours(coin_tosses, seed=seed), 64), kind(1.5)
        loop = jax.jit(lambda: jax.lax.map(lambda _: node(angle), jnp.arange(3)))
        return np.concatenate([loop(), loop()])

    samples = run(0)
    assert distinct(samples) == 6
    if kind is float:
        np.testing.assert_array_equal(run(0), samples)
        assert distinct(run(jax.random.key(0))) == 1


def test_the_gradient_of_a_loop_with_shots():
    node = qml.set_shots(ours(lambda x: (qml.RX(x, 0), qml.expval(qml.Z(0)))[1]), 20_000)

    def loss(x):
        values = jax.lax.map(lambda _: node(x), jnp.arange(3))
        return values.mean(), values

    slope, values = jax.jit(jax.grad(loss, has_aux=True))(1.0)
    agree([slope, values], [-np.sin(1), np.full(3, np.cos(1))], 0.03)
    # Under `grad`, earlier versions take all that no step changes out of a loop, effects too.
    if jax.__version_info__ >= (0, 12, 2):
        assert distinct(values) > 1


def test_a_pauli_map_computes_its_angles_in_float64_inside_a_trace():
    x = jnp.array([254.3, 201.7])
    options = {"paulis": ["ZZ"], "reps": 1, "data_map_func": lambda v: v[0] * v[1]}
    angle = 2 * float(x[0]) * float(x[1])
    step = jax.jit(jax.value_and_grad(lambda x: 2 * pauli_feature_map(x, **options)[1].real))
    value, slopes = jax.vmap(step)(x[None])
    np.testing.assert_allclose(value, [np.cos(angle)], atol=1e-6)
    np.testing.assert_allclose(slopes[0], -2 * np.sin(angle) * x[::-1], atol=1e-3)
