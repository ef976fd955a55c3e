"""The first invalid row, as a kernel reports it through pinned memory."""

import concurrent.futures
import ctypes
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax._core.row_counts import RowCounts
from qdp_jax._eager import pinned_flag
from qdp_jax._eager.job import prepare
from qdp_jax._encodings.registry import resolve
from qdp_jax._upload import slots
from qdp_jax.pallas_kernels import invalid_flag
from qdp_jax.pallas_kernels.backend import launch
from qdp_jax.pallas_kernels.backend.target import INTERPRETER
from tests import oracle


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize(("rows", "invalid"), [(1, [0]), (33, []), (70, [69]), (64, [40, 2])])
def test_the_search_finds_the_first_invalid_row(rows, invalid, dtype):
    states = np.ones((rows, 4), dtype)
    states[invalid] = np.nan
    flag = jax.ShapeDtypeStruct((1, 1), np.int32)
    options = {"name": "search", "programs": 1, "warps": 4, "target": INTERPRETER}
    (number,) = launch.launch(invalid_flag.search, [jnp.asarray(states)], [flag], **options)
    assert number.item() == min(invalid, default=-1)


def test_a_flag_is_awaited_where_its_array_lies():
    device = jax.devices("cpu")[0]
    flag, running = (
        pinned_flag.PinnedFlag.blank(device),
        types.SimpleNamespace(is_ready=lambda: False),
    )
    assert not flag.array.committed
    word = ctypes.c_int32.from_address(flag.array.unsafe_buffer_pointer())
    threading.Timer(0.12, setattr, (word, "value", 7)).start()
    assert flag.take(running) == 7
    assert pinned_flag.PinnedFlag.blank(device) is flag
    with pytest.raises(RuntimeError, match="did not reach the host"):
        flag.take(jnp.ones(1))
    assert pinned_flag.PinnedFlag.blank(device) is not flag


def test_a_device_whose_flags_are_lost_says_so(monkeypatch):
    monkeypatch.setattr(pinned_flag.backends, "device_target", lambda _: INTERPRETER)
    slots.warn_once.cache_clear()
    # The interpreter stores to a copy of the flag.
    with pytest.warns(RuntimeWarning, match="small batches take.*did not reach the host"):
        assert not pinned_flag._flags_arrive.__wrapped__(jax.devices("cpu")[0])


@pytest.mark.parametrize("on_host", [True, False])
def test_encode_takes_its_errors_from_the_flag(on_host, monkeypatch):
    device, taken = jax.devices("cpu")[0], []

    def take(_flag, states):
        """Stands in for the kernel's store, which the interpreter makes to a copy."""
        taken.append(len(states))
        return min(np.flatnonzero(np.isnan(states).any(1)), default=-1)

    monkeypatch.setattr(pinned_flag, "can_serve", lambda *_: True)
    monkeypatch.setattr(pinned_flag.backends, "device_target", lambda _: INTERPRETER)
    monkeypatch.setattr(pinned_flag.PinnedFlag, "take", take)
    monkeypatch.setattr(RowCounts, "size", lambda *_: 16)
    monkeypatch.setattr(RowCounts, "choose", lambda *_: 16)

    def encode(x):
        return qdp_jax.encode(
            x if on_host else jax.device_put(x, device), 1, "angle", device=device
        )

    x = oracle.sample("angle", 1, (5,))
    assert oracle.error(encode(x), oracle.angle(x)) < 5e-6
    x[4] = np.inf
    with pytest.raises(qdp_jax.InvalidRowError, match=r"Row 4 .* inf in column 0"):
        encode(x)
    assert taken == [16, 16]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "invalid", "dtype"),
    [
        (5, "raise", "complex64"),
        (5, "nan", "complex64"),
        (invalid_flag.MAX_SEARCHED, "raise", "float64"),
        (invalid_flag.MAX_SEARCHED + 1, "raise", "float32"),
    ],
)
def test_threads_each_learn_of_their_own_rows(rows, invalid, dtype):
    with jax.enable_x64(dtype == "float64"):
        job = prepare(resolve("angle", None), 3, np.float32, dtype=dtype, invalid=invalid)
    device, x = jax.devices()[0], oracle.sample("angle", 3, (rows,))
    broken = x.copy()
    broken[[-3, -1]] = np.nan
    assert pinned_flag.can_serve(job, device)

    def encode(values):
        states, flag = pinned_flag.encoder(job, device, rows)(jax.device_put(values, device))
        return states, flag.take(states)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(encode, [x, broken] * 20))
    assert [number for _, number in results] == [-1, rows - 3 if job.raises else -1] * 20
    assert max(oracle.error(states, oracle.angle(x)) for states, _ in results[::2]) < 5e-6


@pytest.mark.gpu
def test_a_flag_comes_only_once_the_states_are_finished():
    torch = pytest.importorskip("torch")
    from qdp_jax.compat.qumat import QdpEngine

    torch.manual_seed(0)
    engine, tensor = QdpEngine(), torch.empty(512, 1 << 16, device="cuda")
    for _ in range(20):
        expected = tensor.normal_()[-1].double()
        # PyTorch's stream is not made to wait, and this is the last row to be written.
        last = torch.from_dlpack(engine.encode(tensor, 16))[-1].clone()
        assert (last - expected / expected.norm()).norm() < 5e-6


@pytest.mark.gpu
def test_the_flag_costs_no_copy_of_the_states():
    job, device = prepare(resolve("angle", None), 16, np.float32), jax.devices()[0]
    function = jax.jit(pinned_flag.encode_and_flag, static_argnums=(0, 1))
    compiled = function.lower(job, device, jnp.ones((64, 16)), jnp.ones((1, 1), np.int32)).compile()
    assert "qdp_invalid_flag" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 1 << 16
