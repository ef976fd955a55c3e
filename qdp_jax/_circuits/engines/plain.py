"""The engine in plain XLA. It runs anywhere, and JAX can differentiate it to any order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._arithmetic.hadamard_layer import hadamard_layer
from qdp_jax._arithmetic.signs import Signs, sign_of
from qdp_jax._arithmetic.turns import phasor_change
from qdp_jax._circuits.engines import diagonal_steps, matrix_blocks, plain_matrices
from qdp_jax._circuits.engines.interface import Cotangents, Engine, Inputs, Wanted
from qdp_jax._circuits.engines.matrix_blocks import Block
from qdp_jax._circuits.engines.pauli_groups import Groups
from qdp_jax._circuits.observables import Pauli
from qdp_jax._circuits.schedule import Schedule, Terms

_WIDTHS = 16, 32, 64
# Each transform shrinks a complex64 state by up to 6e-8, so a longer chain has its norm restored.
_MOST_UNCORRECTED_STEPS = 32


class PlainEngine(Engine):
    def states(self, schedule: Schedule, inputs: Inputs, dtype: np.dtype, fill: float) -> jax.Array:
        start, angles = diagonal_steps.start(schedule, inputs, dtype), _Angles.of(inputs, dtype)
        chunks, blocks = _chunks(schedule, diagonal_steps.steps_of(schedule), inputs, False)

        def apply(states: jax.Array, chunk: _Chunk) -> tuple[jax.Array, None]:
            (states,) = _transformed(chunk, [states])

            def rotate() -> jax.Array:
                return _rotated(chunk, angles, [states])[0][0]

            def multiply() -> jax.Array:
                return plain_matrices.applied(
                    blocks.of(chunk), inputs, blocks.differ_by_row, states
                )

            return blocks.either(chunk, multiply, rotate), None

        states, _ = jax.lax.scan(apply, start, chunks)
        length = schedule.steps + len(schedule.direct_gates)
        if length > _MOST_UNCORRECTED_STEPS and dtype == np.complex64:
            states = _with_norms_of(start, states)
        valid = diagonal_steps.finite_rows(inputs.own) & diagonal_steps.finite_rows(inputs.shared)
        return jnp.where(valid, states, complex(fill, fill))

    def pull_back(
        self,
        schedule: Schedule,
        inputs: Inputs,
        wanted: Wanted,
        fill: float,
        states: jax.Array,
        cotangents: jax.Array,
    ) -> Cotangents:
        angles, own_columns = _Angles.of(inputs, states.dtype), inputs.own.shape[1]
        valid = diagonal_steps.counted_rows(inputs) & diagonal_steps.finite_rows(inputs.shared)

        undone = diagonal_steps.to_undo(diagonal_steps.steps_of(schedule), wanted, own_columns)
        chunks, blocks = _chunks(schedule, undone, inputs, True)

        def apply(carry: Any, chunk: _Chunk) -> tuple[Any, None]:
            pair, totals = _transformed(chunk, carry[0]), carry[1]

            def rotate() -> Any:
                before, signs = _rotated(chunk, angles, pair)
                gradients = -_collected(signs, (before[0] * before[1]).imag)
                added = {}
                for first, total in totals.items():
                    summed = gradients.sum(0, keepdims=True) if len(total) == 1 else gradients
                    added[first] = diagonal_steps.add_to_angles(
                        total, first, summed, chunk.terms.column, chunk.terms.multiple
                    )
                return before, added

            def multiply() -> Any:
                before, of_inputs = plain_matrices.undone(
                    blocks.of(chunk), inputs, blocks.differ_by_row, *pair
                )
                added = diagonal_steps.added_totals(totals, of_inputs.own, of_inputs.shared)
                return [before, of_inputs.initial], added

            return blocks.either(chunk, multiply, rotate), None

        pair = [jnp.where(valid, x, 0) for x in (states, cotangents)]
        carry = pair, diagonal_steps.zero_totals(inputs, wanted)
        ((_, cotangents), totals), _ = jax.lax.scan(apply, carry, chunks)
        return diagonal_steps.as_cotangents(schedule, inputs, wanted, fill, totals, cotangents)

    def expectations(self, paulis: Sequence[Pauli], states: jax.Array) -> jax.Array:
        groups = Groups.of(paulis, _width_for)

        def sums_of(group: Any) -> jax.Array:
            signs, partners = _signs_and_partners(states, groups, *group)
            return _collected(signs, (partners * states).real)

        sums = jax.lax.map(sums_of, (groups.z_masks, groups.flips, groups.is_odd))
        return groups.expectations(sums.swapaxes(0, 1).reshape(len(states), -1))

    def pull_back_expectations(
        self, paulis: Sequence[Pauli], states: jax.Array, cotangents: jax.Array
    ) -> jax.Array:
        groups = Groups.of(paulis, _width_for)

        def add_share(total: jax.Array, each: Any) -> tuple[jax.Array, None]:
            weights, *group = each
            signs, partners = _signs_and_partners(states, groups, *group)
            return total + partners * _spread(signs, 2 * weights), None

        weights = groups.weights(cotangents).reshape(len(states), *groups.z_masks.shape)
        each = weights.swapaxes(0, 1), groups.z_masks, groups.flips, groups.is_odd
        return jax.lax.scan(add_share, jnp.zeros_like(states), each)[0]


class _Chunk(NamedTuple):
    """What the loop takes at once: perhaps a transform, then some of a step's terms or a block."""

    transforms: Any
    has_own_angles: Any
    terms: Terms
    # The block's number, or -1.
    block: Any


