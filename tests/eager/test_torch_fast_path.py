"""Repeated calls of `encode` on a GPU tensor."""

import jax
import numpy as np
import pytest

import qdp_jax
from qdp_jax._core import memory
from qdp_jax._eager import from_device, job, torch_fast_path
from qdp_jax.compat.qumat import QdpEngine
from tests import oracle


@pytest.fixture
def torch():
    torch_fast_path._remembered.clear()
    job._remembered.cache_clear()
    job._row_counts.cache_clear()  # With the row counts that other tests have used.
    return pytest.importorskip("torch")


def test_a_call_with_an_unhashable_keyword_is_not_remembered(torch):
    tensor, key = torch.ones(1, 2), ("angle", np.array(2))
    assert torch_fast_path.repeat(key, tensor) is None
    torch_fast_path.remember(key, tensor, None, None, None)
    assert not torch_fast_path._remembered


def test_a_tensor_with_no_address_goes_the_long_way(torch, monkeypatch):
    monkeypatch.setitem(torch_fast_path._remembered, "key", (None, None, 0))
    monkeypatch.setattr(torch_fast_path, "_view", lambda *_: pytest.fail("It took the shortcut."))
    assert torch_fast_path.repeat("key", torch._efficientzerotensor((1, 2))) is None


@pytest.fixture
def long_ways(monkeypatch):
    calls, encode_rows = [], from_device.encode_rows
    monkeypatch.setattr(
        from_device, "encode_rows", lambda *a, **k: calls.append(1) or encode_rows(*a, **k)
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
    with jax.disable_jit(), pytest.raises(ValueError, match="Row 2 "):
        qdp_jax.encode(tensor)


@pytest.mark.gpu
def test_a_repeat_survives_the_deletion_of_its_view(torch):
    tensor = torch.tensor([[3.0, 4.0]]).cuda()
    for _ in range(3):
        assert oracle.error(qdp_jax.encode(tensor), np.array([[0.6, 0.8]])) < 5e-6
        torch_fast_path._view(tensor.data_ptr(), (tensor.shape, tensor.dtype, 0)).delete()


@pytest.mark.gpu
@pytest.mark.parametrize("name", oracle.ENCODINGS)
@pytest.mark.parametrize(("precision", "bound"), [("float32", 5e-6), ("float64", 1e-12)])
def test_repeats_of_the_drop_in(name, precision, bound, torch, long_ways):
    engine, side, results = QdpEngine(precision=precision), torch.cuda.Stream(), []
    batches = [oracle.sample(name, 4, (3,), seed=seed) for seed in range(4)]
    for x in batches:
        tensor = torch.from_numpy(x.reshape(3, -1)).cuda()
        results.append(engine.encode(tensor, 4, name.replace("_", "-")))
    assert len(long_ways) == 1
    # Each is taken in another way: only the second is the one that a repeat prepares for.
    taken = [torch.from_dlpack(result) for result in results[:2]]
    with torch.cuda.stream(side):
        taken.append(torch.from_dlpack(results[2]))
    taken.append(torch.from_dlpack(results[3].__dlpack__()))
    for x, result, states in zip(batches, results, taken, strict=True):
        assert oracle.error(states.cpu().numpy(), oracle.state(name, x, 4)) < bound
        with pytest.raises(RuntimeError, match="already consumed"):
            torch.from_dlpack(result)


@pytest.mark.gpu
def test_the_drop_in_still_refuses_what_follows_a_good_call(torch, monkeypatch):
    engine, tensor = QdpEngine(), torch.ones(256, 1 << 16, device="cuda")
    for _ in range(2):
        engine.encode(tensor, 16)
    with pytest.raises(RuntimeError, match="must be a positive integer"):
        engine.encode(tensor, 16.0)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "free_bytes", lambda _: 1000)
        with pytest.raises(MemoryError, match="1,000 are free"):
            engine.encode(tensor, 16)
    tensor[200] = 0
    with pytest.raises(RuntimeError, match="Sample 200 has zero or non-finite norm"):
        engine.encode(tensor, 16)
