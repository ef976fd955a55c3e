"""From the host rows of one batch to its states, in two steps that may run on different threads."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from qdp_jax._eager import from_files
from qdp_jax._eager.job import InvalidRowError, Job, default_device
from qdp_jax._encodings import placement
from qdp_jax._encodings.spec import EncoderSpec
from qdp_jax._readers import Block, Source
from qdp_jax._upload.slots import read_scalar

_first_invalid = jax.jit(Job.first_invalid, static_argnums=0)


class Started(NamedTuple):
    """A batch whose encoding is queued. Each check is a shard's first row and first invalid one."""

    size: int
    blocks: list[Block]
    states: jax.Array
    checks: list[tuple[int, jax.Array]]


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
        self._source, self._job = source, job
        # Processes agree on whether a row is invalid, so that none is left waiting for the others.
        agrees = job.raises and isinstance(device, Sharding) and not device.is_fully_addressable
        self.has_collectives = agrees or _is_placed(job) or placement.pieces(device, 2) > 1
        self._defers = job.raises and not self.has_collectives
        if self._defers:
            job = dataclasses.replace(job, invalid="nan")
        self._targets, self.own_rows = {}, {}
        for size in sizes:
            self._targets[size] = _target(size, job, device)
            self.own_rows[size] = from_files.own_rows(size, self._targets[size][1])
        # JAX keeps these settings for each thread.
        self._x64, self._default_device = jax.config.read("jax_enable_x64"), default_device()

    def start(self, size: int, blocks: list[Block]) -> Started:
        job, device = self._targets[size]
        with jax.enable_x64(self._x64), jax.default_device(self._default_device), job.scope():
            try:
                states = from_files.encode_own(blocks, self.own_rows[size], size, job, device)
            except InvalidRowError as error:
                raise self._located(error, size, blocks) from None
            if not self._defers:
                return Started(size, blocks, states, [])
            shards = {shard.index[0].start or 0: shard.data for shard in states.addressable_shards}
            with jax.set_mesh(None):
                checks = [(first, _first_invalid(job, shards[first])) for first in sorted(shards)]
        return Started(size, blocks, states, checks)

    def finish(self, started: Started) -> jax.Array:
        size, blocks, states, checks = started
        for first, check in checks:
            if (offset := read_scalar(check)) >= 0:
                rows = itertools.chain.from_iterable(block.features for block in blocks)
                row = next(itertools.islice(rows, first + offset, None))
                raise self._located(self._job.error(first + offset, row), size, blocks)
        # Waiting bounds the batches on the device, however far ahead the consumer queues its steps.
        return states if checks else states.block_until_ready()

    def _located(self, error: InvalidRowError, size: int, blocks: list[Block]) -> InvalidRowError:
        places = itertools.chain(*self.own_rows[size])
        rows = itertools.chain.from_iterable(block.rows for block in blocks)
        row = dict(zip(places, rows, strict=True)).get(error.row)
        if row is None:
            return InvalidRowError(f"{error.row} of the batch", error.reason)
        return from_files.located(error, self._source, int(row))


def _is_placed(job: Job) -> bool:
    return isinstance(job.function, EncoderSpec) and job.function.out_sharding is not None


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
        if isinstance(job.function, EncoderSpec) and _is_placed(job):
            job = dataclasses.replace(job, function=job.function._replace(out_sharding=device))
    job.require_memory(size, device)
    return job, device
