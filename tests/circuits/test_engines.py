"""The one suite that every engine passes, against the gate-by-gate oracle.

`engines.py` lists the engines, and says how to run the native one in another program.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax import Circuit
from tests.circuits import oracle
from tests.circuits.common import (
    METHODS,
    ROWS,
    WEIGHTS,
    angles_of,
    assert_gradient,
    assert_relatively_close,
    assert_states_close,
    circuit_of,
    closed_form,
    layered_calls,
    random_calls,
    random_products,
    random_states,
    slopes_of,
    small_model,
    with_angles,
)
from tests.circuits.engines import each_engine, sizes

EVERY_SIZE = [*range(1, 11), 13, 16]


@each_engine
def test_each_gate_has_its_matrix(implementation):
    """A circuit that compiles takes the gates in one chain, and the others take each alone too."""
    calls = []
    for name in METHODS:
        angles = np.float32([[0.3, -1.1, 2.5]] if name == "rot" else [-0.7])
        places = [(2, 0, 3, 1)[: oracle.wire_count(name)]]
        calls.append((name, places, None if name in oracle.FIXED else angles))
    for chosen in [calls, *([call] for call in calls if implementation == "native")]:
        actual = circuit_of(4, chosen, initial=np.eye(16), implementation=implementation).state()
        assert_states_close(actual, oracle.states(4, chosen, 16, np.eye(16)), 2e-6)


@functools.cache
def random_case(qubits, real):
    rows, order = (19 if qubits < 8 else 3 if qubits < 15 else 1), ["little", "big"][qubits % 2]
    calls = random_calls(qubits, qubits, rows, None if qubits < 15 else 10, real, 1000)
    dtype = np.result_type(real, 1j)
    initial = random_states(0, rows, qubits, dtype) if qubits % 3 == 1 else None
    options = {"initial": initial, "order": order}
    return calls, options, oracle.states(qubits, calls, rows, initial, order)


# The kernels have a size for each way of tiling: a state a line, padded, one warp, four, and two
# and three passes.
@sizes(
    native=EVERY_SIZE,
    xla=[1, 2, 5, 11],
    interpret=[1, 6, 7, 13, 17],
    pallas=[1, 5, *range(7, 15), 17, 22],
)
def test_random_circuits(qubits, implementation):
    calls, options, expected = random_case(qubits, np.float32)
    actual = circuit_of(qubits, calls, implementation=implementation, **options).state()
    assert actual.dtype == np.complex64
    assert_states_close(actual, expected)


@sizes(interpret=[6, 13], pallas=[5, 9, 12, 13, 14, 17, 22])
def test_the_tables_that_are_fitted_under_jit(qubits, implementation):
    calls, options, expected = random_case(qubits, np.float32)
    circuit = circuit_of(qubits, calls, implementation=implementation, **options)
    assert_states_close(jax.jit(Circuit.state)(circuit), expected)


@sizes(native=[1, 2, 4, 7, 9, 13], xla=[4], interpret=[11, 17], pallas=[2, 7, 9, 13, 19])
@pytest.mark.usefixtures("x64")
def test_random_circuits_in_complex128(qubits, implementation):
    calls, options, expected = random_case(qubits, np.float64)
    actual = circuit_of(qubits, calls, implementation=implementation, **options).state()
    assert actual.dtype == np.complex128
    assert_states_close(actual, expected, 1e-12)


@functools.cache
def deep_case(qubits, real):
    calls = layered_calls(0, qubits, 2, 100, real)
    return calls, oracle.states(qubits, calls, 2)


@sizes(native=[5, 8], xla=[5], interpret=[8], pallas=[8, 14])
def test_a_hundred_layers(qubits, implementation):
    calls, expected = deep_case(qubits, np.float32)
    actual = circuit_of(qubits, calls, implementation=implementation).state()
    assert_states_close(actual, expected, 5e-5)


@sizes(native=[5], xla=[5], pallas=[12])
@pytest.mark.usefixtures("x64")
def test_a_hundred_layers_in_complex128(qubits, implementation):
    calls, expected = deep_case(qubits, np.float64)
    actual = circuit_of(qubits, calls, implementation=implementation).state()
    assert_states_close(actual, expected, 1e-11)


@sizes(native=[4], xla=[4], pallas=[4])
def test_ten_thousand_gates_keep_the_norm(qubits, implementation):
    circuit = Circuit(
        qubits, initial=3 * random_states(0, 2, qubits), implementation=implementation
    )
    layer = (
        Circuit(qubits).ry(np.float32([0.3, 1.1, 0.7, 2.0])).cx([(0, 1), (1, 2), (2, 3), (3, 0)])
    )
    for _ in range(1250):
        circuit = circuit.then(layer)
    np.testing.assert_allclose(qdp_jax.expectation(circuit, "I"), 9, rtol=5e-6)


@functools.cache
def wide_steps_case():
    pairs = [(a, b) for a in range(13) for b in range(a)]
    rng, each = np.random.default_rng(0), [(wire,) for wire in range(13)]
    calls = [("h", each, None), ("cp", pairs, rng.normal(size=(2, 78)).astype("f"))]
    calls += [("rxx", pairs, rng.normal(size=78).astype("f"))]
    return calls, oracle.states(13, calls, 2)


@each_engine
def test_steps_of_many_terms(implementation):
    calls, expected = wide_steps_case()
    assert_states_close(circuit_of(13, calls, implementation=implementation).state(), expected)


@each_engine
@pytest.mark.parametrize(("invalid", "fill"), [("nan", np.nan), ("zero", 0)])
def test_a_row_with_a_bad_angle_is_filled(invalid, fill, implementation):
    x = np.float32([[0.1, 0.2], [np.nan, 0.2], [0.1, np.inf], [0.3, 0.4]])

    @jax.jit
    def states(x, weight):
        circuit = Circuit(2, invalid=invalid, implementation=implementation)
        return circuit.ry(x[:, 0], 0).rx(weight, 1).rz(x[:, 1], 1).state()

    actual = np.asarray(states(x, 0.5))
    np.testing.assert_array_equal(actual[1:3].view(np.float32), np.full((2, 8), fill))
    calls = [("ry", [(0,)], x[::3, :1]), ("rx", [(1,)], [0.5]), ("rz", [(1,)], x[::3, 1:])]
    assert_states_close(actual[::3], oracle.states(2, calls, 2))
    np.testing.assert_array_equal(np.real(states(x, np.inf)), np.full((4, 4), fill))


@each_engine
def test_initial_states_are_taken_as_they_are(implementation):
    scales = np.float32([[1e-25], [0], [3], [1e30]])
    initial, calls = random_states(0, 4, 8), layered_calls(0, 8, 4, 1)
    actual = circuit_of(8, calls, initial=initial * scales, implementation=implementation).state()
    expected = oracle.states(8, calls, 4, initial) * (scales != 0)
    assert_states_close(np.asarray(actual, complex) / np.where(scales, scales, 1), expected)


@functools.cache
def gradient_case(qubits, real):
    rows, products = (19 if qubits < 6 else 2), ["Z0", f"X{qubits - 1}", "Y0"]
    calls = random_calls(qubits, qubits, rows, 12, real) + layered_calls(0, qubits, rows, 1, real)
    point = angles_of(calls), random_states(0, rows, qubits, np.result_type(real, 1j))
    weights = np.random.default_rng(0).normal(size=(rows, 3)).astype(real)

    def loss(angles, initial):
        states = oracle.states(qubits, with_angles(calls, angles), rows, initial)
        return sum(
            oracle.expectation(states, p) @ w for p, w in zip(products, weights.T, strict=True)
        )

    def ours(implementation, angles, initial):
        options = {"initial": initial, "implementation": implementation}
        circuit = circuit_of(qubits, with_angles(calls, angles), **options)
        return (qdp_jax.expectation(circuit, products) * weights).sum()

    return point, slopes_of(loss, point), jax.jit(jax.grad(ours, (1, 2)), static_argnums=0)


@sizes(native=[2, 5, 9, 14], xla=[3], interpret=[2, 13], pallas=[2, 7, 10, 11, 13, 14, 17])
def test_gradients_of_random_circuits(qubits, implementation):
    point, slopes, gradient = gradient_case(qubits, np.float32)
    assert_gradient(gradient(implementation, *point), slopes, 2e-5)


@sizes(native=[4, 12], xla=[4], interpret=[7], pallas=[4, 12, 19])
@pytest.mark.usefixtures("x64")
def test_gradients_in_complex128(qubits, implementation):
    point, slopes, gradient = gradient_case(qubits, np.float64)
    assert_gradient(gradient(implementation, *point), slopes, 1e-10)


@functools.cache
def global_phase_case(qubits):
    calls, cotangent = random_calls(0, qubits, 2), random_states(1, 2, qubits) * np.float32(1e-20)

    def ours(implementation, angles):
        circuit = circuit_of(qubits, with_angles(calls, angles), implementation=implementation)
        return (circuit.state() * cotangent).real.sum()

    def loss(angles):
        return (oracle.states(qubits, with_angles(calls, angles), 2) * cotangent).real.sum() * 1e20

    angles = angles_of(calls)
    return angles, slopes_of(loss, [angles]), jax.jit(jax.grad(ours, 1), static_argnums=0)


@sizes(native=[3, 6], xla=[3], interpret=[3], pallas=[12])
def test_the_gradient_of_a_state_has_its_global_phase(qubits, implementation):
    angles, slopes, gradient = global_phase_case(qubits)
    scaled = jax.tree.map(lambda x: np.asarray(x) * 1e20, gradient(implementation, angles))
    assert_gradient([scaled], slopes, 2e-5)


@functools.partial(jax.jit, static_argnums=0)
def layered_gradient(implementation, weights, x):
    layers, qubits, _ = weights.shape
    calls = layered_calls(0, qubits, len(x), layers)

    def loss(weights):
        angles = [x, *(each for layer in weights for each in (layer, None))]
        circuit = circuit_of(qubits, with_angles(calls, angles), implementation=implementation)
        return jnp.sum(qdp_jax.expectation(circuit, [f"Z{k}" for k in range(qubits)]) ** 2)

    return jax.grad(loss)(weights)


@sizes(native=[8], xla=[4], interpret=[8], pallas=[12, 14])
@pytest.mark.parametrize(("layers", "bound"), [(10, 2e-5), (100, 1e-4)])
@pytest.mark.usefixtures("x64")
def test_deep_gradients_keep_their_accuracy(qubits, implementation, layers, bound):
    """Against complex128, which the tests above compare with the oracle."""
    if implementation == "interpret" and layers == 10:
        pytest.skip("one depth is enough where no matrix unit rounds")
    calls = layered_calls(0, qubits, 2, layers)
    x, weights = calls[0][2], np.stack(angles_of(calls)[1::2])
    expected = layered_gradient(None, weights.astype(float), x.astype(float))
    assert_relatively_close(layered_gradient(implementation, weights, x), expected, bound)


@each_engine
def test_weights_that_differ_by_row(implementation):
    def gradients(model):
        def loss(weights):
            return jnp.sum(model(weights, ROWS) ** 2)

        return jax.jit(jax.vmap(jax.grad(loss)))(jnp.stack([WEIGHTS, 2 * WEIGHTS]))

    actual = gradients(functools.partial(small_model, implementation=implementation))
    np.testing.assert_allclose(actual, gradients(closed_form), atol=1e-5)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def gradient_of_sum(implementation, invalid, total, weights, x):
    def loss(weights, x):
        return total(small_model(weights, x, implementation=implementation, invalid=invalid))

    return jax.grad(loss, (0, 1))(weights, x)


@each_engine
def test_an_invalid_row_adds_nothing_to_a_gradient(implementation):
    x = np.insert(ROWS, 1, [0.5, np.nan], 0)
    actual = gradient_of_sum(implementation, "nan", jnp.nansum, WEIGHTS, x)
    expected = jax.grad(lambda *point: closed_form(*point).sum(), (0, 1))(WEIGHTS, ROWS)
    np.testing.assert_allclose(actual[0], expected[0], atol=1e-5)
    np.testing.assert_allclose(actual[1], np.insert(expected[1], 1, 0, 0), atol=1e-5)


@each_engine
@pytest.mark.parametrize(("invalid", "expected"), [("nan", np.nan), ("zero", 0)])
def test_the_gradient_with_an_invalid_weight(invalid, expected, implementation):
    weights, x = np.float32([0.3, np.nan, 0.5]), np.insert(ROWS, 1, 0.5, 0)
    for actual in gradient_of_sum(implementation, invalid, jnp.nansum, weights, x):
        np.testing.assert_array_equal(actual, np.full(actual.shape, expected))


@each_engine
def test_nor_does_a_row_that_the_encoder_found_invalid(implementation):
    def loss(angle, x):
        circuit = Circuit(1, initial=qdp_jax.amplitude(x), implementation=implementation)
        return jnp.nansum(qdp_jax.expectation(circuit.ry(angle), "Z0"))

    gradient = jax.jit(jax.grad(loss))(0.4, np.float32([[1, 0], [0, 0]]))
    np.testing.assert_allclose(gradient, -np.sin(0.4), atol=1e-6)


@functools.cache
def products_case(qubits, letters):
    rows, order = (19 if qubits < 8 else 2), ["little", "big"][qubits % 2]
    states = random_states(qubits, rows, qubits)
    products = random_products(0, qubits, 70, "IZ") + random_products(1, qubits, 9, letters)
    return states, order, products, oracle.expectations(states, products, order)


@sizes(
    native=[1, 2, 5, 13], xla=[1, 5], interpret=[2, 7, 13], pallas=[1, 4, *range(6, 10), 11, 12, 15]
)
@pytest.mark.parametrize("letters", ["IZ", "IXYZ"])
def test_expectations_of_random_products(qubits, implementation, letters):
    states, order, products, expected = products_case(qubits, letters)
    source = Circuit(qubits, initial=states, order=order, implementation=implementation)
    np.testing.assert_allclose(qdp_jax.expectation(source, products), expected, atol=1e-6)


@sizes(native=[5], xla=[5], interpret=[5], pallas=[5])
def test_hundreds_of_products_and_their_cotangents(qubits, implementation):
    states, products = random_states(0, 2, qubits), random_products(0, qubits, 340)
    weights = np.random.default_rng(0).normal(size=(2, 340)).astype(np.float32)

    @jax.jit
    def both_ways(states):
        def values(states):
            source = Circuit(qubits, initial=states, implementation=implementation)
            return qdp_jax.expectation(source, products)

        result, pull_back = jax.vjp(values, states)
        return result, pull_back(weights)[0]

    actual, cotangents = both_ways(states)
    images = np.stack([oracle.images(states, text) for text in products], 1)
    np.testing.assert_allclose(actual, oracle.expectations(states, products), atol=1e-6)
    assert_relatively_close(cotangents, 2 * np.einsum("rp,rpk->rk", weights, images).conj())
