"""The kernel that runs a circuit's steps as phases and Hadamard transforms."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from qdp_jax.pallas_kernels.backend import tickets
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.circuit import launches, order, steps
from qdp_jax.pallas_kernels.circuit.sheet import Sheet, sign_table
from qdp_jax.pallas_kernels.circuit.tiles import Tile, tiles_for
from qdp_jax.pallas_kernels.circuit.transform import matrices_for
from qdp_jax.pallas_kernels.circuit.visit import RowInputs, VisitRefs, visit

# A visit restores the norm once, and a launch keeps a gradient for each term until it ends.
_MOST_SLOTS = 32
_MOST_JOINED_SLOTS = 64
# With larger states a group has so few rows that its programs mostly wait for each other.
_MOST_JOINED_BYTES = 2 << 20
# Too few programs fit a multiprocessor for some to compute while others load. Reading four times
# this far ahead, an H100 evicts values before they are used.
_AHEAD_BYTES = 4 << 20
# On Hopper, the registers that a cotangent would take can hold this many more bits of the state.
_FORWARD_SPARE_BITS = 1


@dataclasses.dataclass(frozen=True)
class StepKernel:
    """Runs steps on states of this size and type. A row that is not valid becomes NaN, or 0."""

    qubits: int
    dtype: np.dtype
    fills_with_nan: bool
    target: Target
    is_backward: bool

    most_slots = _MOST_SLOTS

    @functools.cached_property
    def _tiles(self) -> list[Tile]:
        spare_bits = _FORWARD_SPARE_BITS if self.target.is_hopper and not self.is_backward else 0
        return tiles_for(self.qubits, self.dtype, self.target.is_large, spare_bits)

    @functools.cached_property
    def tiles(self) -> list[steps.TileBits]:
        return [
            steps.TileBits(
                (tile.bit_order, tile.swapped(tile.bit_order)),
                tile.transformed_bits,
                tile.most_terms,
            )
            for tile in self._tiles
        ]

    @property
    def is_joined(self) -> bool:
        is_small = self.dtype.itemsize << self.qubits <= _MOST_JOINED_BYTES
        return order.can_join(self.target) and is_small

    def launches(self, tables: launches.Tables) -> list[launches.Launches]:
        if len(tables) > 1 and self.is_joined:
            return launches.joined(tables, _MOST_JOINED_SLOTS)
        return launches.one_for_each_visit(tables)

    def codes(self, tables: Sequence[Any]) -> list[Any]:
        return [steps.Table.of(table).codes for table in tables]

    def launch(
        self,
        tiles: Sequence[int],
        tables: Sequence[Any],
        row_inputs: RowInputs,
        states: Sequence[jax.Array],
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """Applies the tables to the states, or undoes them on states and their cotangents.

        With cotangents it also returns, for each array of tables, each block's share of the
        gradient in each term's phase: (rows, blocks, rounds × slots × width).
        """
        plan = _LaunchPlan(
            tiles=tuple(self._tiles[number] for number in tiles),
            rounds=len(tables[0]),
            target=self.target,
            fills_with_nan=self.fills_with_nan,
            # Each launch starts where the last one stopped, which is still in the L2 cache.
            starts_at_last_block=tiles[0] % 2 == 1,
        )
        return _launch(plan, tables, row_inputs, states)


class _LaunchPlan(NamedTuple):
    """One launch visits each of `tiles` in order, and does so `rounds` times."""

    tiles: tuple[Tile, ...]
    rounds: int
    target: Target
    fills_with_nan: bool
    starts_at_last_block: bool

    @property
    def visits(self) -> int:
        return self.rounds * len(self.tiles)


class _Inputs(NamedTuple):
    """The states and queues come first, since they are also the first results."""

    states: Sequence[Any]
    queues: Any  # one for each row, or None unless the launch is joined
    rows: RowInputs
    signs: Any
    tables: Sequence[Any]  # for each tile, its rounds' tables one below the other
    matrices: Sequence[Sequence[Any]]  # for each tile


class _Results(NamedTuple):
    states: Sequence[Any]
    queues: Any
    gradients: Sequence[Any]  # for each tile; None in a forward pass


@functools.partial(jax.jit, static_argnums=0)
def _launch(
    plan: _LaunchPlan,
    tables: Sequence[jax.Array],
    row_inputs: RowInputs,
    states: Sequence[jax.Array],
) -> tuple[list[jax.Array], list[jax.Array]]:
    tile, rows, real = plan.tiles[0], len(states[0]), np.finfo(states[0].dtype).dtype
    is_backward = len(states) == 2
    queues = None
    if plan.visits > 1:
        queues = tickets.new_queues(rows, plan.visits << tile.outer_bits)
    gradients: list[Any] = [None] * len(tables)
    if is_backward:
        # A slot has three entries for each term.
        shapes = [(rows << tile.outer_bits, table.size // 3) for table in tables]
        gradients = [jax.ShapeDtypeStruct(shape, real) for shape in shapes]
    inputs = _Inputs(
        states=states,
        queues=queues,
        rows=row_inputs,
        signs=sign_table(tile.height, tile.width, real),
        tables=[table.reshape(-1, table.shape[2]) for table in tables],
        matrices=[matrices_for(each, real) for each in plan.tiles],
    )
    returned = launches.launch_in_place(
        functools.partial(_kernel, plan),
        inputs,
        _Results(states, queues, gradients),
        name="circuit_backward" if is_backward else "circuit",
        programs=plan.visits * tile.programs(rows),
        warps=tile.warps,
        target=plan.target,
        most_registers=_most_registers(tile, real, is_backward),
    )
    if not is_backward:
        return list(returned.states), []
    shape = rows, 1 << tile.outer_bits, -1
    return list(returned.states), [gradient.reshape(shape) for gradient in returned.gradients]


def _most_registers(tile: Tile, real: np.dtype, is_backward: bool) -> int | None:
    """A limit for the two kernels for which the assembler chooses badly."""
    if tile.warps < 4:
        return None
    if real == np.float64:
        # It would leave a third of the registers unused, and spill.
        return 255 if is_backward else None
    if is_backward or tile.width > 64:
        return None
    # It would take a few more, and a multiprocessor would hold three programs and not four.
    return 128


def _kernel(plan: _LaunchPlan, inputs: _Inputs, results: _Results) -> None:
    tile, rows = plan.tiles[0], results.states[0].shape[0]
    if plan.visits == 1:
        block = pl.program_id(0)
        if plan.starts_at_last_block:
            block = tile.programs(rows) - 1 - block
        _visit(plan, inputs, results, jnp.int32(0), block)
        return
    visit_block = functools.partial(_visit, plan, inputs, results)
    order.when_ready(results.queues, results.states, plan.visits, tile.outer_bits, visit_block)


def _visit(
    plan: _LaunchPlan,
    inputs: _Inputs,
    results: _Results,
    visit_number: jax.Array,
    block: jax.Array,
    row: jax.Array | None = None,
) -> None:
    """Makes one of the launch's visits to a block."""
    tile_count = np.int32(len(plan.tiles))

    def on_tile(number: int) -> None:
        sheet = Sheet(plan.tiles[number], results.states[0].shape[0], block, row)
        refs = VisitRefs(
            states=results.states,
            rows=inputs.rows,
            signs=inputs.signs,
            table=inputs.tables[number],
            matrices=inputs.matrices[number],
            gradient=results.gradients[number],
        )
        slot_count = refs.table.shape[0] // plan.rounds
        visit(
            sheet,
            refs,
            first_slot=jax.lax.div(visit_number, tile_count) * slot_count,
            slot_count=slot_count,
            blocks_ahead=_blocks_ahead(plan, results.states),
            fills_with_nan=plan.fills_with_nan,
            has_ptx=plan.target.platform == "cuda",
        )

    branches = [functools.partial(on_tile, number) for number in range(len(plan.tiles))]
    jax.lax.switch(jax.lax.rem(visit_number, tile_count), branches)


def _blocks_ahead(plan: _LaunchPlan, states: Sequence[Any]) -> int:
    """How far from its own block a program fetches one into the L2 cache, or 0 if it does not."""
    tile = plan.tiles[0]
    if not plan.target.can_use_l2 or tile.outer_bits == 0 or plan.visits > 1:
        return 0
    ahead = (_AHEAD_BYTES << tile.outer_bits) // order.row_bytes(states)
    if 4 * ahead >= tile.programs(states[0].shape[0]):
        return 0
    return -ahead if plan.starts_at_last_block else ahead
