"""`to_circuit` against Qiskit's `Statevector`, directly and after a trip through OpenQASM."""

import functools
import sys

import jax
import numpy as np
import pytest

import qdp_jax
from qdp_jax import Circuit
from qdp_jax._circuits.gates import GATES
from qdp_jax.compat import pennylane
from qdp_jax.compat import qiskit as compat
from qdp_jax.compat.qiskit import from_circuit, to_circuit
from tests.compat.qiskit_peer import QUIET, info, library, qiskit, values
from tests.interop.common import peer

pytestmark = QUIET
qasm2 = peer("qiskit.qasm2")


def check(exported, expected, order="little"):
    expected = np.asarray(expected)
    if expected.ndim > 1:
        assert isinstance(exported, list)
        for circuit, state in zip(exported, expected, strict=True):
            check(circuit, state, order)
        return
    if order == "big":
        expected = info.Statevector(expected).reverse_qargs().data
    np.testing.assert_allclose(info.Statevector(exported).data, expected, rtol=0, atol=1e-10)
    again = info.Statevector(qiskit.QuantumCircuit.from_qasm_str(qasm2.dumps(exported))).data
    phase = np.exp(1j * np.angle(np.vdot(again, expected)))
    np.testing.assert_allclose(phase * again, expected, rtol=0, atol=1e-10)


def every_gate(order):
    random, circuit = np.random.default_rng(0), Circuit(4, order=order)
    for name, kind in GATES.items():
        places = [random.permutation(4)[: kind.wires].tolist() for _ in range(2)]
        if not kind.angles:
            circuit = getattr(circuit, name)(places)
            continue
        shape = (kind.angles,) if kind.angles > 1 else ()
        circuit = getattr(circuit, name)(9 * random.normal(size=(2, 2, *shape)), places)
        circuit = getattr(circuit, name)(random.normal(size=shape), places)
    for pauli in "I", "Y2", "X3 X0", "Z0 X1", "Y3 X0 Z2":
        circuit = circuit.pauli_rotation(random.normal(size=2), pauli)
    return circuit


