"""Cuts steps into stretches at their matrices, and packs each for the kernel that suits it.

A Hadamard transform makes any number of X products diagonal at once. But where a state outgrows a
program, and its steps have few of them, it is quicker to apply them one by one.
"""

import dataclasses
import enum
import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qdp_jax._circuits.engines.diagonal_steps import Step
from qdp_jax._circuits.schedule import DirectGate, Schedule, Terms
from qdp_jax.pallas_kernels.circuit import launches, steps
from qdp_jax.pallas_kernels.circuit.rotations import plan, tiles
from qdp_jax.pallas_kernels.circuit.rotations.kernel import RotationKernel
from qdp_jax.pallas_kernels.circuit.step_kernel import StepKernel

Kernel = StepKernel | RotationKernel

# Between matrices, this many steps or fewer take tables of one shape under `jit` too.
_MOST_UNIFORM_STEPS = 16
# Each plan of rotations compiles a kernel of its own, where transforms share a few.
_MOST_PLANS = 2
# Rough microseconds on Hopper for 2**24 amplitudes, forward and back. Only their ratios matter.
_VISIT_IN_CACHE, _VISIT_IN_MEMORY = 70, 220
_TRANSFORM, _SLOT_OF_PHASES = 55, 75
_STAGE, _STAGE_OF_PHASES = 55, 35
# In complex128 steps slow down so many times more than rotations do.
_WIDE_STEPS_FACTOR = 2


class Packing(enum.Enum):
    """Into which tables steps go."""

    UNIFORM = enum.auto()  # of transforms, in one shape, so that nothing new is compiled
    FITTED = enum.auto()  # of transforms
    FASTEST = enum.auto()  # fitted ones, or a plan of rotations


@dataclasses.dataclass(frozen=True)
class Stretch:
    """Steps of Z and X products in turn, the last of Z, and the matrices that follow them."""

    steps: list[Terms]
    matrices: Sequence[DirectGate]
    packing: Packing


class Ends(NamedTuple):
    """A pass that does not load starts from |0⟩."""

    is_backward: bool
    loads: bool
    stores: bool


def stretches_of(listed: Sequence[Step], schedule: Schedule, is_eager: bool) -> list[Stretch]:
    found: list[tuple[list[Terms], Sequence[DirectGate]]] = []
    current = []
    for terms, matrices in listed:
        current.append(terms)
        if matrices:
            found.append((current, matrices))
            # The next step still needs its transform.
            current = [Terms.of([])]
    if listed and not listed[-1].matrices:
        found.append((current, ()))
    long_count = sum(1 for each, _ in found if len(each) > _MOST_UNIFORM_STEPS)

    def packing(step_count: int) -> Packing:
        if is_eager or (schedule.direct_gates and step_count <= _MOST_UNIFORM_STEPS):
            return Packing.UNIFORM
        return Packing.FASTEST if long_count <= _MOST_PLANS else Packing.FITTED

    return [Stretch(each, matrices, packing(len(each))) for each, matrices in found]


def launches_for(
    kernel: StepKernel, stretch: Stretch, ends: Ends
) -> tuple[Kernel, list[launches.Launches]]:
    """The given kernel or a faster one, and its launches."""
    direction = -1 if ends.is_backward else 1
    entries = _entries(_balanced(stretch.steps))[::direction]
    if stretch.packing is Packing.UNIFORM:
        tables = steps.uniform_tables(entries, kernel.tiles, ends.loads, ends.stores)
        return kernel, launches.one_for_each_visit(tables)
    tables = steps.tables_for(entries, kernel.tiles, kernel.most_slots, ends.loads, ends.stores)
    # The rotations' tiles follow the way in which Hopper's matrix units hold a result.
    if stretch.packing is Packing.FASTEST and len(kernel.tiles) > 1 and kernel.target.is_hopper:
        tile = tiles.tile_for(kernel.dtype, ends.is_backward)
        other = RotationKernel(
            kernel.qubits, kernel.dtype, kernel.fills_with_nan, kernel.target, tile
        )
        # The last step is of Z products, so the first of an even number is of X.
        starts_with_x = not ends.is_backward and len(stretch.steps) % 2 == 0
        ordered = _entries(stretch.steps)[::direction]
        visits = plan.visits_for(ordered, starts_with_x, kernel.qubits, tile)
        if visits and _rotations_cost(other, visits) < _steps_cost(kernel, tables):
            visits[0] = visits[0]._replace(loads=ends.loads)
            visits[-1] = visits[-1]._replace(stores=ends.stores)
            return other, other.launches(visits)
    return kernel, kernel.launches(tables)


def _visit_cost(kernel: Kernel) -> int:
    return _VISIT_IN_CACHE if kernel.is_joined else _VISIT_IN_MEMORY


def _steps_cost(kernel: StepKernel, tables: launches.Tables) -> int:
    visits = sum(len(rounds) for _, rounds in tables)
    flags = [flag for _, rounds in tables for flag in steps.Table.of(rounds).flags.ravel().tolist()]
    transforms = sum(1 for flag in flags if flag & steps.TRANSFORMS)
    with_terms = sum(1 for flag in flags if flag & steps.HAS_TERMS)
    cost = _visit_cost(kernel) * visits + _TRANSFORM * transforms + _SLOT_OF_PHASES * with_terms
    return _WIDE_STEPS_FACTOR * cost if kernel.dtype == np.complex128 else cost


def _rotations_cost(kernel: RotationKernel, visits: Sequence[plan.Visit]) -> int:
    stages = [stage for visit in visits for stage in visit.stages]
    with_phases = sum(1 for stage in stages if stage.phases)
    return _visit_cost(kernel) * len(visits) + _STAGE * len(stages) + _STAGE_OF_PHASES * with_phases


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
