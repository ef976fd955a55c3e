"""The kernels as a GPU gets them: in use, within their arrays, and compiled for each vendor."""

import logging
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest

import qdp_jax
from qdp_jax._circuits.engines import gpu_plans
from qdp_jax._core import devices
from qdp_jax.pallas_kernels.backend import tickets
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.circuit import order, step_kernel
from tests.circuits import oracle
from tests.circuits.common import (
    angles_of,
    assert_gradient,
    assert_relatively_close,
    assert_states_close,
    circuit_of,
    layered_calls,
    random_products,
    random_states,
    random_unitaries,
    slopes_of,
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
    assert len(launches(15, 14)) == len(launches(15, 42)) <= 8


def test_rows_that_fit_the_l2_cache_take_one_launch_each_way():
    assert len(launches(16, 10)) == len(KERNELS) < len(launches(16, 10, gpu="sm_80"))


@pytest.mark.gpu
def test_the_kernels_run_by_default():
    function, angles = training(9, 3)
    assert len(compiling.kernel_calls(jax.jit(function).lower(angles))) == len(KERNELS)


@pytest.fixture
def small_cache(monkeypatch):
    """So that a small batch is read ahead too, or taken in groups over several launches.

    `test_rotations.py` has the kernel that would otherwise take these sizes.
    """
    monkeypatch.setattr(gpu_plans, "_steps_cost", lambda *_: 0)
    monkeypatch.setattr(step_kernel, "_AHEAD_BYTES", 1 << 18)
    monkeypatch.setattr(order, "_GROUP_BYTES", 1 << 19)
    monkeypatch.setattr(step_kernel, "_MOST_JOINED_BYTES", 1 << 17)
    monkeypatch.setattr(step_kernel, "_MOST_JOINED_SLOTS", 8)
    monkeypatch.setattr(step_kernel, "_FORWARD_SPARE_BITS", 0)
    step_kernel._launch.clear_cache()
    yield
    step_kernel._launch.clear_cache()


def test_a_small_cache_makes_small_batches_read_ahead(small_cache):
    kernels = compiling.printed_kernels("sm_90", *training(15, 5))
    reading_ahead = {kernel.name for kernel in kernels if "prefetch" in kernel.source}
    assert reading_ahead == {"qdp_circuit", "qdp_circuit_backward"}


@pytest.mark.parametrize(
    ("qubits", "rows", "real"),
    [(3, 21, "f"), (7, 3, "f"), (14, 5, "f"), (15, 5, "f"), (19, 1, "d")],
)
def test_addresses(qubits, rows, real, x64, small_cache):
    found = addresses.audit(Target("cuda", "NVIDIA H200"), *training(qubits, rows, real=real))
    assert {name for name, _ in found} == KERNELS
    assert not [(name, faults) for name, faults in found if faults]


@pytest.mark.parametrize(
    ("gpu", "qubits", "rows", "real"),
    [
        *((gpu, 14, 9, np.float32) for gpu in compiling.FAMILIES),
        *((gpu, 9, 3, np.float64) for gpu in compiling.FAMILIES),
        ("sm_90", 4, 3, np.float32),
        ("sm_100", 13, 3, np.float32),
        ("gfx942", 4, 3, np.float32),
    ],
)
def test_they_compile_to_machine_code(gpu, qubits, rows, real, x64, small_cache):
    kernels = compiling.machine_code(gpu, *training(qubits, rows, real=real))
    assert {kernel.name for kernel in kernels} == {f"qdp_{name}" for name in KERNELS}


def test_on_hopper_a_forward_pass_holds_14_qubits_in_one_program():
    calls = layered_calls(0, 14, 2, 2)

    def state(angles):
        return circuit_of(14, with_angles(calls, angles)).state()

    (kernel,) = compiling.machine_code("sm_90", state, angles_of(calls))
    assert kernel.shared_bytes >= 8 << 14
    assert addresses.audit(Target("cuda", "NVIDIA H200"), state, angles_of(calls)) == [
        ("circuit", [])
    ]
    assert_states_close(through_triton(state, angles_of(calls)), oracle.states(14, calls, 2))


@pytest.mark.parametrize(
    ("qubits", "rows", "is_joined"), [(3, 2, False), (14, 3, True), (15, 1, False)]
)
def test_states_from_the_printed_source(qubits, rows, is_joined, small_cache):
    calls, gpu = layered_calls(0, qubits, rows, 2), UnorderedGpu(running=7)

    def state(angles):
        return circuit_of(qubits, with_angles(calls, angles)).state()

    states = through_triton(state, angles_of(calls), gpu=gpu)
    assert_states_close(states, oracle.states(qubits, calls, rows))
    assert (gpu.waits > 0) == is_joined


def matrix_training(qubits, rows, dtype=np.complex64, **options):
    """Blocks of both sizes, shared and not, with controls."""
    rng, wires = np.random.default_rng(0), list(range(qubits))
    calls = [("unitary", (wires[-2:], ()), random_unitaries(rng, 4))]
    calls += [("unitary", (wires[:1], wires[1:3]), random_unitaries(rng, 2))]
    if qubits >= 5:
        calls += [("unitary", (wires[:5], ()), random_unitaries(rng, rows, 32))]
    initial, cotangents = (random_states(seed, rows, qubits, dtype) for seed in (0, 1))

    def loss(matrices):
        circuit = circuit_of(qubits, with_angles(calls, matrices), initial=initial, **options)
        return (circuit.state() * cotangents).real.sum()

    return jax.grad(loss), [x.astype(dtype) for x in angles_of(calls)]


@pytest.mark.parametrize(("qubits", "rows"), [(3, 2), (14, 3)])
def test_the_matrix_kernels_addresses(qubits, rows):
    found = addresses.audit(Target("cuda", "NVIDIA H200"), *matrix_training(qubits, rows))
    assert {name for name, _ in found} == {"matrix", "matrix_backward"}
    # Only the block with controls leaves some amplitudes alone.
    assert all(set(faults) <= {addresses.FAULTS[2]} for _, faults in found)
    assert qubits < 5 or [] in [faults for _, faults in found]


@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [*((gpu, np.complex64) for gpu in compiling.FAMILIES), ("sm_120", np.complex128)],
)
def test_the_matrix_kernels_compile_to_machine_code(gpu, dtype, x64):
    kernels = compiling.machine_code(gpu, *matrix_training(12, 2, dtype))
    assert {kernel.name for kernel in kernels} == {"qdp_matrix", "qdp_matrix_backward"}


