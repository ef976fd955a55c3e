"""Encodes rows that are in host memory, one part while the next is on the bus."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding

from qdp_jax._core import forking, memory
from qdp_jax._core.narrowing import Narrowing, scaled
from qdp_jax._core.programs import compiled
from qdp_jax._core.row_counts import resized
from qdp_jax._eager import invalid_rows, pinned_flag
from qdp_jax._eager.invalid_rows import PendingChecks
from qdp_jax._eager.job import Job
from qdp_jax._encodings import placement
from qdp_jax._readers import Block, Cutter
from qdp_jax._upload import transfer
from qdp_jax._upload.arrays import assemble, shard_indices
from qdp_jax._upload.transfer import UploadHandle, UploadRequest

# A part's states are a temporary until they are copied into the result.
_PART_STATE_BYTES = 256 << 20
# How many parts may be under way before the first one's check is read.
_UNCHECKED_PARTS = 4


@memory.raises_memory_error
def encode_blocks(
    blocks: Iterable[Block], count: int, job: Job, device: Any, later: PendingChecks | None = None
) -> jax.Array:
    """The states of `count` rows, given the blocks that hold this process's `own_rows` of them.

    Returns once the blocks may be overwritten. Raises MemoryError before allocating, and
    `InvalidRowError`, numbered from 0 to `count`, if the job says so. Given `later`, it leaves
    there any check that it would have to wait for.
    """
    forking.refuse_child()
    device = job.destination(device)
    if (size := job.rounded(count, device)) > count:
        taken = list(Cutter(iter(blocks)).take(count))
        spare = np.broadcast_to(taken[-1].features[-1], (size - count, job.width))
        blocks = [*taken, Block(range(count, size), spare)]
    with job.scope():
        if placement.pieces(device, 2) > 1:
            return _encode_spread(Cutter(iter(blocks)), count, job, device)
        return resized(_encode_by_shard(Cutter(iter(blocks)), size, job, device, later), count)


def own_rows(count: int, device: Any) -> list[range]:
    """The rows that this process's devices hold, in order."""
    if not isinstance(device, Sharding) or device.is_fully_addressable:
        return [range(count)]
    indices = device.addressable_devices_indices_map((count, device.num_devices))
    spans = {range(count)[index[0]] for index in indices.values() if index}
    return sorted(spans, key=lambda rows: rows.start)


