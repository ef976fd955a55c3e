"""Bad arguments, and circuits as encodings."""

import pickle
import pickletools

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import qdp_jax
from qdp_jax import Circuit
from tests.circuits import oracle
from tests.circuits.common import assert_states_close

THREE = Circuit(3)
STARTED = Circuit(3, initial=np.eye(8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Circuit(0), "1 to 4,096 qubits, got 0"),
        (lambda: Circuit(31, initial=[1, 0]), "at most 30 on one device; got 31"),
        (lambda: Circuit(2, order="up"), "`order` must be"),
        (lambda: Circuit(2, dtype="float32"), "`dtype` must be"),
        (lambda: Circuit(2, dtype="complex128"), "64-bit mode"),
        (lambda: Circuit(2, initial=np.ones(8)), "last axis of 4"),
        (lambda: THREE.h(3), "from 0 to 2, but h got 3"),
        (lambda: THREE.x([0, -1]), "x got -1"),
        (lambda: THREE.cx((1, 1)), "distinct wires"),
        (lambda: THREE.cx([(0, 1, 2)]), "a pair of wires"),
        (lambda: THREE.cz(0), "a pair of wires"),
        (lambda: THREE.ccx((0, 1)), "three wires"),
        (lambda: THREE.rx(np.zeros((5, 2))), r"must be \(..., 3\) or a scalar; got shape \(5, 2\)"),
        (lambda: THREE.rot(np.zeros((3, 2))), r"must be \(..., 3, 3\)"),
        (lambda: THREE.rzz(np.zeros(2), [(0, 1)]), r"must be \(..., 1\)"),
        (lambda: THREE.rx(np.zeros(4), 0).ry(np.zeros(5), 1), r"has \(4,\) so far"),
        (lambda: THREE.pauli_rotation(0.1, "X0X1"), "got 'X0X1'"),
        (lambda: THREE.then(Circuit(2)), "of 3 qubits, got 2"),
        (lambda: THREE.then(STARTED), "cannot follow"),
        (lambda: STARTED.adjoint(), "no adjoint"),
        (lambda: qdp_jax.expectation(THREE, "Z3"), "from 0 to 2, got 3"),
        (lambda: qdp_jax.expectation(THREE, "Z0 X0"), "each wire once"),
        (lambda: qdp_jax.expectation(THREE, "z0"), "got 'z0'"),
        (lambda: qdp_jax.expectation(THREE, {"Z0": 1j}), "must be a real number"),
        (lambda: qdp_jax.expectation(THREE, {"Z0": "1"}), "must be a real number"),
        (lambda: qdp_jax.expectation(THREE, {"Z0": np.nan}), "and finite, got nan"),
        (lambda: qdp_jax.expectation(THREE, {"Z0": 10**400}), "and finite"),
        (lambda: qdp_jax.expectation(THREE, {"Z0": [[1], []]}), "must be a real number"),
        (
            lambda: qdp_jax.expectation(THREE, {"Z0": np.timedelta64(3, "s")}),
            "must be a real number",
        ),
        (lambda: qdp_jax.expectation(THREE, {"Z0": jax.random.key(0)}), "must be a real number"),
        (lambda: qdp_jax.expectation(THREE, {0: 1}), "is a string"),
        (lambda: qdp_jax.expectation(THREE, [["Z0"]]), "An observable is"),
        (lambda: qdp_jax.expectation(np.ones((2, 3)), "Z0"), "last axis of 2, 4, 8"),
        (lambda: qdp_jax.probabilities(THREE, [0, 0]), "distinct wires"),
        (lambda: qdp_jax.sample(jax.random.key(0), THREE, -1), "at least 0"),
    ],
)
def test_bad_values_are_refused_at_the_call(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: THREE.rx(1j), "real angles"),
        (lambda: THREE.rx("a"), "must be numbers"),
        (lambda: THREE.h(0.5), "must be an integer"),
        (lambda: THREE.then(None), "takes a Circuit"),
        (lambda: jax.jit(THREE.h)(0), "must be known when"),
    ],
)
def test_bad_types_are_refused_at_the_call(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@hypothesis.settings(max_examples=300)
@hypothesis.given(st.text("IXYZx0123 ²٣-*\t\n", max_size=8))
def test_any_text_is_a_product_or_a_clear_error(text):
    try:
        THREE.pauli_rotation(0.5, text)
    except ValueError as error:
        assert repr(text) in str(error)  # noqa: PT017
    else:
        assert all(word == "I" or int(word[1:]) < 3 for word in text.split())


def test_a_circuit_keeps_what_it_was_given():
    angles, initial = np.float32([np.pi]), np.complex64([1, 0])
    first = Circuit(1, initial=initial).rx(angles)
    first.h()
    angles[:], initial[:] = 0, 0
    np.testing.assert_allclose(first.state(), [0, -1j], atol=1e-6)


def test_a_pickle_holds_public_names_only():
    circuit = Circuit(2, order="big").ry(np.float32([[0.3, 0.4]])).cx((0, 1)).adjoint()
    data = pickle.dumps(circuit)
    assert not [text for _, text, _ in pickletools.genops(data) if "qdp_jax." in str(text)]
    np.testing.assert_array_equal(pickle.loads(data).state(), circuit.state())


def feature_map(x):
    return Circuit(2).ry(x).rzz(x[:, 0] * x[:, 1], (0, 1)).h(0)


ROWS = np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32)
CALLS = [("ry", [(0,), (1,)], ROWS), ("rzz", [(0, 1)], ROWS.prod(1)[:, None]), ("h", [(0,)], None)]
STATES = oracle.states(2, CALLS, 5)


def test_a_function_that_returns_a_circuit_is_an_encoding():
    assert_states_close(qdp_jax.encode(ROWS, encoding=feature_map), STATES)
    batches = qdp_jax.Loader(ROWS, encoding=feature_map, batch_size=3)
    assert_states_close(np.concatenate([*batches]), STATES)
    matrix = qdp_jax.fidelity_kernel(ROWS, ROWS[:2], encoding=feature_map)
    np.testing.assert_allclose(matrix, abs(STATES @ STATES[:2].conj().T) ** 2, atol=1e-5)
    with pytest.raises(qdp_jax.InvalidRowError, match="ow 1"):
        qdp_jax.encode([[0, 1], [np.nan, 1]], encoding=feature_map)


def test_and_for_pytorch():
    torch = pytest.importorskip("torch")
    from qdp_jax.torch import Encoder

    x = torch.tensor(ROWS, requires_grad=True)
    states = Encoder(feature_map)(x)
    assert_states_close(states.detach().numpy(), STATES)
    (states[:, 2:].abs() ** 2).sum().backward()
    np.testing.assert_allclose(x.grad, np.sin(ROWS) / 2 * [[0, 1]], atol=1e-5)


def test_a_set_is_refused_where_order_matters():
    circuit = qdp_jax.Circuit(2)
    for call in [
        lambda: circuit.cx({1, 0}),
        lambda: qdp_jax.probabilities(circuit, {1, 0}),
        lambda: qdp_jax.expectation(circuit, {"Z0", "X0"}),
    ]:
        with pytest.raises(TypeError, match="a set has none"):
            call()
