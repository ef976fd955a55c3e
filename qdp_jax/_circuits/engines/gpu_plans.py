"""Chooses the kernel for a stretch of steps, and packs the steps for it.

A Hadamard transform makes any number of X products diagonal at once. But where a state outgrows a
program, and its steps have few of them, it is quicker to apply them one by one.
"""

import heapq
from collections.abc import Sequence

import numpy as np

from qdp_jax._circuits.schedule import Terms
from qdp_jax.pallas_kernels.circuit import launches, steps
from qdp_jax.pallas_kernels.circuit.rotations import plan, tiles
from qdp_jax.pallas_kernels.circuit.rotations.kernel import RotationKernel
from qdp_jax.pallas_kernels.circuit.step_kernel import StepKernel

Kernel = StepKernel | RotationKernel

# Microseconds on an H100 for 2**24 amplitudes, forward and back. Only their ratios matter.
_VISIT_IN_CACHE, _VISIT_IN_MEMORY = 70, 220
_TRANSFORM, _SLOT_OF_PHASES = 55, 75
_STAGE, _STAGE_OF_PHASES = 55, 35


def launches_for(
    kernel: StepKernel, listed: Sequence[Terms], is_uniform: bool, is_backward: bool, is_whole: bool
) -> tuple[Kernel, list[launches.Launches]]:
    """The given kernel or a faster one, and its launches. The last step is of Z products.

    Unless `is_whole`, the states before the first step are not in memory: a forward pass starts
    from |0⟩, and a backward pass stores nothing.
    """
    loads, stores = is_whole or is_backward, is_whole or not is_backward
    direction = -1 if is_backward else 1
    entries = _entries(_balanced(listed))[::direction]
    if is_uniform:
        tables = steps.uniform_tables(entries, kernel.tiles, loads, stores)
        return kernel, launches.one_for_each_visit(tables)
    tables = steps.tables_for(entries, kernel.tiles, kernel.most_slots, loads, stores)
    # The rotations' tiles follow the way in which Hopper's matrix units hold a result.
    if len(kernel.tiles) > 1 and kernel.target.is_hopper:
        tile = tiles.tile_for(kernel.dtype, is_backward)
        other = RotationKernel(
            kernel.qubits, kernel.dtype, kernel.fills_with_nan, kernel.target, tile
        )
        starts_with_x = not is_backward and len(listed) % 2 == 0
        visits = plan.visits_for(_entries(listed)[::direction], starts_with_x, kernel.qubits, tile)
        visit_cost = _VISIT_IN_CACHE if other.is_joined else _VISIT_IN_MEMORY
        if visits and _rotations_cost(visits, visit_cost) < _steps_cost(tables, visit_cost):
            visits[0] = visits[0]._replace(loads=loads)
            visits[-1] = visits[-1]._replace(stores=stores)
            return other, other.launches(visits)
    return kernel, kernel.launches(tables)


def _steps_cost(tables: launches.Tables, visit_cost: int) -> int:
    visits = sum(len(rounds) for _, rounds in tables)
    flags = [flag for _, rounds in tables for flag in steps.Table.of(rounds).flags.ravel().tolist()]
    transforms = sum(1 for flag in flags if flag & steps.TRANSFORMS)
    with_terms = sum(1 for flag in flags if flag & steps.HAS_TERMS)
    return visit_cost * visits + _TRANSFORM * transforms + _SLOT_OF_PHASES * with_terms


def _rotations_cost(visits: Sequence[plan.Visit], visit_cost: int) -> int:
    stages = [stage for visit in visits for stage in visit.stages]
    with_phases = sum(1 for stage in stages if stage.phases)
    return visit_cost * len(visits) + _STAGE * len(stages) + _STAGE_OF_PHASES * with_phases


def _balanced(given: Sequence[Terms]) -> list[Terms]:
    """The steps, with each global phase in the shortest one, where it is least likely to cost."""
    *earlier, last = [np.stack(step, 1).tolist() for step in given]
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
