"""Launches the visits of a plan, a share at a time."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from qdp_jax.pallas_kernels.backend import tickets
from qdp_jax.pallas_kernels.backend.ops import load
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.circuit import launches, order
from qdp_jax.pallas_kernels.circuit.rotations.angles import Angles, angles_of
from qdp_jax.pallas_kernels.circuit.rotations.plan import Visit
from qdp_jax.pallas_kernels.circuit.rotations.tables import Tables, tables_of
from qdp_jax.pallas_kernels.circuit.rotations.tiles import Tile
from qdp_jax.pallas_kernels.circuit.rotations.visit import Gradients, Refs, Visitor
from qdp_jax.pallas_kernels.circuit.sheet import sign_table
from qdp_jax.pallas_kernels.circuit.visit import RowInputs

# A share's limits. Each row has all its angles at once, and in a joined launch each block has
# all its gradients.
_MOST_VISITS, _MOST_STAGES_WITH_PHASES = 32, 20
# Two larger states and their cotangents do not fit the L2 cache.
_MOST_JOINED_BYTES = 8 << 20


@dataclasses.dataclass(frozen=True)
class RotationKernel:
    """Runs visits on states of this size and type. A row that is not valid becomes NaN, or 0."""

    qubits: int
    dtype: np.dtype
    fills_with_nan: bool
    target: Target
    tile: Tile

    @property
    def outer_bits(self) -> int:
        return self.qubits - self.tile.bits

    @property
    def is_joined(self) -> bool:
        is_small = self.dtype.itemsize << self.qubits <= _MOST_JOINED_BYTES
        return order.can_join(self.target) and is_small

    def launches(self, visits: Sequence[Visit]) -> list[launches.Launches]:
        """Equal shares, as few as keep every one within the limits."""
        phases = [sum(1 for stage in visit.stages if stage.phases) for visit in visits]
        each = min(len(visits), _MOST_VISITS)
        while _most_in_a_share(phases, each) > _MOST_STAGES_WITH_PHASES:
            each -= 1
        # As many smaller shares leave fewer empty visits in the last.
        even = pl.cdiv(len(visits), pl.cdiv(len(visits), each))
        if _most_in_a_share(phases, even) <= _MOST_STAGES_WITH_PHASES:
            each = even
        tables = tables_of(visits, self.tile, each if self.is_joined else 1, each)
        return [launches.Launches((), list(tables))]

    def codes(self, arrays: Sequence[Any]) -> list[Any]:
        tables = Tables(*arrays)
        return [tables.rotation_codes, tables.phase_codes]

    def launch(
        self,
        tiles: Sequence[int],
        arrays: Sequence[Any],
        row_inputs: RowInputs,
        states: Sequence[jax.Array],
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """As `StepKernel.launch`, for one share's `Tables`. Gradients with no term are rubbish."""
        return _run_share(self, Tables(*arrays), row_inputs, list(states))


def _most_in_a_share(counts: Sequence[int], each: int) -> int:
    return max(sum(counts[first : first + each]) for first in range(0, len(counts), each))


class _Inputs(NamedTuple):
    """The states and queues come first, since they are also the first results."""

    states: Sequence[Any]
    queues: Any  # one for each row in a joined launch, or else None
    number: Any  # the visit of a launch that is not joined, or else None
    tables: Tables
    angles: Angles
    is_valid: Any
    signs: Sequence[Any]


class _Results(NamedTuple):
    states: Sequence[Any]
    queues: Any
    gradients: Gradients | None


@functools.partial(jax.jit, static_argnums=0)
def _run_share(
    kernel: RotationKernel, tables: Tables, row_inputs: RowInputs, states: list[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    rows, visits, tile = len(states[0]), len(tables.flags), kernel.tile
    sign_types: list[Any] = [np.float32]
    if len(states) == 2 and kernel.dtype == np.complex128:
        sign_types.append(np.float64)
    inputs = _Inputs(
        states=states,
        queues=None,
        number=None,
        tables=tables,
        angles=angles_of(tables, row_inputs, rows),
        is_valid=jnp.broadcast_to(row_inputs.own_valid & row_inputs.shared_valid, (rows, 1)),
        signs=[sign_table(tile.height, tile.width, real) for real in sign_types],
    )
    if kernel.is_joined:
        queues = tickets.new_queues(rows, visits << kernel.outer_bits)
        return _launch(kernel, inputs._replace(queues=queues), visits)

    def one_visit(carry: Any, _: None) -> Any:
        states, number = carry
        states, gradients = _launch(kernel, inputs._replace(states=states, number=number), 1)
        return (states, number + 1), list(map(launches.summed, gradients))

    (states, _), sums = jax.lax.scan(
        one_visit, (states, jnp.zeros((1, 1), jnp.int32)), None, visits
    )
    return states, [x.swapaxes(0, 1).reshape(rows, 1, -1) for x in sums]


def _launch(
    kernel: RotationKernel, inputs: _Inputs, visits: int
) -> tuple[list[jax.Array], list[jax.Array]]:
    rows, is_backward = len(inputs.states[0]), len(inputs.states) == 2
    blocks, gradients = rows << kernel.outer_bits, None
    if is_backward:
        real, launch_count = np.finfo(kernel.dtype).dtype, len(inputs.tables.flags) // visits
        widths = [codes.size // launch_count for codes in kernel.codes(inputs.tables)]
        gradients = Gradients(*(jax.ShapeDtypeStruct((blocks, each), real) for each in widths))
    returned = launches.launch_in_place(
        functools.partial(_kernel, kernel),
        inputs,
        _Results(inputs.states, inputs.queues, gradients),
        name="rotations_backward" if is_backward else "rotations",
        programs=visits * blocks,
        warps=kernel.tile.warps,
        target=kernel.target,
        most_registers=kernel.tile.most_registers,
    )
    shape = rows, 1 << kernel.outer_bits, -1
    return list(returned.states), [x.reshape(shape) for x in returned.gradients or ()]


def _kernel(kernel: RotationKernel, inputs: _Inputs, results: _Results) -> None:
    refs = Refs(
        states=results.states,
        tables=inputs.tables,
        angles=inputs.angles,
        is_valid=inputs.is_valid,
        signs=inputs.signs,
        gradients=results.gradients,
    )

    def visit(number: jax.Array, block: jax.Array, row: jax.Array) -> None:
        has_ptx = kernel.target.platform == "cuda"
        Visitor(kernel.tile, refs, number, block, row, has_ptx).run(kernel.fills_with_nan)

    if inputs.number is None:
        visits = inputs.tables.flags.shape[0]
        order.when_ready(results.queues, results.states, visits, kernel.outer_bits, visit)
        return
    number, last = load(inputs.number, 0, 0), (results.states[0].shape[0] << kernel.outer_bits) - 1
    # Each launch starts where the last one stopped, which is still in the L2 cache.
    block = jnp.where(number & 1 == 1, last - pl.program_id(0), pl.program_id(0))
    visit(number, block, block >> kernel.outer_bits)
