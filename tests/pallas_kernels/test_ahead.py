"""A backward pass's kernels are compiled beside the forward pass's, and come out the same."""

import concurrent.futures
import threading
from unittest import mock

import jax
import numpy as np
import pytest

import qdp_jax
from qdp_jax.pallas_kernels.backend import ahead, compiler, installed
from qdp_jax.pallas_kernels.circuit import step_kernel
from tests.pallas_kernels import compiling

X = np.ones((3, 7), np.float32)


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Each compiled kernel's name, and whether another thread compiled it."""
    found, start = [], ahead.start

    def stand_in(request):
        found.append((request.name, threading.current_thread() is not threading.main_thread()))
        return compiler.Compiled(f".entry {request.name}() {{}}".encode(), 0)

    def start_and_wait():
        before = set(threading.enumerate())
        start()
        for thread in set(threading.enumerate()) - before:
            thread.join()

    monkeypatch.setenv("QDP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(installed, "triton_version", lambda: "3.6.0")
    monkeypatch.setattr(installed, "local_devices", lambda platform: [])
    monkeypatch.setattr(compiler, "compile_kernel", stand_in)
    monkeypatch.setattr(ahead, "start", start_and_wait)
    step_kernel._launch.clear_cache()
    yield found
    step_kernel._launch.clear_cache()


def lower(function, x=X):
    return compiling.lower_as_installed(*compiling.GPUS["sm_90"], function, x)


def energy(x):
    return qdp_jax.expectation(qdp_jax.Circuit(7).ry(x).cx((0, 1)).rx(x), "Z1").sum() ** 2


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (jax.grad(energy), X),
        (jax.vmap(jax.grad(energy)), np.stack([X, X])),
        (jax.grad(energy), X.astype(np.float64)),
    ],
)
def test_each_backward_kernel_is_compiled_once_and_ahead(function, x, compiled):
    with jax.enable_x64(x.dtype == np.float64):
        lower(function, x)
    assert compiled == [
        ("qdp_circuit_backward", True),
        ("qdp_circuit", False),
        ("qdp_paulis_backward", True),
        ("qdp_paulis", False),
    ]


def test_an_encoder_s_too(compiled):
    lower(jax.value_and_grad(lambda x: qdp_jax.angle(x).real.sum()), np.ones((3, 13), "f"))
    assert [is_ahead for _, is_ahead in compiled] == [True, False]


def test_nothing_is_ahead_without_a_backward_pass_or_with_a_full_cache(compiled):
    lower(jax.grad(energy))
    with mock.patch.object(ahead, "_quietly") as ran:
        lower(jax.grad(energy))
        lower(energy, X[:2])
        lower(lambda x: jax.jvp(energy, [x], [x]), X[:1])
    assert len(compiled) > 4
    assert not ran.called


def test_an_error_is_left_to_the_caller_s_thread(compiled, monkeypatch):
    stand_in = compiler.compile_kernel

    def failing(request):
        if request.name == "qdp_circuit_backward":
            raise compiler.DoesNotFitError("too large")
        return stand_in(request)

    monkeypatch.setattr(compiler, "compile_kernel", failing)
    monkeypatch.setattr("qdp_jax._core.backends._warned_of", set())
    with pytest.warns(RuntimeWarning, match="plain-XLA.*too large") as warned:
        lower(jax.grad(energy))
    assert len(warned) == 1


@compiling.needs_triton
def test_kernels_compiled_side_by_side_come_out_the_same():
    """The two vendors set LLVM's options differently."""
    function = jax.grad(energy)
    requests = [
        each for gpu in ("sm_90", "gfx942") for each in compiling.printed_kernels(gpu, function, X)
    ]
    with concurrent.futures.ThreadPoolExecutor(len(requests)) as threads:
        together = list(threads.map(compiler.compile_kernel, requests))
    assert together == list(map(compiler.compile_kernel, requests))
