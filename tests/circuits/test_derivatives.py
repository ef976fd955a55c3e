"""JAX's transformations of circuits, against a closed form."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax import Circuit
from tests.circuits import oracle
from tests.circuits.common import (
    ROWS,
    WEIGHTS,
    angles_of,
    assert_relatively_close,
    assert_states_close,
    circuit_of,
    closed_form,
    random_calls,
    random_states,
    small_model,
    with_angles,
)


def total(model):
    return lambda *arguments: jnp.sum(model(*arguments) ** 2)


def ensemble(weights):
    return jnp.stack([weights, 2 * weights])


def scanned(model):
    def loss(weights, x):
        return jax.lax.scan(lambda w, _: (w + total(model)(w, x), None), weights / 9, length=2)[0][
            0
        ]

    return jax.grad(loss)


TRANSFORMATIONS = {
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (2 * w, x + 1)),
    "jacrev": lambda f: jax.jacrev(f, (0, 1)),
    "hessian": lambda f: jax.hessian(total(f), (0, 1)),
    "reverse over reverse": lambda f: jax.jacrev(jax.grad(total(f))),
    "vmap over rows": lambda f: jax.grad(total(jax.vmap(f, (None, 0)))),
    "a gradient for each row": lambda f: jax.vmap(jax.grad(f), (None, 0)),
    "vmap over weights": lambda f: (
        lambda w, x: jax.vmap(jax.grad(total(f)), (0, None))(ensemble(w), x)
    ),
    "checkpoint": lambda f: jax.grad(total(jax.checkpoint(f)), (0, 1)),
    "scan": scanned,
}


# Those that only go backward are tried outside `jit` too, where the CPU engine takes another route.
EAGER = ["jacrev", "vmap over rows", "a gradient for each row", "vmap over weights", "jvp"]


@pytest.mark.parametrize(
    ("name", "is_jitted"), [*((k, True) for k in TRANSFORMATIONS), *((k, False) for k in EAGER)]
)
def test_transformations(name, is_jitted):
    transformed = TRANSFORMATIONS[name](small_model)
    actual = (jax.jit(transformed) if is_jitted else transformed)(WEIGHTS, ROWS)
    expected = jax.jit(TRANSFORMATIONS[name](closed_form))(WEIGHTS, ROWS)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), actual, expected)


def test_the_weights_of_an_observable_and_probabilities_are_differentiable():
    def loss(weight, angle):
        circuit = Circuit(2).ry(angle, 1)
        energy = qdp_jax.expectation(circuit, {"X1": weight, "Z0": 3})
        return energy + qdp_jax.probabilities(circuit, 1)[1]

    expected = np.sin(0.7), 2 * np.cos(0.7) + np.sin(0.7) / 2
    np.testing.assert_allclose(jax.jit(jax.grad(loss, (0, 1)))(2.0, 0.7), expected, atol=1e-5)


def test_a_row_that_the_loss_leaves_out_stays_out_of_an_observables_weights():
    def loss(weight, x):
        return jnp.nansum(qdp_jax.expectation(Circuit(1).ry(x), {"Z0": weight, "X0": 1}))

    gradient = jax.grad(loss)(2.0, np.float32([[0.3], [np.nan], [0.5]]))
    np.testing.assert_allclose(gradient, np.cos(0.3) + np.cos(0.5), atol=1e-6)


def test_under_vmap_an_invalid_angle_has_a_nan_gradient_and_spoils_no_other_row():
    def loss(weights, x):
        return jnp.nansum(jax.vmap(small_model, (None, 0))(weights, x))

    gradient = jax.jit(jax.grad(loss))
    expected = jax.grad(lambda weights: closed_form(weights, ROWS[1:]).sum())(WEIGHTS)
    x = np.float32([[np.nan, 1], *ROWS[1:]])
    np.testing.assert_allclose(gradient(WEIGHTS, x), expected, atol=1e-5)
    assert np.isnan(gradient(np.float32([0.3, np.nan, 0.5]), ROWS)[1])


def test_a_circuit_is_a_pytree_of_its_angles():
    circuit = Circuit(2).ry(ROWS).ry(WEIGHTS[:2]).cx((0, 1)).rx(0.5, 1)
    gradient = jax.jit(jax.grad(lambda c: qdp_jax.expectation(c, "Z1").sum()))(circuit)
    weights, rows = jax.grad(lambda *point: closed_form(*point).sum(), (0, 1))(WEIGHTS, ROWS)
    for actual, expected in zip(
        jax.tree.leaves(gradient), [rows, weights[:2], weights[2]], strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_circuits_stacked_by_vmap_keep_their_axes_apart():
    """With as many models as rows, the wrong axes would broadcast without an error."""
    weights = jnp.stack([WEIGHTS, 2 * WEIGHTS, -WEIGHTS])
    stacked = jax.vmap(lambda w: Circuit(2).ry(ROWS).ry(w[:2]).cx((0, 1)).rx(w[2], 1))(weights)
    expected = jax.vmap(closed_form, (0, None))(weights, ROWS)
    np.testing.assert_allclose(qdp_jax.expectation(stacked, "Z1"), expected, atol=1e-5)
    unstacked = jax.vmap(lambda circuit: qdp_jax.expectation(circuit, "Z1"))(stacked)
    np.testing.assert_allclose(unstacked, expected, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(int(os.environ.get("QDP_SWEEP", 3))))
@pytest.mark.usefixtures("x64")
def test_random_shapes_and_options(seed):
    """A batch's first and last rows, against the oracle and the plain form's gradient."""
    rng = np.random.default_rng(1000 + seed)
    qubits, real = int(rng.integers(1, 18)), [np.float32, np.float32, np.float64][seed % 3]
    rows, order = int(rng.integers(2, 3 + (1 << 22 >> qubits))), rng.choice(["little", "big"])
    calls = random_calls(seed, qubits, rows, rng.integers(1, 25), real, rng.choice([1, 1000]))
    calls += [("ry", [(0,)], rng.normal(size=(rows, 1)).astype(real))]
    dtype, bound = np.result_type(real, 1j), 2e-5 if real == np.float32 else 1e-10
    initial = random_states(seed, rows, qubits, dtype) if rng.random() < 0.5 else None
    cotangent = random_states(seed + 1, rows, qubits, dtype)

    @functools.partial(jax.jit, static_argnums=0)
    def both_ways(implementation, angles, initial, cotangent):
        def states(angles):
            options = {"initial": initial, "order": str(order), "implementation": implementation}
            return circuit_of(qubits, with_angles(calls, angles), **options).state()

        value, pull_back = jax.vjp(states, angles)
        return value, jnp.concatenate([*map(jnp.ravel, jax.tree.leaves(pull_back(cotangent)))])

    arguments = angles_of(calls), initial, cotangent
    states, gradient = both_ways("pallas", *arguments)
    ends = [x if x is None or x.ndim == 1 + (name == "rot") else x[[0, -1]] for name, _, x in calls]
    start = None if initial is None else initial[[0, -1]]
    expected = oracle.states(qubits, with_angles(calls, ends), 2, start, order)
    assert_states_close(np.asarray(states)[[0, -1]], expected, bound / 2)
    wide = jax.tree.map(lambda x: x.astype(np.result_type(x, float)), arguments)
    assert_relatively_close(gradient, np.asarray(both_ways("xla", *wide)[1]), bound)
