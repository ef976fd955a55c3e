"""`EstimatorQNN` and `SamplerQNN` against Qiskit Machine Learning's own, and in its models."""

import pickle

import numpy as np
import pytest

from qdp_jax.compat import qiskit as compat
from tests.compat.qiskit_peer import QUIET, Parameter, info, library, qiskit, values
from tests.interop.common import peer

pytestmark = QUIET
theirs = peer("qiskit_machine_learning.neural_networks")
algorithms = peer("qiskit_machine_learning.algorithms")
optimizers = peer("qiskit_machine_learning.optimizers")
primitives = peer("qiskit.primitives")

FEATURES, ANSATZ = library.zz_feature_map(2, reps=1), library.real_amplitudes(2, reps=1)
CIRCUIT = FEATURES.compose(ANSATZ)
PARTS = {"input_params": FEATURES.parameters[::-1], "weight_params": ANSATZ.parameters}
MODEL = {"circuit": CIRCUIT, **PARTS}
OBSERVABLES = [info.SparsePauliOp(["XY", "ZI", "II"], [0.5, -2, 1]), info.Pauli("ZI")]
X, W = 3 * values(4, 2), 3 * values(4, seed=1)


def parity(outcome):
    return outcome.bit_count() % 2


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10, strict=True)


def probabilities(x, w):
    symbols = [*PARTS["input_params"], *PARTS["weight_params"]]
    bound = (CIRCUIT.assign_parameters(dict(zip(symbols, [*row, *w], strict=True))) for row in x)
    return np.array([info.Statevector(circuit).probabilities() for circuit in bound])


def test_estimator_network():
    options = {**MODEL, "observables": OBSERVABLES, "input_gradients": True}
    ours = compat.EstimatorQNN(**options)
    expected = theirs.EstimatorQNN(
        **options, estimator=primitives.StatevectorEstimator(), default_precision=0
    )
    for x in X.reshape(2, 2, 2), X[0]:
        close(ours.forward(x, W), expected.forward(x, W))
        for found, wanted in zip(ours.backward(x, W), expected.backward(x, W), strict=True):
            close(found, wanted)
    ours.input_gradients = False
    by_inputs, by_weights = ours.backward(X[0], W)
    assert by_inputs is None
    close(by_weights, wanted)


