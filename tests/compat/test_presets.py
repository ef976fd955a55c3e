"""The presets against the installed PennyLane, Qiskit and TensorCircuit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax.compat import pennylane, qiskit
from tests import oracle
from tests.interop.common import peer

pytestmark = [
    pytest.mark.usefixtures("x64", "peers_broadcast"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


def features(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-2 * np.pi, 2 * np.pi, shape)


# PennyLane's template, ours, the width of a row on 4 wires, and the keywords of both.
TEMPLATES = [
    ("AmplitudeEmbedding", "amplitude_embedding", 16, {"normalize": True}),
    ("AmplitudeEmbedding", "amplitude_embedding", 11, {"pad_with": 0.3}),
    ("AngleEmbedding", "angle_embedding", 4, {}),
    ("AngleEmbedding", "angle_embedding", 3, {"rotation": "Y"}),
    ("AngleEmbedding", "angle_embedding", 4, {"rotation": "Z"}),
    ("IQPEmbedding", "iqp_embedding", 4, {}),
    ("IQPEmbedding", "iqp_embedding", 4, {"n_repeats": 3, "pattern": [[2, 0], [1, 3], [0, 2]]}),
]


@pytest.mark.parametrize(("template", "preset", "width", "options"), TEMPLATES)
def test_pennylanes_states_and_gradients(template, preset, width, options):
    qml = peer("pennylane")

    @qml.qnode(qml.device("default.qubit", wires=4))
    def theirs(x):
        getattr(qml, template)(x, wires=range(4), **options)
        return qml.state()

    sized = {} if preset == "iqp_embedding" else {"num_qubits": 4}
    ours = functools.partial(getattr(pennylane, preset), **sized, **options)
    x = features(3, width)
    assert oracle.error(jax.jit(jax.vmap(ours))(x), theirs(x)) < 1e-12

    # An overlap with a random vector sees the global phase too.
    weights = features(16, seed=1) + 1j * features(16, seed=2)
    gradient = jax.grad(lambda x: (ours(x) @ weights).real)(x[0])
    expected = jax.jit(jax.grad(lambda x: (theirs(x) @ weights).real))(x[0])
    np.testing.assert_allclose(gradient, expected, rtol=0, atol=1e-10)
    assert np.abs(expected).max() > 0.01


@pytest.mark.parametrize("x", [11, [1, 0, 1, 1]])
def test_pennylanes_basis_states(x):
    qml = peer("pennylane")

    @qml.qnode(qml.device("default.qubit", wires=4))
    def theirs():
        qml.BasisEmbedding(x, wires=range(4))
        return qml.state()

    assert oracle.error(pennylane.basis_embedding(x, 4), theirs()) == 0


@pytest.mark.parametrize(("dtype", "tolerance"), [("complex128", 1e-12), ("complex64", 1e-4)])
def test_state_prep_stands_in_for_the_template(dtype, tolerance):
    qml = peer("pennylane")

    def cost(embed, x):
        @qml.qnode(qml.device("default.qubit", wires=3))
        def circuit():
            embed(x)
            qml.StronglyEntanglingLayers(features(1, 3, 3), range(3))
            return qml.expval(qml.Z(0))

        return circuit().sum()

    def prepared(x):
        qml.StatePrep(pennylane.iqp_embedding(x, dtype=dtype), range(3))

    results = [
        jax.jit(jax.value_and_grad(functools.partial(cost, embed)))(jnp.array(features(2, 3)))
        for embed in (prepared, lambda x: qml.IQPEmbedding(x, range(3)))
    ]
    for ours, expected in zip(*results, strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=tolerance)


PAIRS = [(3, 0), (1, 2)]
LAYOUTS = ["full", "linear", "reverse_linear", "pairwise", "circular", "sca", PAIRS]
FEATURE_MAPS = [
    ("z_feature_map", 3, {}),
    ("z_feature_map", 1, {"reps": 3}),
    ("zz_feature_map", 2, {"entanglement": "circular"}),
    ("zz_feature_map", 7, {"reps": 1, "alpha": 0.7}),
    *(("zz_feature_map", 4, {"reps": 3, "entanglement": layout}) for layout in LAYOUTS),
]


@pytest.mark.parametrize(("name", "qubits", "options"), FEATURE_MAPS)
def test_qiskits_states(name, qubits, options):
    statevector = peer("qiskit.quantum_info").Statevector
    # Qiskit's functions take their lists by the number of qubits in a gate.
    by_size = {"entanglement": {1: [(0,), (1,), (2,), (3,)], 2: PAIRS}}
    theirs = options | by_size if options.get("entanglement") == PAIRS else options
    circuit = getattr(peer("qiskit.circuit.library"), name)(qubits, **theirs)
    x = features(3, qubits)
    expected = np.array([statevector(circuit.assign_parameters(row)).data for row in x])
    assert oracle.error(getattr(qiskit, name)(x, **options), expected) < 1e-12


def test_states_go_into_qiskit():
    info = peer("qiskit.quantum_info")
    state = info.Statevector(np.asarray(qdp_jax.angle([0.3, 1.1])))
    assert state.is_valid()
    assert state.expectation_value(info.Pauli("IZ")) == pytest.approx(np.cos(0.6), abs=1e-12)


def test_states_go_into_tensorcircuit():
    tc = peer("tensorcircuit")

    def z_of_wire_0(x):
        circuit = tc.Circuit(2, inputs=pennylane.angle_embedding(x, rotation="Y"))
        circuit.ry(0, theta=0.5)
        return circuit.expectation_ps(z=[0]).real

    with tc.runtime_backend("jax"):
        value, gradient = jax.jit(jax.value_and_grad(z_of_wire_0))(jnp.array([0.3, 1.1]))
    np.testing.assert_allclose([value, *gradient], [np.cos(0.8), -np.sin(0.8), 0], atol=1e-6)
