"""Lets a program wait for others of its launch, in whatever order the GPU starts them.

CUDA promises no order, so a program that waited for lower program numbers could wait for ever.
Instead it draws its number from a queue. The holders of earlier tickets are then already running.

A queue is one word: the tickets drawn in its high half, and those finished in its low half. So one
trip to memory brings both, and most programs need no second. See `Target.can_use_l2`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qdp_jax.pallas_kernels.backend import primitives

_FINISHED_BITS = 16
_MOST_TICKETS = (1 << 15) - 1


class Ticket(NamedTuple):
    number: jax.Array
    # How many of the queue's tickets were finished when this one was drawn.
    finished: jax.Array


def new_queues(count: int, tickets_each: int) -> jax.Array:
    """Empty queues, which a kernel must take as an operand that is also a result."""
    if tickets_each > _MOST_TICKETS:
        raise ValueError(f"A queue has at most {_MOST_TICKETS:,} tickets, got {tickets_each:,}.")
    return jnp.zeros((count, 1), jnp.int32)


def draw(queues: Any, queue: jax.Array) -> Ticket:
    word = primitives.atomic_add(queues, queue, 1 << _FINISHED_BITS, "acquire")
    return Ticket(number=(word >> _FINISHED_BITS) - 1, finished=_finished(word))


def wait(queues: Any, queue: jax.Array, ticket: Ticket, count: jax.Array) -> None:
    """Waits until `count` tickets are finished. Loads then see what their holders stored.

    `count` must be no more than the ticket's number.
    """
    jax.lax.while_loop(
        lambda finished: finished < count,
        lambda _: _finished(primitives.atomic_add(queues, queue, 0, "acquire")),
        ticket.finished,
    )


def finish(queues: Any, queue: jax.Array) -> None:
    """Counts this program's ticket as finished, after all that it has stored."""
    primitives.atomic_add(queues, queue, 1, "release")


def _finished(word: jax.Array) -> jax.Array:
    return word & ((1 << _FINISHED_BITS) - 1)
