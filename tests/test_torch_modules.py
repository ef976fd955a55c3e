import copy
import functools
import json
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax.compat import pennylane, qiskit
from tests import oracle
from tests.interop.common import each_place

torch = pytest.importorskip("torch")
from qdp_jax.torch import Encoder, Loader  # noqa: E402

# An encoding, the shape of its input, and whether that is complex.
DIFFERENTIABLE = {
    "amplitude": ("amplitude", (2, 3), False),
    "complex amplitude": ("amplitude", (2, 3), True),
    "angle": ("angle", (2, 2), False),
    "phase": ("phase", (2, 1, 2), False),
    "iqp": ("iqp", (3,), False),
    "iqp-z": ("iqp-z", (2, 2), False),
    "product_state": (qdp_jax.product_state, (2, 2, 2), True),
    "padded": (functools.partial(pennylane.amplitude_embedding, pad_with=0.5j), (2, 3), False),
    "angle_embedding": (pennylane.angle_embedding, (2, 2), False),
    "iqp_embedding": (pennylane.iqp_embedding, (2, 2), False),
    "z_feature_map": (qiskit.z_feature_map, (2, 2), False),
    "zz_feature_map": (qiskit.zz_feature_map, (2, 2), False),
    "raw_feature_vector": (qiskit.raw_feature_vector, (2, 2), True),
    "own": (lambda x: qdp_jax.diagonal_state(x[:, :2], x[:, 2:] ** 2), (2, 3), False),
}


def random(shape, place="cpu", dtype=torch.float64, seed=0):
    values = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))
    return values.to(place).requires_grad_()


@each_place
@pytest.mark.parametrize("name", oracle.ENCODINGS)
def test_values(name, place):
    x = oracle.sample(name, 3, (2, 3))
    states = Encoder(name, 3)(torch.from_numpy(x).to(place))
    assert (states.dtype, states.device.type) == (torch.complex64, place)
    assert oracle.error(states.cpu().numpy(), oracle.state(name, x, 3)) < 5e-6


@each_place
@pytest.mark.parametrize("case", DIFFERENTIABLE)
def test_gradcheck(case, place):
    encoding, shape, is_complex = DIFFERENTIABLE[case]
    x = random(shape, place, torch.complex128 if is_complex else torch.float64)
    assert torch.autograd.gradcheck(Encoder(encoding), x)


@each_place
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")
@pytest.mark.parametrize("case", ["complex amplitude", "iqp"])
def test_forward_mode_and_second_derivatives(case, place):
    encoding, shape, is_complex = DIFFERENTIABLE[case]
    x = random(shape, place, torch.complex128 if is_complex else torch.float64)
    assert torch.autograd.gradcheck(Encoder(encoding), x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(Encoder(encoding), x, check_fwd_over_rev=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")
def test_torch_func():
    def loss(encode, x):
        return (encode(x) * torch.tensor([1, 2j, -3, 4 + 1j])).sum().real

    def plain(x):
        return torch.exp(1j * torch.stack([0 * x[0], x[0], x[1], x[0] + x[1]])) / 2

    x = random((2, 5)).detach()
    for transform in (torch.func.grad, torch.func.hessian):
        ours, expected = (
            torch.vmap(transform(functools.partial(loss, encode)), 1)(x)
            for encode in (Encoder("phase"), plain)
        )
        torch.testing.assert_close(ours, expected)


@each_place
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradient_has_the_inputs_type(dtype, place):
    x = torch.full((4,), 0.5, dtype=dtype, device=place, requires_grad=True)
    Encoder(dtype=torch.float32)(x)[0].square().backward()
    torch.testing.assert_close(x.grad, x.new_tensor([0.75, -0.25, -0.25, -0.25]))


def test_basis_has_no_slope():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    (Encoder("basis", 2)(x) * torch.arange(4)).sum().real.backward()
    assert x.grad.tolist() == [0, 0]


@each_place
def test_invalid_rows(place):
    x = torch.tensor([[[3.0, 4.0], [0.0, 0.0]]], device=place, requires_grad=True)
    with pytest.raises(ValueError, match=r"Row \(0, 1\) has no valid state"):
        Encoder()(x)
    Encoder(invalid="zero")(x)[..., 0].real.sum().backward()
    torch.testing.assert_close(x.grad, x.new_tensor([[[0.128, -0.096], [0, 0]]]))


def test_mistakes():
    with pytest.raises(ValueError, match="Unknown encoding: amplitud"):
        Encoder("amplitud")
    with pytest.raises(TypeError, match="got ndarray"):
        Encoder()(np.ones(2))
    with pytest.raises(MemoryError, match="bytes"):
        Encoder("angle")(torch.ones(4096, 30))
    x = random((2,)) * 1
    states = Encoder()(x)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        states.abs().sum().backward()


@each_place
def test_closed_over_values_are_those_of_the_call(place):
    x, scale = random((2, 1), place), np.ones((1, 1))
    encoder = Encoder(lambda rows: qdp_jax.angle(scale * rows))
    for value in (1.0, 2.0):
        found, expected = encoder(x)[:, :1].real, torch.cos(value * x)
        scale *= 2
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))


