"""Bad arguments get errors that say what was wrong."""

import jax
import numpy as np
import pytest

import qdp_jax
from qdp_jax.compat import pennylane, qiskit
from tests.interop.common import python

X = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: qdp_jax.amplitude(X, 1), ValueError, "width 3 exceeds.*num_qubits=2"),
        (lambda: qdp_jax.amplitude(X, 2.0), TypeError, "must be an integer, got 2.0"),
        (lambda: qdp_jax.amplitude(1.0), ValueError, "got a scalar"),
        (lambda: qdp_jax.amplitude(["a"]), TypeError, "must be numbers"),
        (lambda: qdp_jax.amplitude([[1, 2], [3]]), ValueError, "same length"),
        (lambda: qdp_jax.amplitude(np.ma.masked_equal([1, 2], 2)), ValueError, "masked"),
        (lambda: jax.jit(qdp_jax.basis)(1, 2), TypeError, "static_argnames"),
        (lambda: qdp_jax.angle(X + 1j), TypeError, "takes real numbers"),
        (lambda: qdp_jax.angle(np.ones(2, complex)), TypeError, "takes real numbers"),
        (lambda: qdp_jax.angle(X, order="BIG"), ValueError, "`order` must be one of"),
        (lambda: qdp_jax.angle(X, invalid="raise"), ValueError, "`invalid` must be one of"),
        (lambda: qdp_jax.angle(X, implementation="cuda"), ValueError, "`implementation` must"),
        (lambda: qdp_jax.angle(X, dtype="complex128"), ValueError, "jax_enable_x64"),
        (lambda: qdp_jax.angle(X, dtype="int32"), ValueError, "`dtype` must be one of"),
        (lambda: qdp_jax.angle(X, out_sharding="x"), TypeError, "must be a Sharding"),
        (lambda: qdp_jax.phase(X, dtype="float32"), ValueError, "needs a real state"),
        (lambda: qdp_jax.amplitude(X + 1j, dtype="float32"), ValueError, "needs a real state"),
        (lambda: qdp_jax.iqp(np.ones(4)), ValueError, "3 for 2 qubits, or 6 for 3"),
        (lambda: qdp_jax.product_state(np.ones((2, 3))), ValueError, r"\(\.\.\., n, 2\)"),
        (lambda: qdp_jax.diagonal_state(X, X[:2]), ValueError, r"got \(3,\) and \(2,\)"),
        (lambda: qdp_jax.diagonal_state(X, X, repeats=0), ValueError, "at least 1"),
        (lambda: pennylane.amplitude_embedding(X, normalize=True), ValueError, "exactly 2"),
        (lambda: pennylane.angle_embedding(X, 2), ValueError, "at most one angle"),
        (lambda: pennylane.basis_embedding([0, 1], 3), ValueError, "exactly 3 bits"),
        (lambda: pennylane.iqp_embedding(X, pattern=[[1, 1]]), ValueError, "different qubits"),
        (lambda: pennylane.iqp_embedding(X, pattern=[[0, 3]]), ValueError, "below 3"),
        (lambda: pennylane.iqp_embedding(X, pattern=iter([(0, 1)])), TypeError, "an iterator"),
        (lambda: qiskit.zz_feature_map(X, entanglement=abs), TypeError, "must list pairs"),
        (lambda: qiskit.zz_feature_map(X, entanglement="ring"), ValueError, "must be one of"),
    ],
)
def test_error(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_pallas_raises_on_a_cpu():
    with pytest.raises(ValueError, match="need an NVIDIA or AMD GPU"):
        qdp_jax.angle(jax.device_put(X, jax.devices("cpu")[0]), implementation="pallas")


def test_import_is_light():
    program = (
        "import sys, jax, qdp_jax, qdp_jax.compat.pennylane, qdp_jax.compat.qiskit\n"
        "assert not {'torch', 'cupy', 'pyarrow', 'pennylane', 'qiskit'} & set(sys.modules)\n"
        # JAX refuses this once a backend has started.
        "jax.config.update('jax_num_cpu_devices', 3)\n"
        "assert len(jax.devices('cpu')) == 3"
    )
    python("-c", program)
