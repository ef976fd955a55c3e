"""The engine for GPUs: packs a schedule into the tables that the Pallas kernels read."""

import dataclasses
import functools
import heapq
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.engines import diagonal_steps
from qdp_jax._circuits.engines.interface import Cotangents, Engine, Inputs, Wanted
from qdp_jax._circuits.engines.pauli_groups import Groups
from qdp_jax._circuits.observables import Pauli
from qdp_jax._circuits.schedule import Schedule, Terms
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.circuit import pauli_kernels, steps
from qdp_jax.pallas_kernels.circuit.launches import in_turn
from qdp_jax.pallas_kernels.circuit.step_kernel import StepKernel

# A launch keeps its sums for each tile until it ends, so it takes only this many products.
_PAULIS_PER_LAUNCH = 256
_LONGEST_SUM, _FEW_SUMS = 256, 512


@dataclasses.dataclass(frozen=True)
class GpuEngine(Engine):
    target: Target

    def states(self, schedule: Schedule, inputs: Inputs, dtype: np.dtype, fill: float) -> jax.Array:
        valid = [diagonal_steps.finite_rows(x) for x in (inputs.own, inputs.shared)]
        kernel = self._kernel(schedule, inputs, dtype, valid, fill)
        starts_uniform = diagonal_steps.starts_uniform(schedule)
        entries = _entries(_balanced(schedule))
        tables = steps.tables_for(
            entries, kernel.tiles, kernel.most_slots, loads=not starts_uniform
        )
        if starts_uniform:
            # The first launch makes the uniform state itself.
            states = jax.lax.empty((len(inputs.own), 1 << schedule.qubits), dtype)
        else:
            states = diagonal_steps.start(schedule, inputs, dtype)
        if not tables:
            return jnp.where(valid[0] & valid[1], states, complex(fill, fill))

        def launch(tiles: Sequence[int], tables: Sequence[Any], states: jax.Array) -> jax.Array:
            (states,), _ = kernel.launch(tiles, tables, [states])
            return states

        return in_turn(kernel.launches(tables, is_backward=False), launch, states)

    def pull_back(
        self,
        schedule: Schedule,
        inputs: Inputs,
        wanted: Wanted,
        fill: float,
        states: jax.Array,
        cotangents: jax.Array,
    ) -> Cotangents:
        valid = [diagonal_steps.counted_rows(inputs), diagonal_steps.finite_rows(inputs.shared)]
        kernel = self._kernel(schedule, inputs, states.dtype, valid, 0)
        undone = diagonal_steps.to_undo(_balanced(schedule), wanted, inputs.own.shape[1])
        tables = steps.tables_for(
            _entries(undone), kernel.tiles, kernel.most_slots, stores=wanted.initial
        )
        if not tables:
            cotangents = jnp.where(valid[0] & valid[1], cotangents, 0)

        def launch(tiles: Sequence[int], tables: Sequence[Any], carry: Any) -> Any:
            pair, totals = carry
            pair, sums = kernel.launch(tiles, tables, pair)
            for table, each in zip(tables, sums, strict=True):
                totals = {first: _added(x, first, each, table) for first, x in totals.items()}
            return pair, totals

        carry = [states, cotangents], diagonal_steps.zero_totals(inputs, wanted)
        (_, cotangents), totals = in_turn(kernel.launches(tables, is_backward=True), launch, carry)
        return diagonal_steps.as_cotangents(schedule, inputs, wanted, fill, totals, cotangents)

    def expectations(self, paulis: Sequence[Pauli], states: jax.Array) -> jax.Array:
        launches, values = _launches(paulis), []
        for _, groups in launches:
            sums = pauli_kernels.pauli_sums(states, _table(groups), self.target)
            values.append(groups.expectations(sums))
        order = np.concatenate([numbers for numbers, _ in launches])
        return _columns(jnp.concatenate(values, 1), np.argsort(order))

    def pull_back_expectations(
        self, paulis: Sequence[Pauli], states: jax.Array, cotangents: jax.Array
    ) -> jax.Array:
        shares = (
            pauli_kernels.pauli_cotangents(
                states, groups.weights(_columns(cotangents, numbers)), _table(groups), self.target
            )
            for numbers, groups in _launches(paulis)
        )
        return functools.reduce(jnp.add, shares)

    def _kernel(
        self,
        schedule: Schedule,
        inputs: Inputs,
        dtype: np.dtype,
        valid: Sequence[jax.Array],
        fill: float,
    ) -> StepKernel:
        quarters = [diagonal_steps.quarter_turns(x, dtype) for x in (inputs.own, inputs.shared)]
        flags = [each.astype(np.int8) for each in valid]
        return StepKernel(schedule.qubits, dtype, quarters, flags, fill, self.target)


def _balanced(schedule: Schedule) -> list[Terms]:
    """The steps, with each global phase in the shortest one, where it is least likely to cost."""
    *earlier, last = [np.stack(step, 1).tolist() for step in diagonal_steps.steps_of(schedule)]
    global_phases = [term for term in last if not Terms(*term).mask]
    listed = [*earlier, last[: len(last) - len(global_phases)]]
    sizes = sorted((len(step), number) for number, step in enumerate(listed))
    for term in global_phases:
        size, number = sizes[0]
        listed[number].append(term)
        heapq.heapreplace(sizes, (size + 1, number))
    return [Terms.of(step) for step in listed]


def _entries(listed: Sequence[Terms]) -> list[list[steps.Entry]]:
    entries = []
    for step in listed:
        codes = steps.codes_of(step.column, step.multiple, step.constant)
        entries.append(list(map(steps.Entry, step.mask.tolist(), codes.tolist())))
    return entries


def _added(total: jax.Array, first_column: int, sums: jax.Array, table: Any) -> jax.Array:
    """`sums` has each block's share of the gradient in the phase of each of the table's terms."""
    codes = steps.Table.of(table).codes.ravel()
    gradients = _summed(sums.reshape(len(total), -1, sums.shape[2]))
    return diagonal_steps.add_to_angles(
        total, first_column, gradients, steps.columns_of(codes), steps.multiples_of(codes)
    )


def _summed(parts: jax.Array) -> jax.Array:
    """The sum over axis 1. XLA would give a long, narrow one to a few threads, so it takes two."""
    count, length, width = parts.shape
    if length > _LONGEST_SUM and count * width < _FEW_SUMS:
        parts = jnp.pad(parts, [(0, 0), (0, -length % _LONGEST_SUM), (0, 0)])
        parts = jax.lax.optimization_barrier(parts.reshape(count, -1, _LONGEST_SUM, width).sum(2))
    return parts.sum(1)


def _launches(paulis: Sequence[Pauli]) -> list[tuple[np.ndarray, Groups]]:
    """The numbers of each launch's products, and their groups. Like products share a launch."""
    order = np.array(sorted(range(len(paulis)), key=paulis.__getitem__))
    runs = np.split(order, range(_PAULIS_PER_LAUNCH, len(order), _PAULIS_PER_LAUNCH))
    return [(run, Groups.of([paulis[k] for k in run.tolist()], steps.best_width)) for run in runs]


def _table(groups: Groups) -> np.ndarray:
    """The table that `pauli_kernels` describes."""
    rest = np.zeros_like(groups.z_masks)
    rest[:, 0], rest[:, 1] = groups.flips, groups.is_odd
    return np.concatenate([groups.z_masks, rest], 1)


def _columns(values: jax.Array, numbers: np.ndarray) -> jax.Array:
    return values if np.array_equal(numbers, range(values.shape[1])) else values[:, numbers]
