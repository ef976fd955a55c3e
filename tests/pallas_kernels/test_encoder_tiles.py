"""Ways through the kernels that small inputs with the default tiles do not take."""

import dataclasses
import functools
from unittest import mock

import jax
import numpy as np
import pytest

import qdp_jax
from qdp_jax._core import backends
from qdp_jax.compat import pennylane, qiskit
from qdp_jax.pallas_kernels.backend import installed, launch
from qdp_jax.pallas_kernels.backend.call import Call
from qdp_jax.pallas_kernels.backend.target import INTERPRETER, Target
from qdp_jax.pallas_kernels.diagonal import mirrored_teams
from qdp_jax.pallas_kernels.diagonal import states as diagonal_states
from qdp_jax.pallas_kernels.diagonal import tiles as diagonal_tiles
from qdp_jax.pallas_kernels.diagonal.butterfly_pass import butterfly_pass
from qdp_jax.pallas_kernels.diagonal.diagonal_pass import diagonal_pass
from qdp_jax.pallas_kernels.normalise import tiles as normalise_tiles
from qdp_jax.pallas_kernels.normalise.states import normalised_states
from qdp_jax.pallas_kernels.product import read_ahead
from qdp_jax.pallas_kernels.product import tiles as product_tiles
from tests import oracle
from tests.common import each_kernel_mode


def target_of(implementation):
    if implementation == "interpret":
        return INTERPRETER
    return backends.device_target(jax.devices()[0], implementation)


def traced(function, x, **options):
    """The result and its launches, from a new program that reuses none of an earlier test's."""
    calls = []

    def record(*fields):
        calls.append(Call(*fields))
        return calls[-1]

    with mock.patch.object(launch, "Call", record):
        return np.asarray(jax.jit(lambda x: function(x, **options))(x)), calls


def names(calls):
    return [call.name.removeprefix("qdp_") for call in calls]


@each_kernel_mode
@pytest.mark.parametrize(
    ("way", "kernel"),
    [
        ({}, "after_norms"),
        ({"works_alone": True}, "alone"),
        ({"lag": 9}, "lagged"),
        ({"lag": 12, "turn": 4}, "lagged"),
        ({"lag": 0}, "lagged"),
    ],
    ids=["two launches", "alone", "lagged", "in turns", "programs that give up waiting"],
)
def test_long_rows(way, kernel, implementation, monkeypatch):
    tile = normalise_tiles.NormaliseTile(1, 128, 2, **way)
    monkeypatch.setattr(normalise_tiles, "normalise_tile", lambda *_: tile)
    x = oracle.sample("angle", 700, (3,))
    x[0, :128], x[0, 300:] = 0, x[0, 300:] * 1e30
    x[1, -1] = np.nan
    states, calls = traced(
        normalised_states,
        x,
        out=jax.ShapeDtypeStruct((3, 1024), np.complex64),
        working_dtype=np.float32,
        tolerance=None,
        fill=np.nan,
        target=target_of(implementation),
    )
    assert (names(calls)[-1], calls[-1].warps) == (f"normalise_{kernel}", tile.warps)
    assert np.isnan(states[1]).all()
    assert oracle.error(states[::2], oracle.amplitude(x[::2])) < 5e-6


def test_unmeasured_cards_get_the_safe_tiles():
    shape = 1024, 1 << 16, 1 << 16, 4
    for kind in ("NVIDIA A100-SXM4-80GB", "NVIDIA GeForce RTX 4090", "gfx942", ""):
        assert normalise_tiles.normalise_tile(*shape, Target("cuda", kind)).lag is None
    assert normalise_tiles.normalise_tile(*shape, Target("cuda", "NVIDIA H200")).lag


