"""Users' own functions: compiled once for what they compute, and never with stale values."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax._core import tracing
from qdp_jax._core.programs import compiled
from qdp_jax._encodings.registry import resolve
from tests import oracle

X = oracle.sample("angle", 2, (3,))


def encoded(function, scale):
    assert oracle.error(qdp_jax.encode(X, encoding=function), oracle.angle(scale * X)) < 5e-6


def encoded_on_device(function, scale):
    states = qdp_jax.encode(jnp.asarray(X), encoding=function)
    assert oracle.error(states, oracle.angle(scale * X)) < 5e-6


def compared(function, scale):
    states = oracle.angle(scale * X)
    matrix = qdp_jax.fidelity_kernel(X, encoding=function)
    np.testing.assert_allclose(matrix, np.abs(states @ states.T) ** 2, atol=3e-6)


each_entry = pytest.mark.parametrize("entry", [encoded, encoded_on_device, compared])


def scaling(scale):
    return lambda rows: qdp_jax.angle(scale * rows)


@pytest.fixture
def compilations():
    seen = []

    def listen(event, _seconds, **_):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@each_entry
@pytest.mark.parametrize("kind", [float, np.atleast_2d, jnp.float32])
def test_closures_that_differ_in_values_share_their_code(entry, kind, compilations):
    compiled.cache_clear()
    entry(scaling(kind(0.5)), 0.5)
    assert compilations
    compilations.clear()
    for scale in (0.5, 0.25, 3.0):
        entry(scaling(kind(scale)), scale)
    assert not compilations


@each_entry
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_array_that_is_changed_in_place_counts(entry, dtype):
    weights = np.ones((1, 1), dtype)
    function = scaling(weights)
    for weights[:] in (1.0, 0.5):
        entry(function, weights.item())


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_loader_encodes_each_batch_with_the_values_of_the_moment(prefetch, compilations):
    scale = np.ones((1, 1))
    loader = qdp_jax.Loader(X, scaling(scale), batch_size=1, prefetch=prefetch)
    next(iter(loader))
    compilations.clear()
    for _epoch in range(2):
        for row, states in zip(X, loader, strict=True):
            assert oracle.error(states, oracle.angle(scale * row)) < 5e-6
            scale *= 0.75
    assert not compilations


@each_entry
def test_nothing_that_a_function_closes_over_is_kept(entry):
    compiled.cache_clear()
    weights = jnp.full((1, 1), 0.5)
    function = scaling(weights)
    entry(function, 0.5)
    references = weakref.ref(weights), weakref.ref(function)
    del weights, function
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@each_entry
def test_closed_over_values_on_another_device(entry):
    function = scaling(jax.device_put(0.5, jax.devices("cpu")[2]))
    entry(function, 0.5)
    device = jax.devices("cpu")[3]
    assert qdp_jax.encode(X, encoding=function, device=device).device == device
    assert qdp_jax.fidelity_kernel(jax.device_put(X, device), encoding=function).device == device


def layered(rows):
    circuit = qdp_jax.Circuit(2)
    for weights in np.ones((2, 2, 3)):
        circuit = circuit.ry(rows).rot(weights).cx((0, 1))
    return circuit


def in_a_loop(x):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, jnp.ones((2, 2, 2)))[0]


@pytest.mark.parametrize(
    "function",
    [
        layered,
        in_a_loop,
        lambda x: qdp_jax.amplitude(jax.nn.relu(x @ np.eye(2)) + 1),
        lambda x: qdp_jax.diagonal_state(x, x[:, :1] * x[:, 1:]),
        lambda x: (x[:, None] * x[..., None]).reshape(len(x), -1) / x.sum(1, keepdims=True),
        lambda x: jnp.pad(x[:, np.array([1, 0])], ((0, 0), (0, 2))),
        jax.jit(jax.vmap(lambda row: jnp.concatenate([jnp.cos(row), jnp.sin(row)]))),
    ],
)
def test_functions_that_may_be_given_spare_rows(function):
    assert resolve(function, None).ignores_spare_rows(2, np.dtype(np.float32), 6, 16)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x - x[-1],
        lambda x: x / len(x),
        lambda x: x[::-1],
        lambda x: x.T.reshape(x.shape),
        lambda x: x[np.arange(len(x))[::-1]],
        lambda x: x[x.argmax(1) - 1],
        lambda x: x @ x.T @ x,
        lambda x: jnp.roll(x, 1, 0),
        lambda x: jnp.sort(x, 0),
        lambda x: jnp.fft.fft(x, axis=0),
        lambda x: jax.lax.pad(x, 0.0, ((-1, 1, 0), (0, 0, 0))),
        lambda x: jax.lax.scan(
            lambda total, row: (total + row,) * 2, jnp.zeros(2), x, reverse=True
        )[1],
        lambda x: jax.jit(lambda x: x * len(x))(x),
        lambda x: x if len(x) < 10 else -x,
        lambda x: x + np.ones((6, 1)) if len(x) > 2 else x,
        lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
    ],
)
def test_functions_that_may_not(function):
    assert not resolve(function, None).ignores_spare_rows(2, np.dtype(np.float32), 6, 16)


def test_row_counts_share_a_functions_code_unless_it_mixes_rows(compilations):
    x = oracle.sample("angle", 1, (16,))
    for count in (2, 3, 4, 5):
        states = qdp_jax.encode(x[:count], encoding=lambda rows: qdp_jax.angle(rows - rows.mean()))
        assert oracle.error(states, oracle.angle(x[:count] - x[:count].mean())) < 5e-6
    for count in (2, 3, 4, 5):
        compilations.clear()
        states = qdp_jax.encode(x[:count], encoding=scaling(0.1 * count))
        assert oracle.error(states, oracle.angle(0.1 * count * x[:count])) < 5e-6
    assert len(compilations) <= (jax.default_backend() != "cpu")


@pytest.mark.parametrize("kernel", [qdp_jax.fidelity_kernel, qdp_jax.projected_kernel])
def test_a_kernel_refuses_a_function_that_mixes_rows(kernel):
    for sets in ([X], [X[:1], X]):
        with pytest.raises(ValueError, match="each row by itself"):
            kernel(*sets, encoding=lambda rows: qdp_jax.angle(rows - rows.mean(0)[None]))


def test_so_does_encode_where_it_cuts_the_rows_into_parts(small_parts):
    x = oracle.sample("angle", 2, (1000,))
    with pytest.raises(ValueError, match="each row by itself"):
        qdp_jax.encode(x, encoding=lambda rows: qdp_jax.angle(rows - rows.mean(0)[None]))
    assert oracle.error(qdp_jax.encode(x, encoding=scaling(0.5)), oracle.angle(0.5 * x)) < 5e-6


def program(function):
    return tracing.trace(function, jax.ShapeDtypeStruct((2, 2), np.float32)).program


def looped(value):
    return lambda x: jax.lax.fori_loop(0, 2, lambda _, x: x * value, x)


def jitted(value):
    return lambda x: jax.jit(lambda x: x * value)(x)


@pytest.mark.parametrize(
    ("make", "first", "second"),
    [
        (lambda f: f, jnp.sin, jnp.cos),
        (lambda k: lambda x: x**k, 2, 3),
        (lambda k: lambda x: x[k:][:1], 0, 1),
        (lambda swap: lambda x: x - x.T if swap else x.T - x, True, False),
        (looped, 2.0, 3.0),
        (looped, 0.0, -0.0),
        (jitted, np.ones((2, 2), np.float32), np.eye(2, dtype=np.float32)),
    ],
)
def test_different_computations_are_different_programs(make, first, second):
    assert program(make(first)) == program(make(first))
    (a, constants), (b, others) = (
        tracing.trace(make(value), jax.ShapeDtypeStruct((2, 2), np.float32))
        for value in (first, second)
    )
    # Some versions of JAX lift more values out of inner functions than others.
    assert a != b or [np.asarray(c).tobytes() for c in constants] != [
        np.asarray(c).tobytes() for c in others
    ]


def test_custom_derivatives_count_only_for_gradients():
    def with_slope(slope):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        return lambda rows: qdp_jax.angle(identity(rows))

    assert program(with_slope(1.0)) == program(with_slope(2.0))
    for slope in (1.0, 2.0):

        def entry(x, slope=slope):
            return qdp_jax.fidelity_kernel(x, np.zeros((1, 1)), encoding=with_slope(slope))[0, 0]

        gradient = jax.grad(entry)(jnp.full((1, 1), 0.3))
        np.testing.assert_allclose(gradient, -slope * np.sin(0.6), rtol=1e-5)


@pytest.mark.parametrize("function", [qdp_jax.encode, qdp_jax.fidelity_kernel])
@pytest.mark.parametrize(
    ("rows", "words"), [([[3, 4, 5]], "has 3 values"), ([[0, 1], [3, 4]], "has the norm 5,")]
)
def test_results_that_are_not_states_are_pointed_out(function, rows, words):
    with pytest.warns(RuntimeWarning, match=f"not states: a row {words}"):
        function(rows, encoding=lambda v: v)


def test_invalid_rows_are_not_taken_for_wrong_norms():
    x = [[0.0, 0.0], [3.0, 4.0]]
    states = qdp_jax.encode(x, encoding=lambda rows: qdp_jax.amplitude(rows), invalid="zero")
    np.testing.assert_allclose(states, [[0, 0], [0.6, 0.8]], atol=1e-6)
