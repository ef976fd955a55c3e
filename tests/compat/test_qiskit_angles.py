"""Parameter expressions against `assign_parameters`, and the precision of angles."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qdp_jax
from qdp_jax.compat.qiskit import from_circuit, pauli_feature_map
from tests import oracle
from tests.compat.qiskit_peer import QUIET, Parameter, library, qiskit, states, values

pytestmark = QUIET
SYMBOLS = [Parameter(name) for name in ("w", "x", "b", "E")]
UNARY = [
    *map(operator.methodcaller, ("sin", "cos", "arctan", "abs", "conjugate")),
    operator.neg,
    lambda a: a.sin().exp(),
    lambda a: (a.cos() / 2).tan(),
    lambda a: (a * a + 1).log(),
    lambda a: (a.sin() / 2).arcsin(),
    lambda a: (a.cos() / 2).arccos(),
    lambda a: (a.sin() + 2).sign(),
    lambda a: a**2,
    lambda a: a**0,
    lambda a: 2 ** a.sin(),
    lambda a: 3 / (a.cos() + 2),
    lambda a: a.bind({SYMBOLS[0]: 0}, allow_unknown_parameters=True),
    lambda a: a.subs({SYMBOLS[1]: -SYMBOLS[2]}, allow_unknown_parameters=True),
]
BINARY = [
    operator.add,
    operator.sub,
    operator.mul,
    lambda a, b: a / (b * b + 1),
    lambda a, b: (a.sin() + 2) ** b.cos(),
    lambda a, b: a - a + b,
    lambda a, b: a + b - a,
    lambda a, b: 0 * a + b,
]


def compounds(parts):
    number = st.sampled_from([0, 0.0, 1, -1, 2, 0.3, -1.7])
    arithmetic = st.sampled_from([operator.add, operator.sub, operator.mul])
    return st.one_of(
        st.builds(operator.call, st.sampled_from(UNARY), parts),
        st.builds(operator.call, st.sampled_from(BINARY), parts, parts),
        st.builds(operator.call, arithmetic, parts, number),
        st.builds(operator.call, arithmetic, number, parts),
    )


def rotations(angles):
    """RY by each angle, on a qubit of its own."""
    circuit = qiskit.QuantumCircuit(len(angles))
    for qubit, angle in enumerate(angles):
        circuit.ry(angle, qubit)
    return circuit


@settings(max_examples=150)
@given(st.recursive(st.sampled_from(SYMBOLS), compounds, max_leaves=6))
def test_random_expressions(angle):
    # Every symbol is used, so that each example has rows of one shape.
    circuit = rotations([angle, sum(SYMBOLS)])
    x = 4 * values(3, len(SYMBOLS)) - 2
    with jax.enable_x64(True):
        assert oracle.error(from_circuit(circuit)(x).state(), states(circuit, x)) < 1e-10


def test_cancelled_parameters_are_not_read():
    # Qiskit picks among an expression's parameters at random, so there are many to miss.
    w, b, x = Parameter("w"), Parameter("b"), qiskit.circuit.ParameterVector("x", 12)
    cancelled = [(w * sum(x) + b).bind({w: 0}), 0 * sum(x) + b, sum(k - k for k in x) + b]
    circuit = rotations([*cancelled, *(np.eye(12) @ np.array(x.params))[:3]])
    row = [0.3, *range(2, 14)]
    found = qdp_jax.expectation(from_circuit(circuit)(row), [f"Z{k}" for k in range(6)])
    np.testing.assert_allclose(found, np.cos([0.3, 0.3, 0.3, 2, 3, 4]), atol=1e-6)


def test_an_angle_that_sums_many_parameters():
    function = from_circuit(rotations([sum(qiskit.circuit.ParameterVector("x", 600))]))
    x = values(600).astype(np.float32)
    value, slopes = jax.jit(jax.value_and_grad(lambda x: qdp_jax.expectation(function(x), "Z0")))(x)
    total = x.sum(dtype=float)
    np.testing.assert_allclose(
        [value, *slopes], [np.cos(total)] + [-np.sin(total)] * 600, atol=1e-6
    )


def test_a_complex_angle_has_no_state():
    function = from_circuit(rotations([(1j * SYMBOLS[0]).exp()]))
    found = qdp_jax.expectation(function([[0.5], [np.pi]]), "Z0")
    np.testing.assert_allclose(found, [np.nan, np.cos(1)], atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "largest"), [("float64", 5000), ("int64", 5000), ("uint8", 255), ("float32", 255)]
)
def test_products_of_large_features_keep_their_phase(dtype, largest):
    circuit, x = library.zz_feature_map(2), (largest * values(4, 2)).astype(dtype)
    circuit.rx(1e6 + 0.1, 0)
    function, expected = from_circuit(circuit), states(circuit, x)
    found = function(x).state()
    assert found.dtype == np.complex64
    assert oracle.error(found, expected) < 1e-6
    if dtype != "float64":
        assert oracle.error(function(jnp.asarray(x)).state(), expected) < 1e-6
        assert oracle.error(qdp_jax.encode(x, encoding=function), expected) < 1e-6


def test_large_features_keep_their_phase_under_transformations():
    options = {"paulis": ["Y", "XZ"], "reps": 1}
    circuit, x = library.pauli_feature_map(2, **options), jnp.asarray(255 * values(4, 2))

    def loss(encoder, row):
        state = encoder(row)
        return state[1].real, state

    exact = np.asarray(x, float)
    changes = [states(circuit, exact + d) - states(circuit, exact - d) for d in 1e-6 * np.eye(2)]
    slopes = np.stack(changes, axis=-1)[:, 1].real / 2e-6
    function = from_circuit(circuit)
    for encoder in lambda x: function(x).state(), functools.partial(pauli_feature_map, **options):
        step = jax.jit(jax.grad(functools.partial(loss, encoder), has_aux=True))
        gradient, found = jax.vmap(step)(x)
        assert oracle.error(found, states(circuit, x)) < 1e-6
        np.testing.assert_allclose(gradient, slopes, atol=1e-5 * np.abs(slopes).max())