def test_matrix_gradients_from_the_printed_source():
    native, matrices = matrix_training(12, 2)
    actual = through_triton(*matrix_training(12, 2))
    for ours, theirs in zip(actual, native(matrices), strict=True):
        assert_relatively_close(ours, np.asarray(theirs))


def test_ten_thousand_products_take_as_many_kernels_as_a_thousand():
    def calls(count):
        total = dict.fromkeys(random_products(0, 12, count), 1.0)
        function = jax.grad(lambda states: qdp_jax.expectation(states, total).sum() ** 2)
        return compiling.kernel_calls(
            compiling.lower_for("sm_90", function, random_states(0, 2, 12))
        )

    assert len(calls(10_000)) == len(calls(1000)) == 2


@pytest.mark.parametrize("implementation", ["interpret", pytest.param(None, marks=pytest.mark.gpu)])
def test_outside_jit_a_new_circuit_compiles_nothing(implementation, caplog, monkeypatch):
    # So that the angles are joined as on a GPU.
    monkeypatch.setattr(devices, "is_host", lambda device: False)

    def check(seed):
        rng, calls = np.random.default_rng(seed), []
        for _ in range(20 + 9 * seed):
            first, second = rng.permutation(5)[:2].tolist()
            calls.append((rng.choice(["rx", "ry", "rz"]), [(first,)], rng.random(1, "f")))
            calls.append(("cx", [(first, second)], None))
        calls.insert(9 + seed, ("unitary", ((seed, 4), ()), random_unitaries(rng, 4).astype("F")))

        def value(angles):
            circuit = circuit_of(5, with_angles(calls, angles), implementation=implementation)
            return qdp_jax.expectation(circuit, "Z0 X1")

        def expected(angles):
            states = oracle.states(5, with_angles(calls, angles), 1)
            return oracle.expectation(states, "Z0 X1")[0]

        angles = angles_of(calls)
        assert_gradient([jax.grad(value)(angles)], slopes_of(expected, [angles]), 2e-5)

    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        check(0)
        assert "Compiling" in caplog.text
        caplog.clear()
        check(1)
        check(2)
    assert "Compiling" not in caplog.text


def assert_gradients_agree(actual, *case):
    plain, angles = training(*case, implementation="xla")
    for ours, theirs in zip(*map(jax.tree.leaves, [actual, jax.jit(plain)(angles)]), strict=True):
        assert_relatively_close(ours, np.asarray(theirs))


def test_gradients_from_the_printed_source():
    assert_gradients_agree(through_triton(*training(8, 2)), 8, 2)


def test_gradients_of_rows_in_groups(small_cache):
    function, angles = training(14, 3, 3, implementation="interpret")
    with mock.patch.object(tickets, "draw", wraps=tickets.draw) as draw:
        assert_gradients_agree(jax.jit(function)(angles), 14, 3, 3)
    assert draw.called


@pytest.mark.gpu
@pytest.mark.parametrize(("qubits", "rows", "layers"), [(14, 501, 4), (16, 101, 20), (17, 2, 4)])
@pytest.mark.parametrize("transforms", [False, True])
def test_programs_that_wait_for_each_other_give_the_same_every_time(
    qubits, rows, layers, transforms, monkeypatch
):
    if transforms:
        monkeypatch.setattr(gpu_plans, "_steps_cost", lambda *_: 0)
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
