"""The schedule by itself: run with dense matrices, it gives the oracle's states."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest

from qdp_jax import Circuit
from qdp_jax._circuits.engines.gpu_plans import _entries
from qdp_jax._circuits.gates import GATES, PAULI_ROTATION, Gate, parts_of
from qdp_jax._circuits.schedule import Phases, schedule
from qdp_jax.pallas_kernels.circuit import launches, steps
from qdp_jax.pallas_kernels.circuit.tiles import tiles_for
from tests.circuits import oracle
from tests.circuits.common import layered_calls, random_calls, random_states


def scheduled(qubits, calls, from_zero=True, phases=Phases.ALL, order="little", directly=False):
    """The schedule for one row, and the angles that its columns number."""
    parts, values = [], []
    for name, places, angles in calls:
        if name in GATES:
            gate = Gate(name, tuple(places), has_gate_axis=True)
        else:
            gate = Gate(PAULI_ROTATION, tuple(places), name)
        parts += parts_of(gate, len(values), directly)
        values += [] if angles is None else [*np.ravel(angles) / gate.divisor]
    bits = range(qubits)[:: 1 if order == "little" else -1]
    return schedule(parts, bits, from_zero, phases), [*values, 0.0]


def run(plan, angles, initial=None):
    index = np.arange(1 << plan.qubits)
    hadamard = functools.reduce(np.kron, [oracle.FIXED["h"]] * plan.qubits)
    assert plan.from_zero == (initial is None)
    if initial is None:
        state = index == 0
    else:
        state = initial[
            np.bitwise_xor.reduce([(index >> k & 1) * s for k, s in enumerate(plan.sources)])
        ]
    for number, step in enumerate(plan.by_step()):
        state = hadamard @ state if number else state
        for _, mask, column, multiple, constant in zip(*step, strict=True):
            signs = (-1.0) ** np.bitwise_count(index & mask)
            state = state * np.exp(
                1j * signs * (multiple * angles[column] / 4 + constant * np.pi / 8)
            )
        for gate in plan.direct_gates:
            state = rotated(gate, angles, state) if gate.step == number else state
    return state


def rotated(gate, angles, state):
    index, (flip,), (read,) = np.arange(len(state)), gate.flips, gate.reads
    phase = gate.multiple * angles[gate.column] / 4
    factors = (-1.0) ** np.bitwise_count(index & read) * (
        1 if (read & flip).bit_count() % 2 else 1j
    )
    result = np.cos(phase) * state + np.sin(phase) * factors * state[index ^ flip]
    for k, mask in enumerate(gate.controls):
        result = np.where(np.bitwise_count(index & mask) % 2 == gate.values >> k & 1, result, state)
    return result


@pytest.mark.parametrize("seed", range(60))
def test_random_circuits(seed):
    qubits, order = 1 + seed % 5, ["little", "big"][seed // 5 % 2]
    calls = random_calls(seed, qubits, 1, [None, 2, 6][seed % 3], np.float64)
    for initial in (None, random_states(seed, 1, qubits, complex)[0]):
        (expected,) = oracle.states(qubits, calls, 1, initial, order)
        exact, relative, sizes = (
            run(*scheduled(qubits, calls, initial is None, phases, order, seed % 2), initial)
            for phases in (Phases.ALL, Phases.RELATIVE, Phases.NONE)
        )
        np.testing.assert_allclose(exact, expected, atol=1e-12)
        np.testing.assert_allclose(abs(np.vdot(relative, expected)), 1, atol=1e-12)
        np.testing.assert_allclose(abs(sizes), abs(expected), atol=1e-12)


def test_a_layer_of_rotations_and_cnots_is_two_steps():
    counts = [scheduled(6, layered_calls(0, 6, 1, layers))[0].steps for layers in (1, 2, 10)]
    assert counts == [5, 7, 23]


def test_an_excitation_or_a_mixed_rotation_is_one_direct_gate():
    calls = [("double_excitation", [(0, 1, 2, 3)], [1]), ("single_excitation", [(1, 4)], [1])]
    plan, _ = scheduled(5, [*calls, ("XYZY", [(0, 1, 2, 4)], [1])], directly=True)
    assert (len(plan.direct_gates), plan.terms.mask.size) == (3, 0)


def test_matrices_on_separate_wires_stand_together():
    circuit = Circuit(6)
    for wire in 0, 2, 4:
        circuit = circuit.unitary(np.eye(4), (wire, wire + 1)).ry(0.1, [wire, wire + 1])
    plan = circuit._contents().evolution(tuple(range(6)), Phases.ALL).op.recipe.schedule(False)
    assert ([gate.step for gate in plan.direct_gates], plan.steps) == ([0, 0, 0], 5)


def test_cnots_make_no_step_and_constants_cancel():
    calls = [("cx", [(0, 1), (1, 2)], None), ("sx", [(1,)] * 4, None), ("t", [(0,)] * 16, None)]
    for chosen in [calls[0], calls[2]], calls[1:2] * 2:
        plan, _ = scheduled(3, chosen, from_zero=False)
        assert (plan.steps, plan.terms.mask.size) == (1, 0)


def test_a_rotation_that_commutes_far_back_is_still_right():
    pair = [("rx", [(0,)], [0.3]), ("rz", [(0,), (1,)], [0.2, 0.1])]
    calls, (initial,) = pair * 80, random_states(0, 1, 2, complex)
    (expected,) = oracle.states(2, calls, 1, initial)
    np.testing.assert_allclose(run(*scheduled(2, calls, False), initial), expected, atol=1e-12)


def test_each_row_of_the_table_has_a_method_and_an_oracle():
    assert set(GATES) == {*oracle.FIXED, *oracle.ROTATIONS}
    for name, kind in GATES.items():
        assert getattr(Circuit, name).__doc__
        assert kind.wires == oracle.wire_count(name)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize(("is_large", "spare_bits"), [(False, 0), (True, 0), (True, 1)])
def test_the_tiles_transform_each_bit_once(dtype, is_large, spare_bits):
    for qubits in range(1, 31):
        tiles = tiles_for(qubits, np.dtype(dtype), is_large, spare_bits)
        assert [bit for tile in tiles for bit in tile.transformed_bits] == [*range(qubits)]
        for tile in tiles:
            assert {*tile.transformed_bits} <= {*tile.sheet_bits}
            assert all(partner in tile.transformed_bits for _, partner in tile.swaps)


def visits_in_order(kernels):
    """The tile and table of each visit, as `launches.in_turn` and the kernel go through them."""
    return [
        (tile, table)
        for number in range(len(kernels[0].tables[0]))
        for kernel in kernels
        if number < len(kernel.tables[0])
        for each_round in zip(*(tables[number] for tables in kernel.tables), strict=True)
        for tile, table in zip(kernel.tiles, each_round, strict=True)
    ]


@pytest.mark.parametrize("seed", range(40))
def test_tables_compute_what_the_steps_do(seed):
    edges = [[0, 5], [0, 3, 5], [0, 2, 4, 5], [0, 1, 3, 4, 5]][seed % 4]
    tiles = [steps.TileBits((range(5),) * 2, range(*pair)) for pair in itertools.pairwise(edges)]
    calls = random_calls(seed, 5, 1, [None, 3, 8][seed % 3], np.float64)
    calls = [call for call in calls if seed < 20 or call[0] not in ("cx", "cy", "swap")]
    plan, angles = scheduled(5, calls, from_zero=False)
    plan, index = dataclasses.replace(plan, sources=(1, 2, 4, 8, 16)), np.arange(32)
    (state,) = random_states(seed, 1, 5, complex)
    expected = run(plan, angles, state)
    tables = steps.tables_for(_entries(plan.by_step()), tiles, 2)
    kernels = launches.joined(tables, 20) if seed % 5 < 2 else launches.one_for_each_visit(tables)
    for tile, table in visits_in_order(kernels):
        for terms, codes, flags in zip(*steps.Table.of(table), strict=True):
            for bit in tiles[tile].transformed:
                if flags & steps.TRANSFORMS:
                    state = oracle.applied(oracle.FIXED["h"], state, [bit])
            phases = np.take(angles, codes >> 8) * steps.multiples_of(codes) / 4
            signs = (-1.0) ** np.bitwise_count(index[:, None] & terms)
            state = state * np.exp(1j * signs @ (phases + codes % 16 * np.pi / 8))
    np.testing.assert_allclose(state, expected, atol=1e-12)


def test_gates_on_one_tile_share_a_pass():
    angles = np.ones(15)
    plan, _ = scheduled(16, [("crx", [(k, k + 1) for k in range(15)], angles)])
    tiles = [steps.TileBits((range(16),) * 2, bits) for bits in (range(12), range(12, 16))]
    assert plan.steps > 25
    tables = steps.tables_for(_entries(plan.by_step()), tiles, 32)
    assert sum(len(rounds) for _, rounds in tables) <= 6
