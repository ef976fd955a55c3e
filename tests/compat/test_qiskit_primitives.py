"""`Estimator` and `Sampler` against Qiskit's reference primitives, with JAX in 32-bit mode."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from tests.compat.qiskit_peer import QUIET, Parameter, info, library, qiskit, values
from tests.interop.common import peer

pytestmark = QUIET
primitives, compat = peer("qiskit.primitives"), peer("qdp_jax.compat.qiskit")
batches, programs = peer("qdp_jax.compat._qiskit.batches"), peer("qdp_jax.compat._qiskit.programs")
Estimator, Sampler, QuantumCircuit = compat.Estimator, compat.Sampler, qiskit.QuantumCircuit

ANSATZ = library.zz_feature_map(3, reps=1).compose(library.real_amplitudes(3, reps=1))
SUM = info.SparsePauliOp(["XYZ", "ZIZ", "III"], [0.3, -1.2, 2])


def check_estimator(pubs):
    found = Estimator().run(pubs).result()
    expected = primitives.StatevectorEstimator().run(pubs).result()
    assert found.metadata == expected.metadata
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.metadata, ours.data.shape) == (theirs.metadata, theirs.data.shape)
        for name in "evs", "stds":
            assert isinstance(ours.data[name], np.ndarray)
            np.testing.assert_allclose(ours.data[name], theirs.data[name], 0, 1e-10, strict=True)


def transpiled(circuit, layout):
    line = qiskit.transpiler.CouplingMap.from_line(127)
    options = {"basis_gates": ["rz", "sx", "x", "cz"], "seed_transpiler": 0}
    return qiskit.transpile(circuit, coupling_map=line, initial_layout=layout, **options)


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, read = [], batches.read

    def counted(program, rows, *rest):
        sizes.append(len(rows))
        return read(program, rows, *rest)

    monkeypatch.setattr(batches, "read", counted)
    return sizes


def test_pubs_broadcast():
    bound, names = ANSATZ.assign_parameters(values(9)), list(ANSATZ.parameters)
    bound.metadata = {"kind": "bound"}
    check_estimator(
        [
            (ANSATZ, SUM, values(9)),
            (bound, [["XXI", SUM], [info.Pauli("-IYY"), {"ZZZ": 2}]]),
            (ANSATZ, [[SUM], ["IZX"]], 50 * values(3, 9)),
            (ANSATZ, [SUM, "YII"], values(4, 1, 2, 9)),
            (ANSATZ, SUM, {tuple(names[:0:-1]): values(2, 8), names[0]: [1, 2]}),
            (QuantumCircuit(2), ["ZZ", "XI"]),
        ]
    )
    assert Estimator().run([(ANSATZ, SUM, np.ones((0, 9)))]).result()[0].data.evs.shape == (0,)
    assert len(Estimator().run([]).result()) == 0


def test_projectors():
    projector = info.SparseObservable("0+Z")
    state = info.Statevector(ANSATZ.assign_parameters(values(9)))
    expected = state.expectation_value(info.SparsePauliOp.from_sparse_observable(projector))
    (result,) = Estimator().run([(ANSATZ, projector, values(9))]).result()
    assert result.data.evs == pytest.approx(expected.real, abs=1e-10)
    with pytest.raises(ValueError, match="at most 16 projectors"):
        Estimator().run([(QuantumCircuit(40), info.SparseObservable("0" * 40))])


def test_pubs_of_equal_circuits_are_one_batch(batch_sizes):
    check_estimator([(ANSATZ.copy(), each, row) for row in values(5, 9) for each in (SUM, "XXX")])
    measured = ANSATZ.measure_all(inplace=False)
    results = Sampler().run([(measured, values(2, 9), 7), (measured.copy(), values(9))]).result()
    assert [result.data.meas.array.shape for result in results] == [(2, 7, 1), (1024, 1)]
    assert batch_sizes == [5, 3]


def test_rows_with_their_own_observables_are_split(batch_sizes, monkeypatch):
    monkeypatch.setattr("qdp_jax.compat._qiskit.estimator._FREE_WORK", 0)
    check_estimator([(ANSATZ, ["XXX", "YZY", "IZI", "ZZX"], values(4, 9))])
    assert batch_sizes == [2, 2]


def test_a_long_batch_goes_in_chunks(monkeypatch):
    monkeypatch.setattr(batches, "_MOST_VALUES", 32)
    check_estimator([(ANSATZ, SUM, values(11, 9))])


def test_a_changed_circuit_is_translated_again():
    circuit, a = QuantumCircuit(1), Parameter("a")
    for change in a, a * (1 + 1e-11), 1e3, 1e3 + 1e-9:
        circuit.clear()
        circuit.ry(change, 0)
        check_estimator([(circuit, ["X", "Z"], [1e3][: circuit.num_parameters])])

    class Local(qiskit.circuit.Gate):
        pass

    for gate in qiskit.circuit.Gate("mine", 1, []), Local("mine", 1, []):
        gate.definition = QuantumCircuit(1)
        circuit.append(gate, [0], copy=False)
        check_estimator([(circuit, "Z")])
        circuit.data[-1].operation.definition.x(0)
        check_estimator([(circuit, "Z")])
    assert programs.program_of(ANSATZ) is programs.program_of(ANSATZ.copy())


def test_initialize_and_reset_at_the_start():
    circuit, state = QuantumCircuit(5), 1 + 1e-6 * values(8)
    circuit.reset(0)
    circuit.initialize(state / np.linalg.norm(state), [3, 0, 1])
    circuit.initialize("r", 2)
    circuit.initialize([0.6j, -0.8], 4)
    circuit.cx(2, 0)
    check_estimator([(circuit, ["IIIIZ", "IZIZI", "IIYIX", "YIIII", "IZIIZ"])])


def test_precision_and_seeds():
    pub = ANSATZ, SUM, np.tile(values(9), (2000, 1))
    exact = Estimator().run([(ANSATZ, SUM, values(9))]).result()[0].data.evs
    estimator = Estimator(default_precision=0.1, seed=0)
    first, second, third = estimator.run([pub, (*pub, 0.5), (*pub, 0)]).result()
    for result, spread in (first, 0.1), (second, 0.5):
        assert result.data.evs.mean() == pytest.approx(exact, abs=4 * spread / 2000**0.5)
        assert result.data.evs.std() == pytest.approx(spread, rel=0.07)
        assert result.metadata["target_precision"] == result.data.stds[0] == spread
    np.testing.assert_allclose(third.data.evs, exact, atol=1e-12)
    again = pickle.loads(pickle.dumps(estimator)).run([pub]).result()[0]
    np.testing.assert_array_equal(again.data.evs, first.data.evs)
    assert estimator.run([pub], precision=0.2).result()[0].metadata["target_precision"] == 0.2
    with pytest.raises(ValueError, match="finite"):
        estimator.run([(*pub, np.nan)])


def test_transpiled_circuits():
    wide = transpiled(ANSATZ, [100, 103, 101])
    (found,) = Estimator().run([(wide, SUM.apply_layout(wide.layout), values(2, 9))]).result()
    (expected,) = primitives.StatevectorEstimator().run([(ANSATZ, SUM, values(2, 9))]).result()
    np.testing.assert_allclose(found.data.evs, expected.data.evs, atol=1e-10)
    chain = QuantumCircuit(20)
    chain.h(0)
    chain.cx(range(19), range(1, 20))
    wide = transpiled(chain, list(range(50, 70))).measure_all(inplace=False)
    counts = Sampler(seed=0).run([wide]).result()[0].data.meas.get_int_counts()
    assert set(counts) == {0, (2**20 - 1) << 50}


def test_the_layout_of_results():
    registers = [
        qiskit.ClassicalRegister(size, name) for name, size in [("b", 11), ("a", 2), ("c", 3)]
    ]
    circuit = QuantumCircuit(qiskit.QuantumRegister(5), *registers, metadata={"run": 1})
    circuit.rx(Parameter("p"), 0)
    circuit.rx(Parameter("q"), 3)
    circuit.x(2)
    circuit.measure([0, 2, 3, 4, 2, 0], [9, 0, 3, 10, 11, 12])
    circuit.barrier()
    circuit.measure(3, 0)
    pubs = [(circuit, np.pi * np.array([[[0, 1], [1, 0], [1, 1]]])), (circuit, [np.pi, 0], 3)]
    job = Sampler(default_shots=5).run(pubs)
    assert job.done()
    expected = primitives.StatevectorSampler(default_shots=5).run(pubs).result()
    assert job.result().metadata == expected.metadata
    for ours, theirs in zip(job.result(), expected, strict=True):
        assert (ours.metadata, ours.data.shape) == (theirs.metadata, theirs.data.shape)
        assert list(ours.data.items()) == list(theirs.data.items())
        assert ours.join_data() == theirs.join_data()


@pytest.mark.parametrize("host_bits", [22, 0])
def test_the_distribution(host_bits, monkeypatch):
    monkeypatch.setattr("qdp_jax.compat._qiskit.sampler._MOST_HOST_BITS", host_bits)
    circuit, shots, rows = QuantumCircuit(3, 2).compose(ANSATZ), 20_000, 3 * values(2, 9)
    circuit.measure([2, 0], [0, 1])
    (result,) = Sampler(seed=0).run([(circuit, rows)], shots=shots).result()
    for outcomes, row in zip(result.data.c.array[..., 0], rows, strict=True):
        expected = info.Statevector(ANSATZ.assign_parameters(row)).probabilities([2, 0])
        error = np.bincount(outcomes, minlength=4) / shots - expected
        assert (abs(error) < 4 * np.sqrt(expected * (1 - expected) / shots)).all()
    with pytest.raises(ValueError, match="not finite"):
        Sampler().run([(circuit, np.full((2, 9), np.nan))], shots=shots)


def test_a_samplers_seed():
    def draws(sampler):
        pub = ANSATZ.measure_all(inplace=False), np.tile(values(9), (2, 1))
        return sampler.run([pub]).result()[0].data.meas

    fixed, moving = Sampler(seed=1), Sampler(seed=np.random.default_rng(1))
    assert draws(fixed) == draws(fixed) == draws(moving) != draws(moving)
    assert draws(fixed)[0] != draws(fixed)[1]


def test_a_circuit_that_measures_nothing_warns():
    with pytest.warns(UserWarning, match="measure_all"):
        (result,) = Sampler().run([QuantumCircuit(1, 1)], shots=3).result()
    assert result.data.c.get_counts() == {"0": 3}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: (c.measure(0, 0), c.x(0)), "`x` after `measure` on qubit 0"),
        (lambda c: (c.h(0), c.reset(0)), "`reset`"),
        (lambda c: (c.h(0), c.initialize([0, 1], 0)), "`initialize`"),
        (lambda c: c.if_test((0, 1), QuantumCircuit(1), [1], []), "`if_else`"),
        (lambda c: c.append(qiskit.circuit.Gate("oracle", 1, []), [0]), "`oracle`"),
        (lambda c: c.h(range(31)), "at most 30 qubits"),
    ],
)
def test_what_cannot_run_is_refused_by_name(change, message):
    change(circuit := QuantumCircuit(31, 1))
    with pytest.raises(ValueError, match=message):
        Sampler().run([circuit])
    with pytest.raises(ValueError, match=message):
        Estimator().run([(circuit, "Z" * 31)])


def test_bad_pubs():
    with pytest.raises(ValueError, match="remove_final_measurements"):
        Estimator().run([(ANSATZ.measure_all(inplace=False), SUM, values(9))])
    with pytest.raises(ValueError, match="but the pub binds"):
        Estimator().run([(ANSATZ, SUM, {tuple("abcdefghi"): values(9)})])


def test_the_module_imports_neither_library():
    code = (
        "import sys; from qdp_jax.compat.qiskit import *; "
        "assert not [name for name in sys.modules if name.startswith('qiskit')]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
