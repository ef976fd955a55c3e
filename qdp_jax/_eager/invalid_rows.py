"""The search for the first invalid row, which is part of the call that makes the states."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._core import memory
from qdp_jax._core.errors import InvalidRowError
from qdp_jax._core.programs import compiled
from qdp_jax._eager.job import Job
from qdp_jax._upload.slots import read_scalar


def first_invalid(is_opaque: bool, states: jax.Array) -> jax.Array:
    """The index of the first invalid row, or -1. Traceable."""
    # A built-in encoding fills all of an invalid row, so one amplitude tells.
    is_split = jax.typeof(states).sharding.spec[-1] is not None
    bad = ~jnp.isfinite(states if is_opaque or is_split else states[:, :1]).all(1)
    if bad.size == 0:
        return jnp.int32(-1)
    if bad.size >= 1 << 31:
        raise ValueError(f"Rows are counted in 32 bits, got {bad.size:,}. Split the batch.")
    # As an unsigned number −1 is the largest, so this takes a single reduction.
    number = jnp.arange(bad.size, dtype=jnp.uint32)
    return jnp.min(jnp.where(bad, number, np.uint32(2**32 - 1))).astype(jnp.int32)


def encode_and_search(job: Job, rows: jax.Array, *constants: Any) -> tuple[jax.Array, Any]:
    """The states and, if invalid rows raise, `first_invalid`. Call it under jit."""
    states = job.spec.of_rows(rows, *constants)
    return states, first_invalid(job.spec.is_opaque, states) if job.raises else None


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


def error(job: Job, first: int, blocks: Sequence[np.ndarray], offset: int) -> InvalidRowError:
    """The error for a row of consecutive host blocks, which begin with row number `first`."""
    number = first + offset
    for block in blocks:
        if offset < len(block):
            break
        offset -= len(block)
    return InvalidRowError(number, job.spec.fault(block[offset]))


class PendingChecks:
    """Searches whose results are read later, when that no longer makes the device wait.

    Each keeps its host rows, to describe an invalid one.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._error: InvalidRowError | None = None
        self.pending: collections.deque[tuple[Any, ...]] = collections.deque()

    def add(self, found: Any, states: jax.Array, first: int, blocks: Sequence[np.ndarray]) -> None:
        if found is not None:
            self.pending.append((found, states, first, blocks))

    def read(self, keep: int = 0) -> InvalidRowError | None:
        """Waits for all but the last `keep` searches. Returns the first error so far."""
        while len(self.pending) > keep:
            found, states, first, blocks = self.pending.popleft()
            if self._error is None and (offset := read(found, states)) >= 0:
                self._error = error(self._job, first, blocks, offset)
        return self._error

    def raise_any(self, keep: int = 0) -> None:
        if (problem := self.read(keep)) is not None:
            raise problem


def raise_everywhere(number: int, own: InvalidRowError | None) -> None:
    """All processes must raise together, or the rest would hang. Only one knows the reason."""
    if own is not None and own.row == number:
        raise own
    if number >= 0:
        raise InvalidRowError(number, "the process that holds it says why")
