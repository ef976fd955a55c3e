"""`qdp_jax.qubit` against `default.qubit`. PennyLane's own suite runs in CI besides."""

import importlib.metadata
import pickle
import tomllib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qdp_jax.compat import pennylane as compat
from tests.interop.common import ROOT, each_place, peer, python

qml = peer("pennylane")
pytestmark = [
    pytest.mark.usefixtures("peers_broadcast"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning:autograd"),
]
LABELS = ["a", 3, "aux", 0]


def both(function, wires=None, **options):
    devices = compat.QubitDevice(wires, seed=0), qml.device("default.qubit", wires=wires, seed=0)
    return [qml.QNode(function, device, **options) for device in devices]


def ours(function, wires=None, seed=0, **options):
    return qml.QNode(function, compat.QubitDevice(wires, seed=seed), **options)


def agree(found, expected, tolerance=1e-10):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance, equal_nan=False)


def uniform(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-3, 3, shape)


def unitary(qubits, seed=0):
    size = 1 << qubits
    return np.linalg.qr(uniform(size, size, seed=seed) + 1j * uniform(size, size, seed=seed + 1))[0]


GATES = """
H X Y Z S T SX CNOT CY CZ CH SWAP ISWAP SISWAP ECR CSWAP Toffoli CCZ RX RY RZ PhaseShift Rot
U1 U2 U3 CRX CRY CRZ CRot ControlledPhaseShift CPhaseShift10 IsingXX IsingYY IsingZZ IsingXY PSWAP
SingleExcitation SingleExcitationPlus DoubleExcitation OrbitalRotation FermionicSWAP
""".split()


def random_gates(angles, seed):
    """Every gate once, shuffled, on random wires; some inverted, some controlled."""
    random, remaining = np.random.default_rng(seed), iter(angles)
    for name in random.permutation(GATES)[seed % 2 :: 2]:
        kind = getattr(qml, name)
        wires = [LABELS[k] for k in random.permutation(4)]
        gate = kind(
            *(next(remaining) for _ in range(kind.num_params)), wires=wires[: kind.num_wires]
        )
        if (choice := random.integers(6)) == 0:
            qml.adjoint(gate)
        elif choice == 1 and kind.num_wires < 3:
            qml.ctrl(gate, wires[2:], control_values=[0, 1])
    qml.PauliRot(next(remaining), "XIYZ", LABELS)
    qml.MultiRZ(next(remaining), LABELS[1:])
    qml.GlobalPhase(next(remaining))


@pytest.mark.parametrize("seed", range(2))
def test_random_circuits_and_their_gradients(seed, x64):
    def circuit(angles):
        random_gates(angles, seed)
        return qml.state()

    angles, direction = uniform(32, seed=seed), uniform(16, seed=2) + 1j * uniform(16, seed=3)
    mine, theirs = both(circuit, LABELS[::-1])
    state, pull = jax.vjp(mine, angles)
    agree(state, theirs(angles))
    expected = qml.grad(lambda x: qml.math.real(theirs(x) @ direction))(qml.numpy.array(angles))
    agree(pull(direction)[0], np.asarray(expected))
    assert np.abs(expected).max() > 0.1


