"""Expectations of Pauli products, and their gradient, in one pass over the states.

Each slot of a table has the Z masks of its terms, then the bits that they all flip, and
then whether they have an odd number of Ys. With u(b) = conj ψ(b ^ flips), times i if odd, a term's
value is Σ sign(b) Re(u(b) ψ(b)), and its cotangent in ψ is 2 sign(b) u(b).
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from qdp_jax._arithmetic import hadamard
from qdp_jax._arithmetic.pairs import Pair, select
from qdp_jax._arithmetic.signs import Signs
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import load, positions, store
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.circuit.sheet import MAX_PRODUCT, Sheet, sign_table
from qdp_jax.pallas_kernels.circuit.steps import reordered
from qdp_jax.pallas_kernels.circuit.tiles import Tile, tiles_for


def in_tile_order(table: np.ndarray, qubits: int, dtype: np.dtype) -> np.ndarray:
    """A table, or several, as the two functions below take them."""
    masks, flips_and_parity = np.split(table, 2, -1)
    bit_order = tiles_for(qubits, dtype)[0].bit_order
    return np.concatenate([reordered(masks, bit_order), flips_and_parity], -1)


def pauli_sums(states: jax.Array, table: Any, is_diagonal: bool, target: Target) -> jax.Array:
    """Each term's value, (rows, slots × width). No slot flips a bit if `is_diagonal`."""
    tile, rows = _tile(states), len(states)
    out = jax.ShapeDtypeStruct((rows << tile.outer_bits, table.size // 2), states.real.dtype)
    sums = _launch(_sums_kernel, "paulis", [states], table, is_diagonal, out, target)
    return sums.reshape(rows, 1 << tile.outer_bits, -1).sum(1)


def pauli_cotangents(
    states: jax.Array, weights: jax.Array, table: Any, is_diagonal: bool, target: Target
) -> jax.Array:
    """The cotangent of the states, given that of `pauli_sums`."""
    out = jax.ShapeDtypeStruct(states.shape, states.dtype)
    return _launch(
        _cotangents_kernel, "paulis_backward", [states, weights], table, is_diagonal, out, target
    )


def _tile(states: jax.Array) -> Tile:
    return tiles_for(states.shape[1].bit_length() - 1, states.dtype)[0]


def _launch(
    kernel: Any,
    name: str,
    operands: list[jax.Array],
    table: Any,
    is_diagonal: bool,
    out: Any,
    target: Target,
) -> jax.Array:
    tile = _tile(operands[0])

    def body(table_ref: Any, sign_ref: Any, states_ref: Any, *refs: Any) -> None:
        sheet = Sheet(tile, states_ref.shape[0], pl.program_id(0))
        kernel(_Slots(sheet, table_ref, sign_ref, states_ref, is_diagonal), *refs)

    return launch(
        body,
        [
            jnp.asarray(table),
            sign_table(tile.height, tile.width, jnp.finfo(out.dtype).dtype),
            *operands,
        ],
        [out],
        name=name,
        programs=tile.programs(len(operands[0])),
        warps=tile.warps,
        target=target,
    )[0]


class _Slots:
    """A table's slots, on this program's sheet."""

    def __init__(
        self, sheet: Sheet, table: Any, signs: Any, states: Any, is_diagonal: bool
    ) -> None:
        self.sheet = sheet
        self.width = table.shape[1] // 2
        self.states = sheet.load(states)
        self._table, self._sign_ref, self._states_ref = table, signs, states
        self._is_diagonal = is_diagonal

    def signs(self, slot: Any) -> Signs:
        return self.sheet.signs(load(self._table, slot, positions(self.width, 0)), self._sign_ref)

    def partners(self, slot: Any) -> Pair:
        """u, at each index of the sheet."""
        if self._is_diagonal:
            return Pair(self.states.re, -self.states.imag)
        flips = load(self._table, slot, self.width)
        is_odd = load(self._table, slot, self.width + 1)
        other = self.sheet.load(self._states_ref, flips)
        return select(is_odd == 1, Pair(other.imag, other.re), Pair(other.re, -other.imag))

    def fold(self, function: Any, carry: Any) -> Any:
        if self._table.shape[0] == 1:
            return function(jnp.int32(0), carry)
        return jax.lax.fori_loop(jnp.int32(0), jnp.int32(self._table.shape[0]), function, carry)


def _sums_kernel(slots: _Slots, out_ref: Any) -> None:
    sheet = slots.sheet

    def one_slot(slot: jax.Array, _: None) -> None:
        products = slots.partners(slot).times(slots.states).re
        scale = sheet.scale(abs(products), MAX_PRODUCT)
        sums = slots.signs(slot).collect(products * scale.factor) * scale.inverse
        store(
            out_ref, sheet.block, slot * slots.width + positions(slots.width, 1), sums, sheet.exists
        )

    slots.fold(one_slot, None)


def _cotangents_kernel(slots: _Slots, weights_ref: Any, out_ref: Any) -> None:
    sheet = slots.sheet

    def one_slot(slot: jax.Array, total: Pair) -> Pair:
        weights = load(
            weights_ref, sheet.rows, slot * slots.width + sheet.terms(slots.width), sheet.exists
        )
        scale = sheet.scale(abs(weights), MAX_PRODUCT)
        parts = hadamard.halves(weights * scale.factor)
        factors = functools.reduce(jnp.add, map(slots.signs(slot).spread, parts))
        return total.plus(slots.partners(slot).scaled(factors * (2 * scale.inverse)))

    zeros = jnp.zeros_like(slots.states.re)
    sheet.store(out_ref, slots.fold(one_slot, Pair(zeros, zeros)))