def unitaries(order):
    def matrix(size, seed):
        return info.random_unitary(size, seed=seed).data

    nearly_local = library.RXXGate(1e-5).to_matrix() @ library.RZZGate(0.4).to_matrix()
    return (
        Circuit(4, order=order)
        .unitary(np.stack([matrix(2, 0), matrix(2, 1)]), 2)
        .unitary(nearly_local, [3, 0])
        .unitary(matrix(8, 2), [1, 3, 0])
        .unitary(matrix(4, 3), [2, 0], controls=[3, 1])
        .unitary([[0, 1], [1, 0]], 1, controls=[0, 2, 3])
        ._unitary(matrix(2, 4), 0, [1, 2, 3], [False, True, False])
        ._unitary([[0, 1], [1, 0]], 0, [2], [False])
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("order", ["little", "big"])
@pytest.mark.parametrize("make", [every_gate, unitaries])
def test_circuits_and_their_adjoints(make, order):
    start = Circuit(4, initial=info.random_statevector(16, seed=0).data, order=order)
    for gates in make(order), make(order).adjoint():
        circuit = start.then(gates)
        check(to_circuit(circuit), circuit.state(), order)


@pytest.mark.usefixtures("x64")
def test_a_matrix_with_many_controls():
    matrix = info.random_unitary(2, seed=0).data
    circuit = Circuit(8).ry(values(8) + 1)._unitary(matrix, 3, [0, 1, 2, 4, 5, 6, 7], [0, *[1] * 6])
    check(to_circuit(circuit), circuit.state())


@pytest.mark.parametrize(
    "state",
    [1 + 1e-6 * values(8), np.array([0, 0, -1, 0]), np.array([1, -1e-9, 0, 0]), np.array([1j, 0])],
)
def test_amplitudes_are_exact_where_qiskits_synthesis_is_not(state):
    exported = to_circuit(state, encoding="amplitude")
    assert isinstance(exported.data[0].operation, library.StatePreparation)
    check(exported, state / np.linalg.norm(state))


def test_batch_axes_become_nested_lists():
    circuit = Circuit(1).ry(values(2, 1), 0).rz(values(3), 0)
    exported = to_circuit(circuit)
    assert [len(each) for each in exported] == [3, 3]
    assert [each.params for each in exported[1][2]] == [[values(2, 1)[1, 0]], [values(3)[2]]]
    assert to_circuit(np.ones((0, 2)), encoding="angle") == []
    mapped = to_circuit(jax.vmap(lambda x: Circuit(1).ry(x, 0).rz(0.5, 0))(np.float32([1, 2])))
    assert [each.params for each in mapped[1]] == [[2], [0.5]]


partial, X = functools.partial, 7 * values(2, 3) - 2
ENCODINGS = {
    "amplitude": (partial(qdp_jax.amplitude, num_qubits=3), X + 1j * X[::-1], "little"),
    "angle": (qdp_jax.angle, X, "little"),
    "basis": (partial(qdp_jax.basis, num_qubits=3), np.array([6, 1]), "little"),
    "phase": (partial(qdp_jax.phase, order="big"), X, "big"),
    "iqp": (partial(qdp_jax.iqp, order="big"), 5 * values(2, 6), "big"),
    "iqp_z": (qdp_jax.iqp_z, X, "little"),
    "product_state": (qdp_jax.product_state, np.array([[0, 2j], [-1, 0], [1j, -3]]), "little"),
    "amplitude_embedding": (partial(pennylane.amplitude_embedding, pad_with=0.3), X, "big"),
    "angle_embedding": (partial(pennylane.angle_embedding, num_qubits=4), 3 * X, "big"),
    "basis_embedding": (partial(pennylane.basis_embedding, num_qubits=3), [[1, 1, 0]], "big"),
    "iqp_embedding": (partial(pennylane.iqp_embedding, n_repeats=2, pattern=[(0, 1)]), X, "big"),
    "z_feature_map": (partial(compat.z_feature_map, alpha=0.7), X, "little"),
    "zz_feature_map": (compat.zz_feature_map, X, "little"),
    "pauli_feature_map": (partial(compat.pauli_feature_map, paulis=["Y", "XZ"]), X, "little"),
    "raw_feature_vector": (compat.raw_feature_vector, values(2, 4), "little"),
    "a function": (lambda x: qdp_jax.diagonal_state(x, 2 * x, offset=0.3), X, "little"),
    "a function to a circuit": (lambda x: Circuit(3).ry(x**2).cx((2, 0)), X, "little"),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_rows_under_each_encoding(name):
    encoding, rows, order = ENCODINGS[name]
    exported = to_circuit(rows, encoding=encoding)
    with jax.enable_x64(True):
        made = encoding(rows) if "basis" not in name else encoding(rows, dtype="complex128")
        check(exported, made.state() if isinstance(made, Circuit) else made, order)


def test_a_qiskit_circuit_as_the_encoding():
    circuit = library.efficient_su2(2, reps=1)
    expected = info.Statevector(circuit.assign_parameters(values(8)))
    for encoding in circuit, from_circuit(circuit):
        check(to_circuit(values(8), encoding=encoding), expected)


def test_encodings_become_few_gates_at_any_width():
    linear = partial(compat.zz_feature_map, reps=1, entanglement="linear")
    assert to_circuit(values(40), encoding=linear).count_ops() == {"h": 40, "p": 40, "cp": 39}
    assert to_circuit(values(100), encoding="angle").count_ops() == {"ry": 100}
    wide = to_circuit(2**60 + 1, encoding="basis", num_qubits=62)
    assert [wide.find_bit(each.qubits[0]).index for each in wide] == [0, 60]


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (Circuit(1).pauli_channel({"X0": 0.1}), {}, ValueError, "noisy circuit cannot be exported"),
        (Circuit(1).h().with_noise(one_qubit=0.1), {}, ValueError, "noisy circuit cannot"),
        (Circuit(1).h().with_noise(readout=0.1), {}, ValueError, "noisy circuit cannot"),
        (Circuit(1).rx([0, np.nan], 0), {}, qdp_jax.InvalidRowError, "Row 1.*`rx`"),
        (Circuit(1, initial=[1, 1]), {}, qdp_jax.InvalidRowError, "norm 1"),
        (Circuit(1), {"encoding": "angle"}, ValueError, "no `encoding`"),
        (Circuit(1), {"num_qubits": 2}, ValueError, "circuit has 1"),
        ([1.0, 0.0], {}, TypeError, "with an `encoding`"),
        ([[[1, 0], [0, 0]]], {"encoding": "amplitude"}, qdp_jax.InvalidRowError, r"\(0, 1\).*zero"),
        ([[0.1], [np.inf]], {"encoding": "phase"}, qdp_jax.InvalidRowError, "Row 1"),
        ([1, 4], {"encoding": "basis", "num_qubits": 2}, qdp_jax.InvalidRowError, "below 4"),
        ([0.1, 0.2], {"encoding": "angle", "num_qubits": 3}, ValueError, "makes 2 qubits"),
        ([1j], {"encoding": "angle"}, TypeError, "real numbers"),
        ([[1.0, 0.0]] * 3, {"encoding": lambda x: x[0]}, ValueError, "each of 3 rows"),
    ],
)
def test_refusals(source, options, error, message):
    with pytest.raises(error, match=message):
        to_circuit(source, **options)


def test_traced_values_are_refused():
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda x: to_circuit(Circuit(1).rx(x, 0)))(0.1)


def test_a_notebook_draws_the_first_row(monkeypatch):
    circuit = Circuit(2).ry([0.25, 0.75], 1).cx((1, 0))
    drawing = circuit._repr_html_()
    assert "The first of 2 rows" in drawing
    assert "Ry(0.25)" in drawing
    for undrawn in (
        Circuit(1).h().with_noise(one_qubit=0.1),
        Circuit(1).rx(np.zeros(0), 0),
        Circuit(4096).h(),
    ):
        assert undrawn._repr_html_() is None
    monkeypatch.setitem(sys.modules, "qdp_jax.compat._qiskit.drawing", None)
    assert circuit._repr_html_() is None
