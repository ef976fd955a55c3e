"""From the host rows of batches to their states, in two steps that may run on different threads."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from qdp_jax._core.devices import default_device
from qdp_jax._core.errors import InvalidRowError
from qdp_jax._eager import from_files, from_host
from qdp_jax._eager.invalid_rows import PendingChecks
from qdp_jax._eager.job import Job
from qdp_jax._loader import small_batches
from qdp_jax._loader.batches import Group
from qdp_jax._readers import Source
from qdp_jax._upload import slots


class Started(NamedTuple):
    """A group whose encoding is queued, with the states of its batches, checked as they come."""

    group: Group
    states: Iterator[jax.Array]


class BatchEncoder:
    """`start` only queues work, and `finish` waits to learn whether a row was invalid.

    A thread that waited before starting the next batch would leave the device idle during each
    upload, since the consumer's next step could not be queued yet.

    Attributes:
        own_rows: By the size of a batch, the rows of it that this process holds.
        starts_on_demand: Whether the consumer must `start` each batch itself, when it wants it.
            Devices that work together can deadlock with its own collectives unless one thread
            starts them all, and it may change what a user's function closes over.
    """

    def __init__(
        self, source: Source, job: Job, device: Any, sizes: Iterable[int], group_size: int
    ) -> None:
        self._source = source
        # Processes agree on whether a row is invalid, so that none is left waiting for the others.
        agrees = job.raises and isinstance(device, Sharding) and not device.is_fully_addressable
        self.starts_on_demand = (
            agrees or job.spec.out_sharding is not None or job.spec.follows_closure
        )
        self._targets, self.own_rows = {}, {}
        for size in sizes:
            sized, where = self._targets[size] = _target(size, job, device)
            self.own_rows[size] = from_host.own_rows(size, sized.destination(where))
        self._group_size = group_size
        # JAX keeps these settings for each thread.
        self._x64, self._default_device = jax.config.read("jax_enable_x64"), default_device()
        is_sharded = isinstance(device, Sharding)
        self._devices = device.addressable_devices if is_sharded else [device or default_device()]

    def prepare_thread(self) -> None:
        """Keeps this thread from breaking others' CUDA graphs. It must do nothing but `start`."""
        for device in self._devices:
            slots.ignore_others_captures(device)

    def start(self, group: Group) -> Started:
        _, size, blocks = group
        job, device = self._targets[size]
        job.spec.refresh()
        with jax.enable_x64(self._x64), jax.default_device(self._default_device):
            if self._group_size > 1 and size == max(self._targets):
                return Started(group, small_batches.start(group, self._group_size, job, device))
            checks = PendingChecks(job)
            try:
                states = from_host.encode_blocks(blocks, size, job, device, later=checks)
            except InvalidRowError as error:
                raise self._located(error, group) from None
        return Started(group, small_batches.checked([states], checks))

    def finish(self, started: Started) -> Iterator[jax.Array]:
        """Yields each batch, up to the first with an invalid row."""
        try:
            yield from started.states
        except InvalidRowError as error:
            raise self._located(error, started.group) from None

    def _located(self, error: InvalidRowError, group: Group) -> InvalidRowError:
        own = (
            [range(group.batches * group.size)] if group.batches > 1 else self.own_rows[group.size]
        )
        rows = itertools.chain.from_iterable(block.rows for block in group.blocks)
        row = dict(zip(itertools.chain(*own), rows, strict=True)).get(error.row)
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
