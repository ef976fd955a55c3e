"""Shots and Pauli noise, against density matrices that are built gate by gate."""

import functools
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import qdp_jax
from qdp_jax import Circuit
from tests.circuits import oracle
from tests.circuits.common import (
    ROWS,
    WEIGHTS,
    angles_of,
    circuit_of,
    closed_form,
    random_calls,
    random_products,
    random_states,
    slopes_of,
    with_angles,
    with_matrices,
)

KEY = jax.random.key(0)


def matrix_of(qubits, call):
    return oracle.states(qubits, [call], 1 << qubits, np.eye(1 << qubits)).T


def pauli_of(qubits, text):
    return oracle.images(np.eye(1 << qubits), text).T


@functools.cache
def errors_on(qubits, wires):
    products = itertools.product("IXYZ", repeat=len(wires))
    texts = [" ".join(f"{p}{w}" for p, w in zip(each, wires, strict=True)) for each in products]
    return np.array([pauli_of(qubits, text) for text in texts[1:]])


def density_matrix(qubits, calls, one_qubit, two_qubit, start):
    rho = np.outer(start, start.conj())
    for name, places, angles in calls:
        if name == "unitary":
            gates = [((*places[0], *places[1]), (name, places, angles))]
        else:
            each = [None] * len(places) if angles is None else angles[:, None]
            gates = [(p, (name, [p], x)) for p, x in zip(places, each, strict=True)]
        for wires, call in gates:
            gate = matrix_of(qubits, call)
            rho, rate = gate @ rho @ gate.conj().T, one_qubit if len(wires) == 1 else two_qubit
            if wires:
                errors = errors_on(qubits, tuple(wires))
                rho = (1 - rate) * rho + rate * (errors @ rho @ errors).mean(0)
    return rho


def without_rows(calls):
    ranks = {"rot": 2, "unitary": 2}
    return [(n, p, x if x is None or x.ndim == ranks.get(n, 1) else x[0]) for n, p, x in calls]


def assert_within_errors(runs, expected):
    """The mean of independent runs is within four of its standard errors."""
    runs = np.asarray(runs, float)
    errors = runs.std(0, ddof=1) / np.sqrt(len(runs))
    assert (abs(runs.mean(0) - expected) <= 4 * errors + 1e-5).all()


@pytest.mark.parametrize(
    ("seed", "implementation"),
    [(0, None), (1, None), (2, "xla"), pytest.param(3, "pallas", marks=pytest.mark.gpu)],
)
def test_means_and_gradients_of_random_circuits(seed, implementation):
    calls = random_calls(seed, 4, 1, 9) if seed % 2 else with_matrices(seed, 4, 1, 3, most_wires=2)
    calls, products = without_rows(calls), ["Z0", "X1", *random_products(seed, 4, 3)]
    (start,) = random_states(seed, 1, 4)

    def exact(angles):
        rho = density_matrix(4, with_angles(calls, angles), 0.02, 0.05, start)
        return np.array([np.trace(rho @ pauli_of(4, text)).real for text in products])

    def ours(angles, key):
        options = {"initial": start, "implementation": implementation}
        circuit = circuit_of(4, with_angles(calls, angles), **options)
        circuit = circuit.with_noise(one_qubit=0.02, two_qubit=0.05)
        values = qdp_jax.expectation(circuit, products, key=key, trajectories=250)
        return values.sum(), values

    angles, keys = angles_of(calls), jax.random.split(KEY, 64)
    gradients, values = jax.jit(jax.vmap(jax.grad(ours, has_aux=True), (None, 0)))(angles, keys)
    assert_within_errors(values, exact(angles))
    ((direction, slope),) = slopes_of(lambda angles: exact(angles).sum(), [angles])
    flat = np.concatenate([x.reshape(64, -1) for x in jax.tree.leaves(gradients)], 1)
    assert_within_errors((flat @ direction).real, slope)


