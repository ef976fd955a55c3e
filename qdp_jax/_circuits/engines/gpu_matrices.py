"""Takes blocks of matrix gates through the GPU's kernel, forward and backward."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.engines import diagonal_steps, matrix_blocks
from qdp_jax._circuits.engines.interface import Inputs
from qdp_jax._circuits.engines.matrix_fusion import MOST_GATES
from qdp_jax._circuits.schedule import DirectGate
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.circuit import matrix_kernel

# A loop holds all of its matrices at once. If rows share them, it takes this many.
_MOST_SHARED_BLOCKS = 256
# A turn of a loop takes a GPU half as long as a small batch takes to multiply.
_MOST_UNROLLED = 16
# Up to this much of the gradients is kept until a loop ends, and then summed by one launch.
_MOST_UNSUMMED_BYTES = 16 << 20


class Loop(NamedTuple):
    """Blocks of one size, stacked."""

    table: Any
    entries: matrix_blocks.Entries


def loops_of(
    gates: Sequence[DirectGate], qubits: int, inputs: Inputs, one_at_a_time: bool
) -> Iterator[tuple[bool, Loop]]:
    """Each comes with whether its matrices differ by row."""
    blocks = matrix_blocks.blocks_of(gates, qubits, matrix_blocks.LEAST_BITS)
    # One shape then serves all blocks.
    factors = MOST_GATES if one_at_a_time else None
    kinds = itertools.groupby(blocks, lambda x: (x.bits, bool(x.has_own_entries(inputs))))
    for (bits, differ_by_row), alike in kinds:
        listed, most = list(alike), _MOST_SHARED_BLOCKS
        if differ_by_row:
            # Their factors then take no more memory than the states.
            most = max((1 << qubits) // (MOST_GATES << 2 * bits), 1)
        if one_at_a_time:
            most = 1
        for first in range(0, len(listed), most):
            places, entries = matrix_blocks.stacked(listed[first : first + most], factors)
            yield differ_by_row, Loop(matrix_kernel.table_of(*places), entries)


def _real_forms(
    differ_by_row: bool, loop: Loop, dtype: np.dtype, own: jax.Array, shared: jax.Array
) -> jax.Array:
    matrices = matrix_blocks.matrices_of(loop.entries, own, shared, differ_by_row, dtype)
    return matrix_kernel.real_form(matrices)


def apply(
    target: Target, differ_by_row: bool, states: jax.Array, loop: Loop, angles: Sequence[jax.Array]
) -> jax.Array:
    matrices = _real_forms(differ_by_row, loop, states.dtype, *angles)

    def one(states: jax.Array, number: jax.Array) -> tuple[jax.Array, None]:
        (states,), _ = matrix_kernel.multiply(number, loop.table, matrices, [states], target)
        return states, None

    numbers = jnp.arange(len(loop.table), dtype=np.int32)
    return jax.lax.scan(one, states, numbers, unroll=len(numbers) <= _MOST_UNROLLED)[0]


def undo(
    target: Target, differ_by_row: bool, carry: Any, loop: Loop, angles: Sequence[jax.Array]
) -> Any:
    """`carry` has the states and their cotangents, and the totals of `diagonal_steps`."""
    pair, totals = carry
    matrices, pull_back = jax.vjp(
        lambda *angles: _real_forms(differ_by_row, loop, pair[0].dtype, *angles), *angles
    )

    def one(pair: Any, number: jax.Array) -> Any:
        pair, shares = matrix_kernel.multiply(number, loop.table, matrices, pair, target)
        assert shares is not None
        is_small = len(loop.table) * shares.nbytes <= _MOST_UNSUMMED_BYTES
        return pair, shares if is_small else shares.sum(1, keepdims=True)

    numbers = jnp.arange(len(loop.table), dtype=np.int32)
    pair, gradients = jax.lax.scan(
        one, pair, numbers, reverse=True, unroll=len(numbers) <= _MOST_UNROLLED
    )
    of_angles = pull_back(gradients.sum(2).swapaxes(0, 1).reshape(matrices.shape))
    return pair, diagonal_steps.added_totals(totals, *of_angles)
