"""`as_torch` against the same functions written in PyTorch."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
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


def test_it_is_compiled_once_for_each_shape_and_constant():
    traces = []

    @as_torch
    def function(x, factor):
        traces.append(factor)
        return x * factor

    for factor in (2, 2, 3, 2):
        close(function(torch.ones(2), factor), torch.full((2,), float(factor)))
    assert traces == [2, 3]
    assert not jax.enable_x64.value
    with pytest.raises(TypeError, match="hashable, got a set"):
        function(torch.ones(2), {1})
