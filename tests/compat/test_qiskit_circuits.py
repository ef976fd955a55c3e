"""`from_circuit` and the Pauli feature maps against Qiskit's `Statevector`."""

import functools
import pickle

import jax
import numpy as np
import pytest

import qdp_jax
from qdp_jax.compat import qiskit as compat
from qdp_jax.compat.qiskit import from_circuit
from tests import oracle
from tests.compat.qiskit_peer import QUIET, Parameter, info, library, qiskit, states, values
from tests.interop.common import peer

pytestmark = [pytest.mark.usefixtures("x64"), *QUIET]


def every_standard_gate():
    random, circuit = np.random.default_rng(0), qiskit.QuantumCircuit(4)
    symbols = qiskit.circuit.ParameterVector("t", 12)
    circuit.h(range(4))
    for name, gate in library.get_standard_gate_name_mapping().items():
        if name not in ("measure", "reset", "delay"):
            angles = [3 * symbols[k] for k in random.integers(12, size=len(gate.params))]
            circuit.append(
                gate.base_class(*angles), random.permutation(4)[: gate.num_qubits].tolist()
            )
    return circuit


def expressions():
    a, b, c = Parameter("b²"), Parameter("a b"), Parameter("E")
    circuit = qiskit.QuantumCircuit(2, global_phase=a * b - 1)
    formulas = [a.sin() ** 2 / b, 2**a, a**c, (1 - a) * (np.pi - b), abs(a - 2), a.exp().log()]
    formulas += [
        c.arccos() + b.arcsin(),
        c.arctan() * a.tan(),
        (c - 2).sign() * c,
        1 / (b - 3) ** 3,
        abs(2**a),
    ]
    for k, formula in enumerate([*formulas, 0.3, c, a - a]):
        (circuit.rx, circuit.ry, circuit.p)[k % 3](formula, k % 2)
        circuit.cx(k % 2, 1 - k % 2)
    return circuit


def nested():
    a, b = Parameter("a"), Parameter("b")
    inner = qiskit.QuantumCircuit(2, global_phase=a / 3, name="h")
    inner.ry(a, 0)
    inner.cx(0, 1, ctrl_state=0)
    circuit = qiskit.QuantumCircuit(qiskit.QuantumRegister(1), qiskit.QuantumRegister(3))
    circuit.prepare_state([0.6, 0, 0.8j, 0], [3, 1])
    circuit.h([0, 2])
    circuit.append(inner.to_gate({a: 2 * b}), [3, 0])
    circuit.barrier()
    circuit.append(inner.to_gate().inverse().control(2, annotated=False), [0, 1, 3, 2])
    circuit.unitary(info.random_unitary(4, seed=0), [2, 0])
    circuit.mcx([0, 1, 3], 2)
    circuit.append(library.PermutationGate([2, 0, 1]), [0, 3, 1])
    circuit.append(library.SGate().control(1, annotated=True), [3, 0])
    circuit.append(library.QFTGate(3), [1, 2, 0])
    circuit.append(library.PauliEvolutionGate(info.SparsePauliOp("XYZ", 0.7), b), [3, 1, 2])
    return circuit


def matrices():
    circuit, hamiltonian = qiskit.QuantumCircuit(3), info.random_hermitian(4, seed=0).data
    circuit.ry(Parameter("a"), range(3))
    circuit.unitary(library.RXXGate(1e-5).to_matrix() @ library.RZZGate(0.4).to_matrix(), [0, 1])
    circuit.append(library.HamiltonianGate(hamiltonian, Parameter("t") / 2), [2, 0])
    circuit.append(library.HamiltonianGate(np.zeros((2, 2)), 0.3), [1])
    circuit.append(info.random_clifford(3, seed=0), [1, 2, 0])
    circuit.unitary(info.random_unitary(8, seed=0), [2, 0, 1])
    return circuit


CIRCUITS = [
    matrices,
    every_standard_gate,
    expressions,
    nested,
    lambda: library.efficient_su2(4, reps=2),
    lambda: library.excitation_preserving(3, "fsim", reps=1),
    lambda: library.qaoa_ansatz(info.SparsePauliOp(["ZZI", "IZZ"], [0.5, -1]), reps=2),
    lambda: library.zz_feature_map(4).compose(library.real_amplitudes(4, reps=1)),
]