W = range(4)
HAMILTONIAN = 0.4 * qml.X(0) @ qml.Y(1) + 0.7 * qml.Z(1) @ qml.Z(2) - 0.2 * qml.X(3)
# The shape of the parameters, and the operations.
TEMPLATES = {
    "angle": ((3, 3), lambda x: qml.AngleEmbedding(x, [2, 0, 3, 1], "Y")),
    "angle, later": ((3, 4), lambda x: [qml.H(0), qml.AngleEmbedding(x, W, "Z")]),
    "amplitude": ((3, 7), lambda x: qml.AmplitudeEmbedding(x, [3, 1, 0], pad_with=0.5)),
    "basis": ((), lambda x: [qml.BasisEmbedding([1, 0, 1], [3, 0, 1]), qml.RX(x, 3)]),
    "iqp": ((3, 3), lambda x: qml.IQPEmbedding(x, [3, 1, 2], 2, [[3, 2], [1, 3]])),
    "iqp, later": ((3, 4), lambda x: [qml.SX(1), qml.IQPEmbedding(x, W, 2)]),
    "qaoa": ((2, 8), lambda x: qml.QAOAEmbedding(x[0, :3], x, W)),
    "strongly": ((3, 4, 3), lambda x: qml.StronglyEntanglingLayers(x, [1, 3, 0, 2])),
    "strongly, CZ": ((2, 1, 4, 3), lambda x: qml.StronglyEntanglingLayers(x, W, [2], qml.CZ)),
    "basic": ((2, 4), lambda x: qml.BasicEntanglerLayers(x, W, qml.RY)),
    "basic, two wires": ((3, 2, 2), lambda x: qml.BasicEntanglerLayers(x, [2, 1])),
    "two design": ((1, 3, 2), lambda x: qml.SimplifiedTwoDesign(np.ones(4), x, W)),
    "fabric": ((1, 1, 2), lambda x: qml.GateFabric(x, W, np.array([1, 1, 0, 0]))),
    "evolution": ((), lambda x: qml.TrotterProduct(HAMILTONIAN, x, n=2, order=2)),
    "fourier": ((4,), lambda x: [qml.AngleEmbedding(x, W), qml.QFT(W), qml.GroverOperator(W)]),
    "matrices": (
        (3, 4),
        lambda x: [
            qml.AngleEmbedding(x, W),
            qml.QubitUnitary(np.stack([unitary(2, k) for k in range(3)]), [3, 1]),
            qml.ControlledQubitUnitary(unitary(1), [2, 0, 1], control_values=[1, 0]),
            qml.MultiControlledX([3, 0, 1, 2], control_values=[1, 0, 1]),
            qml.RX(x[:, 0], 1),
        ],
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_and_their_gradients(name):
    shape, operations = TEMPLATES[name]

    def circuit(x):
        operations(x)
        return qml.state()

    x, direction = qml.numpy.array(uniform(*shape)), uniform(16) + 1j * uniform(16, seed=1)
    results = []
    for node in both(circuit, 4):
        gradient = qml.grad(lambda x: qml.math.sum(qml.math.real(node(x) @ direction)))(x)  # noqa: B023
        results.append([np.asarray(node(x)), np.asarray(gradient)])
    agree(*results)
    assert np.abs(results[1][1]).max() > 0.01


def test_the_gradient_through_a_matrix(x64):
    def circuit(x):
        qml.H(2)
        qml.SpecialUnitary(x, [2, 0])
        return qml.expval(qml.X(0) @ qml.Y(2))

    agree(*(jax.jit(jax.value_and_grad(node))(uniform(15) / 4) for node in both(circuit)))


def entangled(x):
    qml.AngleEmbedding(x, LABELS[:3], "Y")
    qml.StronglyEntanglingLayers(uniform(1, 3, 3), LABELS[:3])


@pytest.mark.parametrize("batch", [(), (1,), (3,)])
def test_measurements(batch):
    hermitian = unitary(2) + unitary(2).conj().T
    total = 0.5 * qml.X("a") @ qml.Y(3) - 2 * qml.Z("a") + qml.Y("aux") + 0.3 * qml.I(0)
    sparse = qml.SparseHamiltonian(total.sparse_matrix(LABELS), LABELS)

    def circuit(x):
        entangled(x)
        observables = qml.Z(3), qml.Y("a") @ qml.X("aux"), total, qml.H("a"), qml.I(0)
        observables += qml.Hermitian(hermitian, [3, "a"]), qml.Projector([1], "aux")
        return (
            *(measure(o) for measure in (qml.expval, qml.var) for o in observables),
            *(qml.probs(), qml.probs(["aux", "a"]), qml.probs(op=qml.X(3)), qml.expval(sparse)),
            *(qml.state(), qml.density_matrix([3, "a"]), qml.purity(3), qml.vn_entropy("a")),
        )

    mine, theirs = both(circuit, LABELS[::-1], diff_method=None)
    found, expected = mine(uniform(*batch, 3)), theirs(uniform(*batch, 3))
    # default.qubit drops a batch axis of 1 from sums.
    agree(found, tuple(np.reshape(b, np.shape(a)) for a, b in zip(found, expected, strict=True)))
    assert all(np.shape(value)[: len(batch)] == batch for value in found)


@pytest.mark.parametrize("wires", [["c", "a", "b"], [2, 0, 1], [5, 0, 1]])
def test_a_device_without_wires_orders_them_as_default_qubit_does(wires):
    def circuit():
        qml.CSWAP(wires)
        qml.AngleEmbedding(uniform(3), wires)
        return qml.probs()

    agree(*(node() for node in both(circuit)))


def test_jit_vmap_and_grad_in_single_precision():
    def circuit(weights, coefficients, x):
        for k, wire in enumerate(LABELS):
            qml.RY(x[k], wire)
            qml.RZ(0.3, wire)
        qml.StronglyEntanglingLayers(weights, LABELS)
        return qml.expval(qml.dot(coefficients, [qml.Z("a"), qml.X(3) @ qml.Y(0)]))

    mine, theirs = both(circuit, diff_method="adjoint")[0], both(circuit)[1]
    arguments = uniform(2, 4, 3), uniform(2), uniform(3, 4)

    def loss(*arguments):
        return jax.vmap(mine, (None, None, 0))(*arguments).sum()

    step = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))
    value, gradients = step(*arguments)
    assert value.dtype == np.float32
    expected = qml.grad(lambda w, c, x: sum(theirs(w, c, row) for row in x))
    agree(gradients, tuple(map(np.asarray, expected(*map(qml.numpy.array, arguments)))), 3e-5)
    # The gradient is the circuit's own adjoint operation, with no callback and no shifted circuits.
    text = str(step.trace(*arguments).jaxpr)
    assert "callback" not in text
    assert "transposed=True" in text


