"""`encode` on lists and arrays, and `estimate_memory`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax.compat import pennylane, qiskit
from tests import oracle


@pytest.mark.parametrize("convert", [np.ndarray.tolist, np.asarray, jnp.asarray])
@pytest.mark.parametrize("name", oracle.ENCODINGS)
def test_values(name, convert):
    x = oracle.sample(name, 3, (2, 2))
    states = qdp_jax.encode(convert(x), 3, name.upper().replace("_", "-"))
    assert oracle.error(states, oracle.state(name, x, 3)) < 5e-6


@pytest.mark.parametrize(("index", "shape"), [(2, (4,)), ([2, 1], (2, 4)), ([[2], [1]], (2, 4))])
def test_basis_shapes(index, shape):
    expected = np.eye(4)[np.ravel(index)].reshape(shape)
    assert oracle.error(qdp_jax.encode(index, 2, "basis"), expected) == 0


def test_no_rows():
    assert qdp_jax.encode(np.zeros((0, 3))).shape == (0, 4)


def test_partials_and_other_functions():
    x = oracle.sample("angle", 3, (2,), size=1e9, dtype=np.float64)
    big = functools.partial(functools.partial(qdp_jax.angle, order="big"), dtype="float32")
    states = qdp_jax.encode(x, encoding=big)
    assert states.dtype == np.float32
    assert oracle.error(states, oracle.angle(x, "big")) < 5e-6
    states = qdp_jax.encode([[1.0, 2.0]], encoding=lambda rows: qdp_jax.phase(2 * rows))
    assert oracle.error(states, oracle.phase([[2.0, 4.0]])) < 5e-6
    qubits = np.array([[[3e200, 4e200], [1, 1j]]])
    states = qdp_jax.encode(qubits, encoding=qdp_jax.product_state)
    assert oracle.error(states, oracle.product_state(qubits)) < 5e-6


@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_presets_that_multiply_features_keep_their_accuracy(precision):
    x = oracle.sample("angle", 16, (2,), dtype=precision)
    states = qdp_jax.encode(x, encoding=qiskit.zz_feature_map)
    assert states.dtype == np.complex64
    assert oracle.error(states, oracle.zz_feature_map(x)) < 5e-6
    states = qdp_jax.encode(x, encoding=functools.partial(pennylane.iqp_embedding, n_repeats=2))
    assert oracle.error(states, oracle.iqp_embedding(x, 2)) < 5e-6


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        ([[1, 2], [0, 0], [0, 0]], "amplitude", "Row 1 .*norm is zero"),
        ([[1, 2], [3, 4], [5, np.inf]], "angle", "Row 2 .*must be finite, got inf in column 1"),
        ([[[1.0, 2]], [[np.nan, 4]]], "phase", r"Row \(1, 0\) .*got nan in column 0"),
        ([0, 1, 4], "basis", "Row 2 .*below 4, got 4"),
        ([0.5], "basis", "Row 0 .*got 0.5"),
    ],
)
def test_the_first_bad_row_is_named(data, encoding, message, convert):
    with pytest.raises(ValueError, match=message):
        qdp_jax.encode(convert(data), 2, encoding)


def test_other_policies():
    np.testing.assert_array_equal(
        qdp_jax.encode([[0, 0], [0, 2]], invalid="zero"), [[0, 0], [0, 1]]
    )
    assert np.isnan(qdp_jax.encode([[0, 0]], invalid="nan")).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: qdp_jax.encode([1], encoding="fourier"), ValueError, "Unknown encoding: fourier"),
        (lambda: qdp_jax.encode([1], encoding=3), TypeError, "name or a function"),
        (lambda: qdp_jax.encode([1], encoding="basis"), ValueError, "needs `num_qubits`"),
        (lambda: qdp_jax.encode([1, 2, 3], 2, "angle"), ValueError, "expects 2 values"),
        (lambda: qdp_jax.encode([1], invalid="drop"), ValueError, "`invalid` must be"),
        (lambda: qdp_jax.encode([1], device="gpu"), TypeError, "`device` must be"),
        (lambda: qdp_jax.encode([[1, 2]], encoding=jnp.sum), ValueError, "jax.vmap"),
        (lambda: jax.jit(qdp_jax.encode)(np.ones(2)), TypeError, "HostArray.take"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_device():
    device = jax.devices("cpu")[3]
    for data in ([3.0, 4.0], jnp.array([3.0, 4.0])):
        states = qdp_jax.encode(data, device=device)
        assert states.devices() == {device}
        np.testing.assert_allclose(states, [0.6, 0.8], atol=1e-6)


def test_estimate_memory():
    states = 64 * 8 << 16
    assert qdp_jax.estimate_memory("angle", 16, 64) == states + 64 * 16 * 4
    assert qdp_jax.estimate_memory("basis", 16, 64, dtype="float32") == states // 2 + 64 * 4
    assert (
        3 * states
        <= qdp_jax.estimate_memory("amplitude", 16, 64, dtype="complex128")
        < 3.01 * states
    )
    assert states < qdp_jax.estimate_memory(qiskit.zz_feature_map, 16, 64) < 1.1 * states
    assert qdp_jax.estimate_memory(jnp.fft.fft, 16, 64) == states


def test_a_device_array_that_a_jitted_function_closes_over():
    x = jnp.ones((2, 2))
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda: qdp_jax.encode(x))()


def test_roundings_that_would_all_fall_the_same_way():
    x = np.full(210, 2.9)
    assert oracle.error(qdp_jax.encode(x, encoding="iqp"), oracle.iqp(x)) < 1e-6


def test_jax_checking_for_nans_changes_no_error():
    x = jax.device_put(np.array([[1, 2], [np.inf, 0]], np.float32), jax.devices()[0])
    with jax.debug_nans(True):
        with pytest.raises(ValueError, match=r"Row 1 .* inf in column 0"):
            qdp_jax.encode(x, encoding="angle")
        with pytest.raises(FloatingPointError):
            qdp_jax.angle(x)
