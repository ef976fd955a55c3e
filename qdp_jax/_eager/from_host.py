"""Encodes rows that are in host memory, one part while the next is on the bus.

A *block* is consecutive rows as the host holds them. A *shard* is one device's share of the result.
A *part* is the rows of a shard that are uploaded and encoded by one call.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding

from qdp_jax._core import forking, memory
from qdp_jax._core.devices import default_device
from qdp_jax._core.narrowing import Narrowing, narrow, scaled
from qdp_jax._core.programs import compiled
from qdp_jax._core.row_counts import resized
from qdp_jax._eager import invalid_rows, pinned_flag
from qdp_jax._eager.invalid_rows import NO_ROW, PendingChecks
from qdp_jax._eager.job import Job
from qdp_jax._encodings import placement
from qdp_jax._encodings.function import CHECKED_ROWS
from qdp_jax._encodings.row_mixing import refuse_mixing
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
    padded_count = job.rounded(count, device)
    if padded_count > count:
        taken = list(Cutter(iter(blocks)).take(count))
        last_row = taken[-1].features[-1]
        spare = np.broadcast_to(last_row, (padded_count - count, job.width))
        blocks = [*taken, Block(range(count, padded_count), spare)]
    cutter = Cutter(iter(blocks))
    with job.scope():
        if placement.pieces(device, 2) > 1:
            return _encode_spread(cutter, count, job, device)
        return resized(_encode_by_shard(cutter, padded_count, job, device, later), count)


def own_rows(count: int, device: Any) -> list[range]:
    """The rows that this process's devices hold, in order."""
    if not isinstance(device, Sharding) or device.is_fully_addressable:
        return [range(count)]
    indices = device.addressable_devices_indices_map((count, device.num_devices))
    spans = {range(count)[index[0]] for index in indices.values() if index}
    return sorted(spans, key=lambda rows: rows.start)


def _encode_by_shard(
    cutter: Cutter, count: int, job: Job, device: Any, later: PendingChecks | None
) -> jax.Array:
    """Each device encodes its own rows."""
    shape = count, job.state_size
    shards = _shards(device, shape, job.with_sharding(None))
    shard_rows = len(shards[0].rows)
    part = _part_size(job, shard_rows)
    row_shards = count // shard_rows if shard_rows else 0
    job.require_memory(count, device, input_rows=row_shards * part.footprint)
    if later is None and is_one_call(count, job, device):
        return encode_at_once(_cut(cutter, count, job), count, job, shards[0].device, device)

    is_one_process = not isinstance(device, Sharding) or device.is_fully_addressable
    if later is not None and is_one_process:
        checks, unchecked_parts = later, _UNCHECKED_PARTS * len(shards)
    else:
        checks, unchecked_parts = PendingChecks(job), _UNCHECKED_PARTS
    # A process that raised by itself would leave the others waiting.
    read_checks = checks.raise_any if is_one_process else checks.read
    # A loader's batches are the user's choice, and these parts are not.
    is_cut_unasked = job.spec.is_opaque and part.rows < count and later is None and is_one_process

    def requests() -> Iterator[UploadRequest]:
        for span, holders in _parts(shards, part.rows):
            blocks = _cut(cutter, len(span), job)
            if is_cut_unasked and span.start == 0:
                rows = narrow(blocks[0][:CHECKED_ROWS], job.narrowing, job.row_dtype)
                refuse_mixing(job.spec, np.resize(rows, (CHECKED_ROWS, job.width)))
            for shard in holders:
                read_checks(keep=unchecked_parts)
                consume = functools.partial(shard.append, span, blocks, checks)
                yield UploadRequest(blocks, job.row_dtype, job.narrowing, shard.device, consume)

    transfer.run_uploads(requests())
    own_error = None if checks is later else read_checks()
    job.spec.check_states(shards[0].result)
    states = assemble([shard.result for shard in shards], shape, device)
    if job.raises and not is_one_process:
        search = compiled(invalid_rows.first_invalid, shape, job.spec.is_opaque)
        invalid_rows.raise_everywhere(int(search(states)), own_error)
    return states


def is_one_call(count: int, job: Job, device: Any) -> bool:
    """Whether `encode_at_once` takes so many rows."""
    return (
        job.raises
        and not isinstance(device, Sharding)
        and 0 < count <= _part_size(job, count).rows
        and pinned_flag.can_serve(job, device or default_device())
    )


def encode_at_once(
    blocks: list[np.ndarray], count: int, job: Job, local: jax.Device, device: Any
) -> jax.Array:
    """One part on one device, where reading the check's result would be much of the time."""
    flag = pinned_flag.PinnedFlag.blank(local)
    results = []

    def consume(handle: UploadHandle) -> jax.Array:
        with jax.profiler.TraceAnnotation("qdp_jax.encode"):
            # Looked up only now, while the rows are being staged.
            encode = compiled(_encode_with_flag, count, job, local)
            results.append(encode(handle, flag.array))
        return results[0]

    transfer.run_uploads([UploadRequest(blocks, job.row_dtype, job.narrowing, local, consume)])
    states = assemble(results, results[0].shape, device)
    invalid_row = flag.take(states)
    if invalid_row != NO_ROW:
        raise invalid_rows.error(job, 0, blocks, invalid_row)
    return states