@pytest.mark.parametrize("make", CIRCUITS)
def test_states_and_gradients(make):
    circuit = make()
    x, step = values(2, circuit.num_parameters), values(2, circuit.num_parameters, seed=1) / 2
    weights = values(2, 1 << circuit.num_qubits, seed=2) * (1 + 2j)
    function = from_circuit(circuit)

    def loss(x):
        state = function(x).state()
        return (state * weights).real.sum(), state

    gradient, found = jax.jit(jax.grad(loss, has_aux=True))(x)
    assert oracle.error(found, states(circuit, x)) < 1e-10
    # Central differences of the eighth order.
    terms = enumerate([4 / 5, -1 / 5, 4 / 105, -1 / 280], 1)
    change = sum(
        c * (states(circuit, x + k * 2e-3 * step) - states(circuit, x - k * 2e-3 * step))
        for k, c in terms
    )
    assert np.vdot(gradient, step) == pytest.approx((change * weights).real.sum() / 2e-3, abs=1e-10)


TIME = Parameter("t")
CLASHING = info.SparsePauliOp(["XI", "ZZ", "IY", "II"], [0.7, 1.1, 0.4, 0.2])
COMMUTING = info.SparsePauliOp(["ZZ", "XX"], [0.7, 1.1])


class OnlyAMatrix(qiskit.circuit.Gate):
    def __array__(self, dtype=None, copy=None):
        return info.random_unitary(2, seed=0).data


def evolution(operator=CLASHING, time=TIME, **options):
    return library.PauliEvolutionGate(operator, time, **options)


def annotated(gate, *modifiers):
    return qiskit.circuit.AnnotatedOperation(gate, list(modifiers))


def nearly_local():
    """A gate for which Qiskit's synthesis takes a cheaper one."""
    weak = library.RXXGate(1e-5).to_matrix() @ library.RZZGate(0.4).to_matrix()
    return library.UnitaryGate(np.kron(np.eye(2), weak))


Inverse, Power = qiskit.circuit.InverseModifier, qiskit.circuit.PowerModifier
Control = qiskit.circuit.ControlModifier
INEXACT_IN_QISKIT = {
    "evolution": evolution,
    "a list of sums": lambda: evolution([COMMUTING, info.SparsePauliOp("YI")]),
    "two qubits of three": lambda: evolution(info.SparsePauliOp(["XIZ", "ZII"], [0.7, -1.1])),
    "inverted": lambda: annotated(evolution(), Inverse()),
    "controlled": lambda: evolution().control(1, ctrl_state=0),
    "controlled by annotation": lambda: annotated(evolution(), Control(1, 0), Inverse()),
    "a whole power": lambda: annotated(evolution(), Power(-2)),
    "a root": lambda: annotated(evolution(time=1.3), Power(0.5)),
    "QAOA": lambda: library.QAOAAnsatz(COMMUTING, mixer_operator=CLASHING).to_instruction(),
    "QDrift": lambda: evolution(COMMUTING, 1.3, synthesis=qiskit.synthesis.QDrift(seed=0)),
    "a matrix": nearly_local,
    "a controlled matrix": lambda: annotated(
        library.UnitaryGate(library.CPhaseGate(1e-5)), Control(1)
    ),
    "no definition": lambda: OnlyAMatrix("mine", 1, []),
}


@pytest.mark.parametrize("name", INEXACT_IN_QISKIT)
def test_gates_are_exact_where_their_definitions_are_not(name):
    gate, circuit = INEXACT_IN_QISKIT[name](), qiskit.QuantumCircuit(3)
    circuit.prepare_state(info.random_statevector(8, seed=0))
    circuit.append(gate, [2, 0, 1][: gate.num_qubits])
    x = np.full((1, circuit.num_parameters), 1.3)
    assert oracle.error(from_circuit(circuit)(x).state(), states(circuit, x)) < 1e-10


