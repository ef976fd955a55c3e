"""The device's frameworks, refusals and names. PennyLane's own suite runs in CI besides."""

import importlib.metadata
import pickle
import tomllib

import jax.numpy as jnp
import numpy as np
import pytest

from tests.compat.pennylane_peer import (
    MARKS,
    agree,
    both,
    ours,
    qml,
    uniform,
)
from tests.interop.common import ROOT, each_place, peer, python

pytestmark = MARKS


def test_precision_follows_the_parameters(x64):
    def circuit(x):
        qml.RX(x, 0)
        qml.adjoint(qml.T(0))
        return qml.state(), qml.expval(0.5 * qml.Z(0))

    for x, dtypes in [
        (jnp.float32(1), (np.complex64, np.float32)),
        (jnp.float64(1), (np.complex128, np.float64)),
        (1.0, (np.complex128, np.float64)),
    ]:
        assert tuple(result.dtype for result in ours(circuit)(x)) == dtypes


@each_place
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-10)])
def test_a_torch_layer(dtype, tolerance, place):
    torch = peer("torch")

    def circuit(inputs, weights):
        qml.AngleEmbedding(inputs, range(3))
        qml.BasicEntanglerLayers(weights, range(3))
        qml.RY(0.4, 1)
        return qml.expval(qml.Z(0)), qml.expval(qml.X(1) - 0.5 * qml.Y(2))

    results = []
    for node, where in zip(both(circuit, 3), (place, "cpu"), strict=True):
        layer = qml.qnn.TorchLayer(node, {"weights": (2, 3)}).to(where, getattr(torch, dtype))
        layer.weights.data.copy_(torch.tensor(uniform(2, 3)))
        x = torch.tensor(uniform(5, 3), dtype=layer.weights.dtype, device=where, requires_grad=True)
        out = layer(x)
        assert (out.dtype, out.device) == (x.dtype, x.device)
        out.square().sum().backward()
        results.append([t.numpy(force=True) for t in (out, x.grad, layer.weights.grad)])
    agree(*results, tolerance)


def test_what_cannot_run_is_refused_by_name():
    class Mystery(qml.operation.Operation):
        num_wires = 1

    def node(operation, measurement=qml.probs, **options):
        return ours(lambda: (operation(), measurement(wires=0))[1], 2, **options)

    refusals = [
        (node(lambda: qml.BitFlip(0.1, 0)), "BitFlip"),
        (node(lambda: Mystery(0)), "Mystery"),
        (node(lambda: qml.X(0), qml.sample), "sample"),
        (node(lambda: qml.X(0), mcm_method="tree-traversal"), "tree-traversal"),
        (qml.set_shots(node(lambda: qml.measure(1, postselect=0)), 5), "Postselection"),
    ]
    for circuit, name in refusals:
        with pytest.raises(qml.exceptions.DeviceError, match=name):
            circuit()
    with pytest.raises(qml.exceptions.WireError, match="7"):
        node(lambda: qml.X(7))()
    with pytest.raises(ValueError, match="not finite"):
        qml.set_shots(node(lambda: qml.RX(np.nan, 0)), 5)()
    with pytest.raises(ValueError, match="at most 30"):
        ours(qml.state, 31)()


def test_the_entry_point_and_pickles_name_the_public_class():
    entries = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    ((name, value),) = entries["pennylane.plugins"].items()
    device = importlib.metadata.EntryPoint(name, value, "").load()(wires=2)
    assert device.name == name == "qdp_jax.qubit"
    assert b"qdp_jax.compat._" not in (saved := pickle.dumps(device))
    assert pickle.loads(saved).wires == device.wires


def test_no_peer_is_imported_until_it_is_used():
    code = "import sys, qdp_jax.compat.pennylane, qdp_jax.compat.qiskit; print(*sys.modules)"
    assert not {"pennylane", "qiskit", "sklearn", "sympy", "torch"} & {*python("-c", code).split()}
