"""Small inputs of the kinds that have broken similar software."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax.compat import pennylane, qiskit
from tests import oracle
from tests.common import each_case, each_implementation, encoder

close = functools.partial(np.testing.assert_allclose, rtol=0, atol=2e-6)


@each_implementation
def test_amplitude_at_the_ends_of_the_range(implementation):
    amplitude = jax.jit(functools.partial(qdp_jax.amplitude, implementation=implementation))
    close(amplitude(np.float32([[3e30, 4e30], [3e-30, 4e-30], [9e37, 1.2e38]])), [[0.6, 0.8]] * 3)
    close(amplitude(np.float16([300, 400])), [0.6, 0.8])
    close(amplitude(np.uint8([200, 100])), [0.894427, 0.447214])


@each_implementation
def test_long_rows_whose_parts_differ_in_scale(implementation):
    x = oracle.sample("amplitude", 14, (3,))
    x[0, :5000] *= 1e37
    x[1, :9000] = 0
    x[1] *= 1e-30
    x[2, 8192:] *= 1e-30
    states = qdp_jax.amplitude(x, implementation=implementation)
    assert oracle.error(states, oracle.amplitude(x)) < 5e-6


@pytest.mark.parametrize("function", [qdp_jax.encode, qdp_jax.amplitude])
def test_float64_beyond_the_range_of_float32(function):
    close(function(np.array([[3e300, 4e300], [3e-50, 4e-50]])), [[0.6, 0.8]] * 2)


@pytest.mark.parametrize("x", [1e8, 1e8 + 0.5, -1e300])
def test_large_float64_angle(x):
    close(qdp_jax.encode([x], encoding="angle"), [np.cos(x), np.sin(x)])
    close(qdp_jax.angle(np.array([x])), [np.cos(x), np.sin(x)])


@pytest.mark.parametrize("name", ["angle", "iqp"])
@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_integer_angles_that_float32_cannot_hold(name, dtype):
    limits = np.iinfo(dtype)
    x = np.array([[1_700_000_001, 3, 2**24 + 1], [limits.max, limits.min + 1, 2**24 - 1]], dtype)
    expected = oracle.state(name, x.astype(float), 3)
    close(jax.jit(encoder(name, 3))(x), expected)
    close(qdp_jax.encode(x, encoding=name), expected)
    close(qdp_jax.fidelity_kernel(x, encoding=name), abs(expected @ expected.conj().T) ** 2)


def test_long_integers_in_the_other_encodings_are_exact_or_invalid():
    x = np.int32([[1_700_000_001, 2**24 + 1], [3, 2**25]])
    wide = x.astype(float)
    close(qdp_jax.diagonal_state(x, x[:, :1]), oracle.diagonal_state(wide, wide[:, :1]))
    halves = jax.jit(lambda x: pennylane.angle_embedding(x, rotation="Y"))(x)
    close(halves, oracle.angle(wide / 2, "big"))
    products = np.asarray(jax.jit(pennylane.iqp_embedding)(x))
    assert np.isnan(products[0]).all()
    close(products[1], oracle.iqp_embedding(wide[1]))


@each_implementation
@pytest.mark.parametrize("rows", [0, 65_535, 65_536, 65_537])
def test_many_rows_of_width_three(rows, implementation):
    x = np.tile(np.float32([1, 2, 2]), (rows, 1))
    expected = np.tile([1 / 3, 2 / 3, 2 / 3, 0], (rows, 1))
    assert oracle.error(qdp_jax.amplitude(x, implementation=implementation), expected) < 1e-6


@each_case(
    ("name", "qubits", "invalid"),
    [
        ("amplitude", 3, "nan"),
        ("amplitude", 14, "zero"),
        ("angle", 4, "zero"),
        ("phase", 4, "nan"),
        ("iqp", 7, "zero"),
    ],
    not_interpreted=[
        ("amplitude", 3, "zero"),
        ("amplitude", 14, "nan"),
        ("angle", 4, "nan"),
        ("phase", 4, "zero"),
        ("iqp", 7, "nan"),
    ],
)
def test_invalid_rows_are_filled_and_disturb_no_other(name, qubits, invalid, implementation):
    x = oracle.sample(name, qubits, (6,))
    x[1, 0], x[2, -1], x[4, 1] = np.nan, np.inf, -np.inf
    if name == "amplitude":
        x[4] = 0
    states = np.asarray(encoder(name, qubits, invalid=invalid, implementation=implementation)(x))
    good, bad = [0, 3, 5], [1, 2, 4]
    assert oracle.error(states[good], oracle.state(name, x[good], qubits)) < 5e-6
    np.testing.assert_array_equal(states[bad].view(np.float32), {"nan": np.nan, "zero": 0}[invalid])


@each_implementation
@pytest.mark.parametrize(
    "index",
    [
        np.float32([-1, 2.5, np.nan, 8, np.inf, 3e38, 5]),
        np.int32([-1, 8, 13, -(2**31), 5]),
        np.uint32([2**31 + 5, 2**32 - 1, 5]),
        np.int64([2**32 + 5, -(2**32) + 5, 5]),
        np.float64([5 + 1e-12, 5]),
        [2**70 + 5, 5],
    ],
)
def test_bad_indices_never_become_states(index, implementation):
    states = np.asarray(qdp_jax.basis(index, 3, implementation=implementation))
    assert np.isnan(states[:-1]).all()
    close(states[-1], np.eye(8)[5])


@each_implementation
def test_int64_indices_are_checked_whole(implementation, x64):
    states = qdp_jax.basis(
        jnp.array([2**32 + 5, 5]), 3, invalid="zero", implementation=implementation
    )
    close(states, [np.zeros(8), np.eye(8)[5]])


@each_implementation
def test_invalid_rows_of_presets(implementation):
    options = {"implementation": implementation}
    for states in [
        qdp_jax.product_state(np.float32([[[0, 0], [1, 0]], [[0, 1], [0, 2]]]), **options),
        pennylane.amplitude_embedding(np.float32([[0, 0, 0, 1.001], [0, 0, 0, 1]]), **options),
        pennylane.basis_embedding(np.float32([[1, 2], [1, 1]]), 2, **options),
    ]:
        assert np.isnan(states[0]).all()
        close(states[1], [0, 0, 0, 1])
    assert np.isnan(qiskit.zz_feature_map(np.float32([3e30, 3e30]), **options)).all()


@pytest.mark.parametrize("invalid", ["nan", "zero"])
@pytest.mark.parametrize(("name", "bad"), [("amplitude", 0.0), ("angle", np.inf), ("iqp", np.nan)])
def test_an_invalid_row_has_zero_gradient(name, bad, invalid):
    x = oracle.sample(name, 2, (3,))
    x[1] = bad

    def loss(rows):
        return jnp.sum(jnp.abs(encoder(name, 2, invalid=invalid)(rows)[:, 0]) ** 2)

    gradient_of = jax.jit(jax.grad(loss))
    gradient = np.asarray(gradient_of(x))
    np.testing.assert_array_equal(gradient[1], 0)
    close(gradient[::2], np.asarray(gradient_of(x[[0, 0, 2]]))[::2])
    assert np.abs(gradient[::2]).max() > 1e-3


@each_implementation
def test_a_zero_row_leaves_shared_weights_a_finite_gradient(implementation):
    def loss(weights, x):
        states = qdp_jax.amplitude(x @ weights, invalid="zero", implementation=implementation)
        return jnp.sum(jnp.abs(states[:, 0]) ** 2)

    weights, x = np.float32([[1, 2], [3, 5]]), np.float32([[1, 2], [0, 0]])
    gradient_of = jax.jit(jax.grad(loss))
    close(gradient_of(weights, x), gradient_of(weights, x[:1]))
    assert np.isfinite(gradient_of(weights, x)).all()


@each_implementation
def test_known_gradients(implementation):
    def first(x):
        return jnp.abs(qdp_jax.amplitude(x, implementation=implementation)[0]) ** 2

    gradient_of = jax.jit(jax.grad(first))
    close(gradient_of(np.full(4, 0.5)), [0.75, -0.25, -0.25, -0.25])
    close(1e30 * np.asarray(gradient_of(np.full(4, 0.5e30))), [0.75, -0.25, -0.25, -0.25])
    angle = functools.partial(qdp_jax.angle, dtype="float32", implementation=implementation)
    close(jax.jit(jax.jacrev(angle))(jnp.array([0, np.pi / 2])), [[0, -1], [0, 0], [0, 0], [1, 0]])


def test_qubit_order():
    close(qdp_jax.angle([np.pi / 2, 0]), [0, 1, 0, 0])
    close(qdp_jax.angle([np.pi / 2, 0], order="big"), [0, 0, 1, 0])


@each_implementation
def test_a_negative_real_amplitude_has_phase_pi(implementation):
    x = np.float32([3.0, 0.5, 2.0, 4.0])
    for name in ("amplitude", "angle"):
        states = np.asarray(encoder(name, 4, implementation=implementation)(-x))
        assert not np.signbit(states.imag).any()


@pytest.mark.parametrize("qubits", [0, 31, 64])
def test_impossible_sizes(qubits):
    calls = [
        lambda: qdp_jax.amplitude([1.0], qubits),
        lambda: qdp_jax.basis(0, qubits),
        lambda: jax.jit(qdp_jax.angle)(np.ones(qubits)),
        lambda: qdp_jax.iqp(np.ones(qubits * (qubits + 1) // 2)),
        lambda: qdp_jax.product_state(np.ones((qubits, 2))),
        lambda: qdp_jax.diagonal_state(np.ones(qubits), np.ones(qubits * (qubits - 1) // 2)),
        lambda: qdp_jax.encode([1.0], qubits),
        lambda: qdp_jax.encode(np.ones((2, qubits)), encoding="phase"),
        lambda: qdp_jax.estimate_memory("angle", qubits, 1),
        lambda: qiskit.zz_feature_map(np.ones(qubits)),
        lambda: pennylane.angle_embedding([1.0], qubits),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="A state has at least 1 qubit"):
            call()


def test_a_result_that_cannot_fit():
    with pytest.raises(MemoryError, match=r"need 5\d\d(,\d{3}){3} bytes .* are free"):
        qdp_jax.encode(np.ones((64, 30)), encoding="angle")
    close(qdp_jax.encode([3, 4]), [0.6, 0.8])