MATRIX = library.UnitaryGate(info.random_unitary(4, seed=1))
AS_ONE_MATRIX = {
    "a matrix": lambda: library.UnitaryGate(info.random_unitary(32, seed=0)),
    "a controlled matrix": lambda: MATRIX.control(2, ctrl_state=1, annotated=True),
    "many controls": lambda: library.MCXGate(4, ctrl_state=0b0110),
    "a bound rotation": lambda: library.RYGate(0.3).control(3, ctrl_state=3, annotated=False),
    "a phase": lambda: library.MCPhaseGate(0.7, 2),
    "a swap": lambda: library.CSwapGate(),
    "a gate with a phase of its own": lambda: library.CUGate(0.1, 0.2, 0.3, 0.4).control(
        1, annotated=True
    ),
    "modifiers": lambda: annotated(MATRIX, Control(1, 0), Power(0.5), Inverse(), Control(2, 1)),
}


@pytest.mark.parametrize("name", AS_ONE_MATRIX)
def test_a_bound_matrix_is_one_gate(name):
    gate, circuit = AS_ONE_MATRIX[name](), qiskit.QuantumCircuit(5)
    circuit.append(gate, [3, 0, 4, 1, 2][: gate.num_qubits])
    translated, start = from_circuit(circuit)(), info.random_statevector(32, seed=0)
    assert [each.name for each in translated._run().gates if each.places[0]] == ["unitary"]
    found = qdp_jax.Circuit(5, initial=start.data).then(translated).state()
    assert oracle.error(found, start.evolve(circuit).data) < 1e-10


def test_readouts_leave_out_the_idle_wires_of_a_wide_circuit():
    small, x = library.efficient_su2(3, reps=1), values(2, 12)
    wide = qiskit.QuantumCircuit(127).compose(small, [120, 5, 64])
    wide.barrier()
    wide.id(range(127))
    observable, expected = info.SparsePauliOp(["XYZ", "ZIZ"], [0.5, 2]), states(small, x)
    circuit = from_circuit(wide)(x)
    found = qdp_jax.expectation(circuit, observable.apply_layout([120, 5, 64], 127))
    exact = [info.Statevector(state).expectation_value(observable).real for state in expected]
    np.testing.assert_allclose(found, exact, atol=1e-12)
    found = qdp_jax.probabilities(circuit, [120, 5, 64, 99])
    np.testing.assert_allclose(found, np.pad(abs(expected) ** 2, ((0, 0), (0, 8))), atol=1e-12)


def test_a_wide_evolution_is_refused_unless_its_product_formula_is_asked_for():
    circuit = qiskit.QuantumCircuit(6)
    circuit.append(evolution(info.SparsePauliOp(["XIIIII", "ZZZZZZ"])), range(6))
    # A stored function must still open.
    function = pickle.loads(pickle.dumps(from_circuit(circuit)))
    for use in function, functools.partial(qdp_jax.encode, encoding=circuit):
        with pytest.raises(ValueError, match=r"do not commute.*decompose\(\)"):
            use([[0.7]])
    formula = circuit.decompose()
    assert oracle.error(from_circuit(formula)([[0.7]]).state(), states(formula, [[0.7]])) < 1e-12


def test_a_raw_feature_vector_is_refused_with_the_name_of_its_preset():
    circuit = peer("qiskit_machine_learning.circuit.library").raw_feature_vector(4)
    with pytest.raises(ValueError, match=r"qdp_jax\.compat\.qiskit\.raw_feature_vector"):
        from_circuit(circuit)


def test_a_circuit_without_parameters_keeps_the_batch_axes():
    circuit = qiskit.QuantumCircuit(2)
    circuit.rx(0.3, 1)
    expected = info.Statevector(circuit).data
    function = from_circuit(circuit)
    circuit.x(0)
    assert oracle.error(function().state(), expected) < 1e-12
    assert oracle.error(function(np.ones((3, 0))).state(), np.tile(expected, (3, 1))) < 1e-12


