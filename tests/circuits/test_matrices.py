"""`Circuit.unitary` on every engine, against the gate-by-gate oracle."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax import Circuit
from qdp_jax._circuits.engines.matrix_blocks import blocks_of
from qdp_jax._circuits.schedule import Phases
from tests.circuits import oracle
from tests.circuits.common import (
    angles_of,
    assert_gradient,
    assert_states_close,
    circuit_of,
    random_states,
    random_unitaries,
    slopes_of,
    with_angles,
    with_matrices,
)
from tests.circuits.engines import each_engine, sizes


@functools.cache
def case(qubits, dtype):
    rows, order = (19 if qubits < 7 else 2), ["little", "big"][qubits % 2]
    calls = with_matrices(qubits, qubits, rows, 8, dtype)
    initial = random_states(0, rows, qubits, dtype)
    cotangent = random_states(1, rows, qubits, dtype)
    point = angles_of(calls), initial

    def loss(angles, initial):
        states = oracle.states(qubits, with_angles(calls, angles), rows, initial, order)
        return (states * cotangent).real.sum()

    def ours(implementation, angles, initial):
        options = {"initial": initial, "order": order, "implementation": implementation}
        states = circuit_of(qubits, with_angles(calls, angles), **options).state()
        return (states * cotangent).real.sum(), states

    expected = oracle.states(qubits, calls, rows, initial, order)
    return jax.grad(ours, (1, 2), has_aux=True), point, expected, slopes_of(loss, point)


def check_case(qubits, implementation, dtype, bound):
    function, point, expected, slopes = case(qubits, dtype)
    # The native engine compiles nothing outside `jit`.
    function = function if implementation == "native" else jax.jit(function, static_argnums=0)
    gradient, states = function(implementation, *point)
    assert states.dtype == dtype
    assert_states_close(states, expected, bound)
    assert_gradient(gradient, slopes, 2 * bound)


@sizes(native=[1, 2, 3, 6, 9, 12, 16], xla=[2, 6], interpret=[3], pallas=[2, 7, 12, 16])
def test_states_and_gradients(qubits, implementation):
    check_case(qubits, implementation, np.complex64, 1e-5)


@sizes(native=[2, 5, 13], pallas=[3, 13])
@pytest.mark.usefixtures("x64")
def test_the_same_in_complex128(qubits, implementation):
    check_case(qubits, implementation, np.complex128, 1e-10)


@sizes(native=[5, 11], xla=[5], interpret=[13], pallas=[5, 13])
def test_a_brick_pattern_from_zero_and_its_adjoint(qubits, implementation):
    """Its matrices share blocks. Among them are the identity and others with equal eigenvalues."""
    pairs = [(q, q + 1) for first in (0, 1, 0) for q in range(first, qubits - 1, 2)]
    matrices = random_unitaries(np.random.default_rng(0), len(pairs), 4).astype(np.complex64)
    matrices[1:4] = np.eye(4), oracle.FIXED["swap"], oracle.product("XZ")
    x = np.float32([[0.3], [1.1]])
    weights = np.random.default_rng(1).normal(size=(2, 1 << qubits)).astype("f")

    def calls_of(matrices):
        return [("unitary", (pair, ()), m) for pair, m in zip(pairs, matrices, strict=True)]

    def loss(matrices):
        undone = [(n, p, m.conj().T) for n, p, m in calls_of(matrices)[::-1]]
        states = oracle.states(qubits, [*calls_of(matrices), ("ry", [(1,)], x), *undone], 2)
        return (abs(states) ** 2 * weights).sum()

    def ours(matrices):
        bricks = circuit_of(qubits, calls_of(matrices), implementation=implementation)
        circuit = bricks.ry(x[:, 0], 1).then(bricks.adjoint())
        return (qdp_jax.probabilities(circuit) * weights).sum()

    value, gradient = jax.value_and_grad(ours)(matrices)
    np.testing.assert_allclose(value, loss(matrices), atol=2e-5)
    assert_gradient([gradient], slopes_of(loss, [matrices]), 2e-5)


@pytest.mark.parametrize("seed", range(30))
def test_fused_sets_give_what_their_gates_do(seed):
    """CNOTs between the gates make their bits overlap in every way."""
    rng, calls = np.random.default_rng(seed), []
    for _ in range(70):
        wires = rng.permutation(6).tolist()
        size, controls = rng.integers(1, 4), wires[4:] if rng.random() < 0.03 else []
        calls.append(("unitary", (wires[:size], controls), random_unitaries(rng, 1 << size)))
        calls += [("cx", [tuple(wires[:2])], None)] * (rng.random() < seed / 60)
    evolve, (_, shared) = circuit_of(6, calls)._contents().evolution(tuple(range(6)), Phases.ALL)
    state, entries = np.eye(64, dtype=complex)[0], np.concatenate([[0.0], shared])
    for places, (columns, _) in blocks_of(evolve.recipe.schedule(False).direct_gates, 6, 4):
        lines, groups = (
            np.bitwise_xor.reduce([(np.arange(count) >> k & 1) * x for k, x in enumerate(images)])
            for count, images in [(16, places.line_images), (places.groups, places.group_images)]
        )
        index = places.offset ^ lines[:, None] ^ groups
        for factor in columns:
            matrix = np.where(factor < 0, 0, entries[factor] + 1j * entries[factor + 1])
            state[index] = matrix @ state[index]
    assert_states_close(state, oracle.states(6, calls, 1))


@each_engine
@pytest.mark.parametrize("invalid", ["nan", "zero"])
def test_a_row_whose_matrix_is_invalid_is_left_out(invalid, implementation):
    flips = np.complex64([[[0, 1], [1, 0]], [[0, np.nan], [1, 0]], [[0, 2], [1, 0]]])

    def loss(angle, flips):
        circuit = Circuit(1, invalid=invalid, implementation=implementation).ry(angle)
        values = qdp_jax.expectation(circuit.unitary(flips, 0), "Z0")
        return jnp.nansum(values), values

    (gradient, of_flips), values = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(0.4, flips)
    fill = np.nan if invalid == "nan" else 0
    np.testing.assert_allclose(values, [-np.cos(0.4), fill, fill], atol=1e-6)
    np.testing.assert_allclose(gradient, np.sin(0.4), atol=1e-6)
    np.testing.assert_array_equal(of_flips[1:], np.zeros((2, 2, 2)))


def test_higher_derivatives_and_vmap():
    def ours(matrix):
        return qdp_jax.expectation(Circuit(2).ry(0.7).unitary(matrix, 1, controls=0), "X1")

    def plain(matrix):
        pair = jnp.array([np.cos(0.35), np.sin(0.35)], np.complex64)
        both = pair[0] * pair, pair[1] * (matrix @ pair)
        return sum(2 * (x[0].conj() * x[1]).real for x in both)

    def of_parts(function):
        return lambda parts: function(jax.lax.complex(*parts))

    matrices = random_unitaries(np.random.default_rng(0), 3, 2)
    parts = np.stack([matrices.real, matrices.imag], 1).astype("f")
    actual, expected = (jax.jit(jax.vmap(jax.hessian(of_parts(f))))(parts) for f in (ours, plain))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_temporaries_do_not_grow_with_the_number_of_gates():
    def temporaries(count):
        def loss(matrices, x):
            circuit = Circuit(12).ry(x)
            for k, matrix in enumerate(jnp.unstack(matrices)):
                circuit = circuit.unitary(matrix, (k % 11, k % 11 + 1)).rz(0.1)
            return qdp_jax.expectation(circuit, "Z0").sum()

        arguments = np.zeros((count, 4, 4), np.complex64), np.zeros((32, 12), "f")
        compiled = jax.jit(jax.grad(loss)).lower(*arguments).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(30) < 1.3 * temporaries(3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, 1], [0, 1]], 0), "not unitary"),
        ((np.float32([np.eye(2), 1.01 * np.eye(2)]), 0), "not unitary"),
        ((np.eye(4), 0), r"must be \(..., 2, 2\), got shape \(4, 4\)"),
        ((np.ones(2), 0), "must be"),
        ((np.eye(64), range(6)), "1 to 5 wires"),
        ((np.eye(1), []), "1 to 5 wires"),
        ((np.eye(4), (1, 1)), "distinct wires"),
    ],
)
def test_bad_matrices(arguments, message):
    with pytest.raises(ValueError, match=message):
        Circuit(6).unitary(*arguments)


def test_other_ways_to_a_bad_matrix():
    with pytest.raises(ValueError, match="distinct wires"):
        Circuit(2).unitary(np.eye(2), 0, controls=[0])
    doubled = jax.tree.map(lambda x: 2 * x, Circuit(1).unitary(np.eye(2), 0))
    with pytest.raises(ValueError, match="not unitary"):
        doubled.state()

    def value(matrix):
        return qdp_jax.expectation(Circuit(1).unitary(matrix, 0), "Z0")

    with pytest.raises(ValueError, match="not unitary"):
        jax.grad(value)(2 * jnp.eye(2))
    assert all(np.isnan(x).all() for x in jax.jit(jax.value_and_grad(value))(2 * jnp.eye(2)))


def test_a_circuit_keeps_its_own_copy_and_can_be_stored():
    matrix = oracle.FIXED["cx"].astype(complex)
    circuit = Circuit(3).x(1).x(2).unitary(matrix, (0, 1), controls=2)
    matrix[:] = 0
    assert_states_close(pickle.loads(pickle.dumps(circuit)).state(), np.eye(8)[7])
