"""The search for the first invalid row, which is part of the call that makes the states.

`found` is always a search's result on the device, or None where invalid rows do not raise.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._core import memory
from qdp_jax._core.errors import InvalidRowError
from qdp_jax._core.programs import compiled
from qdp_jax._eager.job import Job
from qdp_jax._upload.slots import read_scalar

NO_ROW = -1  # What a search gives if all rows are valid.


def first_invalid(is_opaque: bool, states: jax.Array) -> jax.Array:
    """The number of the first invalid row, or `NO_ROW`. Traceable."""
    is_split = jax.typeof(states).sharding.spec[-1] is not None
    if not is_opaque and not is_split:
        states = states[:, :1]  # A built-in encoding fills all of an invalid row.
    is_invalid = ~jnp.isfinite(states).all(1)
    count = is_invalid.size
    if count == 0:
        return jnp.int32(NO_ROW)
    if count >= 1 << 31:
        raise ValueError(f"Rows are counted in 32 bits, got {count:,}. Split the batch.")
    # As an unsigned number `NO_ROW` is the largest, so this takes a single reduction.
    no_row = np.int32(NO_ROW).view(np.uint32)
    numbers = jnp.arange(count, dtype=jnp.uint32)
    return jnp.min(jnp.where(is_invalid, numbers, no_row)).astype(jnp.int32)


def encode_and_search(job: Job, rows: jax.Array, *constants: Any) -> tuple[jax.Array, Any]:
    """The states and, if invalid rows raise, `first_invalid`. Call it under jit."""
    states = job.spec.of_rows(rows, *constants)
    if not job.raises:
        return states, None
    return states, first_invalid(job.spec.is_opaque, states)


def run(job: Job, rows: Any) -> tuple[jax.Array, Any]:
    """`encode_and_search`, as one compiled call."""
    with job.scope():
        traced, constants = job.traced(rows)
        return compiled(encode_and_search, rows.shape, traced)(rows, *constants)


@memory.raises_memory_error
def read(found: jax.Array, states: jax.Array) -> int:
    """Waits for the search that was made along with these states."""
    # If they could not be allocated, a CPU leaves the call's other result pending for ever.
    if not states.is_deleted():
        states.block_until_ready()
    return read_scalar(found)


def error(job: Job, first_row: int, blocks: Sequence[np.ndarray], offset: int) -> InvalidRowError:
    """The error for the row at `offset` in consecutive host blocks, which begin at `first_row`."""
    number = first_row + offset
    for block in blocks:
        if offset < len(block):
            break
        offset -= len(block)
    return InvalidRowError(number, job.spec.fault(block[offset]))


class _Search(NamedTuple):
    found: jax.Array
    states: jax.Array
    first_row: int
    blocks: Sequence[np.ndarray]  # The host's rows, to describe an invalid one.


class PendingChecks:
    """Searches whose results are read later, when that no longer makes the device wait."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._error: InvalidRowError | None = None
        self.pending: collections.deque[_Search] = collections.deque()

    def add(
        self, found: Any, states: jax.Array, first_row: int, blocks: Sequence[np.ndarray]
    ) -> None:
        if found is not None:
            self.pending.append(_Search(found, states, first_row, blocks))

    def read(self, keep: int = 0) -> InvalidRowError | None:
        """Waits for all but the last `keep` searches. Returns the first error so far."""
        while len(self.pending) > keep:
            search = self.pending.popleft()
            if self._error is None:
                offset = read(search.found, search.states)
                if offset != NO_ROW:
                    self._error = error(self._job, search.first_row, search.blocks, offset)
        return self._error

    def raise_any(self, keep: int = 0) -> None:
        if (problem := self.read(keep)) is not None:
            raise problem


def raise_everywhere(number: int, own_error: InvalidRowError | None) -> None:
    """All processes must raise together, or the rest would hang. Only one knows the reason."""
    if own_error is not None and own_error.row == number:
        raise own_error
    if number != NO_ROW:
        raise InvalidRowError(number, "the process that holds it says why")
