"""The engine for GPUs: packs a schedule into the tables that the Pallas kernels read.

Under `jit` the tables are fitted to the circuit. Outside it they are operands of one shape, and
each launch is a program of its own, so that a new circuit compiles nothing.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.engines import diagonal_steps, gpu_matrices, gpu_paulis, gpu_plans
from qdp_jax._circuits.engines.gpu_plans import Ends, Kernel
from qdp_jax._circuits.engines.interface import Cotangents, Engine, Inputs, Wanted
from qdp_jax._circuits.observables import Pauli
from qdp_jax._circuits.schedule import Schedule
from qdp_jax._core import programs
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.circuit import launches, steps
from qdp_jax.pallas_kernels.circuit.step_kernel import StepKernel
from qdp_jax.pallas_kernels.circuit.visit import RowInputs


@dataclasses.dataclass(frozen=True)
class GpuEngine(Engine):
    target: Target

    def states(self, schedule: Schedule, inputs: Inputs, dtype: np.dtype, fill: float) -> jax.Array:
        step_kernel = StepKernel(
            schedule.qubits, dtype, bool(np.isnan(fill)), self.target, is_backward=False
        )
        is_eager, angles = _is_eager(inputs), (inputs.own, inputs.shared)
        rows = _called(_row_inputs, (dtype,), Inputs(*angles))
        starts_uniform = diagonal_steps.starts_uniform(schedule)
        shape = len(inputs.own), 1 << schedule.qubits
        if is_eager and schedule.from_zero:
            states = programs.run(diagonal_steps.zero_states, (shape, dtype))
        elif starts_uniform:
            # The first launch makes the uniform state itself.
            states = jax.lax.empty(shape, dtype)
        else:
            states = diagonal_steps.start(schedule, inputs, dtype)
        if is_eager and any(states is x for x in inputs):
            states = jnp.copy(states)

        def launch(kernel: Kernel, tiles: Sequence[int], tables: Any, states: Any) -> jax.Array:
            return _in_place(_apply, (kernel, tiles), states, tables, rows)

        stretches = gpu_plans.stretches_of(diagonal_steps.steps_of(schedule), schedule, is_eager)
        for stretch in stretches:
            is_first = stretch is stretches[0]
            ends = Ends(is_backward=False, loads=not (is_first and starts_uniform), stores=True)
            kernel, listed = gpu_plans.launches_for(step_kernel, stretch, ends)
            if is_first and not listed:
                states = _called(_masked, (kernel.fills_with_nan,), rows, states)
            states = launches.in_turn(listed, functools.partial(launch, kernel), states)
            loops = gpu_matrices.loops_of(stretch.matrices, schedule.qubits, inputs, is_eager)
            for differ_by_row, loop in loops:
                static = self.target, differ_by_row
                states = _in_place(gpu_matrices.apply, static, states, loop, angles)
        return states

    def pull_back(
        self,
        schedule: Schedule,
        inputs: Inputs,
        wanted: Wanted,
        fill: float,
        states: jax.Array,
        cotangents: jax.Array,
    ) -> Cotangents:
        step_kernel = StepKernel(
            schedule.qubits, states.dtype, False, self.target, is_backward=True
        )
        is_eager, angles = _is_eager(inputs), (inputs.own, inputs.shared)
        rows = _called(_row_inputs, (states.dtype,), inputs)

        def launch(kernel: Kernel, tiles: Sequence[int], tables: Any, carry: Any) -> Any:
            return _in_place(_undo, (kernel, tiles), carry, tables, rows)

        every_step = diagonal_steps.steps_of(schedule)
        undone = diagonal_steps.to_undo(every_step, wanted, inputs.own.shape[1])
        stretches = gpu_plans.stretches_of(undone, schedule, is_eager)
        pair, totals = [states, cotangents], diagonal_steps.zero_totals(inputs, wanted)
        for stretch in reversed(stretches):
            stores = wanted.initial or stretch is not stretches[0]
            ends = Ends(is_backward=True, loads=True, stores=stores)
            kernel, listed = gpu_plans.launches_for(step_kernel, stretch, ends)
            # Only the steps' kernels leave invalid rows out. This is also the copy to work in.
            if stretch is stretches[-1] and (is_eager or stretch.matrices or not listed):
                pair = [_called(_masked, (False,), rows, x) for x in pair]
            loops = gpu_matrices.loops_of(stretch.matrices, schedule.qubits, inputs, is_eager)
            for differ_by_row, loop in reversed(list(loops)):
                static = self.target, differ_by_row
                pair, totals = _in_place(gpu_matrices.undo, static, (pair, totals), loop, angles)
            pair, totals = launches.in_turn(
                listed, functools.partial(launch, kernel), (pair, totals)
            )
        return diagonal_steps.as_cotangents(schedule, inputs, wanted, fill, totals, pair[1])

    def expectations(self, paulis: Sequence[Pauli], states: jax.Array) -> jax.Array:
        return _called(gpu_paulis.expectations, (self.target, tuple(paulis)), states)

    def pull_back_expectations(
        self, paulis: Sequence[Pauli], states: jax.Array, cotangents: jax.Array
    ) -> jax.Array:
        return _called(gpu_paulis.pull_back, (self.target, tuple(paulis)), states, cotangents)


def _is_eager(inputs: Inputs) -> bool:
    return not isinstance(inputs.own, jax.core.Tracer)


def _called(
    function: Callable[..., Any],
    static: tuple[Hashable, ...],
    *arrays: Any,
    donate: int | None = None,
) -> Any:
    """`function(*static, *arrays)`, as a program of its own outside `jit`."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays)):
        return function(*static, *arrays)
    return programs.run(function, static, *arrays, donate=donate)


# It may overwrite the first of the arrays.
_in_place = functools.partial(_called, donate=0)


def _row_inputs(dtype: np.dtype, inputs: Inputs) -> RowInputs:
    quarters = [diagonal_steps.quarter_turns(x, dtype) for x in (inputs.own, inputs.shared)]
    valid = [diagonal_steps.counted_rows(inputs), diagonal_steps.finite_rows(inputs.shared)]
    return RowInputs(*quarters, *(flags.astype(np.int8) for flags in valid))


def _masked(fills_with_nan: bool, rows: RowInputs, states: jax.Array) -> jax.Array:
    fill = np.nan if fills_with_nan else 0
    return jnp.where((rows.own_valid & rows.shared_valid) != 0, states, complex(fill, fill))


def _apply(
    kernel: Kernel, tiles: Sequence[int], states: jax.Array, tables: Any, rows: RowInputs
) -> jax.Array:
    (states,), _ = kernel.launch(tiles, tables, rows, [states])
    return states


def _undo(kernel: Kernel, tiles: Sequence[int], carry: Any, tables: Any, rows: RowInputs) -> Any:
    pair, totals = carry
    pair, sums = kernel.launch(tiles, tables, rows, pair)
    for codes, each in zip(kernel.codes(tables), sums, strict=True):
        totals = {first: _added(x, first, each, codes.ravel()) for first, x in totals.items()}
    return pair, totals


def _added(total: jax.Array, first_column: int, sums: jax.Array, codes: Any) -> jax.Array:
    """`sums` has each block's share of the gradient in the phase that each code stands for."""
    gradients = launches.summed(sums.reshape(len(total), -1, sums.shape[2]))
    return diagonal_steps.add_to_angles(
        total, first_column, gradients, steps.columns_of(codes), steps.multiples_of(codes)
    )