def _encode_by_shard(
    rows: Cutter, count: int, job: Job, device: Any, later: PendingChecks | None
) -> jax.Array:
    """Each device encodes its own rows."""
    shape = count, job.state_size
    shards = _shards(device, shape, job.with_sharding(None))
    part_rows, extra_rows = _part_rows(job, len(shards[0].rows))
    job.require_memory(count, device, input_rows=count // max(1, len(shards[0].rows)) * extra_rows)
    is_one_call = not isinstance(device, Sharding) and 0 < count <= part_rows and later is None
    if is_one_call and job.raises and pinned_flag.can_serve(job, shards[0].device):
        return _encode_at_once(_cut(rows, count, job), count, job, shards[0].device, device)
    is_alone = not isinstance(device, Sharding) or device.is_fully_addressable
    checks = later if later is not None and is_alone else PendingChecks(job)
    read_checks = checks.raise_any if is_alone else checks.read

    def requests() -> Iterator[UploadRequest]:
        for span, holders in _parts(shards, part_rows):
            blocks = _cut(rows, len(span), job)
            for shard in holders:
                read_checks(_UNCHECKED_PARTS * (len(shards) if checks is later else 1))
                step = functools.partial(shard.append, span, blocks, checks)
                yield UploadRequest(blocks, job.row_dtype, job.narrowing, shard.device, step)

    transfer.run_uploads(requests())
    error = None if checks is later else read_checks()
    job.spec.check_states(shards[0].result)
    states = assemble([shard.result for shard in shards], shape, device)
    if job.raises and not is_alone:
        search = compiled(invalid_rows.first_invalid, shape, job.spec.is_opaque)
        invalid_rows.raise_everywhere(int(search(states)), error)
    return states


def _encode_at_once(
    blocks: list[np.ndarray], count: int, job: Job, local: jax.Device, device: Any
) -> jax.Array:
    """One part on one device, where reading the check's result would be much of the time."""
    flag, results = pinned_flag.PinnedFlag.blank(local), []
    encode = compiled(_encode_with_flag, count, job, local)

    def step(handle: UploadHandle) -> jax.Array:
        with jax.profiler.TraceAnnotation("qdp_jax.encode"):
            results.append(encode(handle, flag.array))
        return results[0]

    transfer.run_uploads([UploadRequest(blocks, job.row_dtype, job.narrowing, local, step)])
    states = assemble(results, results[0].shape, device)
    if (number := flag.take(states)) >= 0:
        raise invalid_rows.error(job, 0, blocks, number)
    return states


def _encode_spread(rows: Cutter, count: int, job: Job, sharding: NamedSharding) -> jax.Array:
    """Each state spans devices, so all rows are uploaded first, and encoded by one call."""
    job.require_memory(count, sharding, input_rows=count)
    shape, where = (count, job.width), job.row_placement(sharding)
    shards = _shards(where, shape, None)
    part_rows = max(1, transfer.PART_BYTES // (shards[0].width * job.row_dtype.itemsize))
    # The pieces of a row need one scale, which no piece can find by itself.
    scales = job.narrowing is Narrowing.SCALE_ROWS and shards[0].width < job.width
    narrowing = Narrowing.CAST if scales else job.narrowing
    parts = {}

    def requests() -> Iterator[UploadRequest]:
        for span, holders in _parts(shards, part_rows):
            parts[span] = _cut(rows, len(span), job)
            blocks = [scaled(block) if scales else block for block in parts[span]]
            for shard in holders:
                pieces = [block[:, shard.columns] for block in blocks]
                step = functools.partial(shard.append, span, pieces, None)
                yield UploadRequest(pieces, job.row_dtype, narrowing, shard.device, step)

    transfer.run_uploads(requests())
    states, found = invalid_rows.run(job, assemble([s.result for s in shards], shape, where))
    if found is not None and (number := invalid_rows.read(found, states)) >= 0:
        held = (span for span in parts if number in span)
        errors = (invalid_rows.error(job, s.start, parts[s], number - s.start) for s in held)
        invalid_rows.raise_everywhere(number, next(errors, None))
    return jax.device_put(states, sharding) if job.spec.is_opaque else states


def _cut(rows: Cutter, count: int, job: Job) -> list[np.ndarray]:
    blocks = [block.features for block in rows.take(count) if len(block.features)]
    # The handler would read past the end of a narrower block.
    assert all(block.shape[1:] == (job.width,) for block in blocks)
    return blocks or [np.empty((0, job.width), job.row_dtype)]


def _part_rows(job: Job, shard_rows: int) -> tuple[int, int]:
    """The rows in a part, and the device memory that it takes, in rows of input."""
    row_bytes = job.width * job.row_dtype.itemsize
    state_bytes = job.state_size * job.dtype.itemsize
    rows = max(1, min(transfer.PART_BYTES // row_bytes, _PART_STATE_BYTES // state_bytes))
    footprint = rows + rows * state_bytes // row_bytes
    if shard_rows * row_bytes <= transfer.PART_BYTES or (rows == 1 and shard_rows <= footprint):
        return max(1, shard_rows), shard_rows
    return rows, footprint


@dataclasses.dataclass
class _Shard:
    """One device's share of the result: states, or without a job, the rows themselves."""

    device: jax.Device
    rows: range
    columns: slice
    width: int
    job: Job | None
    result: Any = None
    filled: Any = None

    def append(
        self, span: range, blocks: Any, checks: PendingChecks | None, handle: UploadHandle
    ) -> jax.Array:
        job, constants = self.job, ()
        shapes = len(span), len(self.rows), self.width
        with jax.profiler.TraceAnnotation("qdp_jax.encode"):
            if job is not None and job.spec.is_opaque:
                # The user's function might move its argument, and a slot must stay put.
                handle = UploadHandle(handle.opened())
                job, constants = job.traced(handle.operand)  # type: ignore[assignment]
            if span == self.rows:
                self.result, found = compiled(_encode, shapes, job)(handle, *constants)
            else:
                if self.result is None:
                    dtype = handle.dtype if job is None else job.dtype
                    self.result, self.filled = compiled(_blank, (), shapes[1:], dtype)()
                encode = compiled(_encode_into, shapes, job, donate=0)
                self.result, self.filled, found = encode(
                    self.result, self.filled, handle, *constants
                )
        if checks is not None:
            checks.add(found, self.result, span.start, blocks)
        return self.result


def _shards(device: Any, shape: tuple[int, int], job: Job | None) -> list[_Shard]:
    return [
        _Shard(local, range(shape[0])[rows], columns, len(range(shape[1])[columns]), job)
        for local, (rows, columns) in shard_indices(device, shape).items()
    ]


def _parts(shards: list[_Shard], size: int) -> Iterator[tuple[range, list[_Shard]]]:
    """The rows that this process holds, in order, each part with the shards that it goes to."""
    for span in sorted({shard.rows for shard in shards}, key=lambda span: span.start):
        holders = [shard for shard in shards if shard.rows == span]
        for offset in range(0, max(1, len(span)), size):
            yield span[offset : offset + size], holders


def _encode(job: Job | None, handle: UploadHandle, *constants: Any) -> tuple[jax.Array, Any]:
    rows = handle.open()
    return (rows, None) if job is None else invalid_rows.encode_and_search(job, rows, *constants)


def _encode_with_flag(job: Job, device: jax.Device, handle: UploadHandle, flag: Any) -> jax.Array:
    return pinned_flag.encode_and_flag(job, device, handle.open(), flag)


def _blank(shape: tuple[int, int], dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    return jnp.empty(shape, dtype), jnp.zeros((), np.uint32)


# The count of rows stays on the device, since a scalar from the host would queue behind the bus.
def _encode_into(
    job: Job | None, result: jax.Array, filled: jax.Array, handle: UploadHandle, *constants: Any
) -> tuple[jax.Array, jax.Array, Any]:
    part, found = _encode(job, handle, *constants)
    result = jax.lax.dynamic_update_slice_in_dim(result, part, filled, 0)
    return result, filled + np.uint32(len(part)), found
