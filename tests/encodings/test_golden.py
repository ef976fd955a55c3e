"""States that Mahout QDP, PennyLane and Qiskit computed themselves."""

import json
import pathlib

import numpy as np
import pytest

from qdp_jax.compat import pennylane, qiskit
from tests import oracle
from tests.common import each_implementation, encoder

TEMPLATES = {
    "AmplitudeEmbedding": pennylane.amplitude_embedding,
    "AngleEmbedding": pennylane.angle_embedding,
    "BasisEmbedding": pennylane.basis_embedding,
    "IQPEmbedding": pennylane.iqp_embedding,
    "z_feature_map": qiskit.z_feature_map,
    "zz_feature_map": qiskit.zz_feature_map,
    "raw_feature_vector": qiskit.raw_feature_vector,
}


def cases(file, key, value, implementation):
    """Each case is a kernel of its own, and only the last is interpreted, which is slow."""
    text = (pathlib.Path(__file__).parents[1] / "golden" / file).read_text()
    found = [case for case in json.loads(text)["cases"] if case[key].replace("-", "_") == value]
    assert found
    for case in found[-1:] if implementation == "interpret" else found:
        x = np.array(case["input"])
        if "input_imag" in case:
            x = x + 1j * np.array(case["input_imag"])
        yield case, x, np.array(case["real"]) + 1j * np.array(case["imag"])


@each_implementation
@pytest.mark.parametrize("name", oracle.ENCODINGS)
def test_mahout(name, implementation, x64):
    for case, x, expected in cases("mahout.json", "encoding", name, implementation):
        x, qubits = x[0] if name == "basis" else x, case["num_qubits"]
        states = encoder(name, qubits, implementation=implementation)(x)
        assert oracle.error(states, expected) < 1e-12
        assert oracle.error(oracle.state(name, x, qubits), expected) < 1e-12


@each_implementation
@pytest.mark.parametrize("template", TEMPLATES)
def test_pennylane_and_qiskit(template, implementation, x64):
    for case, x, expected in cases("pennylane_qiskit.json", "template", template, implementation):
        options = dict(case["options"], implementation=implementation, dtype="complex128")
        if template in ("AmplitudeEmbedding", "AngleEmbedding", "BasisEmbedding"):
            options["num_qubits"] = case["num_qubits"]
        assert oracle.error(TEMPLATES[template](x, **options), expected) < 1e-12
