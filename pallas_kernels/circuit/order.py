"""The order in which a launch's programs take the blocks.

A state that outgrows a program takes many visits, and a launch for each would move the whole batch
through memory every time. So, where it can, one joined launch takes a group of rows through many
visits while they stay in the L2 cache. A program then draws a ticket from its row's queue, which
names its visit and block, and waits until the row has had all earlier visits.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from qdp_jax.pallas_kernels.backend import tickets
from qdp_jax.pallas_kernels.backend.target import Target

# About half of an H100's L2 cache, each part of which copies values from the other.
_GROUP_BYTES = 24 << 20


def can_join(target: Target) -> bool:
    return target.can_use_l2 or target.interpret


def when_ready(
    queues: Any,
    states: Sequence[Any],
    visits: int,
    outer_bits: int,
    visit: Callable[[jax.Array, jax.Array, jax.Array], None],
) -> None:
    """In a joined launch, calls `visit` with this program's visit, block and row."""
    row = _row_in_groups(states, visits, outer_bits)
    ticket = tickets.draw(queues, row)
    number = ticket.number >> outer_bits
    # The row's earlier visits have the tickets before this visit's first.
    first_ticket = number << outer_bits
    tickets.wait(queues, row, ticket, first_ticket)
    visit(number, (row << outer_bits) + (ticket.number - first_ticket), row)
    tickets.finish(queues, row)


def row_bytes(states: Sequence[Any]) -> int:
    return sum(ref.shape[1] * ref.dtype.itemsize for ref in states)


def _row_in_groups(states: Sequence[Any], visits: int, outer_bits: int) -> jax.Array:
    """This program's row. Programs that start in order finish one group of rows, then the next.

    In any order, each row gets one program for each of its blocks and visits.
    """
    rows = states[0].shape[0]
    # With one row, all programs would wait for each other at the end of every visit.
    groups = pl.cdiv(rows, max(_GROUP_BYTES // row_bytes(states), 2))
    group_rows = pl.cdiv(rows, groups)
    # This counts visits to whole rows.
    position = pl.program_id(0) >> outer_bits
    first_row = jax.lax.div(position, np.int32(group_rows * visits)) * group_rows
    rows_here = jnp.minimum(rows - first_row, group_rows)
    return first_row + jax.lax.rem(position - first_row * visits, rows_here)
