"""Input that is pinned already, and uploads beside a CUDA graph's capture.

Without a GPU, native/stress.cc covers both against a stand-in driver.
"""

import numpy as np
import pytest

import qdp_jax
from qdp_jax._upload import diagnostics
from tests.upload.common import output_of, random, start


def unstaged_bytes(call):
    before = diagnostics.counters()
    result = call()
    return result, diagnostics.counters().since(before).unstaged_bytes


@pytest.fixture
def pinned():
    torch = pytest.importorskip("torch")
    return lambda x: torch.from_numpy(x).pin_memory()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [8, 300])  # Through a landing buffer, and too large for one.
@pytest.mark.parametrize("function", [qdp_jax.upload, qdp_jax.encode])
def test_pinned_input_is_not_staged(pinned, function, rows):
    x = random(rows, 1 << 16, dtype=np.float32)
    tensor = pinned(x)
    result, unstaged = unstaged_bytes(lambda: function(tensor))
    tensor.zero_()
    assert unstaged == x.nbytes
    norms = np.linalg.norm(x.astype(float), axis=1, keepdims=True)
    np.testing.assert_allclose(result, x if function is qdp_jax.upload else x / norms, rtol=2e-6)


@pytest.mark.gpu
def test_only_what_needs_no_conversion_goes_unstaged(pinned):
    x = random(32, 1 << 16, dtype=np.float32)
    held, wide = pinned(x).numpy(), pinned(x.astype(np.float64)).numpy()
    cases = [(held[3:, :], True), (held[:, ::2], False), (wide, False), (x, False)]
    for array, is_direct in cases:
        result, unstaged = unstaged_bytes(lambda array=array: qdp_jax.upload(array))
        assert unstaged == is_direct * array.nbytes
        np.testing.assert_array_equal(result, array)


@pytest.mark.gpu
def test_a_graph_is_captured_while_a_loader_reads_ahead():
    pytest.importorskip("torch")
    script = """
        import time, warnings, torch
        warnings.simplefilter("error", RuntimeWarning)
        x = np.random.default_rng(0).random((64 * 24, 1 << 16), np.float32)
        value = torch.ones(8, device="cuda")
        value * 2
        batches, graphs = iter(qdp_jax.Loader(x, batch_size=64, prefetch=12)), []
        for number, states in enumerate(batches):
            if number < 3:  # The loader's thread has work for some time yet.
                graphs.append(torch.cuda.CUDAGraph())
                with torch.cuda.stream(torch.cuda.Stream()):
                    graphs[-1].capture_begin()
                    doubled = value * 2
                    time.sleep(0.2)
                    graphs[-1].capture_end()
            row = x[64 * number].astype(float)
            np.testing.assert_allclose(states[0], row / np.linalg.norm(row), atol=1e-7)
        value.fill_(4)
        graphs[-1].replay()
        print(number, doubled.sum().item())
    """
    assert output_of(start(script)) == "23 64.0"
