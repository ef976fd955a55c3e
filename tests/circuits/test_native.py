"""What is particular to the native CPU engine. `test_engines.py` checks its values."""

import functools
import logging
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax import Circuit
from qdp_jax._circuits.engines import native
from qdp_jax._circuits.engines.interface import Wanted
from qdp_jax._circuits.gates import Gate, parts_of
from qdp_jax._circuits.schedule import Phases, schedule
from qdp_jax._core import backends, cpu_engine, library
from qdp_jax.compat import pennylane, qiskit
from tests import oracle as encodings_oracle
from tests.circuits import engines, oracle
from tests.circuits.common import (
    ROWS,
    WEIGHTS,
    angles_of,
    assert_gradient,
    assert_relatively_close,
    assert_states_close,
    circuit_of,
    closed_form,
    layered_calls,
    random_calls,
    random_states,
    slopes_of,
    small_model,
    with_angles,
)
from tests.circuits.engines import each_width


@pytest.fixture(autouse=True)
def on_a_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def handlers_in(function, *arguments):
    text = jax.jit(function).lower(*arguments).as_text()
    return {name for name in cpu_engine.TARGETS if f"@{cpu_engine.target_name(name)}(" in text}


def test_it_is_the_default_on_a_cpu():
    def gradient(implementation):
        return jax.grad(lambda w: small_model(w, ROWS, implementation=implementation).sum())

    assert handlers_in(gradient(None), WEIGHTS) == set(cpu_engine.TARGETS)
    assert handlers_in(small_model, WEIGHTS, ROWS) == {"states", "expectations"}
    assert not handlers_in(gradient("xla"), WEIGHTS)


@pytest.mark.parametrize(
    "encoder",
    [qdp_jax.iqp, pennylane.iqp_embedding, qiskit.zz_feature_map, qiskit.pauli_feature_map],
)
def test_the_entangling_encoders_take_it_too(encoder):
    x = np.ones((2, 6), np.float32)
    assert handlers_in(encoder, x) == {"states"}
    assert "pull_back" in handlers_in(jax.grad(lambda x: encoder(x).real.sum()), x)
    if encoder is not pennylane.iqp_embedding:  # With one repeat its kernel needs no state.
        assert "states" in handlers_in(lambda x: qdp_jax.fidelity_kernel(x, encoding=encoder), x)
    assert not handlers_in(functools.partial(encoder, implementation="xla"), x)


def test_an_encoder_without_a_native_form_refuses_to_pretend():
    with pytest.raises(ValueError, match="angle has no native form"):
        qdp_jax.angle(ROWS, implementation="native")


