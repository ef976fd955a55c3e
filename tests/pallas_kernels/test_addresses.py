"""Every kernel stays within its arrays and writes each value once, with each card's tiles."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import qdp_jax
from qdp_jax.compat import pennylane, qiskit
from qdp_jax.pallas_kernels.backend import launch, ops
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.diagonal import tiles as diagonal_tiles
from tests import oracle
from tests.common import encoder
from tests.pallas_kernels import addresses

MEASURED, UNMEASURED = Target("cuda", "NVIDIA H200"), Target("rocm", "gfx942")


def with_gradient(function):
    def both(x):
        states, pull_back = jax.vjp(function, x)
        return pull_back(states)

    return both


def sound_kernels(target, function, shape, dtype):
    launches = addresses.audit(target, function, jax.ShapeDtypeStruct(shape, dtype))
    assert launches
    assert not [(name, faults) for name, faults in launches if faults]
    return {name for name, _ in launches}


@pytest.mark.parametrize(
    ("shift", "masks_reads", "masks_writes", "programs", "expected"),
    [
        (0, True, True, 2, []),
        (0, False, True, 2, [0]),
        (0, True, False, 2, [1, 2]),
        (-1, True, True, 2, [0, 1, 2]),
        (0, True, True, 1, [2]),
        (0, True, True, 4, [2]),
    ],
)
def test_faults_are_found(shift, masks_reads, masks_writes, programs, expected):
    def kernel(x_ref, out_ref):
        rows = 4 * (pl.program_id(0) & 1) + ops.positions(4, 0) + shift
        values = ops.load(x_ref, rows, 0, rows < 7 if masks_reads else None)
        ops.store(out_ref, rows, 0, values, rows < 7 if masks_writes else None)

    def run():
        x = jnp.ones((7, 1))
        launch.launch(kernel, [x], [x], name="copy", programs=programs)

    assert addresses.audit_launches(run) == [("copy", [addresses.FAULTS[k] for k in expected])]


@pytest.mark.parametrize(
    ("target", "function", "shape", "kernels"),
    [
        (MEASURED, qdp_jax.amplitude, (1001, 13), {"normalise_whole_rows"}),
        (MEASURED, qdp_jax.amplitude, (3, 40_000), {"normalise_alone"}),
        (MEASURED, qdp_jax.amplitude, (3, 300_000), {"normalise_lagged"}),
        (
            UNMEASURED,
            with_gradient(qdp_jax.amplitude),
            (3, 20_000),
            {"row_partial_norms", "normalise_after_norms", "normalise_gradient_after_norms"},
        ),
        # Enough rows for the input to be read ahead.
        (MEASURED, qdp_jax.angle, (200_001, 3), {"product"}),
        (MEASURED, with_gradient(qdp_jax.angle), (3, 14), {"product_gradient"}),
        (MEASURED, qdp_jax.iqp, (77, 15), {"thread_states"}),
        (UNMEASURED, qdp_jax.iqp, (3, 120), {"summed", "butterflies"}),
        (MEASURED, qiskit.zz_feature_map, (3, 16), {"mirrored"}),
        (UNMEASURED, with_gradient(qdp_jax.iqp), (3, 36), {"diagonal", "phase_moments"}),
        (MEASURED, qiskit.zz_feature_map, (131, 3), {"bilinear_terms", "diagonal"}),
        (UNMEASURED, qdp_jax.fidelity_kernel, (5, 3000), {"float16_split"}),
        (MEASURED, qdp_jax.fidelity_kernel, (250, 100), {"unit_products"}),
        (
            MEASURED,
            functools.partial(qdp_jax.fidelity_kernel, encoding="angle"),
            (130, 5),
            {"distances"},
        ),
    ],
)
def test_each_kernel(target, function, shape, kernels):
    assert kernels <= sound_kernels(target, function, shape, np.float32)


def test_teams_stay_within_their_arrays(monkeypatch):
    tile = diagonal_tiles.MirroredTile(6, 5, summed_bits=3, step_bits=2, outer_bits=2)
    monkeypatch.setattr(diagonal_tiles, "mirrored_tile", lambda *_: tile)
    launches = addresses.audit(MEASURED, qdp_jax.iqp, jax.ShapeDtypeStruct((3, 153), np.float32))
    # The first launch writes some values once and others twice, by design.
    assert launches == [("mirrored", [addresses.FAULTS[2]]), ("remaining_strips", [])]


@pytest.mark.parametrize("seed", range(int(os.environ.get("QDP_SWEEP", 3))))
def test_random_shapes_types_and_cards(seed):
    rng = np.random.default_rng(seed)
    presets = [qiskit.zz_feature_map, pennylane.iqp_embedding]
    choice, qubits = seed % (len(oracle.ENCODINGS) + len(presets)), int(rng.integers(1, 25))
    dtype = str(rng.choice(["complex64", "complex64", "complex128"]))
    given = np.finfo(dtype).dtype
    if choice >= len(oracle.ENCODINGS):
        function = functools.partial(presets[choice - len(oracle.ENCODINGS)], dtype=dtype)
        row = (max(qubits, 2),)
    else:
        name = oracle.ENCODINGS[choice]
        function, row = (
            encoder(name, qubits, dtype=dtype),
            oracle.sample(name, qubits, (0,)).shape[1:],
        )
        if name == "amplitude":
            row, given = (int(rng.integers(1, row[0] + 1)),), rng.choice([given, dtype])
        elif name == "basis":
            given = np.int32
    if given != np.int32 and rng.random() < 0.5:
        function = with_gradient(function)
    rows = int(rng.integers(1, 3 + (1 << 22 >> qubits)))
    with jax.enable_x64(True):
        sound_kernels(rng.choice([MEASURED, UNMEASURED]), function, (rows, *row), given)