class _Blocks(NamedTuple):
    """All blocks of matrix gates, stacked, or None."""

    stacked: Block | None
    differ_by_row: bool

    def of(self, chunk: _Chunk) -> Block:
        return jax.tree.map(lambda field: jnp.asarray(field)[chunk.block], self.stacked)

    def either(self, chunk: _Chunk, multiply: Callable[[], Any], rotate: Callable[[], Any]) -> Any:
        return (
            rotate() if self.stacked is None else jax.lax.cond(chunk.block >= 0, multiply, rotate)
        )


def _width_for(counts: Sequence[int]) -> int:
    """The width that holds a typical group of terms at once."""
    typical = np.percentile(counts, 75) if counts else 0
    return next((width for width in _WIDTHS if width >= typical), _WIDTHS[-1])


def _chunks(
    schedule: Schedule, steps: Sequence[diagonal_steps.Step], inputs: Inputs, is_backward: bool
) -> tuple[_Chunk, _Blocks]:
    """All chunks, stacked. Terms of zeros pad them."""
    width = _width_for([len(step.terms.mask) for step in steps])
    bits = max([matrix_blocks.LEAST_BITS, *(len(gate.flips) for gate in schedule.direct_gates)])
    blocks: list[Block] = []
    # For each step, each chunk's fields of `Terms`, or its block's number.
    by_step: list[list[Any]] = []
    for step in steps:
        fields, first_block = np.stack(step.terms), len(blocks)
        blocks += matrix_blocks.blocks_of(step.matrices, schedule.qubits, bits)
        pieces = [fields[:, first : first + width] for first in range(0, fields.shape[1], width)]
        by_step.append([*pieces, *range(first_block, len(blocks))] or [fields])
    if is_backward:
        by_step = [pieces[::-1] for pieces in reversed(by_step)]

    count = sum(map(len, by_step))
    fields, numbers = np.zeros((len(Terms._fields), count, width), np.int32), np.full(count, -1)
    for position, piece in enumerate(piece for pieces in by_step for piece in pieces):
        if isinstance(piece, int):
            numbers[position] = piece
        else:
            fields[:, position, : piece.shape[1]] = piece
    terms = Terms(*fields)
    chunks = _Chunk(
        transforms=np.isin(np.arange(count), np.cumsum([len(pieces) for pieces in by_step])),
        has_own_angles=((terms.multiple != 0) & (terms.column < inputs.own.shape[1])).any(1),
        terms=terms,
        block=numbers.astype(np.int32),
    )
    differ_by_row = any(block.has_own_entries(inputs) for block in blocks)
    return chunks, _Blocks(matrix_blocks.stacked(blocks) if blocks else None, differ_by_row)


class _Angles(NamedTuple):
    """The own and the shared angles. Turns give a phase's value, and radians its derivative."""

    radians: tuple[jax.Array, jax.Array]
    quarters: tuple[jax.Array, jax.Array]

    @staticmethod
    def of(inputs: Inputs, dtype: np.dtype) -> "_Angles":
        radians = inputs.own, jnp.atleast_2d(inputs.shared)
        own, shared = (diagonal_steps.quarter_turns(x, dtype) for x in radians)
        return _Angles(radians, (own, shared))


