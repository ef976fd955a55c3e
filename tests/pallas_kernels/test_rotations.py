"""The kernel that applies X products one by one: its plans, when it is chosen, and its results."""

import contextlib
import functools
import itertools
from unittest import mock

import jax
import numpy as np
import pytest

import qdp_jax
from qdp_jax.pallas_kernels.circuit import order, step_kernel
from qdp_jax.pallas_kernels.circuit.rotations import kernel, plan, tiles
from qdp_jax.pallas_kernels.circuit.rotations.tables import Tables
from qdp_jax.pallas_kernels.circuit.steps import Entry
from tests.circuits import oracle
from tests.circuits.common import (
    angles_of,
    assert_gradient,
    assert_states_close,
    circuit_of,
    layered_calls,
    random_calls,
    random_states,
    random_unitaries,
    slopes_of,
    with_angles,
)
from tests.pallas_kernels import addresses, compiling
from tests.pallas_kernels.interpreting import TARGET, UnorderedGpu, through_triton

TILES = {tiles.tile_for(np.dtype(t), back) for t in "FD" for back in (False, True)}


def span_of(masks):
    return functools.reduce(lambda span, mask: span | {x ^ mask for x in span}, masks, {0})


def random_steps(rng, qubits):
    """Each entry's code is its number. Some masks have only low bits, and some come twice."""
    pool = [*range(1, 8), *(1 << np.arange(qubits)).tolist(), *rng.integers(1, 1 << qubits, 20)]
    numbers = itertools.count()
    sizes = rng.choice([0, 1, 5, 16, 70], 7)
    return [[Entry(int(m), next(numbers)) for m in rng.choice(pool, size)] for size in sizes]


@pytest.mark.parametrize("tile", sorted(TILES, key=str))
@pytest.mark.parametrize("seed", range(6))
def test_a_plan_keeps_the_order_that_matters_and_long_loads(tile, seed):
    qubits, starts_with_x = tile.bits + 1 + seed % 2, seed % 3 == 0
    steps = random_steps(np.random.default_rng(seed), qubits)
    applied = []
    for visit in plan.visits_for(steps, starts_with_x, qubits, tile):
        assert len(span_of(visit.basis)) == 1 << qubits
        held = list(range(tile.bits))
        for stage in visit.stages:
            held = tile.after_exchange(held) if stage.exchanges else held
            for place, entry in stage.rotations.items():
                assert visit.basis[place] == entry.mask
                assert held.index(place) in tile.thread_places
            applied += [(entry, False) for entry in stage.phases]
            applied += [(entry, True) for entry in stage.rotations.values()]
        for places in range(5), held[:5]:
            assert span_of(visit.basis[place] for place in places) >= set(range(1 << tile.low))

    kinds = itertools.cycle([starts_with_x, not starts_with_x])
    given = [(entry, is_x) for step, is_x in zip(steps, kinds, strict=False) for entry in step]
    assert sorted(applied) == sorted(given)
    for (first, first_is_x), (second, second_is_x) in itertools.combinations(applied, 2):
        if first_is_x != second_is_x and (first.mask & second.mask).bit_count() % 2:
            assert first.code < second.code


def kernels_of(qubits, calls, gpu="sm_90"):
    def state(angles):
        return circuit_of(qubits, with_angles(calls, angles)).state()

    return {each.name for each in compiling.printed_kernels(gpu, state, angles_of(calls))}


