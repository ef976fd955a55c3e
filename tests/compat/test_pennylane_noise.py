"""Pauli channels on `qdp_jax.qubit`, against `default.mixed`."""

import jax
import numpy as np
import pytest

from qdp_jax.compat import pennylane as compat
from tests.circuits.test_noise import assert_within_errors
from tests.compat.pennylane_peer import MARKS, qml, uniform

pytestmark = MARKS


def noisy(angles):
    qml.StronglyEntanglingLayers(angles, range(3))
    qml.DepolarizingChannel(0.1, 0)
    qml.BitFlip(0.15, 1)
    qml.CRX(angles[0, 0, 0], [1, 2])
    qml.T(2)
    qml.PhaseDamping(0.3, 2)
    qml.PhaseFlip(0.1, 0)
    qml.PauliError("XY", 0.2, [2, 0])
    qml.StronglyEntanglingLayers(angles, range(3))


def energy():
    return qml.X(0) @ qml.Z(1) + 0.5 * qml.Y(2) + qml.Z(0)


def nodes(circuit, shots=None, **options):
    ours = qml.QNode(circuit, compat.QubitDevice(3, seed=0, **options), shots=shots)
    return ours, qml.QNode(circuit, qml.device("default.mixed", wires=3))


def test_means_and_gradients_over_the_devices_trajectories():
    def circuit(angles):
        noisy(angles)
        return qml.expval(energy()), qml.probs([2, 0])

    angles = qml.numpy.array(uniform(1, 3, 3))
    ours, exact = nodes(circuit, trajectories=400)
    assert_within_errors([np.hstack(ours(angles)) for _ in range(40)], np.hstack(exact(angles)))
    ours, exact = (qml.grad(lambda x, node=node: node(x)[0]) for node in (ours, exact))
    assert_within_errors([ours(angles) for _ in range(40)], exact(angles))


def test_shots_in_several_bases():
    def circuit(angles):
        noisy(angles)
        return qml.expval(energy()), qml.expval(qml.Z(2)), qml.probs(1)

    angles = uniform(1, 3, 3)
    ours, exact = nodes(circuit, shots=200)
    assert_within_errors([np.hstack(ours(angles)) for _ in range(30)], np.hstack(exact(angles)))


def test_a_noise_model_under_jit():
    def circuit(angles):
        qml.RX(angles[0], 0)
        qml.CNOT([0, 1])
        qml.RX(angles[1], 1)
        return qml.expval(qml.Z(1))

    model = qml.NoiseModel({qml.noise.op_eq(qml.RX): qml.noise.partial_wires(qml.BitFlip, 0.1)})
    ours, exact = (qml.add_noise(node, model) for node in nodes(circuit, trajectories=300))
    angles, compiled = np.float32([0.3, 0.5]), jax.jit(ours)
    assert_within_errors([compiled(angles) for _ in range(40)], exact(angles))


@pytest.mark.parametrize(
    ("channel", "measurement", "trajectories", "message"),
    [
        (qml.BitFlip, qml.probs, None, "gives only estimates"),
        (qml.BitFlip, qml.state, 5, "state.* is not supported with noise"),
        (qml.AmplitudeDamping, qml.probs, 5, "AmplitudeDamping.* not supported"),
    ],
)
def test_what_is_refused(channel, measurement, trajectories, message):
    node, _ = nodes(lambda: [channel(0.1, 0), measurement()][1], trajectories=trajectories)
    with pytest.raises(qml.exceptions.DeviceError, match=message):
        node()


def test_finite_differences_see_the_same_trajectories():
    def circuit(angle):
        qml.RY(angle, 0)
        qml.BitFlip(0.1, 0)
        return qml.expval(qml.Z(0))

    device = compat.QubitDevice(1, seed=0, trajectories=4000)
    gradient = qml.grad(qml.QNode(circuit, device, diff_method="finite-diff"))
    assert gradient(qml.numpy.array(0.7)) == pytest.approx(-0.8 * np.sin(0.7), abs=0.025)


def test_the_variance_of_a_sum_is_refused_with_shots():
    node, _ = nodes(lambda: [qml.BitFlip(0.1, 0), qml.var(qml.Z(0) + qml.Z(1))][1], shots=5)
    with pytest.raises(qml.exceptions.DeviceError, match="only the expval of a sum"):
        node()


def test_a_probability_has_no_gradient():
    node, _ = nodes(lambda p: [qml.BitFlip(p, 0), qml.expval(qml.Z(0))][1], trajectories=5)
    for gradient in qml.grad(node, 0), jax.grad(node):
        with pytest.raises(qml.exceptions.DeviceError, match="BitFlip must be a constant"):
            gradient(0.1)
