"""The kernels as a GPU gets them: in use, within their arrays, and compiled for each vendor."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest

import qdp_jax
from qdp_jax.pallas_kernels.backend import tickets
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.circuit import step_kernel
from tests.circuits import oracle
from tests.circuits.common import (
    angles_of,
    assert_relatively_close,
    assert_states_close,
    circuit_of,
    layered_calls,
    with_angles,
)
from tests.pallas_kernels import addresses, compiling
from tests.pallas_kernels.interpreting import UnorderedGpu, through_triton

KERNELS = {"circuit", "circuit_backward", "paulis", "paulis_backward"}


def training(qubits, rows, layers=1, real=np.float32, **options):
    """A function that takes every kernel, and its argument."""
    calls = layered_calls(0, qubits, rows, layers, real)

    def loss(angles):
        circuit = circuit_of(qubits, with_angles(calls, angles), **options)
        return qdp_jax.expectation(circuit, {"Z0": 1, f"X0 Y{qubits - 1}": 2}).sum()

    return jax.grad(loss), angles_of(calls)


def launches(qubits, layers, gpu="sm_90", real=np.float32):
    lowered = compiling.lower_for(gpu, *training(qubits, 3, layers, real))
    return [call.launcher for call in compiling.kernel_calls(lowered)]


@compiling.each_vendor
def test_a_state_that_fits_a_multiprocessor_takes_one_launch_each_way(gpu):
    assert launches(12, 3, gpu) == [compiling.launcher_for(gpu)] * len(KERNELS)


def test_depth_adds_no_kernels():
    assert len(launches(14, 13)) == len(launches(14, 39)) <= 8


def test_rows_that_fit_the_l2_cache_take_one_launch_each_way():
    assert len(launches(16, 10)) == len(KERNELS) < len(launches(16, 10, gpu="sm_80"))


@pytest.mark.gpu
def test_the_kernels_run_by_default():
    function, angles = training(9, 3)
    assert len(compiling.kernel_calls(jax.jit(function).lower(angles))) == len(KERNELS)


@pytest.fixture
def small_cache(monkeypatch):
    """So that a small batch is read ahead too, or taken in groups over several launches."""
    monkeypatch.setattr(step_kernel, "_AHEAD_BYTES", 1 << 17)
    monkeypatch.setattr(step_kernel, "_GROUP_BYTES", 1 << 18)
    monkeypatch.setattr(step_kernel, "_MOST_JOINED_BYTES", 1 << 16)
    monkeypatch.setattr(step_kernel, "_MOST_JOINED_SLOTS", 8)
    step_kernel._launch.clear_cache()
    yield
    step_kernel._launch.clear_cache()


def test_a_small_cache_makes_small_batches_read_ahead(small_cache):
    kernels = compiling.printed_kernels("sm_90", *training(14, 5))
    reading_ahead = {kernel.name for kernel in kernels if "prefetch" in kernel.source}
    assert reading_ahead == {"qdp_circuit", "qdp_circuit_backward"}


@pytest.mark.parametrize(
    ("qubits", "rows", "real"),
    [(3, 21, "f"), (7, 3, "f"), (13, 9, "f"), (14, 5, "f"), (19, 1, "d")],
)
def test_addresses(qubits, rows, real, x64, small_cache):
    found = addresses.audit(Target("cuda", "NVIDIA H200"), *training(qubits, rows, real=real))
    assert {name for name, _ in found} == KERNELS
    assert not [(name, faults) for name, faults in found if faults]


@pytest.mark.parametrize(
    ("gpu", "qubits", "rows", "real"),
    [
        *((gpu, 13, 9, np.float32) for gpu in compiling.FAMILIES),
        *((gpu, 9, 3, np.float64) for gpu in compiling.FAMILIES),
        ("sm_90", 4, 3, np.float32),
        ("gfx942", 4, 3, np.float32),
    ],
)
def test_they_compile_to_machine_code(gpu, qubits, rows, real, x64, small_cache):
    kernels = compiling.machine_code(gpu, *training(qubits, rows, real=real))
    assert {kernel.name for kernel in kernels} == {f"qdp_{name}" for name in KERNELS}


@pytest.mark.parametrize(
    ("qubits", "rows", "is_joined"), [(3, 2, False), (13, 5, True), (14, 1, False)]
)
def test_states_from_the_printed_source(qubits, rows, is_joined, small_cache):
    calls, gpu = layered_calls(0, qubits, rows, 2), UnorderedGpu(running=7)

    def state(angles):
        return circuit_of(qubits, with_angles(calls, angles)).state()

    states = through_triton(state, angles_of(calls), gpu=gpu)
    assert_states_close(states, oracle.states(qubits, calls, rows))
    assert (gpu.waits > 0) == is_joined


def assert_gradients_agree(actual, *case):
    plain, angles = training(*case, implementation="xla")
    for ours, theirs in zip(*map(jax.tree.leaves, [actual, jax.jit(plain)(angles)]), strict=True):
        assert_relatively_close(ours, np.asarray(theirs))


def test_gradients_from_the_printed_source():
    assert_gradients_agree(through_triton(*training(8, 2)), 8, 2)


def test_gradients_of_rows_in_groups(small_cache):
    function, angles = training(13, 3, 3, implementation="interpret")
    with mock.patch.object(tickets, "draw", wraps=tickets.draw) as draw:
        assert_gradients_agree(jax.jit(function)(angles), 13, 3, 3)
    assert draw.called


@pytest.mark.gpu
@pytest.mark.parametrize(("qubits", "rows", "layers"), [(13, 1001, 4), (16, 101, 20), (17, 2, 4)])
def test_programs_that_wait_for_each_other_give_the_same_every_time(qubits, rows, layers):
    function, angles = training(qubits, rows, layers)
    function = jax.jit(function)
    first = function(angles)
    assert_gradients_agree(first, qubits, rows, layers)
    for _ in range(20):
        np.testing.assert_array_equal(function(angles)[0], first[0])


def _train_beside_another_process(ready):
    function, angles = training(16, 101, 4)
    function = jax.jit(function)
    first = jax.device_get(function(angles))
    ready.wait(timeout=300)
    end = time.monotonic() + 3
    while time.monotonic() < end:
        # Enough launches in a row that the GPU switches processes in the middle of some.
        for gradients in [function(angles) for _ in range(20)]:
            np.testing.assert_array_equal(gradients[0], first[0])
    return first


@pytest.mark.gpu
def test_programs_wait_for_each_other_while_two_processes_share_the_gpu():
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(2, spawn) as pool:
        results = list(pool.map(_train_beside_another_process, [manager.Barrier(2)] * 2))
    for gradients in results:
        assert_gradients_agree(gradients, 16, 101, 4)