def test_it_is_chosen_where_it_is_quicker():
    pairs = list(itertools.combinations(range(15), 2))
    wide = [("rxx", pairs, np.ones(len(pairs), "f"))]
    assert kernels_of(15, layered_calls(0, 15, 2, 2)) == {"qdp_rotations"}
    assert kernels_of(14, layered_calls(0, 14, 2, 2)) == {"qdp_circuit"}
    assert kernels_of(15, layered_calls(0, 15, 2, 2), "sm_100") == {"qdp_circuit"}
    assert kernels_of(15, wide) == {"qdp_circuit"}
    stretch = [*layered_calls(0, 15, 2, 9), ("unitary", ((0,), ()), np.eye(2, dtype="F"))]
    assert kernels_of(15, stretch * 3) == {"qdp_circuit", "qdp_matrix"}


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_it_takes_deep_layers_at_20_qubits_both_ways(real, x64):
    calls = layered_calls(0, 20, 2, 10, real)

    def loss(angles):
        return circuit_of(20, with_angles(calls, angles)).state().real.sum()

    kernels = compiling.printed_kernels("sm_90", jax.grad(loss), angles_of(calls))
    assert {each.name for each in kernels} == {"qdp_rotations", "qdp_rotations_backward"}


def test_no_share_has_many_gradients_to_keep():
    """The first steps need few visits, and so crowd their phases into those."""
    rng, tile = np.random.default_rng(0), tiles.tile_for(np.dtype("F"), is_backward=True)
    masks = [[8]] * 200 + rng.integers(1, 1 << 16, (200, 16)).tolist()
    visits = plan.visits_for([[Entry(mask, 0) for mask in step] for step in masks], False, 16, tile)
    (shares,) = kernel.RotationKernel(16, np.dtype("F"), False, TARGET, tile).launches(visits)
    assert Tables(*shares.tables).phase_codes.shape[1] <= kernel._MOST_STAGES_WITH_PHASES


@contextlib.contextmanager
def in_shares(is_joined):
    """Takes this kernel whatever it costs, three visits at a time, and checks that it ran."""
    kernel._run_share.clear_cache()
    with (
        mock.patch("qdp_jax._circuits.engines.gpu_plans._rotations_cost", return_value=0),
        mock.patch.object(kernel, "_MOST_VISITS", 3),
        mock.patch.object(kernel, "_MOST_JOINED_BYTES", 1 << 23 if is_joined else 0),
        mock.patch.object(step_kernel, "_FORWARD_SPARE_BITS", 0),
        mock.patch.object(order, "_GROUP_BYTES", 0),
        mock.patch.object(kernel, "_launch", wraps=kernel._launch) as launch,
    ):
        yield
    kernel._run_share.clear_cache()
    assert launch.called


def mixed_calls(qubits, rows, real):
    """Random gates, a step of many phases, X on the lowest bits, and angles of whole eighths."""
    each = [(wire,) for wire in range(qubits)]
    pairs = list(itertools.combinations(range(10), 2))
    return [
        *random_calls(qubits, qubits, rows, 8, real),
        *layered_calls(0, qubits, rows, 1, real),
        ("rzz", pairs, np.linspace(-9, 9, len(pairs), dtype=real)),
        ("rx", each, (np.pi / 2 * np.arange(qubits)).astype(real)),
    ]


CASES = pytest.mark.parametrize(
    ("implementation", "qubits", "real", "is_joined"),
    [
        ("interpret", 14, np.float32, True),
        ("interpret", 11, np.float64, False),
        *(
            pytest.param("pallas", qubits, real, is_joined, marks=pytest.mark.gpu)
            for qubits, real in [(15, np.float32), (13, np.float64)]
            for is_joined in (False, True)
        ),
    ],
)


@pytest.fixture(autouse=True)
def _only_hopper_has_it(request):
    if request.node.get_closest_marker("gpu") and "NVIDIA H" not in jax.devices()[0].device_kind:
        pytest.skip("needs a Hopper card")


@CASES
def test_states_and_gradients(implementation, qubits, real, is_joined, x64):
    rows, dtype = 3, np.result_type(real, 1j)
    calls, cotangents = mixed_calls(qubits, rows, real), random_states(1, rows, qubits, dtype)
    point = angles_of(calls), random_states(0, rows, qubits, dtype)

    def states(angles, initial):
        options = {"initial": initial, "implementation": implementation}
        return circuit_of(qubits, with_angles(calls, angles), **options).state()

    @jax.jit
    def both_ways(*point):
        result, pull_back = jax.vjp(states, *point)
        return result, pull_back(cotangents)

    def loss(angles, initial):
        result = oracle.states(qubits, with_angles(calls, angles), rows, initial)
        return (result * cotangents).real.sum()

    with in_shares(is_joined):
        actual, gradient = both_ways(*point)
    is_wide = real == np.float64
    assert_states_close(
        actual, oracle.states(qubits, calls, rows, point[1]), 1e-12 if is_wide else 1e-5
    )
    assert_gradient(gradient, slopes_of(loss, point), 1e-10 if is_wide else 2e-5)