@each_width
@pytest.mark.parametrize("qubits", [2, 7, 13])
def test_iqp_at_every_width(qubits, implementation):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1000, 1000, (17 if qubits < 13 else 3, qubits * (qubits + 1) // 2)).astype("f")
    x[1, -1] = np.nan
    actual = np.asarray(qdp_jax.iqp(x, implementation=implementation))
    assert np.isnan(actual[1]).all()
    assert_states_close(actual[::2], encodings_oracle.iqp(x[::2]), 2e-6)


def test_an_exported_program_needs_no_handler():
    exported = jax.export.export(jax.jit(small_model))(WEIGHTS, ROWS)
    np.testing.assert_allclose(exported.call(WEIGHTS, ROWS), closed_form(WEIGHTS, ROWS), atol=1e-6)


def test_it_cannot_be_asked_for_on_another_platform():
    traced = jax.jit(functools.partial(small_model, implementation="native")).trace(WEIGHTS, ROWS)
    with pytest.raises(ValueError, match="'native' cannot run here"):
        traced.lower(lowering_platforms=("tpu",))


def test_without_the_library_there_is_one_warning(monkeypatch):
    monkeypatch.setattr(library, "_FILE_NAME", "absent.so")
    monkeypatch.setattr(cpu_engine, "_handlers", library.Handlers({}, print))
    monkeypatch.setattr(backends, "_warned_of", set())
    circuit = Circuit(1).ry(0.25).sx().sx().t()
    with pytest.warns(RuntimeWarning, match="on this CPU: absent.so was not built") as warned:
        value = qdp_jax.expectation(circuit, "Z0")
    assert len(warned) == 1
    np.testing.assert_allclose(value, -np.cos(0.25), atol=1e-6)
    with pytest.raises(ValueError, match="'native' cannot run here: absent"):
        Circuit(1, implementation="native").h().state()


@pytest.mark.parametrize(
    ("name", "value"), [("QDP_CPU_INSTRUCTIONS", "mmx"), ("QDP_CPU_THREADS", "-1")]
)
def test_a_bad_setting_is_named(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} must be"):
        cpu_engine.default_settings()


def test_a_new_circuit_compiles_nothing(caplog):
    def value_and_gradient(seed):
        calls = random_calls(seed, 5, 3, 12 + seed)[: 8 + seed] + layered_calls(seed, 5, 3, 1)
        # JAX itself compiles a tiny program for each shape of array that it makes.
        calls = [call for call in calls if call[0] in oracle.FIXED or call[0] in oracle.ROTATIONS]
        calls = [
            (n, p, x if x is None or x.ndim == 1 + (n == "rot") else x[0]) for n, p, x in calls
        ]

        def value(angles):
            return qdp_jax.expectation(circuit_of(5, with_angles(calls, angles)), f"Z{seed} X4")

        def expected(angles):
            states = oracle.states(5, with_angles(calls, angles), 1)
            return oracle.expectation(states, f"Z{seed} X4")[0]

        angles = angles_of(calls)
        np.testing.assert_allclose(value(angles), expected(angles), atol=1e-5)
        assert_gradient([jax.grad(value)(angles)], slopes_of(expected, [angles]), 2e-5)

    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        jax.clear_caches()
        value_and_gradient(0)
        assert "Compiling" in caplog.text
        caplog.clear()
        value_and_gradient(1)
        value_and_gradient(2)
    assert "Compiling" not in caplog.text


def states_and_gradients(qubits, calls, initial, products):
    def loss(angles, initial):
        circuit = circuit_of(qubits, with_angles(calls, angles), initial=initial)
        return jnp.sum(qdp_jax.expectation(circuit, products) ** 2), circuit.state()

    return jax.tree.leaves(
        jax.value_and_grad(loss, (0, 1), has_aux=True)(angles_of(calls), initial)
    )


@pytest.mark.parametrize(("qubits", "rows"), [(4, 3000), (10, 150), (16, 1)])
def test_a_result_does_not_depend_on_the_threads(qubits, rows):
    case = layered_calls(0, qubits, rows, 3), random_states(0, rows, qubits), ["Z0", "X1 Y2"]
    settings, results = cpu_engine.default_settings(), []
    try:
        for threads in 1, 2, 0:
            cpu_engine.configure(settings._replace(threads=threads))
            results.append(jax.block_until_ready(states_and_gradients(qubits, *case)))
    finally:
        cpu_engine.configure(settings)
    for other in results[1:]:
        jax.tree.map(np.testing.assert_array_equal, other, results[0])


@each_width
@pytest.mark.parametrize("seed", range(int(os.environ.get("QDP_SWEEP", 6))))
def test_random_shapes(seed, implementation):
    """A batch against its rows one by one, which lie otherwise in vectors, blocks and tasks."""
    rng = np.random.default_rng(seed)
    qubits = [3, 8, 15, 6, 11, 13, 1, 16, 9][seed % 9]
    rows = int(rng.integers(2, 3 + (1 << 17 >> max(qubits, 7))))
    calls = random_calls(seed, qubits, rows, rng.integers(1, 25))
    calls.append(("rx", [(0,)], rng.normal(size=(rows, 1)).astype("f")))
    initial, cotangents = random_states(seed, rows, qubits), random_states(seed + 1, rows, qubits)

    def pulled_back(chosen, cotangents):
        def states(angles, initial):
            return circuit_of(qubits, with_angles(calls, angles), initial=initial).state()

        is_own = [x is not None and x.ndim > 1 + (name == "rot") for name, _, x in calls]
        angles = [x[chosen] if own else x for x, own in zip(angles_of(calls), is_own, strict=True)]
        result, pull_back = jax.vjp(states, angles, initial[chosen])
        of_angles, of_initial = pull_back(cotangents[chosen])
        pairs = [(x, own) for x, own in zip(of_angles, is_own, strict=True) if x is not None]
        last = [np.ravel(np.asarray(x)[-1] if own else x) for x, own in pairs]
        return np.asarray(result)[-1], np.concatenate([*last, np.asarray(of_initial)[-1]]), angles

    cotangents[:-1] = 0
    state, gradient, _ = pulled_back(slice(None), cotangents)
    _, expected, angles = pulled_back(slice(-1, None), cotangents)
    assert_states_close(state, oracle.states(qubits, with_angles(calls, angles), 1, initial[-1]))
    assert_relatively_close(gradient, expected)


def valid_operands():
    matrix = Gate("unitary", ((1, 0),), control_values=(True,))
    parts = [*parts_of(Gate("rot", ((0,), (2,))), 1), *parts_of(matrix, 4)]
    parts += parts_of(Gate("single_excitation", ((0, 2),)), 1, rotates_directly=True)
    plan = schedule(parts, range(3), False, Phases.ALL)
    packed = native.NativeEngine()._packed(
        plan, plan.sources, np.nan, Wanted(True, True, True), True
    )
    return (
        packed,
        np.ones((2, 1), "f"),
        np.float32([1, 1, 1, 0, 0, 1, 0, 1, 0, 0, 0]),
        random_states(0, 2, 3),
    )


def changed(packed, position, value):
    packed = packed.copy()
    packed[position] = value
    return packed


def in_gate(position, value):
    """Changes a field of the first direct gate."""
    return lambda p, *rest: (changed(p, FIRST_TERM + 5 * p[TERM_COUNT] + position, value), *rest)


TERM_COUNT, FIRST_IMAGE, FIRST_TERM = 5, 7, 37
MALFORMED = {
    "shorter than": lambda p, *rest: (p[:7], *rest),
    "is shorter than": lambda p, *rest: (p[: FIRST_TERM + 7], *rest),
    "gates must be sorted": in_gate(0, 99),
    "gate's column": in_gate(1, 5),
    "controls are out": in_gate(4, 2),
    "targets or controls": in_gate(5, 6),
    "or controls are": in_gate(6, 3),
    "gate's mask": in_gate(7, 8),
    "must flip": in_gate(7, 0),
    "own bit alone": in_gate(8, 0),
    "must be floats": lambda p, own, shared, x: (p, own.astype("u4"), shared.astype("u4"), x),
    "a schedule is": lambda p, *rest: (p.astype("f"), *rest),
    "a permutation": lambda p, *rest: (changed(p, FIRST_IMAGE, 8), *rest),
    "must be a permutation": lambda p, *rest: (changed(p, FIRST_IMAGE, 2), *rest),
    "sorted by step": lambda p, *rest: (changed(p, FIRST_TERM, 9), *rest),
    "be sorted by step": lambda p, *rest: (changed(p, FIRST_TERM, -1), *rest),
    "mask is out": lambda p, *rest: (changed(p, FIRST_TERM + 1, 8), *rest),
    "mask is out of": lambda p, *rest: (changed(p, FIRST_TERM + 1, -1), *rest),
    "column is out": lambda p, *rest: (changed(p, FIRST_TERM + 2, 12), *rest),
    "column is out of": lambda p, *rest: (changed(p, FIRST_TERM + 2, -1), *rest),
    "a row for each": lambda p, own, *rest: (p, own[:1], *rest),
    "one type": lambda p, own, *rest: (p, own.astype("u4"), *rest),
    "must be alike": lambda p, own, shared, states: (p, own, shared, states[:, :4]),
    "wrong number": lambda p, own, shared, states: (p, own),
}


def call_now(target, results, *operands):
    if engines.RUNNERS:
        return engines.run_elsewhere(target, jax.tree.leaves(results), *operands)
    return jax.block_until_ready(native.call(target, results, *operands))


@each_width
@pytest.mark.parametrize("message", MALFORMED)
def test_a_malformed_call_is_an_error(message, implementation):
    operands = valid_operands()
    result = jax.ShapeDtypeStruct((2, 8), np.complex64)
    with pytest.raises((RuntimeError, ValueError), match=f"qdp_jax: .*{message}"):
        call_now("states", result, *MALFORMED[message](*operands))


@each_width
@pytest.mark.parametrize("masks", [[[8, 0]], [[0, -1]]])
def test_a_malformed_product_is_an_error(masks, implementation):
    result = jax.ShapeDtypeStruct((2, 1), np.float32)
    with pytest.raises((RuntimeError, ValueError), match="mask is out of range"):
        call_now("expectations", result, np.int32(masks), random_states(0, 2, 3))


@each_width
@pytest.mark.parametrize("seed", range(20))
def test_a_damaged_schedule_is_an_error_or_another_circuit(seed, implementation):
    packed, own, shared, states = valid_operands()
    rng = np.random.default_rng(seed)
    values = rng.choice([0, 1, 3, 7, -1, 2**31 - 1, -(2**31)], 2)
    packed = changed(
        packed, rng.integers(FIRST_TERM, FIRST_TERM + 5 * packed[TERM_COUNT] + 20, 2), values
    )
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (states, states, own, shared)]
    try:
        of_initial, *_ = call_now("pull_back", results, packed, own, shared, states, states)
    except (RuntimeError, ValueError) as error:
        assert "qdp_jax: a " in str(error)  # noqa: PT017
    else:
        np.testing.assert_allclose(np.linalg.norm(of_initial, axis=1), 1, atol=1e-5)


@each_width
def test_the_threads_long_doubles_still_work_after_a_call(implementation):
    """An MMX instruction would leave the x87 registers in use."""
    Circuit(2, implementation=implementation).unitary(np.eye(4), (0, 1)).state().block_until_ready()
    assert np.ones(8, np.longdouble).sum() == 8