@each_kernel_mode
def test_reading_ahead_changes_no_state(implementation, monkeypatch):
    monkeypatch.setattr(
        product_tiles, "Bursts", functools.partial(product_tiles.Bursts, 4096, 1024, 64)
    )
    x = oracle.sample("angle", 3, (1001,))
    with mock.patch.object(read_ahead, "load", wraps=read_ahead.load) as fetch:
        states, _ = traced(qdp_jax.phase, x, implementation=implementation)
    assert fetch.called == target_of(implementation).is_large
    assert oracle.error(states, oracle.phase(x)) < 5e-6


@each_kernel_mode
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_butterfly_passes_of_every_size(dtype, implementation, x64):
    target, rng = target_of(implementation), np.random.default_rng(0)
    for bits in (1, 6, 7, 8, 9, 10) if dtype == np.complex64 else (1, 5, 7, 8):
        for tile in diagonal_tiles.butterfly_tiles(8, 8 + bits, dtype, target):
            states = rng.normal(size=(2, 1 << tile.bits, 2 << tile.start)).view(complex)
            expected = oracle.hadamard(states.swapaxes(1, 2)).swapaxes(1, 2).reshape(1, -1)
            run = functools.partial(
                butterfly_pass, gain=2 ** (-tile.bits / 2), tile=tile, target=target
            )
            result = jax.jit(run)(states.reshape(1, -1).astype(dtype))
            assert oracle.error(result, expected) < 4 * np.finfo(dtype).eps * np.linalg.norm(states)


@each_kernel_mode
@pytest.mark.parametrize(
    ("qubits", "dtype", "bound", "invalid"),
    [
        (1, "complex64", 5e-6, "nan"),
        (5, "complex64", 5e-6, "zero"),
        (4, "complex128", 1e-11, "nan"),
    ],
)
def test_states_that_a_thread_holds(qubits, dtype, bound, invalid, implementation, x64):
    x = oracle.sample("iqp", qubits, (35,), size=1000, dtype=np.finfo(dtype).dtype)
    x[33, -1] = np.inf
    states = np.asarray(qdp_jax.iqp(x, order="big", invalid=invalid, implementation=implementation))
    np.testing.assert_array_equal(states[33].view(x.dtype), np.nan if invalid == "nan" else 0)
    good = np.arange(35) != 33
    assert oracle.error(states[good], oracle.iqp(x[good], order="big")) < bound


@each_kernel_mode
@pytest.mark.parametrize(
    ("qubits", "invalid"), [(11, "nan"), (12, "nan"), (14, "zero"), (15, "nan"), (16, "zero")]
)
def test_summed_and_mirrored_passes(qubits, invalid, implementation):
    x = oracle.sample("iqp", qubits, (3,), size=1000)
    x[1, -1] = np.inf
    # With no phases all the weight falls on one amplitude, the most that float16 has to hold.
    x[2] = 0
    states = np.asarray(qdp_jax.iqp(x, order="big", invalid=invalid, implementation=implementation))
    np.testing.assert_array_equal(states[1].view(np.float32), np.nan if invalid == "nan" else 0)
    assert oracle.error(states[::2], oracle.iqp(x[::2], order="big")) < 5e-6


@each_kernel_mode
@pytest.mark.parametrize(("qubits", "step_bits"), [(17, 4), (20, 3)])
def test_mirrored_passes_with_many_steps(qubits, step_bits, implementation, monkeypatch):
    tile = diagonal_tiles.mirrored_tile(1, qubits, np.complex64, INTERPRETER)
    if target_of(implementation).tensor_memory_columns and qubits > 18:
        pytest.skip("the tile does not fit this card's tensor memory")
    tile = dataclasses.replace(tile, step_bits=step_bits)
    monkeypatch.setattr(diagonal_tiles, "mirrored_tile", lambda *_: tile)
    # The second row has no phases, which is the hardest case for float16's range.
    x = oracle.sample("angle", qubits, (2,), size=1000)
    x[1] = 0
    states, (call,) = traced(pennylane.iqp_embedding, x, n_repeats=2, implementation=implementation)
    assert (call.name, call.programs) == ("qdp_mirrored", 2 << (tile.summed_bits - step_bits))
    assert oracle.error(states, oracle.state("iqp_embedding", x, qubits, n_repeats=2)) < 5e-6