def _transformed(chunk: _Chunk, arrays: list[jax.Array]) -> list[jax.Array]:
    return jax.lax.cond(
        chunk.transforms, lambda: [hadamard_layer(x) for x in arrays], lambda: list(arrays)
    )


def _rotated(
    chunk: _Chunk, angles: _Angles, arrays: list[jax.Array]
) -> tuple[list[jax.Array], Signs]:
    """Applies a chunk's terms to states, or undoes them on states and their cotangents."""
    terms = chunk.terms
    signs = _signs_for(terms.mask, arrays[0])

    def rotated(has_own_angles: bool) -> list[jax.Array]:
        def look_up(own: jax.Array, shared: jax.Array) -> jax.Array:
            values = jnp.take(shared, terms.column - own.shape[1], 1, mode="clip")
            if not has_own_angles:
                return values
            is_own = terms.column[None] < own.shape[1]
            return jnp.where(is_own, jnp.take(own, terms.column, 1, mode="clip"), values)

        radians = look_up(*angles.radians) * terms.multiple[None] / 4
        quarters = look_up(*angles.quarters)
        multiples = terms.multiple[None].astype(quarters.dtype)
        sixteenths = terms.constant[None].astype(quarters.dtype)
        turns = quarters * multiples + (sixteenths << (8 * quarters.dtype.itemsize - 4))
        phasors = _phasors(radians.astype(signs.columns.dtype), turns, signs)
        if len(arrays) == 1:
            return [arrays[0] * phasors]
        return [arrays[0] * phasors.conj(), arrays[1] * phasors]

    # Where all rows share the angles, the phases are made once.
    return jax.lax.cond(chunk.has_own_angles, lambda: rotated(True), lambda: rotated(False)), signs


@jax.custom_jvp
def _phasors(radians: jax.Array, turns: jax.Array, signs: Signs) -> jax.Array:
    value = signs.phasors(turns[..., None])
    return jax.lax.complex(value.re, value.imag).reshape(len(turns), -1)


@_phasors.defjvp
def _phasors_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    radians, turns, signs = primals
    value = _phasors(radians, turns, signs)
    return value, phasor_change(value, _spread(signs, tangents[0]))


def _with_norms_of(start: jax.Array, states: jax.Array) -> jax.Array:
    before, after = jax.lax.stop_gradient((start, states))
    peak = jnp.abs(before).max(1, keepdims=True)
    old, new = (jnp.sum((jnp.abs(x) / peak) ** 2, 1, keepdims=True) for x in (before, after))
    return states * jnp.where(peak > 0, jnp.sqrt(old / new), 1)


def _signs_for(masks: Any, states: jax.Array) -> Signs:
    """The signs of terms on a state laid out as a matrix of nearly equal sides."""
    size, real = states.shape[1], states.real.dtype
    width = 1 << size.bit_length() // 2
    sides = jnp.arange(0, size, width, jnp.int32), jnp.arange(width, dtype=jnp.int32)
    return Signs(*(sign_of(masks[:, None], index[None], real) for index in sides))


def _collected(signs: Signs, values: jax.Array) -> jax.Array:
    """Each term's signed sum of (rows, 2**n) values."""
    return signs.collect(values.reshape(len(values), -1, signs.columns.shape[1]))[:, 0]


def _spread(signs: Signs, values: jax.Array) -> jax.Array:
    """The transpose of `_collected`."""
    return signs.spread(values[..., None]).reshape(len(values), -1)


def _signs_and_partners(
    states: jax.Array, groups: Groups, z_masks: jax.Array, flips: jax.Array, is_odd: jax.Array
) -> tuple[Signs, jax.Array]:
    """The signs of one of the groups, and its u."""
    signs = _signs_for(z_masks, states)
    if not groups.flips.any():
        return signs, states.conj()
    index = jnp.arange(states.shape[1], dtype=jnp.int32) ^ flips
    partners = states.at[:, index].get(mode="promise_in_bounds", unique_indices=True).conj()
    return signs, jnp.where(is_odd == 1, 1j * partners, partners)
