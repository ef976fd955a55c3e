"""Whole kernels as the lowering prints them, run by Triton's interpreter."""

import jax
import numpy as np
import pytest

import qdp_jax
from qdp_jax.compat import qiskit
from qdp_jax.pallas_kernels.backend import compiler, installed
from qdp_jax.pallas_kernels.backend.target import Target
from tests import oracle
from tests.common import encoder
from tests.pallas_kernels import compiling
from tests.pallas_kernels.compiling import needs_triton
from tests.pallas_kernels.interpreting import through_triton

pytestmark = needs_triton
each_precision = pytest.mark.parametrize(
    ("dtype", "bound"), [("float32", 5e-6), ("float64", 1e-11)]
)


@each_precision
@pytest.mark.parametrize(
    ("name", "qubits"),
    [
        *(("amplitude", qubits) for qubits in (4, 15)),
        *(("iqp", qubits) for qubits in (3, 6, 11)),
        ("angle", 12),
        ("phase", 5),
        ("iqp_z", 9),
    ],
)
def test_states(name, qubits, dtype, bound, x64):
    x = oracle.sample(name, qubits, (3,), size=1000, dtype=dtype)
    x[1, -1] = np.nan
    states = through_triton(encoder(name, qubits), x)
    assert np.isnan(states[1]).all()
    assert oracle.error(states[::2], oracle.state(name, x[::2], qubits)) < bound


@pytest.mark.parametrize(("name", "qubits"), [("amplitude", 17), ("iqp", 15)])
def test_states_that_take_several_programs(name, qubits):
    test_states(name, qubits, "float32", 5e-6, None)


@each_precision
@pytest.mark.parametrize("passes", [1, 2])
def test_a_preset_with_the_tiles_of_an_amd_card(passes, dtype, bound, x64):
    qubits = 3 if passes == 1 else {"float32": 13, "float64": 11}[dtype]
    x = oracle.sample("angle", qubits, (2,), dtype=dtype)
    states = through_triton(qiskit.zz_feature_map, x, target=Target("rocm", "", "gfx942"))
    assert oracle.error(states, oracle.zz_feature_map(x)) < bound


@each_precision
@pytest.mark.parametrize(("name", "qubits"), [("amplitude", 15), ("angle", 11), ("iqp", 8)])
def test_backward_passes(name, qubits, dtype, bound, x64):
    x, rng = oracle.sample(name, qubits, (2,), dtype=dtype), np.random.default_rng(0)
    cotangent = rng.normal(size=(2, 2 << qubits)).astype(dtype).view(np.result_type(dtype, 1j))

    def backward(x, cotangent, **options):
        return jax.vjp(encoder(name, qubits, **options), x)[1](cotangent)[0]

    expected = backward(x.astype(float), cotangent.astype(complex), implementation="xla")
    error = np.linalg.norm(through_triton(backward, x, cotangent) - expected)
    assert error < bound * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("name", "rows", "width"), [("amplitude", 5, 3000), ("amplitude", 70, 100), ("phase", 70, 5)]
)
def test_the_fidelity_kernels(name, rows, width):
    x = oracle.sample("angle", width, (rows,))
    states = getattr(oracle, name)(x)
    matrix = through_triton(lambda x: qdp_jax.fidelity_kernel(x, encoding=name), x)
    np.testing.assert_allclose(matrix, np.abs(states @ states.conj().T) ** 2, atol=2e-6)


@pytest.mark.skipif(not installed.has_triton((3, 9)), reason="needs Triton 3.9")
def test_short_dots_reach_the_matrix_units(x64, monkeypatch):
    x = oracle.sample("iqp", 8, (3,), dtype=np.float64)
    assert oracle.error(through_triton(qdp_jax.iqp, x), oracle.iqp(x)) < 1e-12
    monkeypatch.setattr(installed, "has_triton", lambda least: True)
    (request,) = (
        k for k in compiling.printed_kernels("sm_90", qdp_jax.iqp, x) if "diagonal" in k.name
    )
    # Two planes have eight products of 8 × 4 matrices along each axis.
    assert compiler.compile_kernel(request).code.count(b"mma.sync") == 32
