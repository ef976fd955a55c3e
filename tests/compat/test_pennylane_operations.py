"""The operations of `qdp_jax.qubit` against `default.qubit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.compat.pennylane_peer import (
    LABELS,
    MARKS,
    agree,
    both,
    ours,
    qml,
    uniform,
    unitary,
)
from tests.interop.common import peer

pytestmark = MARKS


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

    def projection(angles):
        state = mine(angles)
        return (state @ direction).real, state

    gradient, state = jax.jit(jax.grad(projection, has_aux=True))(angles)
    agree(state, theirs(angles))
    expected = qml.grad(lambda x: qml.math.real(theirs(x) @ direction))(qml.numpy.array(angles))
    agree(gradient, np.asarray(expected))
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
        pull, state = peer("autograd").make_vjp(node)(x)
        results.append(
            [np.asarray(state), np.asarray(pull(np.broadcast_to(direction, state.shape)))]
        )
    agree(*results)
    assert np.abs(results[1][1]).max() > 0.01


def test_the_gradient_through_a_matrix(x64):
    def circuit(x):
        qml.H(2)
        qml.SpecialUnitary(x, [2, 0])
        return qml.expval(qml.X(0) @ qml.Y(2))

    agree(*(jax.jit(jax.value_and_grad(node))(uniform(15) / 4) for node in both(circuit)))


def test_a_trace_does_not_grow_with_a_templates_depth():
    def equations(layers):
        node, _ = both(lambda w: [qml.StronglyEntanglingLayers(w, range(4)), qml.probs(0)][1])
        return str(jax.make_jaxpr(node)(uniform(layers, 4, 3))).count(" = ")

    assert equations(20) == equations(2)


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


@pytest.mark.parametrize("gate", [lambda x: qml.RZ(x, 0), qml.GlobalPhase])
def test_a_complex_angle_is_refused_or_gives_nan(gate):
    node = ours(lambda x: (gate(x), qml.expval(qml.Z(0)))[1])
    with pytest.raises(qml.exceptions.DeviceError, match=r"must be real.*0\.5j"):
        node(0.3 + 0.5j)
    found = jax.jit(jax.vmap(node))(jnp.array([0.3 + 0.5j, 0j]))
    np.testing.assert_allclose(found, [np.nan, 1], atol=1e-6)


def test_an_exponential_that_is_not_unitary_is_its_matrix_or_nan():
    def circuit(factor):
        qml.exp(qml.X(0) @ qml.Y(1), factor)
        qml.RY(0.4, 0)
        return qml.state()

    mine, theirs = both(circuit)
    agree(mine(0.5), theirs(0.5))
    assert np.isnan(jax.jit(mine)(0.5)).all()


def test_the_evolution_of_a_sum_and_its_gradient_under_autograd():
    def circuit(time):
        qml.evolve(qml.X(0) + qml.Z(0), time)
        qml.adjoint(qml.evolve(qml.Y(0) @ qml.X(1) + 0.3 * qml.Z(0), time))
        qml.ctrl(qml.evolve(qml.X(1) + qml.Z(1) @ qml.Y(2), time), 0)
        return qml.expval(qml.Z(0) + qml.X(1) @ qml.Y(2))

    # `default.qubit` is right only for plain numbers.
    mine, theirs = both(circuit)
    agree(mine(qml.numpy.array(0.8)), theirs(0.8))
    slope = (theirs(0.8 + 1e-6) - theirs(0.8 - 1e-6)) / 2e-6
    agree(np.asarray(qml.grad(mine)(qml.numpy.array(0.8))), slope, 1e-8)
    assert abs(slope) > 0.1


def test_evolutions_under_modifiers_take_batches_of_tensors():
    def circuit(time):
        qml.AngleEmbedding(uniform(3), range(3))
        for generator in 0.5 * qml.X(0) @ qml.Y(1), qml.X(0) + qml.Z(1):
            qml.pow(qml.evolve(generator, time), 2)
            qml.adjoint(qml.exp(generator, 0.3j * time))
            qml.ctrl(qml.evolve(generator, time), 2, control_values=[0])
        return qml.state()

    (mine, theirs), times = both(circuit), uniform(2)
    agree(mine(peer("torch").tensor(times)).numpy(), np.stack([theirs(time) for time in times]))


def test_a_later_state_on_unused_wires_has_a_gradient_where_amplitudes_are_zero():
    def circuit(state):
        qml.StatePrep(np.array([0.6, 0.8j]), 0)
        qml.StatePrep(state, [2, 1])
        return qml.state()

    def by_hand(state):
        return jnp.kron(
            jnp.array([0.6, 0.8j]), state[np.array([0, 2, 1, 3])] / jnp.linalg.norm(state)
        )

    state, node = jnp.array([3.0, 4, 0, 0]) / 5, ours(circuit, 3)
    agree(
        *(
            jax.jit(lambda x, f=f: jax.jvp(f, [x], [jnp.arange(4.0)]))(state)
            for f in (node, by_hand)
        ),
        1e-6,
    )


def test_a_later_state_on_used_wires_is_the_gates_that_default_qubit_takes():
    def circuit():
        qml.H(1)
        qml.StatePrep(unitary(2)[0], [1, 0])
        return qml.state()

    agree(*(node() for node in both(circuit)))


def test_large_numpy_angles_keep_their_phase_in_single_precision():
    def circuit(weight):
        qml.IQPEmbedding(np.array([254.3, 101.7]), [0, 1])
        qml.AngleEmbedding(np.array([1e6 + 0.1, -1e9]), [0, 1])
        qml.RY(1e7 + 0.3, 0)
        qml.RX(weight, 1)
        return qml.state()

    mine, theirs = both(circuit)
    agree(mine(jnp.float32(0.5)), theirs(0.5), 2e-6)


def test_the_controlled_class_of_later_versions_is_taken_as_a_matrix():
    from qdp_jax.compat._pennylane import matrices

    kind = type(
        "ControlledOp2", (qml.ops.ControlledOp,), {"__module__": qml.ops.ControlledOp.__module__}
    )
    own = type("ControlledOp2", (qml.ops.ControlledOp,), {"__module__": __name__})
    assert matrices.is_controlled_matrix(kind(qml.SX(0), [1, 2]))
    assert not matrices.is_controlled_matrix(own(qml.SX(0), [1, 2]))
