"""Every implementation against the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qdp_jax
from qdp_jax.compat import qiskit
from tests import oracle
from tests.common import each_case, each_implementation, encoder

SINGLE, DOUBLE = 5e-6, 1e-12


# One size for each way in which a family's kernel cuts up its work.
@each_case(
    ("name", "qubits"),
    [
        *(("amplitude", qubits) for qubits in (1, 5, 12, 15)),
        *(("basis", qubits) for qubits in (1, 5, 15)),
        *(("angle", qubits) for qubits in (1, 5)),
        ("phase", 9),
        ("iqp_z", 3),
        ("iqp_z", 14),
        ("iqp", 9),
    ],
    not_interpreted=[("angle", 15), ("phase", 2), *(("iqp", n) for n in (1, 4, 12, 14, 17))],
)
def test_complex64_with_large_parameters(name, qubits, implementation):
    x = oracle.sample(name, qubits, (3 if qubits > 9 else 131,), size=1000)
    states = encoder(name, qubits, implementation=implementation)(x)
    assert states.dtype == np.complex64
    assert oracle.error(states, oracle.state(name, x, qubits)) < SINGLE


@each_case(
    ("name", "qubits"), [("amplitude", 13), ("basis", 4), ("phase", 7), ("iqp", 7), ("iqp", 13)]
)
def test_complex128(name, qubits, implementation, x64):
    x = oracle.sample(name, qubits, (3,), size=1000, dtype=np.float64)
    states = encoder(name, qubits, dtype="complex128", implementation=implementation)(x)
    assert states.dtype == np.complex128
    assert oracle.error(states, oracle.state(name, x, qubits)) < DOUBLE


@each_implementation
@pytest.mark.parametrize("name", ["amplitude", "angle", "iqp"])
def test_float64_input_keeps_its_accuracy_in_complex64(name, implementation, x64):
    x = oracle.sample(name, 3, (3,), size=1e200, dtype=np.float64)
    states = encoder(name, 3, dtype="complex64", implementation=implementation)(x)
    assert states.dtype == np.complex64
    assert oracle.error(states, oracle.state(name, x, 3)) < SINGLE


@each_implementation
@pytest.mark.parametrize("name", ["amplitude", "angle", "basis"])
@pytest.mark.parametrize(("dtype", "bound"), [("float32", SINGLE), ("float64", DOUBLE)])
def test_real_states(name, dtype, bound, implementation, x64):
    x = oracle.sample(name, 6, (3,))
    states = encoder(name, 6, dtype=dtype, implementation=implementation)(x)
    assert states.dtype == dtype
    assert oracle.error(states, oracle.state(name, x, 6)) < bound


@each_case(
    ("name", "qubits"), [("angle", 5)], not_interpreted=[("phase", 4), ("iqp_z", 4), ("iqp", 7)]
)
def test_big_order(name, qubits, implementation):
    x = oracle.sample(name, qubits, (2,))
    states = encoder(name, qubits, order="big", implementation=implementation)(x)
    assert oracle.error(states, oracle.state(name, x, qubits, order="big")) < SINGLE


@each_implementation
@pytest.mark.parametrize(
    ("width", "qubits", "is_complex"),
    [
        (1, 1, False),
        (784, 10, False),
        (3, 15, False),
        (9001, 15, False),
        (5, 3, True),
        (5000, 13, True),
    ],
)
def test_amplitude_pads(width, qubits, is_complex, implementation):
    rng = np.random.default_rng(width)
    x = rng.normal(size=(5, width)).astype(np.float32)
    if is_complex:
        x = x + 1j * rng.normal(size=x.shape).astype(np.float32)
    states = qdp_jax.amplitude(x, qubits, implementation=implementation)
    assert oracle.error(states, oracle.amplitude(x, qubits)) < SINGLE


@each_implementation
@pytest.mark.parametrize("name", ["amplitude", "angle"])
def test_narrow_types_are_widened_first(name, implementation):
    dtypes = ["bool", "uint8", "int16", "uint32", "float16", "bfloat16", "float8_e4m3fn"]
    inputs = {dtype: np.array([[200, 100, 0], [7, 0, 96]]).astype(dtype) for dtype in dtypes}
    function = encoder(name, 3, implementation=implementation)
    states = jax.jit(functools.partial(jax.tree.map, function))(inputs)
    for dtype, x in inputs.items():
        expected = oracle.state(name, x.astype("float32"), 3)
        assert oracle.error(states[dtype], expected) < SINGLE, dtype


@each_implementation
@pytest.mark.parametrize(("is_complex", "order"), [(False, "little"), (True, "big")])
def test_product_state_normalises_each_qubit(is_complex, order, implementation):
    rng = np.random.default_rng(0)
    qubits = rng.normal(size=(3, 5, 2)) + 1j * rng.normal(size=(3, 5, 2))
    qubits = (qubits * np.array([1e30, 1e-30, 1, 3, 1e10])[:, None]).astype(np.complex64)
    qubits = qubits if is_complex else qubits.real
    states = qdp_jax.product_state(qubits, order=order, implementation=implementation)
    assert oracle.error(states, oracle.product_state(qubits, order)) < SINGLE


@each_case(
    ("qubits", "repeats", "final_hadamard", "order"),
    [(1, 2, False, "little"), (5, 1, False, "big"), (7, 3, True, "little"), (13, 3, False, "big")],
    not_interpreted=[(7, 5, True, "little")],
)
def test_diagonal_state(qubits, repeats, final_hadamard, order, implementation):
    x = oracle.sample("iqp", qubits, (2, 3), size=1000)
    single, pair, offset = x[..., :qubits], x[0, :, qubits:], x[:, :1, 0]
    options = {
        "offset": offset,
        "repeats": repeats,
        "final_hadamard": final_hadamard,
        "order": order,
    }
    states = qdp_jax.diagonal_state(single, pair, **options, implementation=implementation)
    assert oracle.error(states, oracle.diagonal_state(single, pair, **options)) < SINGLE


def test_default_types(x64):
    assert qdp_jax.angle(np.ones(2, np.float32)).dtype == np.complex64
    assert qdp_jax.angle(np.ones(2, np.int64)).dtype == np.complex64
    assert qdp_jax.angle([1.0, 2.0]).dtype == np.complex128
    single, pair = np.ones(2, np.float32), np.ones(1, np.float32)
    assert qdp_jax.diagonal_state(single, pair, offset=0.5).dtype == np.complex64


def test_strict_promotion_is_no_obstacle():
    x = oracle.sample("iqp", 3)
    with jax.numpy_dtype_promotion("strict"):
        for name, qubits in [("amplitude", 3), ("phase", 6), ("iqp", 3)]:
            states = encoder(name, qubits)(jnp.asarray(x))
            assert oracle.error(states, oracle.state(name, x, qubits)) < SINGLE


@each_implementation
@settings(max_examples=10)
@given(
    name=st.sampled_from(oracle.ENCODINGS),
    qubits=st.integers(1, 8),
    batch=st.lists(st.integers(0, 5), max_size=3),
    seed=st.integers(0, 2**32),
)
def test_any_batch_shape(implementation, name, qubits, batch, seed):
    x = oracle.sample(name, qubits, tuple(batch), seed=seed)
    states = encoder(name, qubits, implementation=implementation)(x)
    assert oracle.error(states, oracle.state(name, x, qubits)) < SINGLE


finite = functools.partial(st.floats, allow_nan=False, allow_infinity=False, allow_subnormal=False)


@each_implementation
@settings(max_examples=100)
@given(x=st.lists(finite(width=32), min_size=6, max_size=6).filter(any))
def test_any_finite_values(implementation, x):
    x = np.array(x, np.float32)
    for name, qubits in [("amplitude", 3), ("iqp_z", 6), ("iqp", 3)]:
        states = encoder(name, qubits, implementation=implementation)(x)
        assert oracle.error(states, oracle.state(name, x, qubits)) < SINGLE


@settings(max_examples=100)
@given(x=st.lists(finite(), min_size=3, max_size=3))
def test_any_finite_float64_phases(x):
    with jax.enable_x64(True):
        assert oracle.error(qdp_jax.iqp(np.array(x)), oracle.iqp(x)) < DOUBLE


def test_a_python_offset_keeps_its_digits(x64):
    single, pair = np.float32([1, 2]), np.float32([3])
    expected = oracle.diagonal_state(single, pair, 1000.1)
    assert oracle.error(qdp_jax.diagonal_state(single, pair, offset=1000.1), expected) < SINGLE
    states = qdp_jax.diagonal_state([1, 2], [3], offset=1000.1, dtype="complex128")
    assert oracle.error(states, expected) < DOUBLE


def test_an_option_that_changes_between_calls_is_read_again():
    class Pairs:
        def __iter__(self):
            return iter(pairs)

    x, entanglement = jnp.array([0.1, 0.2, 0.3]), Pairs()
    for pairs in ([(0, 1), (1, 2), (0, 2)], []):
        expected = oracle.zz_feature_map(x) if pairs else qiskit.z_feature_map(x)
        assert oracle.error(qiskit.zz_feature_map(x, entanglement=entanglement), expected) < SINGLE