def test_a_circuit_as_an_encoding():
    circuit, x = library.pauli_feature_map(3, paulis=["Y", "XZ"]), values(5, 3)
    expected = states(circuit, x)
    assert oracle.error(qdp_jax.encode(x, encoding=circuit), expected) < 1e-12
    saved = pickle.dumps(from_circuit(circuit))
    assert b"qdp_jax._" not in saved
    matrix = qdp_jax.fidelity_kernel(x, encoding=pickle.loads(saved))
    np.testing.assert_allclose(matrix, np.abs(expected.conj() @ expected.T) ** 2, atol=1e-12)
    x[3, 1] = np.nan
    with pytest.raises(qdp_jax.InvalidRowError, match="Row 3"):
        qdp_jax.encode(x, encoding=circuit)
    with pytest.raises(ValueError, match="3 parameters"):
        qdp_jax.encode(x[:, :2], encoding=circuit)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda circuit: circuit.measure_all(), "remove_final_measurements"),
        (lambda circuit: circuit.initialize([0, 1]), "prepare_state"),
        (lambda circuit: circuit.append(qiskit.circuit.Gate("oracle", 1, []), [0]), "`oracle`"),
        (lambda circuit: circuit.append(qiskit.circuit.Gate("x", 1, []), [0]), "`x`"),
        (lambda circuit: circuit.for_loop(range(2), None, circuit.copy(), [0], []), "for_loop"),
    ],
)
def test_what_is_not_unitary_is_refused_by_name(change, message):
    change(circuit := qiskit.QuantumCircuit(1))
    with pytest.raises(ValueError, match=message):
        from_circuit(circuit)


def data_map(x):
    return x[0] ** 2 if len(x) == 1 else np.prod(np.sin(1 - np.array(x))) + np.float64(2) * x[0]


BY_SIZE = {1: [(2,), (0,)], 2: [(3, 0), (1, 2)], 3: [(2, 0, 1)]}
FEATURE_MAPS = [
    ("pauli_feature_map", {}),
    ("pauli_feature_map", {"paulis": ["X", "IZ", "yzx", "I"], "alpha": 0.7, "reps": 1}),
    ("pauli_feature_map", {"paulis": ["XY", "ZXZ"], "entanglement": "sca", "reps": 6}),
    ("pauli_feature_map", {"paulis": ["XZ", "YYXZ"], "entanglement": "circular", "reps": 1}),
    ("pauli_feature_map", {"paulis": ["Y", "ZX"], "entanglement": "pairwise", "reps": 1}),
    ("pauli_feature_map", {"paulis": ["Y", "ZX"], "entanglement": "reverse_linear", "reps": 1}),
    ("pauli_feature_map", {"paulis": ["Y", "XZ", "ZZX"], "entanglement": BY_SIZE}),
    ("zz_feature_map", {"entanglement": {2: [(1, 3)]}}),
    ("zz_feature_map", {"entanglement": lambda repeat: ["linear", BY_SIZE][repeat]}),
    ("zz_feature_map", {"data_map_func": data_map}),
    ("z_feature_map", {"alpha": 0.7, "reps": 3}),
    ("z_feature_map", {"data_map_func": data_map, "entanglement": BY_SIZE}),
]


@pytest.mark.parametrize(("name", "options"), FEATURE_MAPS)
def test_feature_maps(name, options):
    x = 6 * values(3, 4)
    circuit = getattr(library, name)(4, **options)
    # Qiskit drops the features that no gate uses.
    expected = states(circuit, x[:, [parameter.index for parameter in circuit.parameters]])
    assert oracle.error(getattr(compat, name)(x, **options), expected) < 1e-12


def test_a_pauli_map_has_an_encoders_options_and_gradient():
    preset = functools.partial(compat.pauli_feature_map, paulis=["Y", "XZ"], invalid="zero")
    x, function = values(3, 2), from_circuit(library.pauli_feature_map(2, paulis=["Y", "XZ"]))
    expected = np.array(jax.grad(lambda x: function(x).state().real.sum())(x))
    x[1, 0], expected[1] = np.inf, 0
    np.testing.assert_allclose(jax.grad(lambda x: preset(x).real.sum())(x), expected, atol=1e-12)
    found = preset(x, dtype="complex64", implementation="interpret")
    assert found.dtype == np.complex64
    assert not found[1].any()
    assert oracle.error(found[::2], function(x[::2]).state()) < 1e-5


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"paulis": "ZZ"}, ValueError, "must list strings"),
        ({"paulis": ["ZZZ"]}, ValueError, "needs 3 features"),
        ({"entanglement": {2: [(0, 2)]}}, ValueError, "below 2"),
        ({"entanglement": {2: [(0,)]}}, ValueError, "2 different qubits"),
        ({"data_map_func": lambda x: jax.numpy.sin(x[0])}, TypeError, "as Qiskit takes it"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        compat.pauli_feature_map([0.1, 0.2], **options)