def _encode_spread(cutter: Cutter, count: int, job: Job, sharding: NamedSharding) -> jax.Array:
    """Each state spans devices, so all rows are uploaded first, and encoded by one call."""
    job.require_memory(count, sharding, input_rows=count)
    shape = count, job.width
    row_sharding = job.row_placement(sharding)
    shards = _shards(row_sharding, shape, None)
    part_rows = max(1, transfer.PART_BYTES // (shards[0].width * job.row_dtype.itemsize))
    # The pieces of a row need one scale, which no piece can find by itself.
    must_scale = job.narrowing is Narrowing.SCALE_ROWS and shards[0].width < job.width
    narrowing = Narrowing.CAST if must_scale else job.narrowing
    blocks_by_span: dict[range, list[np.ndarray]] = {}

    def requests() -> Iterator[UploadRequest]:
        for span, holders in _parts(shards, part_rows):
            blocks = blocks_by_span[span] = _cut(cutter, len(span), job)
            if must_scale:
                blocks = [scaled(block) for block in blocks]
            for shard in holders:
                pieces = [block[:, shard.columns] for block in blocks]
                consume = functools.partial(shard.append, span, pieces, None)
                yield UploadRequest(pieces, job.row_dtype, narrowing, shard.device, consume)

    transfer.run_uploads(requests())
    rows = assemble([shard.result for shard in shards], shape, row_sharding)
    states, found = invalid_rows.run(job, rows)
    invalid_row = NO_ROW if found is None else invalid_rows.read(found, states)
    if invalid_row != NO_ROW:
        own_error = None
        for span, blocks in blocks_by_span.items():
            if invalid_row in span:
                own_error = invalid_rows.error(job, span.start, blocks, invalid_row - span.start)
                break
        invalid_rows.raise_everywhere(invalid_row, own_error)
    return jax.device_put(states, sharding) if job.spec.is_opaque else states


def _cut(cutter: Cutter, count: int, job: Job) -> list[np.ndarray]:
    blocks = [block.features for block in cutter.take(count) if len(block.features)]
    # The handler would read past the end of a narrower block.
    assert all(block.shape[1:] == (job.width,) for block in blocks)
    return blocks or [np.empty((0, job.width), job.row_dtype)]


class _PartSize(NamedTuple):
    rows: int
    footprint: int  # The device memory that it takes beside the result, in rows of input.


def _part_size(job: Job, shard_rows: int) -> _PartSize:
    row_bytes = job.row_bytes
    state_bytes = job.state_size * job.dtype.itemsize
    rows = max(1, min(transfer.PART_BYTES // row_bytes, _PART_STATE_BYTES // state_bytes))
    footprint = rows + rows * state_bytes // row_bytes
    # A shard in one part needs no temporary for its states.
    is_small = shard_rows * row_bytes <= transfer.PART_BYTES
    parts_save_nothing = rows == 1 and shard_rows <= footprint
    if is_small or parts_save_nothing:
        return _PartSize(max(1, shard_rows), shard_rows)
    return _PartSize(rows, footprint)


@dataclasses.dataclass
class _Shard:
    """One device's share of the result: states, or without a job, the rows themselves."""

    device: jax.Device
    rows: range
    columns: slice
    width: int
    job: Job | None
    result: Any = None
    rows_done: Any = None  # A number on the device.

    def append(
        self, span: range, blocks: Any, checks: PendingChecks | None, handle: UploadHandle
    ) -> jax.Array:
        job, constants = self.job, ()
        shape = len(self.rows), self.width
        sizes = len(span), shape
        with jax.profiler.TraceAnnotation("qdp_jax.encode"):
            if job is not None and job.spec.is_opaque:
                # The user's function might move its argument, and a slot must stay put.
                handle = UploadHandle(handle.opened())
                job, constants = job.traced(handle.operand)  # type: ignore[assignment]
            if span == self.rows:
                self.result, found = compiled(_encode, sizes, job)(handle, *constants)
            else:
                if self.result is None:
                    dtype = handle.dtype if job is None else job.dtype
                    self.result, self.rows_done = compiled(_unfilled, (), shape, dtype)()
                encode = compiled(_encode_into, sizes, job, donate=0)
                self.result, self.rows_done, found = encode(
                    self.result, self.rows_done, handle, *constants
                )
        if checks is not None:
            checks.add(found, self.result, span.start, blocks)
        return self.result


def _shards(device: Any, shape: tuple[int, int], job: Job | None) -> list[_Shard]:
    all_rows, all_columns = map(range, shape)
    return [
        _Shard(local, all_rows[rows], columns, len(all_columns[columns]), job)
        for local, (rows, columns) in shard_indices(device, shape).items()
    ]


def _parts(shards: list[_Shard], part_rows: int) -> Iterator[tuple[range, list[_Shard]]]:
    """The rows that this process holds, in order, each part with the shards that it goes to."""
    for span in sorted({shard.rows for shard in shards}, key=lambda span: span.start):
        holders = [shard for shard in shards if shard.rows == span]
        if not span:
            yield span, holders  # An empty result must be made too.
        for offset in range(0, len(span), part_rows):
            yield span[offset : offset + part_rows], holders


def _encode(job: Job | None, handle: UploadHandle, *constants: Any) -> tuple[jax.Array, Any]:
    rows = handle.open()
    if job is None:
        return rows, None
    return invalid_rows.encode_and_search(job, rows, *constants)


def _encode_with_flag(job: Job, device: jax.Device, handle: UploadHandle, flag: Any) -> jax.Array:
    return pinned_flag.encode_and_flag(job, device, handle.open(), flag)


def _unfilled(shape: tuple[int, int], dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    return jnp.empty(shape, dtype), jnp.zeros((), np.uint32)


# The count of rows stays on the device, since a scalar from the host would queue behind the bus.
def _encode_into(
    job: Job | None, result: jax.Array, rows_done: jax.Array, handle: UploadHandle, *constants: Any
) -> tuple[jax.Array, jax.Array, Any]:
    part, found = _encode(job, handle, *constants)
    result = jax.lax.dynamic_update_slice_in_dim(result, part, rows_done, 0)
    return result, rows_done + np.uint32(len(part)), found