def test_certain_errors_pass_every_gate_exactly():
    calls = without_rows(random_calls(0, 4, 1) + with_matrices(0, 4, 1, 2))
    circuit, noisy_calls = Circuit(4), []
    for call, text in zip(calls, random_products(0, 4, len(calls)), strict=True):
        circuit = circuit.then(circuit_of(4, [call])).pauli_channel({text: 1})
        letters = [(word[0].lower(), [(int(word[1]),)], None) for word in text.split()]
        noisy_calls += [call, *(each for each in letters if each[0] != "i")]
    products = random_products(1, 4, 20)
    actual = qdp_jax.expectation(circuit, products, key=KEY, trajectories=2)
    expected = oracle.expectations(oracle.states(4, noisy_calls, 1), products)[0]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_every_readout_of_a_channel_and_of_a_readout_error():
    rows = np.zeros(64, "f")
    circuit = Circuit(40).rz(rows, 0).pauli_channel({"X0": 0.1, "Y0 X1": 0.2, "Z1": 0.3})
    circuit = circuit.with_noise(readout=0.05)
    flips = np.array([[0.95, 0.05], [0.05, 0.95]])
    expected = np.kron(flips, np.kron(flips, flips)) @ [0.7, 0.1, 0, 0.2, 0, 0, 0, 0]
    signs = (-1.0) ** np.bitwise_count(np.arange(8)[:, None] & [1, 7])
    wires = [0, 1, 39]
    for options in {"trajectories": 300}, {"shots": 301, "trajectories": 40}:
        assert_within_errors(qdp_jax.probabilities(circuit, wires, key=KEY, **options), expected)
        values = qdp_jax.expectation(circuit, ["Z0", "Z0 Z1 Z39", "X5"], key=KEY, **options)
        assert_within_errors(values, [*expected @ signs, 0])
    drawn = qdp_jax.sample(KEY, circuit, 301, wires)
    assert drawn.shape == (64, 301)
    assert_within_errors([np.bincount(row, minlength=8) / 301 for row in drawn], expected)


@pytest.mark.parametrize("wires", [2, 9, 17])
def test_depolarising_noise_on_a_wide_gate(wires):
    text = " ".join(f"Z{wire}" for wire in range(wires))
    circuit = Circuit(wires).pauli_rotation(np.zeros(20, "f"), text).with_noise(two_qubit=0.6)
    values = qdp_jax.expectation(circuit, ["Z0", f"Z{wires - 1}"], key=KEY, trajectories=20)
    assert_within_errors(values, 1 - 0.6 / (1 - 4.0**-wires))


def test_noise_twice_is_both():
    circuit = Circuit(1).rz(np.zeros(64, "f"), 0)
    for _ in range(2):
        circuit = circuit.with_noise(one_qubit=0.3, readout=0.1)
    assert_within_errors(qdp_jax.expectation(circuit, "Z0", key=KEY, trajectories=500), 0.48**2)


@pytest.mark.parametrize("name", ["trajectories", "shots"])
@pytest.mark.parametrize("count", [10, 1000])
def test_errors_shrink_as_one_over_the_root(name, count):
    circuit = Circuit(1).rz(np.zeros(800, "f"), 0).pauli_channel({"X0": 0.2})
    values = qdp_jax.expectation(circuit, "Z0", key=KEY, **{name: count})
    np.testing.assert_allclose(np.std(values), 0.8 / np.sqrt(count), rtol=0.1)


def test_shots_have_the_right_distribution_and_are_shared():
    states = np.repeat(random_states(0, 1, 2), 2000, 0)
    products = ["X0", "Y1", "X0 Y1", "Z0"]
    exact = oracle.expectations(states[:1], products)[0]
    values = np.asarray(qdp_jax.expectation(states, products, key=KEY, shots=1))
    np.testing.assert_array_equal(values[:, 0] * values[:, 1], values[:, 2])
    assert abs(np.corrcoef(values[:, 0], values[:, 3])[0, 1]) < 0.1
    values = qdp_jax.expectation(states, products, key=KEY, shots=50)
    assert_within_errors(values, exact)
    np.testing.assert_allclose(np.var(values, 0), (1 - exact**2) / 50, rtol=0.13)
    shares = qdp_jax.probabilities(states, key=KEY, shots=50)
    assert_within_errors(shares, abs(states[0]) ** 2)
    np.testing.assert_allclose(shares * 50, np.round(shares * 50), atol=1e-4)


def model(weights, x, noise=0.0, **options):
    circuit = Circuit(2).ry(x).ry(weights[:2]).cx((0, 1)).rx(weights[2], 1)
    return qdp_jax.expectation(circuit.with_noise(one_qubit=noise), "Z1", key=KEY, **options)