@each_kernel_mode
@pytest.mark.parametrize(("qubits", "invalid"), [(11, "zero"), (14, "nan")])
def test_the_summed_pass_with_last_phases(qubits, invalid, implementation, monkeypatch):
    tile = diagonal_tiles.summed_tile_with_phases(1 << 16, qubits, np.complex64)
    monkeypatch.setattr(diagonal_tiles, "summed_tile_with_phases", lambda *_: tile)
    x = oracle.sample("angle", qubits, (3,), size=1000)
    x[1, -1] = np.inf
    states, calls = traced(qiskit.zz_feature_map, x, invalid=invalid, implementation=implementation)
    assert names(calls) == ["summed"]
    np.testing.assert_array_equal(states[1].view(np.float32), np.nan if invalid == "nan" else 0)
    assert oracle.error(states[::2], oracle.zz_feature_map(x[::2])) < 5e-6


@each_kernel_mode
def test_teams_whose_members_give_up_waiting(implementation, monkeypatch):
    """The interpreter runs programs one by one, so only a team's last finds the others' sheets."""
    tile = diagonal_tiles.MirroredTile(6, 5, summed_bits=3, step_bits=2, outer_bits=2)
    monkeypatch.setattr(diagonal_tiles, "mirrored_tile", lambda *_: tile)
    monkeypatch.setattr(mirrored_teams, "_PATIENCE", 1)
    x = oracle.sample("iqp", 17, (3,), size=1000)
    x[1, -1] = np.inf
    x[2] = 0
    states, calls = traced(qdp_jax.iqp, x, implementation=implementation)
    assert names(calls) == ["mirrored", "remaining_strips"]
    assert np.isnan(states[1]).all()
    assert oracle.error(states[::2], oracle.iqp(x[::2])) < 5e-6


@pytest.mark.gpu
@pytest.mark.parametrize("qubits", [21, 22, 23, 24])
def test_teams_that_fill_the_device(qubits):
    rows = 1 + (1 << 26 >> qubits)
    if diagonal_tiles.mirrored_tile(rows, qubits, np.complex64, target_of("pallas")) is None:
        pytest.skip("this card takes two passes")
    # The oracle is slow at this size, so every row is the same.
    x = oracle.sample("iqp", qubits, (1,), size=1000)
    states, calls = traced(qdp_jax.iqp, x.repeat(rows, 0), implementation="pallas")
    assert names(calls) == ["mirrored", "remaining_strips"]
    assert (states == states[0]).all()
    assert oracle.error(states[:1], oracle.iqp(x)) < 5e-6


@each_kernel_mode
@pytest.mark.parametrize(
    ("qubits", "is_tall", "invalid"),
    [(6, True, "nan"), (6, False, "zero"), (11, False, "nan"), (16, True, "zero")],
)
def test_complex128_sheets_for_either_dot(
    qubits, is_tall, invalid, implementation, monkeypatch, x64
):
    for module in "tiles", "diagonal_pass":
        name = f"qdp_jax.pallas_kernels.diagonal.{module}.float64_dot_lines"
        monkeypatch.setattr(name, lambda: 16 if is_tall else 8)
    x = oracle.sample("angle", qubits, (19 if qubits == 6 else 3,), dtype=np.float64)
    x[1, -1] = np.inf
    with mock.patch.object(diagonal_states, "diagonal_pass", wraps=diagonal_pass) as passes:
        states, _ = traced(qiskit.zz_feature_map, x, invalid=invalid, implementation=implementation)
    _, _, _, first_tile, *_ = passes.call_args_list[0].args
    assert max(first_tile.row_bits, first_tile.column_bits) == (5 if is_tall else 4)
    np.testing.assert_array_equal(states[1].view(float), np.nan if invalid == "nan" else 0)
    assert oracle.error(states[::2], oracle.zz_feature_map(x[::2])) < 1e-11


