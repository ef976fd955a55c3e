"""`encode` on a NumPy matrix whose form it has seen before."""

import jax
import numpy as np
import pytest

import qdp_jax
from qdp_jax._core import forking, memory
from qdp_jax._eager import from_host, host_fast_path, job, pinned_flag
from qdp_jax.pallas_kernels.backend.target import INTERPRETER
from tests import oracle

X = np.random.default_rng(0).random((16, 4))


@pytest.fixture(autouse=True)
def _flags_on_a_cpu(monkeypatch):
    def take(_flag, states):
        """Stands in for the kernel's store, which the interpreter makes to a copy."""
        return min(np.flatnonzero(np.isnan(states).any(1)), default=-1)

    job._remembered.cache_clear()
    job._row_counts.cache_clear()
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(pinned_flag, "can_serve", lambda job, _: not job.spec.is_opaque)
        monkeypatch.setattr(pinned_flag.backends, "device_target", lambda _: INTERPRETER)
        monkeypatch.setattr(pinned_flag.PinnedFlag, "take", take)


@pytest.fixture
def long_ways(monkeypatch):
    """The calls that took no shortcut, after one on `X`."""
    qdp_jax.encode(X)
    calls, encode_blocks = [], from_host.encode_blocks

    def counted(*arguments):
        calls.append(arguments)
        return encode_blocks(*arguments)

    monkeypatch.setattr(from_host, "encode_blocks", counted)
    return calls


@pytest.mark.usefixtures("route")
def test_a_repeat_reads_its_own_rows_in_any_layout(long_ways):
    for x in (X + 1, X[::-1], np.asfortranarray(X), np.tile(X, 2)[:, ::2]):
        states = qdp_jax.encode(x)
        assert oracle.error(states, oracle.amplitude(x)) < 5e-6
        assert not states.committed
    assert oracle.error(qdp_jax.encode(X * 1e300), oracle.amplitude(X)) < 5e-6
    assert not long_ways


def test_a_repeat_names_an_invalid_row(long_ways):
    x = X.copy()
    x[9, 2] = np.inf
    with jax.debug_nans(True), pytest.raises(qdp_jax.InvalidRowError, match=r"Row 9 .* column 2"):
        qdp_jax.encode(x)
    assert not long_ways


def test_a_repeat_runs_at_once_under_jit(long_ways):
    assert oracle.error(jax.jit(lambda: qdp_jax.encode(X))(), oracle.amplitude(X)) < 5e-6
    assert not long_ways


def test_another_form_is_no_repeat(long_ways):
    assert qdp_jax.encode(X, 3).shape == (16, 8)
    assert qdp_jax.encode(X, encoding="angle").shape == (16, 16)
    assert qdp_jax.encode(X, dtype="float32").dtype == np.float32
    assert qdp_jax.encode(0 * X, invalid="zero").sum() == 0
    assert oracle.error(qdp_jax.encode(X.astype(">f4")), oracle.amplitude(X)) < 5e-6
    with jax.enable_x64(True):
        assert qdp_jax.encode(X).dtype == np.complex128
    assert len(long_ways) == 6


def test_a_repeat_goes_to_the_device_that_is_asked_for():
    for device in jax.devices()[:2] * 2:
        with jax.default_device(device):
            assert qdp_jax.encode(X).device == device
        assert qdp_jax.encode(X, device=device).committed


def test_batch_axes_and_rounded_counts_are_not_remembered():
    for count in (1, 2):  # The first counts are never rounded.
        qdp_jax.encode(X[:count])
    host_fast_path._remembered.clear()
    for x in (X.reshape(2, 8, 4), X[0], X[:3]):
        assert qdp_jax.encode(x).shape == x.shape
    assert not host_fast_path._remembered


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.ma.masked_less(X, 0.5), {}, "masked"),
        (X, {"num_qubits": 2.0}, "num_qubits"),
        (X, {"columns": [0]}, "columns"),
        (X, {"nulls": "skip"}, "nulls"),
        (X, {"invalid": ["raise"]}, "invalid"),
        (X, {"device": "gpu"}, "device"),
    ],
)
def test_bad_arguments_are_still_refused(data, options, message):
    qdp_jax.encode(X)
    qdp_jax.encode(X, 2)
    with pytest.raises((TypeError, ValueError), match=message):
        qdp_jax.encode(data, **options)


def test_a_repeat_is_refused_without_memory_or_after_a_fork(monkeypatch):
    qdp_jax.encode(X)
    monkeypatch.setattr(memory, "free_if_short", lambda *_: 0)
    with pytest.raises(MemoryError, match="16 states"):
        qdp_jax.encode(X)
    monkeypatch.undo()
    monkeypatch.setattr(forking, "_is_child", True)
    with pytest.raises(RuntimeError, match="forked"):
        qdp_jax.encode(X)