def test_the_gradient_with_shots_is_that_of_the_exact_value():
    def gradient(function, **options):
        return jax.jit(jax.grad(lambda w: function(w, ROWS, **options).sum()))(WEIGHTS)

    np.testing.assert_allclose(gradient(model, shots=3), gradient(closed_form), atol=1e-5)
    with_shots = gradient(model, noise=0.1, shots=6)
    np.testing.assert_allclose(with_shots, gradient(model, noise=0.1, trajectories=6), atol=1e-6)


def test_neither_a_memory_limit_nor_a_mesh_changes_the_result():
    def step(x, **options):
        def loss(weights):
            return jnp.sum(model(weights, x, 0.1, shots=30, trajectories=13, **options) ** 2)

        return jax.tree.leaves(jax.value_and_grad(loss)(WEIGHTS))

    x = np.tile(ROWS, (2, 1))
    expected, results = step(x), [jax.jit(functools.partial(step, memory_limit=3000))(x)]
    mesh = jax.make_mesh((2,), "r", (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        results.append(jax.jit(step)(jax.device_put(x, NamedSharding(mesh, P("r")))))
    for actual in results:
        np.testing.assert_allclose(np.hstack(actual), np.hstack(expected), atol=1e-5)
    circuit = Circuit(2).ry(x).with_noise(one_qubit=0.2)
    draw = functools.partial(qdp_jax.sample, KEY, circuit, 30, trajectories=13)
    np.testing.assert_array_equal(draw(memory_limit=3000), draw())


def test_more_trajectories_need_no_more_memory():
    def loss(x):
        circuit = Circuit(12).ry(x).with_noise(one_qubit=0.1)
        options = {"key": KEY, "trajectories": 10_000, "memory_limit": 4 << 20}
        return jnp.sum(qdp_jax.probabilities(circuit, **options) ** 2)

    compiled = jax.jit(jax.grad(loss)).lower(np.zeros((3, 12), "f")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 << 20


def test_an_invalid_row_stays_invalid_and_out_of_the_gradient():
    x = np.insert(ROWS, 1, np.nan, 0)

    def loss(weights):
        values = model(weights, x, 0.1, shots=4)
        return jnp.nansum(values), values

    gradient, values = jax.jit(jax.grad(loss, has_aux=True))(WEIGHTS)
    assert np.isnan(values).tolist() == [False, True, False, False]
    assert np.isfinite(gradient).all()


def test_an_empty_batch():
    circuit = Circuit(2).ry(np.zeros((0, 2))).with_noise(one_qubit=0.1)
    assert qdp_jax.sample(KEY, circuit, 5).shape == (0, 5)
    assert qdp_jax.probabilities(circuit, key=KEY, shots=5).shape == (0, 4)


NOISY = Circuit(1).h().with_noise(one_qubit=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Circuit(1).pauli_channel({"X0": 1.5}), "from 0 to 1, got 1.5"),
        (lambda: Circuit(1).pauli_channel({"X0": np.nan}), "from 0 to 1, got nan"),
        (lambda: Circuit(1).pauli_channel({"X0": 0.6, "Z0": 0.6}), "at most 1, got 1.2"),
        (lambda: Circuit(1).pauli_channel({"X1": 0.1}), "Wires run from 0 to 0"),
        (lambda: Circuit(1).pauli_channel("X0"), "takes a dict"),
        (lambda: Circuit(1).with_noise(readout=-0.1), "`readout` must be a number"),
        (lambda: jax.jit(lambda p: Circuit(1).with_noise(two_qubit=p))(0.1), "static_argnames"),
        (lambda: qdp_jax.expectation(NOISY, "Z0", trajectories=5), "needs a `key`"),
        (lambda: qdp_jax.probabilities(NOISY, key=KEY), "needs `trajectories` or `shots`"),
        (lambda: qdp_jax.bloch_vectors(Circuit(1), shots=5), "`shots` need a `key`"),
        (lambda: qdp_jax.probabilities(Circuit(1), key=KEY, shots=0), "at least 1"),
        (lambda: pickle.loads(pickle.dumps(NOISY)).state(), "no one state"),
        (NOISY.adjoint, "No circuit undoes noise"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