def test_a_template_adds_few_steps_to_a_trace():
    from qdp_jax.compat._pennylane import operations

    wires = range(12)
    gates = [
        qml.AngleEmbedding(uniform(12), wires),
        qml.StronglyEntanglingLayers(uniform(10, 12, 3), wires),
    ]
    gates += [gate(0.1, wire) for wire in wires for gate in (qml.RX, qml.RY)]
    stages, _ = operations.translate(gates, dict(enumerate(wires)))
    assert len(stages) == 1 + 2 * 10 + 2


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


def test_shots():
    def circuit(x):
        entangled(x)
        return qml.expval(qml.Y("a") @ qml.X(3)), qml.var(qml.X(3)), qml.probs("aux")

    def clashing(x):
        entangled(x)
        return qml.expval(qml.X("a") + 0.5 * qml.Z("a")), qml.probs([3, "a"]), qml.var(qml.H(3))

    for function in (circuit, clashing):
        mine, theirs = both(function)
        x = uniform(2, 3).astype(np.float32)
        first, second = qml.set_shots(mine, [40_000, 40_000])(x)
        agree((first, second), (theirs(x),) * 2, 0.03)
        assert not np.array_equal(first[0], second[0])


def test_samples_are_joint_seeded_and_in_the_order_asked():
    def circuit():
        qml.H("a")
        qml.CNOT(["a", "b"])
        qml.X("c")
        return qml.sample(qml.Z("a")), qml.sample(wires=["c", "b"]), qml.counts()

    node = qml.set_shots(ours(circuit, ["c", "a", "b"]), 200)
    z, bits, counts = node()
    np.testing.assert_array_equal(bits, np.stack([np.ones(200), z == -1], 1))
    assert counts == {"100": (z == 1).sum(), "111": (z == -1).sum()}
    assert 60 < counts["111"] < 140
    assert not np.array_equal(node()[0], z)
    np.testing.assert_array_equal(qml.set_shots(ours(circuit, ["c", "a", "b"]), 200)()[0], z)


def test_shots_under_jit_are_new_at_each_call_and_in_each_row():
    def circuit(x):
        qml.RX(x, 0)
        return qml.expval(qml.Z(0))

    node = qml.set_shots(ours(circuit), 20_000)
    step = jax.jit(jax.vmap(jax.value_and_grad(node)))
    (values, slopes), (again, _) = step(jnp.ones(4)), step(jnp.ones(4))
    agree([values, slopes], [np.full(4, np.cos(1)), np.full(4, -np.sin(1))], 0.03)
    assert len({*values.tolist(), *again.tolist()}) > 5
    assert np.isnan(step(jnp.array([1, 1, 1, np.nan]))[0]).tolist() == [False] * 3 + [True]
    keyed = jax.jit(lambda key: qml.set_shots(ours(circuit, seed=key), 20_000)(jnp.ones(())))
    assert keyed(jax.random.key(0)) == keyed(jax.random.key(0)) != keyed(jax.random.key(1))


def clashing_samples(angle=1.0):
    qml.RY(angle, 0)
    return qml.sample(qml.X(0)), qml.sample(qml.Z(0))


def test_a_key_fixes_the_samples_of_measurements_that_do_not_commute():
    first, again, other = (
        qml.set_shots(ours(clashing_samples, seed=jax.random.key(k)), 200)() for k in (0, 0, 1)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_shots_follow_a_traced_key_or_coefficient_when_the_gates_are_constant():
    keyed = jax.jit(lambda key: qml.set_shots(ours(clashing_samples, seed=key), 200)())
    assert not np.array_equal(keyed(jax.random.key(0)), keyed(jax.random.key(1)))
    scaled = jax.jit(qml.set_shots(ours(lambda weight: qml.expval(weight * qml.X(0))), 200))
    assert len({float(scaled(1.0)) for _ in range(5)}) > 1


def test_shadows_measure_the_wires_that_they_name():
    def circuit():
        qml.X(2)
        qml.H(1)
        return qml.shadow_expval(qml.Z(2)), qml.shadow_expval([qml.Z(0), qml.X(1) @ qml.Z(2)])

    agree(qml.set_shots(ours(circuit, 3), 4000)(), (-1, np.array([1, -1])), 0.2)


@pytest.mark.parametrize("is_trained", [False, True])
def test_fractional_powers_take_the_root_that_default_qubit_does(is_trained):
    def circuit(angle):
        qml.AngleEmbedding(uniform(3), range(3))
        qml.pow(qml.PhaseShift(angle, 1), 0.5)
        qml.adjoint(qml.pow(qml.PhaseShift(5.0, 2), 0.3))
        qml.ctrl(qml.pow(qml.IsingXX(7.0, [1, 2]), 0.5), 0)
        return qml.state()

    agree(*(node(qml.numpy.array(4.0, requires_grad=is_trained)) for node in both(circuit)))


@pytest.mark.parametrize("postselect", [None, 1])
def test_mid_circuit_measurements(postselect):
    def circuit(x):
        qml.RX(x, 0)
        qml.CRY(0.7, [0, 1])
        outcome = qml.measure(0, reset=True, postselect=postselect)
        qml.cond(outcome, qml.RY)(0.4, 1)
        return qml.probs([0, 1]), qml.expval(outcome)

    agree(ours(circuit, 2)(1.1), both(circuit)[1](1.1))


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
