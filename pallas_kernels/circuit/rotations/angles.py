"""Turns each row's angles into the numbers that a stage multiplies by. This runs in XLA.

A rotation exp(iφX) is (iX)^k cos ρ (1 + i tan ρ X), where ρ = φ - kπ/2 is within ±π/4. A program
applies only the last factor, at one multiplication for each value. An X just moves its block's
origin, and the other numbers wait for the store.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qdp_jax._arithmetic import turns
from qdp_jax.pallas_kernels.circuit import steps
from qdp_jax.pallas_kernels.circuit.rotations import phases
from qdp_jax.pallas_kernels.circuit.rotations.tables import Tables
from qdp_jax.pallas_kernels.circuit.visit import RowInputs


class Angles(NamedTuple):
    """Each array has each row's version of the lines in the tables.

    Attributes:
        phases: As in `phases.parts_of`.
        tangents: tan ρ of each rotation.
        size: The product of their cos ρ.
        quarter_turns: The sum of their k.
        flips: The XOR of the masks whose k is odd.
    """

    phases: Any
    tangents: Any
    size: Any
    quarter_turns: Any
    flips: Any


def angles_of(tables: Tables, row_inputs: RowInputs, rows: int) -> Angles:
    own, shared = row_inputs.own_quarters, row_inputs.shared_quarters

    def turns_of(codes: jax.Array) -> jax.Array:
        columns, count = steps.columns_of(codes), own.shape[1]
        of_own = jnp.take(own, columns, 1, mode="clip")
        of_shared = jnp.take(shared, columns - count, 1, mode="clip")
        chosen = jnp.where(columns[None] < count, of_own, of_shared)
        turns_of_rows = jnp.broadcast_to(steps.turns_of(codes[None], chosen), (rows, *codes.shape))
        return turns_of_rows.reshape(-1, codes.shape[1])

    rotations, bits = turns_of(tables.rotation_codes), 8 * own.dtype.itemsize
    k = ((rotations + (1 << (bits - 3))) >> (bits - 2)).astype(jnp.int32)
    rest = turns.phasor(jax.lax.bitcast_convert_type(rotations << 2 >> 2, f"uint{bits}"))
    tangents = rest.imag / rest.re
    odd_masks = jnp.where(k % 2 == 1, jnp.tile(tables.rotation_masks, (rows, 1)), 0)
    return Angles(
        phases=phases.parts_of(turns_of(tables.phase_codes)),
        tangents=tangents,
        size=_inverse_root(jnp.prod(1 + tangents * tangents, 1, keepdims=True)),
        quarter_turns=k.sum(1, keepdims=True, dtype=jnp.int32),
        flips=jnp.bitwise_xor.reduce(odd_masks, axis=1, keepdims=True),
    )


def _inverse_root(x: jax.Array) -> jax.Array:
    """A step of Newton's method removes the bias of a GPU's own, which would shrink the states."""
    root = jax.lax.rsqrt(x)
    return root + root * (1 - x * root * root) / 2
