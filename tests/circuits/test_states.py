"""Final states against the gate-by-gate oracle, global phase included."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax import Circuit
from tests.circuits import oracle
from tests.circuits.common import (
    METHODS,
    assert_states_close,
    circuit_of,
    layered_calls,
    random_calls,
    random_states,
    sizes,
)
from tests.core.common import each_implementation


@pytest.mark.parametrize("name", METHODS)
def test_each_gate_has_its_matrix(name):
    angles = np.float32([[0.3, -1.1, 2.5]] if name == "rot" else [-0.7])
    places = [(2, 0, 1)[: oracle.wire_count(name)]]
    calls = [(name, places, None if name in oracle.FIXED else angles)]
    actual = circuit_of(3, calls, initial=np.eye(8)).state()
    assert_states_close(actual, oracle.states(3, calls, 8, np.eye(8)), 1e-6)


# One size for each way of tiling: a state a line, padded, one warp, four, and two and three passes.
@sizes(xla=[1, 2, 5, 11], interpret=[1, 6, 7, 13, 17], pallas=[1, 5, *range(7, 15), 17, 22])
def test_random_circuits(qubits, implementation):
    rows, order = (19 if qubits < 8 else 3 if qubits < 15 else 1), ["little", "big"][qubits % 2]
    calls = random_calls(qubits, qubits, rows, None if qubits < 15 else 10, size=1000)
    initial = random_states(0, rows, qubits) if qubits % 3 == 1 else None
    circuit = circuit_of(qubits, calls, initial=initial, order=order, implementation=implementation)
    actual = circuit.state()
    assert actual.dtype == np.complex64
    assert_states_close(actual, oracle.states(qubits, calls, rows, initial, order))


@sizes(xla=[4], interpret=[11, 17], pallas=[2, 7, 9, 13, 19])
@pytest.mark.usefixtures("x64")
def test_random_circuits_in_complex128(qubits, implementation):
    calls = random_calls(qubits, qubits, 2, None if qubits < 15 else 10, np.float64, 1000)
    actual = circuit_of(qubits, calls, implementation=implementation).state()
    assert actual.dtype == np.complex128
    assert_states_close(actual, oracle.states(qubits, calls, 2), 1e-12)


@sizes(xla=[5], interpret=[8], pallas=[8, 14])
def test_a_hundred_layers(qubits, implementation):
    calls = layered_calls(0, qubits, 2, 100)
    actual = circuit_of(qubits, calls, implementation=implementation).state()
    assert_states_close(actual, oracle.states(qubits, calls, 2), 5e-5)


@sizes(xla=[5], pallas=[12])
@pytest.mark.usefixtures("x64")
def test_a_hundred_layers_in_complex128(qubits, implementation):
    calls = layered_calls(0, qubits, 2, 100, np.float64)
    actual = circuit_of(qubits, calls, implementation=implementation).state()
    assert_states_close(actual, oracle.states(qubits, calls, 2), 1e-11)


@each_implementation
def test_a_step_with_more_terms_than_a_slot(implementation):
    pairs = [(a, b) for a in range(13) for b in range(a)]
    rng, each = np.random.default_rng(0), [(wire,) for wire in range(13)]
    calls = [("h", each, None), ("cp", pairs, rng.normal(size=(2, 78)).astype("f"))]
    calls += [("rxx", pairs, rng.normal(size=78).astype("f"))]
    actual = circuit_of(13, calls, implementation=implementation).state()
    assert_states_close(actual, oracle.states(13, calls, 2))


@pytest.mark.gpu
def test_thirty_qubits(large):
    x = np.linspace(0.1, 0.9, 30, dtype=np.float32)
    circuit = Circuit(30, implementation="pallas").ry(x).cx([(0, 29), (20, 3)])
    values = jax.jit(lambda c: qdp_jax.expectation(c, ["Z29", "Z3", "X28", "Z12"]))(circuit)
    cos = np.cos(x)
    expected = [cos[0] * cos[29], cos[20] * cos[3], np.sin(x[28]), cos[12]]
    np.testing.assert_allclose(values, expected, atol=1e-5)


@each_implementation
@pytest.mark.parametrize(("invalid", "fill"), [("nan", np.nan), ("zero", 0)])
def test_a_row_with_a_bad_angle_is_filled(invalid, fill, implementation):
    x = np.float32([[0.1, 0.2], [np.nan, 0.2], [0.1, np.inf], [0.3, 0.4]])

    @jax.jit
    def states(x, weight):
        circuit = Circuit(2, invalid=invalid, implementation=implementation)
        return circuit.ry(x[:, 0], 0).rx(weight, 1).rz(x[:, 1], 1).state()

    actual = np.asarray(states(x, 0.5))
    np.testing.assert_array_equal(actual[1:3].view(np.float32), np.full((2, 8), fill))
    calls = [("ry", [(0,)], x[::3, :1]), ("rx", [(1,)], [0.5]), ("rz", [(1,)], x[::3, 1:])]
    assert_states_close(actual[::3], oracle.states(2, calls, 2))
    np.testing.assert_array_equal(np.real(states(x, np.inf)), np.full((4, 4), fill))


@each_implementation
def test_initial_states_are_taken_as_they_are(implementation):
    scales = np.float32([[1e-25], [0], [3], [1e30]])
    initial, calls = random_states(0, 4, 8), layered_calls(0, 8, 4, 1)
    actual = circuit_of(8, calls, initial=initial * scales, implementation=implementation).state()
    expected = oracle.states(8, calls, 4, initial) * (scales != 0)
    assert_states_close(np.asarray(actual, complex) / np.where(scales, scales, 1), expected)


def test_an_encoders_states_can_be_the_start():
    x = np.float32([[3, 0, 0, 4], [0, 1, 0, 0]])
    actual = Circuit(2, initial=qdp_jax.amplitude(x, dtype="float32")).cx((1, 0)).state()
    np.testing.assert_allclose(actual, [[0.6, 0, 0.8, 0], [0, 1, 0, 0]], atol=1e-7)


def test_batch_axes_broadcast():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(4, 1, 2)).astype("f"), rng.normal(size=3).astype("f")
    initial = random_states(0, 5, 2)[:, None, None]
    actual = Circuit(2, initial=initial).ry(first).crx(second, (1, 0)).rot(0.3).state()
    assert actual.shape == (5, 4, 3, 4)
    for i, j, k in [(0, 0, 0), (4, 2, 1), (1, 3, 2)]:
        calls = [("ry", [(0,), (1,)], first[j, 0]), ("crx", [(1, 0)], second[k : k + 1])]
        calls += [("rot", [(0,), (1,)], np.full((2, 3), 0.3))]
        assert_states_close(actual[i, j, k], oracle.states(2, calls, 1, initial[i, 0]))


def test_an_empty_batch_and_no_gates():
    assert Circuit(3).ry(np.zeros((0, 3))).state().shape == (0, 8)
    np.testing.assert_array_equal(Circuit(2).cx([]).rx(np.zeros(0), []).state(), [1, 0, 0, 0])


def test_large_host_angles_keep_their_phase():
    angles = np.array([1000.123456789, -1e9 - 0.3])
    actual = Circuit(2).ry(angles).rz(12345.6789, 0).state()
    calls = [("ry", [(0,), (1,)], angles), ("rz", [(0,)], [12345.6789])]
    assert_states_close(actual, oracle.states(2, calls, 1), 1e-6)


def test_one_array_in_many_gates():
    x = jnp.float32([[0.3, -0.4], [1.5, 0.2]])
    circuit = Circuit(2).h()
    for _ in range(9):
        circuit = circuit.rz(x)
    calls = [("h", [(0,), (1,)], None), ("rz", [(0,), (1,)], 9 * np.asarray(x, float))]
    assert_states_close(circuit.state(), oracle.states(2, calls, 2))


def test_then_and_adjoint():
    first, second = random_calls(1, 4, 2, 8), random_calls(2, 4, 2)
    whole = circuit_of(4, first).then(circuit_of(4, second))
    assert_states_close(whole.state(), oracle.states(4, first + second, 2))
    undone = whole.then(circuit_of(4, second).adjoint())
    assert_states_close(undone.state(), oracle.states(4, first, 2))


@pytest.mark.usefixtures("x64")
def test_precision_follows_the_arguments():
    narrow, wide = np.zeros(1, np.float32), np.zeros(1)
    assert Circuit(1).rx(narrow).ry(0.5).state().dtype == np.complex64
    assert Circuit(1).rx(narrow).ry(wide).state().dtype == np.complex128
    assert Circuit(1).rx(0.5).state().dtype == np.complex128
    assert Circuit(1, initial=[1.0, 0]).rx(narrow).state().dtype == np.complex128
    assert Circuit(1, dtype="complex64").rx(wide).state().dtype == np.complex64


@pytest.mark.usefixtures("x64")
def test_against_qiskit():
    qiskit = pytest.importorskip("qiskit")
    calls, theirs = random_calls(3, 5, 1, real=np.float64), qiskit.QuantumCircuit(5)
    calls = [call for call in calls if call[0] in METHODS]
    for name, places, angles in calls:
        values = [[]] * len(places) if angles is None else angles.reshape(len(places), -1)
        for wires, each in zip(places, values, strict=True):
            if name == "rot":
                theirs.rz(each[0], *wires), theirs.ry(each[1], *wires), theirs.rz(each[2], *wires)
            else:
                getattr(theirs, name)(*each, *wires)
    expected = qiskit.quantum_info.Statevector(theirs).data
    assert_states_close(circuit_of(5, calls).state(), expected, 1e-12)
