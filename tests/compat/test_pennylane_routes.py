"""The device's faster routes give `default.qubit`'s results, and are really taken."""

import logging
from unittest import mock

import jax
import numpy as np
import pytest

from qdp_jax._circuits.engines import native
from qdp_jax._core import devices
from tests.compat.pennylane_peer import MARKS, agree, both, ours, qml, uniform, unitary
from tests.interop.common import peer

pytestmark = MARKS


def gradient_in(framework, node, x):
    if framework == "jax":
        return jax.grad(node)(x)
    if framework == "autograd":
        return qml.grad(node)(qml.numpy.array(x))
    tensor = peer("torch").tensor(x, requires_grad=True)
    node(tensor).backward()
    return tensor.grad.numpy()


@pytest.mark.parametrize("framework", ["autograd", "torch", "jax"])
def test_templates_and_matrices_need_no_decomposition(framework, x64):
    singles, doubles = qml.qchem.excitations(2, 4)
    cost = 0.5 * qml.Z(0) @ qml.Y(3) - qml.X(1) + 2 * qml.I(0) + qml.X(0) @ qml.X(2)

    def circuit(x):
        qml.RY(x[0], 2)
        qml.AllSinglesDoubles(x[:3], range(4), qml.qchem.hf_state(2, 4), singles, doubles)
        qml.ApproxTimeEvolution(cost, x[3], 2)
        qml.CRot(x[4], 0.3, x[5], [3, 1])
        qml.ctrl(qml.QubitUnitary(unitary(2), [2, 0]), [3, 1], control_values=[0, 1])
        qml.MultiControlledX([0, 1, 2, 3])
        return qml.expval(cost)

    from qdp_jax.compat._pennylane import operations, simulation

    mine, theirs = both(circuit, 4)
    with (
        mock.patch.object(operations, "_decomposition", side_effect=AssertionError),
        mock.patch.object(simulation.Simulation, "_multiplied", side_effect=AssertionError),
    ):
        actual = gradient_in(framework, mine, uniform(6))
    agree(actual, gradient_in("autograd", theirs, uniform(6)))


def test_a_matrix_that_is_not_unitary_still_has_its_gradient(x64):
    def circuit(matrix):
        qml.RY(0.4, 0)
        qml.QubitUnitary(matrix, 0)
        return qml.expval(qml.X(0))

    agree(*(jax.grad(node)(uniform(2, 2)) for node in both(circuit)))


def test_a_trained_matrix_under_torch_func():
    torch = peer("torch")

    def circuit(angle):
        qml.QubitUnitary(qml.RY.compute_matrix(angle), 0)
        return qml.expval(qml.Z(0))

    agree(torch.func.grad(ours(circuit))(torch.tensor(0.4)).item(), -np.sin(0.4), 1e-6)


@pytest.mark.parametrize("framework", ["autograd", "torch"])
def test_a_new_circuit_compiles_nothing(framework, caplog):
    def check(seed):
        def circuit(x):
            for k, axis in enumerate(np.random.default_rng(seed).integers(3, size=len(x))):
                [qml.RX, qml.RY, qml.RZ][axis](x[k], k % 3)
                qml.CNOT([k % 3, (k + 1) % 3])
            return qml.expval(qml.Y(seed))

        agree(*(gradient_in(framework, node, uniform(9 + seed)) for node in both(circuit, 3)))

    check(0)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        check(1)
        check(2)
    assert "Compiling" not in caplog.text


def test_a_gradient_in_python_floats():
    def circuit(angle, time):
        qml.RX(angle, 0)
        qml.ApproxTimeEvolution(0.5 * qml.Y(0), time, 1)
        qml.GlobalPhase(angle)
        return qml.expval(qml.Z(0))

    expected = -np.sin(0.3) * np.cos(0.5), -np.cos(0.3) * np.sin(0.5)
    agree(qml.grad(ours(circuit), (0, 1))(0.3, 0.5), expected)


def test_results_share_no_memory():
    node = ours(lambda x: [qml.RY(x, 0), qml.expval(qml.Z(0)), qml.expval(qml.Z(0))][1:])
    first, second = node(np.array([0.3, 0.5]))
    first *= 3
    agree(second, np.cos([0.3, 0.5]))


def test_a_second_derivative_keeps_the_state_that_was_prepared():
    def loss(node, x):
        state = np.array([0.6, 0.8])
        value = node(state, x)
        state[:] = 1, 0
        return value

    def circuit(state, x):
        qml.StatePrep(state, 0)
        qml.RY(x, 0)
        return qml.expval(qml.Z(0))

    curvature = qml.grad(qml.grad(lambda x: loss(ours(circuit), x)))(qml.numpy.array(0.3))
    agree(curvature, -np.cos(0.3 + 2 * np.arctan2(0.8, 0.6)))


def test_a_parameter_shift_runs_as_one_batch():
    from qdp_jax.compat._pennylane import jobs

    def circuit(x):
        qml.BasicEntanglerLayers(x, range(3))
        return qml.probs([2, 0])

    x = qml.numpy.array(uniform(3, 3))
    mine, theirs = both(circuit, diff_method="parameter-shift")
    with mock.patch.object(jobs, "_run", wraps=jobs._run) as run:
        agree(qml.jacobian(mine)(x), qml.jacobian(theirs)(x))
    assert run.call_count == 2


def test_the_variance_of_a_long_sum(x64):
    words = qml.pauli.pauli_group(3)
    total = qml.dot(uniform(64), list(words))

    def circuit(x):
        qml.StronglyEntanglingLayers(x, range(3))
        return qml.var(total)

    def exact(x):
        state = both(lambda: [qml.StronglyEntanglingLayers(x, range(3)), qml.state()][1], 3)[1]()
        image = qml.matrix(total, wire_order=range(3)) @ state
        return jax.numpy.vdot(image, image).real - jax.numpy.vdot(state, image).real ** 2

    with mock.patch.object(qml.pauli.PauliSentence, "__matmul__", side_effect=AssertionError):
        actual = jax.value_and_grad(ours(circuit))(uniform(1, 3, 3))
    agree(actual, jax.value_and_grad(exact)(uniform(1, 3, 3)), 1e-9)


def test_quantum_fisher_needs_no_spare_wire():
    def circuit(x):
        qml.RY(x[0], 0)
        qml.CNOT([0, 1])
        qml.RX(x[1], 1)
        qml.RZ(x[2], 0)
        return qml.expval(qml.Z(0))

    x = qml.numpy.array(uniform(3))
    agree(*(qml.gradients.quantum_fisher(node)(x) for node in both(circuit, 2)))


def test_too_many_resets_are_refused_by_name():
    def circuit():
        for _ in range(40):
            qml.H("q")
            qml.measure("q", reset=True)
        return qml.sample(wires="q")

    with pytest.raises(qml.exceptions.DeviceError, match=r"40 measurements of the wires \['q'\]"):
        qml.set_shots(ours(circuit), 5)()


@pytest.mark.gpu
def test_only_small_circuits_on_host_parameters_stay_on_the_cpu():
    def platforms(wires):
        node = ours(
            lambda x: [qml.StronglyEntanglingLayers(x, range(wires)), qml.expval(qml.Z(0))][1]
        )
        calls = []

        def call(*arguments, original=native.NativeExpectations.forward):
            calls.append(devices.default_device().platform)
            return original(*arguments)

        with mock.patch.object(native.NativeExpectations, "forward", call):
            assert node(np.zeros((1, wires, 3))) == pytest.approx(1)
        return calls

    assert (platforms(4), platforms(24)) == (["cpu"], [])
