"""`as_torch` against the same functions written in PyTorch."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from tests.encodings.test_functions import compilations  # noqa: F401
from tests.interop.common import each_place, peer

torch = peer("torch")
from qdp_jax.torch import as_torch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
close = torch.testing.assert_close


def tensor(*shape, dtype=torch.float64, device="cpu", seed=0):
    values = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))
    return values.to(device).requires_grad_()


def model(weights, x, *, observable):
    return qdp_jax.expectation(qdp_jax.Circuit(2).ry(x).ry(weights).cx((0, 1)), observable)


@each_place
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_circuit_trains(dtype, place):
    weights, x = tensor(2, dtype=dtype, device=place), tensor(5, 2, dtype=dtype, device=place)
    found = pickle.loads(pickle.dumps(as_torch(model)))(weights, x, observable="Z1")
    expected = (weights + x).cos().prod(1)
    close(found, expected)
    close(*(torch.autograd.grad(y.square().sum(), (weights, x)) for y in (found, expected)))


@each_place
def test_a_kernel_matrix_trains_on_constant_rows(place):
    def matrix(scale, x):
        return qdp_jax.fidelity_kernel(scale[None] * x, encoding="angle")

    scale, x = tensor(3, device=place), np.random.default_rng(0).normal(size=(4, 3))
    rows = scale * torch.tensor(x, device=place)
    found, expected = as_torch(matrix)(scale, x), (rows[:, None] - rows).cos().square().prod(2)
    close(found, expected)
    close(*(torch.autograd.grad(y.sum(), scale) for y in (found, expected)))


def test_structures_integers_and_complex_numbers():
    @as_torch
    def function(values, index, power):
        picked = values["z"][index] ** power * values["x"].sum()
        return {"picked": picked, "rest": (jnp.argmax(values["x"]), jnp.abs(values["z"]))}

    z, x, index = tensor(3, dtype=torch.complex128), tensor(2), torch.tensor([2, 0])
    result = function({"z": z, "x": x}, index, 3)
    close(result, {"picked": z[index] ** 3 * x.sum(), "rest": (x.argmax(), z.abs())})

    def floats(z, x):
        result = function({"z": z, "x": x}, index, 3)
        return result["picked"], result["rest"][1]

    assert torch.autograd.gradcheck(floats, (z, x), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(floats, (z, x))


def test_torch_func():
    def expected(a, b):
        return (a.sin() * b).sum() ** 2

    function, a, b = as_torch(lambda a, b: jnp.sum(jnp.sin(a) * b) ** 2), tensor(3, 4), tensor(3)
    close(*(torch.func.vmap(torch.func.hessian(f), (1, None))(a, b) for f in (function, expected)))


def test_a_jitted_function_is_traced_once_for_each_shape_and_constant():
    traces = []

    @as_torch
    @functools.partial(jax.jit, static_argnums=1)
    def function(x, factor):
        traces.append(factor)
        return x * factor

    for factor in (2, 2, 3, 2):
        close(function(torch.ones(2), factor), torch.full((2,), float(factor)))
    assert traces == [2, 3]
    assert not jax.enable_x64.value
    with pytest.raises(TypeError, match="hashable, got a set"):
        function(torch.ones(2), {1})


@each_place
@pytest.mark.parametrize("kind", [float, np.atleast_1d, jnp.float32])
def test_closed_over_values_are_those_of_the_call(kind, place, compilations):  # noqa: F811
    settings, x = {}, tensor(3, device=place)
    function = as_torch(lambda x: jnp.sin(settings["scale"] * jax.nn.relu(x)))
    for scale, next_scale in [(0.5, 2.0), (2.0, 3.0)]:
        settings["scale"], later = kind(scale), kind(next_scale)
        compilations.clear()
        found, expected = function(x), torch.sin(scale * x.relu())
        settings["scale"] = later
        close(found, expected)
        close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))
    assert not compilations


def test_a_custom_gradient_follows_its_closure_too():
    identity, slopes, x = jax.custom_vjp(lambda x: x), [], tensor(2)
    identity.defvjp(lambda x: (x, None), lambda _, gradient: (slopes[-1] * gradient,))
    function = as_torch(lambda x: identity(x))
    for slope in (-1.0, -0.5):
        slopes.append(slope)
        close(torch.autograd.grad(function(x).sum(), x)[0], torch.full_like(x, slope))


def test_the_backward_pass_does_not_run_the_function_again():
    runs = []

    @jax.jit
    def function(x):
        jax.debug.callback(lambda: runs.append(1))
        return jnp.exp(x)

    x = tensor(2)
    result = as_torch(function)(x)
    expected = result.detach().clone()
    # What was saved is not the result's memory.
    result.data.zero_()
    for count in 1, 2:
        (gradient,) = torch.autograd.grad(result.sum(), x, retain_graph=True)
        jax.effects_barrier()
        close(gradient, expected)
        assert len(runs) == count


def test_a_function_without_a_derivative_runs_until_one_is_asked_for():
    x = tensor(3)
    result = as_torch(lambda x: jax.pure_callback(np.sin, x, x))(x)
    close(result, x.sin())
    with pytest.raises(ValueError, match="do not support JVP"):
        result.sum().backward()


def test_a_closed_over_key_and_branch():
    settings = {}
    function = as_torch(
        lambda x: x + jax.random.uniform(settings["key"]) if settings["noisy"] else (x, x)
    )
    for seed in (0, 1):
        settings.update(key=jax.random.key(seed), noisy=True)
        assert function(torch.zeros(())).item() == jax.random.uniform(jax.random.key(seed))
    settings["noisy"] = False
    assert function(torch.zeros(())) == (0, 0)


@each_place
def test_64_bit_integers_are_whole(place):
    large, add = 2**32 + 5, as_torch(lambda a, b: a + b)
    close(add(torch.tensor(large, device=place), 1), torch.tensor(large + 1, device=place))
    for given in (large, np.int64(large), np.array(large)):
        assert add(given, 1).item() == large + 1
    assert as_torch(jnp.square)(torch.tensor(2**20, device=place)).item() == 2**40


def test_a_result_that_cannot_fit():
    with pytest.raises(MemoryError, match="RESOURCE_EXHAUSTED"):
        as_torch(lambda x: jnp.broadcast_to(x, (2**25, 2**25)))(torch.ones(()))


def test_integers_leave_floats_at_32_bits():
    x = tensor(3, dtype=torch.float32)
    found = as_torch(lambda x, k: x[k] * jnp.ones(2))(x, torch.tensor([2, 0]))
    close(found, x[[2, 0]])
    close(torch.autograd.grad(found.sum(), x)[0], torch.tensor([1.0, 0, 1]))


@each_place
def test_vectorised_jacobians_and_hessians(place):
    def expected(a, b):
        return a.sin() * b.sum()

    function, functional = as_torch(lambda a, b: jnp.sin(a) * b.sum()), torch.autograd.functional
    inputs = tensor(3, device=place), tensor(2, device=place)
    for strategy in ("reverse-mode", "forward-mode"):
        found = functional.jacobian(function, inputs, vectorize=True, strategy=strategy)
        close(found, functional.jacobian(expected, inputs))

    def jacobian(f):
        return lambda *x: functional.jacobian(f, x, create_graph=True, vectorize=f is function)

    found = functional.jacobian(jacobian(function), inputs, vectorize=True)
    close(found, functional.jacobian(jacobian(expected), inputs))
    found = functional.hessian(lambda *x: function(*x).sum(), inputs, vectorize=True)
    close(found, functional.hessian(lambda *x: expected(*x).sum(), inputs))
