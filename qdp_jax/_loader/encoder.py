"""From the host rows of one batch to its states, in two steps that may run on different threads."""

import itertools
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from qdp_jax._core.arrays import default_device
from qdp_jax._core.errors import InvalidRowError
from qdp_jax._eager import from_files, from_host
from qdp_jax._eager.invalid_rows import PendingChecks
from qdp_jax._eager.job import Job
from qdp_jax._readers import Block, Source


class Started(NamedTuple):
    """A batch whose encoding is queued."""

    size: int
    blocks: list[Block]
    states: jax.Array
    checks: PendingChecks


class BatchEncoder:
    """`start` only queues work, and `finish` waits to learn whether a row was invalid.

    A thread that waited before starting the next batch would leave the device idle during each
    upload, since the consumer's next step could not be queued yet.

    Attributes:
        own_rows: By the size of a batch, the rows of it that this process holds.
        has_collectives: Whether `start` makes devices work together. That can deadlock with the
            caller's own collectives, unless one thread starts them all.
    """

    def __init__(self, source: Source, job: Job, device: Any, sizes: Iterable[int]) -> None:
        self._source = source
        # Processes agree on whether a row is invalid, so that none is left waiting for the others.
        agrees = job.raises and isinstance(device, Sharding) and not device.is_fully_addressable
        self.has_collectives = agrees or job.spec.out_sharding is not None
        self._targets, self.own_rows = {}, {}
        for size in sizes:
            sized, where = self._targets[size] = _target(size, job, device)
            self.own_rows[size] = from_host.own_rows(size, sized.destination(where))
        # JAX keeps these settings for each thread.
        self._x64, self._default_device = jax.config.read("jax_enable_x64"), default_device()

    def start(self, size: int, blocks: list[Block]) -> Started:
        job, device = self._targets[size]
        checks = PendingChecks(job)
        with jax.enable_x64(self._x64), jax.default_device(self._default_device):
            try:
                states = from_host.encode_blocks(blocks, size, job, device, later=checks)
            except InvalidRowError as error:
                raise self._located(error, size, blocks) from None
        return Started(size, blocks, states, checks)

    def finish(self, started: Started) -> jax.Array:
        size, blocks, states, checks = started
        # Waiting bounds the batches on the device, however far ahead the consumer queues its steps.
        if not checks.pending:
            states.block_until_ready()
        if (error := checks.read()) is not None:
            raise self._located(error, size, blocks)
        return states

    def _located(self, error: InvalidRowError, size: int, blocks: list[Block]) -> InvalidRowError:
        places = itertools.chain(*self.own_rows[size])
        rows = itertools.chain.from_iterable(block.rows for block in blocks)
        row = dict(zip(places, rows, strict=True)).get(error.row)
        if row is None:
            return InvalidRowError(f"{error.row} of the batch", error.reason)
        return from_files.located(error, self._source, int(row))


def _target(size: int, job: Job, device: Any) -> tuple[Job, Any]:
    """How and where a batch of this size is encoded. Rows that do not divide are not split."""
    if not from_files.divides(size, device):
        problem = f"The last batch, of {size} rows, does not divide evenly over the devices"
        if not isinstance(device, NamedSharding):
            raise ValueError(f"{problem}. Pass a NamedSharding, or drop_last=True.")
        warnings.warn(
            f"{problem}, so each gets all of its rows. Pass drop_last=True to leave it out.",
            stacklevel=4,
        )
        device = device.update(spec=PartitionSpec(None, *device.spec[1:]))
        job = job.with_sharding(device)
    job.require_memory(size, device)
    return job, device