@each_kernel_mode
@pytest.mark.parametrize(("qubits", "reps"), [(8, 3), (9, 2)])
def test_complex128_sheets_with_short_dots(qubits, reps, implementation, monkeypatch, x64):
    if implementation == "interpret":
        monkeypatch.setattr(installed, "has_triton", lambda least: True)
    (tile,) = diagonal_tiles.diagonal_tiles(qubits, np.complex128, True, target_of(implementation))
    if not tile.has_short_dots:
        pytest.skip("needs Hopper and Triton 3.9")
    x = oracle.sample("angle", qubits, (3,), dtype=np.float64)
    states, _ = traced(qiskit.zz_feature_map, x, reps=reps, implementation=implementation)
    assert oracle.error(states, oracle.zz_feature_map(x, reps=reps)) < 1e-11


@each_kernel_mode
def test_the_passes_of_other_cards(implementation, monkeypatch):
    monkeypatch.setattr(diagonal_tiles, "mirrored_tile", lambda *_: None)
    x = oracle.sample("iqp", 16, (5,), size=1000)
    states, calls = traced(qdp_jax.iqp, x, implementation=implementation)
    assert names(calls) == ["summed", "butterflies"]
    assert oracle.error(states, oracle.iqp(x)) < 5e-6


def test_the_last_complex128_pass_of_other_cards(monkeypatch, x64):
    monkeypatch.setattr(Target, "is_large", False)
    assert len(diagonal_tiles.diagonal_tiles(17, np.complex128, True, INTERPRETER)) == 3
    x = oracle.sample("angle", 17, (1,), dtype=np.float64)
    states, calls = traced(qiskit.zz_feature_map, x, implementation="interpret")
    assert names(calls) == ["diagonal", "butterflies", "diagonal"]
    assert oracle.error(states, oracle.zz_feature_map(x)) < 1e-11


@each_kernel_mode
@pytest.mark.parametrize(
    ("function", "reference", "width"),
    [
        (qdp_jax.amplitude, oracle.amplitude, 20_000),
        (qdp_jax.amplitude, oracle.amplitude, 40_000),
        (qdp_jax.angle, oracle.angle, 14),
        (qdp_jax.iqp_z, oracle.iqp_z, 12),
        (
            functools.partial(qdp_jax.angle, order="big"),
            functools.partial(oracle.angle, order="big"),
            10,
        ),
        (qdp_jax.iqp, oracle.iqp, 91),
        (qiskit.zz_feature_map, oracle.zz_feature_map, 8),
    ],
)
def test_backward_kernels_match_finite_differences(function, reference, width, implementation):
    rng = np.random.default_rng(0)
    x, direction = oracle.sample("angle", width, (3,)), rng.normal(size=(3, width))
    slope = (reference(x + 1e-7 * direction) - reference(x - 1e-7 * direction)) / 2e-7
    # The rows' cotangents differ widely in size, and the invalid row's is NaN.
    sizes = np.array([1e-20, np.nan, 1e20])
    cotangent = rng.normal(size=(*slope.shape, 2)).view(complex)[..., 0]
    x[1, 0] = np.inf

    @jax.jit
    def pull_back(x, cotangent):
        return jax.vjp(functools.partial(function, implementation=implementation), x)[1](cotangent)

    gradient = np.asarray(pull_back(x, (cotangent * sizes[:, None]).astype(np.complex64))[0])
    np.testing.assert_array_equal(gradient[1], 0)
    gradient = gradient[::2] / sizes[::2, None]
    misses = np.sum(gradient * direction[::2], 1) - np.sum(cotangent * slope, 1).real[::2]
    assert (np.abs(misses) < 2e-5 * np.linalg.norm(gradient, axis=1)).all()