@pytest.mark.parametrize("encoding", ["angle", lambda rows: qdp_jax.angle(rows)])
def test_a_vectorised_jacobian(encoding):
    x, encoder = random((1,)), Encoder(encoding)
    found = torch.autograd.functional.jacobian(lambda x: encoder(x).real, x, vectorize=True)
    torch.testing.assert_close(found, torch.stack([-x.sin(), x.cos()]))


def test_options_can_be_assigned():
    x, scales = random((2, 2)).detach(), [1.0]
    encoder = Encoder("amplitude")
    encoder.num_qubits = 2
    assert oracle.error(encoder(x).numpy(), oracle.state("amplitude", x.numpy(), 2)) < 1e-12

    def scaled(rows):
        return qdp_jax.angle(rows * scales[0])

    for scales[0] in (1.0, 2.0):
        encoder.encoding = scaled
        assert oracle.error(encoder(x).numpy(), oracle.angle(scales[0] * x.numpy())) < 1e-12
    with pytest.raises(ValueError, match="Unknown encoding"):
        encoder.encoding = "angel"
    assert encoder.encoding is scaled


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracers_that_would_freeze_the_states_are_refused():
    from torch.fx.experimental.proxy_tensor import make_fx

    x = torch.ones(1, 2)
    for trace in (torch.jit.trace, torch.export.export, lambda model, xs: make_fx(model)(*xs)):
        with pytest.raises(RuntimeError, match="cannot trace or export"):
            trace(Encoder(), (x,))


def test_a_sparse_tensor_gets_its_gradient():
    x = torch.tensor([[3.0, 0, 4]]).to_sparse().requires_grad_()
    Encoder()(x)[0, 0].real.backward()
    torch.testing.assert_close(x.grad.to_dense(), torch.tensor([[0.128, 0, -0.096]]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*\\.grad attribute")
def test_a_model_can_be_copied_pickled_and_compiled():
    x = random((2, 2))
    model = torch.nn.Sequential(Encoder(functools.partial(qdp_jax.angle, order="big")))
    expected = oracle.angle(x.numpy(force=True), "big")
    compiled = torch.compile(model, backend="eager")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled):
        states = other(x)
        assert states.requires_grad
        assert oracle.error(states.numpy(force=True), expected) < 1e-12


@pytest.mark.gpu
def test_a_step_on_a_busy_side_stream():
    def step(x):
        weights = torch.ones(4, device="cuda", requires_grad=True)
        Encoder(invalid="nan")(x * weights)[:, 0].real.sum().backward()
        return weights.grad

    batches = [random((64, 4), "cuda", torch.float32, seed).detach() for seed in range(8)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(batches[-1] + 1)
        torch.cuda._sleep(400_000_000)
        gradients = [step(x) for x in batches]
    torch.cuda.synchronize()
    for x, gradient in zip(batches, gradients, strict=True):
        weights = torch.ones(4, device="cuda", requires_grad=True)
        torch.nn.functional.normalize(x * weights)[:, 0].sum().backward()
        torch.testing.assert_close(gradient, weights.grad, rtol=1e-4, atol=1e-4)


@each_place
def test_loader_in_a_data_loader(place, tmp_path):
    x = oracle.sample("angle", 3, (10,), dtype=np.float64)
    np.save(tmp_path / "x.npy", x)
    options = {"labels": torch.arange(10), "shuffle": True, "dtype": torch.complex128}
    dataset = Loader(tmp_path / "x.npy", "angle", batch_size=4, device=place, **options)
    loader = torch.utils.data.DataLoader(dataset, batch_size=None)
    assert len(loader) == 3
    states, labels = map(torch.cat, zip(*loader, strict=True))
    assert (states.device.type, labels.device.type, labels.dtype) == (place, place, torch.int64)
    assert sorted(labels.tolist()) == list(range(10)) != labels.tolist()
    assert oracle.error(states.cpu().numpy(), oracle.angle(x[labels.tolist()])) < 1e-12
    assert jnp.zeros(1).dtype == np.float32


def test_loader_resumes_and_keeps_string_labels():
    def loader():
        return Loader(np.eye(4), batch_size=1, labels=list("abcd"), shuffle=True)

    first, second = loader(), loader()
    batches = iter(first)
    next(batches)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    rest, resumed = ([(s.abs().argmax().item(), *y) for s, y in it] for it in (batches, second))
    assert rest == resumed
    assert [label for _, label in rest] == ["abcd"[index] for index, _ in rest]
    assert len(rest) == 3


def test_loader_widens_labels_that_numpy_lacks():
    ((_, labels),) = Loader(np.eye(2), batch_size=2, labels=torch.tensor([0.5, 3]).bfloat16())
    assert labels.tolist() == [0.5, 3]


def test_loader_refuses_workers(monkeypatch):
    monkeypatch.setattr(torch.utils.data, "get_worker_info", object)
    with pytest.raises(RuntimeError, match="num_workers=0"):
        next(iter(Loader(np.eye(4), batch_size=2)))
