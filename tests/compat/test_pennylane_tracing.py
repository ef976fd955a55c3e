"""The device under `jit` and `grad`, with nothing patched. CI runs this on the newest JAX too."""

import json
import re

import numpy as np

from tests.interop.common import ROOT, peer, python

peer("pennylane")

AFTERWARDS = """
import json

peer = qml.QNode(circuit.func, qml.device("default.qubit"))
expected = qml.grad(lambda weights: peer(weights, x).mean())
x = qml.numpy.array(x, requires_grad=False)
print(json.dumps([gradient.tolist(), expected(qml.numpy.array(weights)).tolist()]))
"""


def test_the_first_example_of_the_manual_in_a_new_process():
    page = (ROOT / "docs/pennylane.md").read_text()
    example = re.search(r"^```python\n(.*?)^```", page, re.M | re.S)[1]
    assert "jax.jit(jax.grad(" in example
    found, expected = np.array(json.loads(python("-c", example + AFTERWARDS, cwd=ROOT)))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
    assert np.abs(expected).max() > 0.01
