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
    random_calls,
    random_states,
)


@pytest.mark.gpu
def test_thirty_qubits(large):
    x = np.linspace(0.1, 0.9, 30, dtype=np.float32)
    circuit = Circuit(30, implementation="pallas").ry(x).cx([(0, 29), (20, 3)])
    values = jax.jit(lambda c: qdp_jax.expectation(c, ["Z29", "Z3", "X28", "Z12"]))(circuit)
    cos = np.cos(x)
    expected = [cos[0] * cos[29], cos[20] * cos[3], np.sin(x[28]), cos[12]]
    np.testing.assert_allclose(values, expected, atol=1e-5)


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


def half_angle_phasor(integer):
    """exp(i integer / 2), from powers of two, which a float holds exactly."""
    bits = [k for k in range(64) if abs(integer) >> k & 1]
    return np.prod([np.exp(0.5j * np.sign(integer) * 2.0**k) for k in bits])


@pytest.mark.parametrize(
    ("integer", "kind", "is_wide"),
    [
        (2**24 + 1, "int32", False),
        (-(2**31) + 5, "int32", False),
        (2**32 - 3, "uint32", False),
        (1001, "int16", True),
        (2**24 + 1, "int32", True),
        (-(2**60) - 1, "int64", True),
        (2**64 - 1, "uint64", True),
    ],
)
@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_every_digit_of_an_integer_angle_counts(integer, kind, is_wide, array):
    with jax.enable_x64(is_wide):
        circuit = Circuit(1, dtype="complex128" if is_wide else None)
        actual = circuit.rx(array(np.array([integer], kind))).state()
    phasor = half_angle_phasor(integer)
    assert_states_close(
        actual, np.array([phasor.real, -1j * phasor.imag]), 1e-14 if is_wide else 1e-6
    )


def test_a_circuit_of_many_calls_is_flattened_and_freed_without_recursion():
    circuit = Circuit(1)
    for _ in range(20_000):
        circuit = circuit.rx(2.0**-14, 0)
    np.testing.assert_allclose(
        qdp_jax.expectation(circuit, "Z0"), np.cos(20_000 / 2**14), atol=1e-5
    )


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
    assert Circuit(1).rx(narrow).ry(np.array([3])).state().dtype == np.complex64
    assert Circuit(1, dtype="complex64").rx(wide).state().dtype == np.complex64


@pytest.mark.usefixtures("x64")
def test_against_qiskit():
    qiskit = pytest.importorskip("qiskit")
    calls, theirs = random_calls(3, 5, 1, real=np.float64), qiskit.QuantumCircuit(5)
    calls = [call for call in calls if call[0] in METHODS and "excitation" not in call[0]]
    for name, places, angles in calls:
        values = [[]] * len(places) if angles is None else angles.reshape(len(places), -1)
        for wires, each in zip(places, values, strict=True):
            if name == "rot":
                theirs.rz(each[0], *wires), theirs.ry(each[1], *wires), theirs.rz(each[2], *wires)
            else:
                getattr(theirs, name)(*each, *wires)
    expected = qiskit.quantum_info.Statevector(theirs).data
    assert_states_close(circuit_of(5, calls).state(), expected, 1e-12)
