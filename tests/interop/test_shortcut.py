"""Repeated calls of `encode` on a GPU tensor, and the replies through which they hear of faults."""

import concurrent.futures

import jax
import numpy as np
import pytest

import qdp_jax
from qdp_jax import _job, _replies, _resident, _shortcut, _tensors
from qdp_jax._upload import mailbox
from tests import oracle


@pytest.mark.parametrize(("invalid", "reply"), [("raise", 2), ("nan", -1)])
def test_the_handler_replies_with_the_first_invalid_row(invalid, reply):
    job = _job.prepare(_job.resolve("angle", None), 3, np.float32, invalid=invalid, on_host=False)
    device, x = jax.devices()[0], oracle.sample("angle", 3, (5,))
    broken = np.where(np.isin(np.arange(5), [2, 4])[:, None], np.float32(np.nan), x)
    assert mailbox.handlers_run(device)

    def encode(rows):
        return _replies.encoder(job)(jax.device_put(rows, device), device)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(encode, [x, broken] * 20))
    assert [number for _, number in results] == [-1, reply] * 20
    assert max(oracle.error(states, oracle.angle(x)) for states, _ in results[::2]) < 5e-6


@pytest.fixture
def torch():
    _shortcut._remembered.clear()
    return pytest.importorskip("torch")


def test_a_call_with_an_unhashable_keyword_is_not_remembered(torch):
    tensor = torch.ones(1, 2)
    call = _shortcut.Call(tensor, "angle", np.array(2))
    assert call.repeat() is None
    call.remember(None, None, None)
    assert not _shortcut._remembered


def test_a_tensor_with_no_address_goes_the_long_way(torch, monkeypatch):
    call = _shortcut.Call(torch._efficientzerotensor((1, 2)), "angle", None)
    monkeypatch.setitem(_shortcut._remembered, call._key, (None, None, None))
    monkeypatch.setattr(_tensors, "torch_stream", lambda _: pytest.fail("It took the shortcut."))
    assert call.repeat() is None


@pytest.fixture
def long_ways(monkeypatch):
    calls, encode_rows = [], _resident.encode_rows
    monkeypatch.setattr(
        _resident, "encode_rows", lambda *a, **k: calls.append(1) or encode_rows(*a, **k)
    )
    return calls


@pytest.mark.gpu
@pytest.mark.parametrize("name", oracle.ENCODINGS)
@pytest.mark.parametrize("wide", [False, True])
def test_repeats_read_the_values_of_the_moment(name, wide, torch, long_ways):
    for seed in range(4):
        x = oracle.sample(name, 4, (3,), seed=seed).reshape(3, -1)
        tensor = torch.from_numpy(x.astype(f"{x.dtype.kind}{8 if wide else 4}")).cuda()
        torch.cuda.synchronize()
        states = qdp_jax.encode(tensor, 4, name)
        tensor.zero_()
        assert states.dtype == np.complex64
        assert oracle.error(states, oracle.state(name, x[:, 0] if name == "basis" else x, 4)) < 5e-6
    assert len(long_ways) == 1


@pytest.mark.gpu
def test_a_repeat_that_differs_is_not_taken_for_the_last(torch):
    x = oracle.sample("amplitude", 2, (4,)) * (1 + 2j)
    tensor = torch.from_numpy(x).cuda()
    shifted = torch.cat([tensor[0, :1], tensor.flatten()])[1:].view(4, 4)
    for view, values in [(tensor.T, x.T), (tensor.conj(), x.conj()), (shifted, x)]:
        torch.cuda.synchronize()
        qdp_jax.encode(tensor)
        assert oracle.error(qdp_jax.encode(view), oracle.amplitude(values)) < 5e-6
    assert qdp_jax.encode(tensor, 3).shape == (4, 8)
    with pytest.raises(TypeError, match="must be an integer"):
        qdp_jax.encode(tensor, 3.0)
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda: qdp_jax.encode(tensor))()
    tensor[2] = 0
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=r"Row 2 .*norm is zero"):
        qdp_jax.encode(tensor)
    assert np.isnan(qdp_jax.encode(tensor, invalid="nan")[2]).all()


@pytest.mark.gpu
def test_a_repeat_survives_the_deletion_of_its_view(torch):
    tensor = torch.tensor([[3.0, 4.0]]).cuda()
    for _ in range(3):
        assert oracle.error(qdp_jax.encode(tensor), np.array([[0.6, 0.8]])) < 5e-6
        _shortcut._view(tensor.data_ptr(), tensor.shape, tensor.dtype, 0).delete()