@pytest.mark.parametrize("implementation", ["interpret", pytest.param(None, marks=pytest.mark.gpu)])
def test_from_zero_with_an_invalid_row_and_a_matrix(implementation):
    calls = layered_calls(0, 14, 3, 9)
    calls += [("unitary", ((0, 13), ()), random_unitaries(np.random.default_rng(0), 4).astype("F"))]
    x, valid = calls[0][2].copy(), np.array([0, 2])
    x[1, 5] = np.nan

    def states(x):
        changed = [("ry", calls[0][1], x), *calls[1:]]
        return circuit_of(14, changed, implementation=implementation).state()

    with in_shares(is_joined=True):
        actual = np.asarray(jax.jit(states)(x))
    assert np.isnan(actual[1].view("f")).all()
    assert_states_close(actual[valid], oracle.states(14, calls, 3)[valid])


@pytest.mark.gpu
def test_the_same_layer_a_thousand_times_keeps_the_norm():
    first, *layer = layered_calls(0, 15, 2, 1)
    circuit = circuit_of(15, [first, *layer * 1000])
    states = np.asarray(jax.jit(qdp_jax.Circuit.state)(circuit), complex)
    np.testing.assert_allclose(np.linalg.norm(states, axis=1), 1, atol=8e-5)


@pytest.mark.gpu
def test_thirty_qubits(large):
    x = np.linspace(0.1, 2.9, 30, dtype=np.float32)

    def value(x):
        return qdp_jax.expectation(qdp_jax.Circuit(30).ry(x).cx((0, 29)), "Z29")

    with in_shares(is_joined=False):
        actual, gradient = jax.jit(jax.value_and_grad(value))(x)
    expected = np.zeros(30)
    expected[[0, 29]] = -np.sin(x[[0, 29]]) * np.cos(x[[29, 0]])
    np.testing.assert_allclose(actual, np.cos(x[0]) * np.cos(x[29]), atol=1e-5)
    np.testing.assert_allclose(gradient, expected, atol=1e-5)


def training(qubits, rows, real=np.float32):
    calls = layered_calls(0, qubits, rows, 1, real)
    cotangents = random_states(0, rows, qubits, np.result_type(real, 1j))

    def loss(angles):
        return (circuit_of(qubits, with_angles(calls, angles)).state() * cotangents).real.sum()

    return jax.grad(loss), angles_of(calls)


def test_the_printed_source_in_any_order_of_programs():
    function, angles = training(14, 1)
    gpu = UnorderedGpu(running=7)
    with in_shares(is_joined=True):
        actual = through_triton(function, angles, gpu=gpu)
    assert gpu.waits > 0
    for ours, theirs in zip(*map(jax.tree.leaves, [actual, function(angles)]), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("is_joined", [False, True])
def test_addresses(is_joined):
    with (
        in_shares(is_joined),
        mock.patch.object(kernel, "_run_share", kernel._run_share.__wrapped__),
    ):
        found = dict(addresses.audit(TARGET, *training(14, 5)))
    assert found["rotations"] == []
    # No term reads the gradients that only pad a table.
    assert set(found["rotations_backward"]) <= {addresses.FAULTS[2]}


@pytest.mark.parametrize(("real", "is_joined"), [(np.float32, True), (np.float64, False)])
def test_it_compiles_to_machine_code(real, is_joined, x64):
    with in_shares(is_joined):
        kernels = compiling.machine_code("sm_90", *training(14, 1, real))
    assert {each.name for each in kernels} == {"qdp_rotations", "qdp_rotations_backward"}