def test_sampler_network():
    ours = compat.SamplerQNN(**MODEL, input_gradients=True)
    close(ours.forward(X, W), probabilities(X, W))
    by_inputs, by_weights = ours.backward(X, W)
    shifts = [probabilities(X, W + s) - probabilities(X, W - s) for s in np.pi / 2 * np.eye(4)]
    close(by_weights, np.stack(shifts, -1) / 2)
    steps = [probabilities(X + s, W) - probabilities(X - s, W) for s in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(by_inputs, np.stack(steps, -1) / 2e-6, atol=1e-7)

    ours.set_interpret(lambda outcome: (parity(outcome), 2 * (outcome == 3)), (2, 3))
    table = np.eye(6)[[0, 3, 3, 2]].reshape(4, 2, 3)
    close(ours.forward(X, W), np.einsum("ro,oab->rab", probabilities(X, W), table))
    close(ours.backward(X, W)[1], np.einsum("row,oab->rabw", by_weights, table))


def test_networks_without_inputs_or_weights():
    a, circuit = Parameter("a"), qiskit.QuantumCircuit(1)
    circuit.ry(a, 0)
    weighted = compat.EstimatorQNN(circuit=circuit, weight_params=[a])
    close(weighted.forward(None, [0.3]), np.cos([[0.3]]))
    close(weighted.backward(None, [0.3])[1], -np.sin([[[0.3]]]))
    fixed = compat.EstimatorQNN(circuit=circuit, input_params=[a])
    close(fixed.forward(0.3, None), np.cos([[0.3]]))
    assert fixed.backward(0.3, None) == (None, None)
    with pytest.raises(ValueError, match="1 weights, got 0 and 0"):
        weighted.forward(None, None)


def test_an_input_with_no_derivative_spares_the_weights():
    x, w, circuit = Parameter("x"), Parameter("w"), qiskit.QuantumCircuit(1)
    circuit.ry(w * x.arcsin(), 0)
    network = compat.EstimatorQNN(circuit=circuit, input_params=[x], weight_params=[w])
    close(network.backward([1.0], [1.0])[1], np.array([[[-np.pi / 2]]]))
    # Beyond 1 there is no angle, and so no gradient either.
    assert np.isnan(network.backward([2.0], [1.0])[1]).all()


def test_transpiled_networks_keep_their_qubits():
    line = qiskit.transpiler.CouplingMap.from_line(40)
    manager = qiskit.transpiler.generate_preset_pass_manager(
        1, coupling_map=line, basis_gates=["rz", "sx", "cz"], initial_layout=[37, 35]
    )
    for observables in None, OBSERVABLES:
        plain = compat.EstimatorQNN(**MODEL, observables=observables)
        wide = compat.EstimatorQNN(**MODEL, observables=observables, pass_manager=manager)
        close(wide.forward(X, W), plain.forward(X, W))
    with pytest.raises(ValueError, match="apply_layout"):
        compat.EstimatorQNN(circuit=manager.run(CIRCUIT), **PARTS, observables=OBSERVABLES)
    measured = CIRCUIT.measure_all(inplace=False)
    for circuit in CIRCUIT, measured, manager.run(measured), manager.run(CIRCUIT):
        wide = compat.SamplerQNN(circuit=circuit, **PARTS, pass_manager=manager)
        close(wide.forward(X, W), probabilities(X, W))


def test_outcomes_are_the_classical_bits():
    circuit = qiskit.QuantumCircuit(2, 2).compose(CIRCUIT)
    with pytest.raises(ValueError, match="measures nothing"):
        compat.SamplerQNN(circuit=circuit, **PARTS)
    circuit.measure(0, 1)
    expected = probabilities(X, W) @ np.eye(4)[[0, 2, 0, 2]]
    close(compat.SamplerQNN(circuit=circuit, **PARTS).forward(X, W), expected)
    # The layout undoes this exchange, so that it looks like a measurement of the physical qubits.
    circuit.measure(1, 0)
    manager = qiskit.transpiler.generate_preset_pass_manager(
        0, coupling_map=[[0, 1], [1, 0]], initial_layout=[1, 0]
    )
    network = compat.SamplerQNN(circuit=circuit, **PARTS, pass_manager=manager)
    close(network.forward(X, W), probabilities(X, W)[:, [0, 2, 1, 3]])


def test_only_outcomes_that_occur_need_an_output():
    a, circuit = Parameter("a"), qiskit.QuantumCircuit(2)
    circuit.ry(a, 0)
    circuit.cx(0, 1)
    options = {"circuit": circuit, "weight_params": [a], "output_shape": 2}
    network = compat.SamplerQNN(**options, interpret={0: 0, 3: 1}.__getitem__)
    close(network.forward(None, [np.pi / 2]), np.array([[0.5, 0.5]]))
    with pytest.raises(ValueError, match=r"probability 0\.5 have none"):
        compat.SamplerQNN(**options, interpret=int).forward(None, [np.pi / 2])


def test_shots_and_precision():
    x, exact = np.tile(X[0], (500, 1)), probabilities(X[:1], W)[0]
    for kind in compat.Sampler, primitives.StatevectorSampler:
        found = compat.SamplerQNN(**MODEL, sampler=kind(default_shots=50, seed=0)).forward(x, W)
        close(np.round(50 * found), 50 * found)
        np.testing.assert_allclose(found.mean(0), exact, atol=0.013)
        np.testing.assert_allclose(found.var(0), exact * (1 - exact) / 50, rtol=0.3)
    exact_sampler = peer("qiskit_machine_learning.primitives").QMLSampler()
    close(compat.SamplerQNN(**MODEL, sampler=exact_sampler).forward(X[0], W)[0], exact)
    noisy = compat.EstimatorQNN(**MODEL, estimator=compat.Estimator(seed=0), default_precision=0.1)
    assert noisy.forward(x, W).std() == pytest.approx(0.1, rel=0.15)


def test_another_primitive_is_refused_and_another_gradient_is_used():
    backend = peer("qiskit.providers.basic_provider").BasicSimulator()
    with pytest.raises(TypeError, match="BackendSamplerV2"):
        compat.SamplerQNN(**MODEL, sampler=primitives.BackendSamplerV2(backend=backend))
    with pytest.raises(TypeError, match="BackendEstimatorV2"):
        compat.EstimatorQNN(**MODEL, estimator=primitives.BackendEstimatorV2(backend=backend))
    kind = peer("qiskit_machine_learning.gradients").SPSAEstimatorGradient
    ours = compat.EstimatorQNN(**MODEL, gradient=kind(compat.Estimator(), 0.1, seed=0))
    expected = theirs.EstimatorQNN(
        **MODEL, gradient=kind(primitives.StatevectorEstimator(), 0.1, seed=0)
    )
    close(ours.backward(X, W)[1], expected.backward(X, W)[1])


def test_sparse_results():
    sparse = pytest.importorskip("sparse")
    ours, dense = compat.SamplerQNN(**MODEL, sparse=True), compat.SamplerQNN(**MODEL)
    assert isinstance(ours.forward(X, W), sparse.COO)
    close(ours.backward(X, W)[1].todense(), dense.backward(X, W)[1])


def test_a_torch_connector():
    torch, connectors = peer("torch"), peer("qiskit_machine_learning.connectors")
    network = compat.EstimatorQNN(**MODEL, observables=OBSERVABLES, input_gradients=True)
    layer = connectors.TorchConnector(network, W)
    x = torch.tensor(X, dtype=torch.float32, requires_grad=True)
    pickle.loads(pickle.dumps(layer))(x).sum().backward()
    np.testing.assert_allclose(x.grad, network.backward(X, W)[0].sum(1), atol=1e-4)


def test_models_fit_as_with_qiskits_network_and_are_stored(tmp_path):
    def fitted(kind, network, y):
        optimizer = optimizers.L_BFGS_B(maxiter=2)
        return kind(network, optimizer=optimizer, initial_point=W).fit(X, y)

    y, kind = np.sin(X[:, 0]), algorithms.NeuralNetworkRegressor
    reference = theirs.EstimatorQNN(
        **MODEL, estimator=primitives.StatevectorEstimator(), default_precision=0
    )
    regressor = fitted(kind, compat.EstimatorQNN(**MODEL), y)
    close(regressor.weights, fitted(kind, reference, y).weights)
    network = compat.SamplerQNN(**MODEL, interpret=parity, output_shape=2)
    labels = np.array([0, 1, 1, 0])
    classifier = fitted(algorithms.NeuralNetworkClassifier, network, labels)
    before, after = (network.forward(X, w)[range(4), labels].sum() for w in (W, classifier.weights))
    assert after > before
    for model in regressor, classifier:
        model.to_dill(tmp_path / "model")
        assert b"qdp_jax.compat._" not in (tmp_path / "model").read_bytes()
        close(type(model).from_dill(tmp_path / "model").predict(X), model.predict(X))
    stored = pickle.dumps(compat.SamplerQNN(**MODEL))
    close(pickle.loads(stored).forward(X, W), probabilities(X, W))


def test_qiskits_models_run_on_the_primitives():
    parts = {"feature_map": FEATURES, "ansatz": ANSATZ, "initial_point": W}
    sampler = compat.Sampler(default_shots=4000, seed=0)
    found = algorithms.VQC(**parts, sampler=sampler).neural_network.forward(X[:, ::-1], W)
    np.testing.assert_allclose(found, probabilities(X, W) @ np.eye(2)[[0, 1, 0, 1]], atol=0.032)
    network = algorithms.VQR(**parts, estimator=compat.Estimator()).neural_network
    close(network.backward(X[:, ::-1], W)[1], compat.EstimatorQNN(**MODEL).backward(X, W)[1])
    kernels = peer("qiskit_machine_learning.kernels")
    fidelity = peer("qiskit_machine_learning.state_fidelities").ComputeUncompute(sampler)
    matrix = kernels.FidelityQuantumKernel(feature_map=FEATURES, fidelity=fidelity).evaluate(X)
    exact = kernels.FidelityStatevectorKernel(feature_map=FEATURES).evaluate(X)
    np.testing.assert_allclose(matrix, exact, atol=0.032)


def test_a_layout_changes_neither_a_register_nor_another_gradient():
    gradients = peer("qiskit_machine_learning.gradients")

    def swapped(circuit):
        return qiskit.transpile(circuit, coupling_map=[[0, 1], [1, 0]], initial_layout=[1, 0])

    weight, bare, measured = Parameter("w"), qiskit.QuantumCircuit(2), qiskit.QuantumCircuit(2, 2)
    for circuit in bare, measured:
        circuit.ry(weight, 0)
    measured.measure([0, 1], [1, 0])
    network = compat.SamplerQNN(circuit=swapped(measured), weight_params=[weight])
    expected = [np.cos(0.5) ** 2, 0, np.sin(0.5) ** 2, 0]
    np.testing.assert_allclose(network.forward(None, [1.0])[0], expected, atol=1e-10)
    shifts = gradients.ParamShiftSamplerGradient(compat.Sampler(default_shots=20_000, seed=0))
    network = compat.SamplerQNN(circuit=swapped(bare), weight_params=[weight], gradient=shifts)
    expected = np.array([-0.5, 0.5, 0, 0]) * np.sin(1)
    np.testing.assert_allclose(network.backward(None, [1.0])[1].ravel(), expected, atol=0.02)
