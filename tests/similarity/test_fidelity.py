"""`fidelity_kernel` against overlaps of the oracle's states."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax import fidelity_kernel
from qdp_jax.compat import pennylane, qiskit
from tests import oracle
from tests.common import each_implementation, each_kernel_mode, encoder

close = functools.partial(np.testing.assert_allclose, rtol=0, atol=3e-6)


def overlaps(a, b):
    return np.abs(np.conj(a) @ np.transpose(b)) ** 2


@pytest.mark.parametrize("name", oracle.ENCODINGS)
def test_every_encoding(name):
    x, y = oracle.sample(name, 3, (9,)), oracle.sample(name, 3, (4,), seed=1)
    matrix = fidelity_kernel(x, y, encoding=name, num_qubits=3)
    assert matrix.dtype == np.float32
    close(matrix, overlaps(oracle.state(name, x, 3), oracle.state(name, y, 3)))


@pytest.mark.parametrize(
    "preset",
    [
        functools.partial(pennylane.amplitude_embedding, pad_with=0.5j),
        pennylane.angle_embedding,
        functools.partial(pennylane.iqp_embedding, n_repeats=2),
        qiskit.z_feature_map,
        qiskit.zz_feature_map,
    ],
)
def test_presets_on_float64_host_data(preset):
    x = oracle.sample("angle", 5, (6,), dtype=np.float64)
    with jax.enable_x64(True):
        states = np.asarray(preset(x))
    matrix = fidelity_kernel(x.astype(">f8"), encoding=preset)
    assert matrix.dtype == np.float32
    close(matrix, overlaps(states, states))


def test_product_state_and_complex_amplitudes(x64):
    x = np.random.default_rng(0).normal(size=(5, 3, 4)).view(complex)
    states = oracle.product_state(x)
    close(fidelity_kernel(x, encoding=qdp_jax.product_state), overlaps(states, states), atol=1e-13)
    states = oracle.amplitude(x[:, :, 0])
    close(fidelity_kernel(x[:, :, 0]), overlaps(states, states), atol=1e-13)


@each_implementation
@pytest.mark.parametrize(
    ("name", "qubits", "rows", "limit"),
    [
        ("angle", 3, 37, 20_000),
        ("amplitude", 3, 1797, 1 << 26),
        ("phase", 5, 37, None),
        ("amplitude", 11, 37, None),
        ("iqp", 5, 37, None),
    ],
)
def test_a_set_with_itself_is_exactly_symmetric(name, qubits, rows, limit, implementation):
    x = oracle.sample(name, qubits, (rows,))
    encoding = encoder(name, qubits, implementation=implementation)
    matrix = np.asarray(fidelity_kernel(x, encoding=encoding, memory_limit=limit))
    close(matrix, overlaps(*[oracle.state(name, x, qubits)] * 2))
    assert (matrix == matrix.T).all()
    assert (np.diag(matrix) == 1).all()


@each_kernel_mode
@pytest.mark.parametrize(
    ("name", "width", "counts", "dtype"),
    [
        ("phase", 7, [250], np.float32),
        ("angle", 2, [70, 130], np.float64),
        ("amplitude", 100, [130], np.float32),
        ("amplitude", 3, [130, 70], np.float32),
        ("amplitude", 300, [70], np.float64),
    ],
)
def test_short_rows_over_several_programs(name, width, counts, dtype, implementation, x64):
    sets = [oracle.sample("angle", width, (n,), seed=n, dtype=dtype) for n in counts]
    expected = overlaps(*(getattr(oracle, name)(rows) for rows in (sets[0], sets[-1])))
    sets[0][65, 1] = sets[-1][3, 0] = np.inf
    expected[~np.isfinite(sets[0]).all(1)] = expected[:, ~np.isfinite(sets[-1]).all(1)] = np.nan
    encoding = functools.partial(getattr(qdp_jax, name), implementation=implementation)
    matrix = np.asarray(fidelity_kernel(*map(jnp.asarray, sets), encoding=encoding))
    close(matrix, expected, atol=3e-6 if dtype == np.float32 else 1e-13)
    if len(sets) == 1:
        np.testing.assert_array_equal(matrix, matrix.T)
        np.testing.assert_array_equal(np.diag(matrix), np.diag(expected).round())


def test_hundreds_of_qubits():
    x = oracle.sample("angle", 300, (1,), size=100) + oracle.sample("angle", 300, (6,), size=0.03)
    expected = np.prod(np.cos(x[:, None].astype(float) - x[None]) ** 2, -1)
    assert expected.min() > 0.5
    close(fidelity_kernel(x, encoding="angle"), expected)


@each_implementation
@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize(
    ("name", "qubits", "limit"),
    [("iqp", 4, 20_000), ("phase", 4, 20_000), ("amplitude", 5, 30_000)],
)
def test_ragged_tiles_and_invalid_rows(name, qubits, limit, is_symmetric, implementation):
    x = oracle.sample(name, qubits, (37,))
    y = x if is_symmetric else oracle.sample(name, qubits, (23,), seed=1)
    expected = overlaps(oracle.state(name, x, qubits), oracle.state(name, y, qubits))
    x[5, 1] = y[20, 0] = np.inf
    expected[~np.isfinite(x).all(1)] = expected[:, ~np.isfinite(y).all(1)] = np.nan
    encoding = encoder(name, qubits, implementation=implementation)
    with pytest.warns(RuntimeWarning, match="Row 5 of `x`"):
        found = fidelity_kernel(x, x if is_symmetric else y, encoding=encoding, memory_limit=limit)
    close(found, expected)


@each_implementation
def test_entries_near_one_of_long_states(implementation):
    x = oracle.sample("iqp", 16, (1,)) + oracle.sample("iqp", 16, (3,), size=1e-3)
    x[0] = 0
    states = oracle.iqp(x)
    matrix = fidelity_kernel(x, encoding=encoder("iqp", 16, implementation=implementation))
    close(matrix, overlaps(states, states), atol=3e-5)


@pytest.mark.parametrize(
    ("name", "limit"), [("amplitude", 8_000), ("phase", 18_000), ("iqp", 9_000)]
)
def test_gradients_match_finite_differences(name, limit, x64):
    x, y, dx, dy = (oracle.sample(name, 3, (5,), seed=k, dtype=np.float64) for k in range(4))
    weights = np.random.default_rng(0).normal(size=(5, 5))

    def expected(x, y):
        a, b = oracle.state(name, x, 3), oracle.state(name, y, 3)
        return np.sum(weights * (overlaps(a, b) + overlaps(a, a)))

    def loss(x, y):
        kernel = functools.partial(fidelity_kernel, encoding=name, memory_limit=limit)
        return jnp.sum(weights * (kernel(x, y) + kernel(x)))

    gx, gy = jax.jit(jax.grad(loss, (0, 1)))(x, y)
    step = 1e-6
    slope = expected(x + step * dx, y + step * dy) - expected(x - step * dx, y - step * dy)
    close(np.sum(gx * dx) + np.sum(gy * dy), slope / (2 * step), atol=1e-6)


@pytest.mark.parametrize("name", ["amplitude", "angle", "iqp"])
def test_an_invalid_row_spoils_no_gradient(name):
    x = oracle.sample(name, 2, (3,))
    x[1] = np.nan
    gradient = jax.jit(jax.grad(lambda x: jnp.nansum(fidelity_kernel(x, encoding=name))))
    close(gradient(x), np.insert(gradient(x[::2]), 1, 0, axis=0))


def test_a_function_that_closes_over_trained_weights(x64):
    x = oracle.sample("angle", 3, (4,), dtype=np.float64)

    def loss(scale):
        return fidelity_kernel(x, x[:2], encoding=lambda rows: qdp_jax.phase(scale * rows)).sum()

    def expected(scale):
        return overlaps(oracle.phase(scale * x), oracle.phase(scale * x[:2])).sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(0.7)
    close(value, expected(0.7), atol=1e-12)
    close(gradient, (expected(0.7 + 1e-6) - expected(0.7 - 1e-6)) / 2e-6)


def test_vmap_over_either_argument():
    x = oracle.sample("angle", 3, (2, 4))
    states = oracle.angle(x)
    kernel = functools.partial(fidelity_kernel, encoding="angle")
    close(jax.vmap(kernel, (0, None))(x, x[0]), [overlaps(s, states[0]) for s in states])
    close(jax.vmap(kernel)(x), [overlaps(s, s) for s in states])


@pytest.mark.parametrize(
    "encoding", ["iqp", qiskit.zz_feature_map, "phase", lambda x: qdp_jax.phase(x)]
)
def test_the_compiled_plan_keeps_to_the_budget(encoding):
    x, limit = jax.ShapeDtypeStruct((128, 105 if encoding == "iqp" else 14), np.float32), 32 << 20
    loss = jax.value_and_grad(
        lambda x: fidelity_kernel(x, encoding=encoding, memory_limit=limit).sum()
    )
    plan = jax.jit(loss).lower(x).compile().memory_analysis()
    assert plan.temp_size_in_bytes <= limit + 4 * 4 * 128**2


def test_no_rows():
    assert fidelity_kernel(np.ones((0, 2)), np.ones((3, 2))).shape == (0, 3)
    assert fidelity_kernel(np.ones((3, 2)), np.ones((0, 2))).shape == (3, 0)


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        ([np.ones(3)], {}, ValueError, r"\(rows, features\)"),
        ([np.ones((2, 3)), np.ones((2, 4))], {}, ValueError, "one width"),
        ([np.ones((2, 3))], {"encoding": "angle", "num_qubits": 2}, ValueError, "makes 3 qubits"),
        ([np.ones((2, 0))], {"encoding": "angle"}, ValueError, "at least 1 qubit"),
        ([np.ones((2, 31))], {"encoding": qiskit.zz_feature_map}, ValueError, "at most 30"),
        ([np.ones((2, 3))], {"dtype": "float64"}, ValueError, "jax_enable_x64"),
        (
            [np.ones((2, 210))],
            {"encoding": "iqp", "memory_limit": 1 << 20},
            MemoryError,
            "Raise it",
        ),
        ([np.ones((2, 3))], {"encoding": jnp.sum}, ValueError, "jax.vmap"),
    ],
)
def test_bad_arguments(arguments, keywords, error, message):
    with pytest.raises(error, match=message):
        fidelity_kernel(*arguments, **keywords)


def test_as_a_scikit_learn_kernel():
    from sklearn import datasets, model_selection, svm

    x, y = datasets.load_digits(return_X_y=True)
    train, test, train_y, test_y = model_selection.train_test_split(
        x, y, random_state=0, stratify=y
    )
    model = svm.SVC(kernel=functools.partial(fidelity_kernel, encoding="amplitude"))
    assert (model.fit(train, train_y).predict(test) == test_y).sum() == 442


def test_jacobians_of_a_symmetric_matrix():
    x = oracle.sample("amplitude", 2, (4,))

    def explicit(x):
        return jnp.square(x @ x.T) / jnp.outer(jnp.sum(x * x, 1), jnp.sum(x * x, 1))

    for jacobian in (jax.jacfwd, jax.jacrev):
        close(jax.jit(jacobian(fidelity_kernel))(x), jax.jit(jacobian(explicit))(x))


def test_the_second_derivative_at_orthogonal_states():
    def entry(angle):
        return fidelity_kernel(angle.reshape(1, 1), np.zeros((1, 1)), encoding="angle")[0, 0]

    close(jax.jit(jax.hessian(entry))(jnp.float32(np.pi / 2)), 2)


def test_a_function_is_seen_as_it_is_now():
    x, scale = np.float32([[0.0], [1.0]]), {"value": 1.0}

    def encoding(rows):
        return qdp_jax.angle(scale["value"] * rows)

    for scale["value"] in (1.0, 0.5):
        close(fidelity_kernel(x, encoding=encoding)[0, 1], np.cos(scale["value"]) ** 2)
        close(qdp_jax.encode(x, encoding=encoding), oracle.angle(scale["value"] * x))


def test_no_value_is_rounded_or_wrapped_on_the_way_in():
    mixed = jnp.int32([[257]]), jnp.bfloat16([[256]])
    close(fidelity_kernel(*mixed, encoding="angle"), [[np.cos(1) ** 2]])
    indices = np.array([2**24 + 1]), jnp.array([2**24])
    close(fidelity_kernel(*indices, encoding="basis", num_qubits=40), [[0]])

    def look_up(rows):
        return jnp.eye(8)[rows[:, 0]]

    close(qdp_jax.encode(np.array([[5]]), encoding=look_up), np.eye(8)[5:6])
    for function in (fidelity_kernel, qdp_jax.encode):
        with pytest.raises(ValueError, match="int32"):
            function(np.array([[2**32 + 5]]), encoding=look_up)


def test_host_data_that_a_jitted_function_closes_over():
    x = oracle.sample("iqp", 3, (4,), dtype=np.float64)
    kernel = functools.partial(
        fidelity_kernel, x, encoding=encoder("iqp", 3, implementation="interpret")
    )
    close(
        jax.jit(lambda scale: scale * kernel())(2),
        2 * overlaps(oracle.iqp(x), oracle.iqp(x)),
        atol=6e-6,
    )
