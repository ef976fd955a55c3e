"""Encodes rows that are in host memory, one part while the next is on the bus."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding

from qdp_jax._core.narrowing import Narrowing, scaled
from qdp_jax._eager import invalid_rows
from qdp_jax._eager.job import InvalidRowError, Job
from qdp_jax._encodings import placement
from qdp_jax._encodings.spec import EncoderSpec
from qdp_jax._upload import transfer
from qdp_jax._upload.arrays import assemble, shard_indices
from qdp_jax._upload.parts import Part, RowStream
from qdp_jax._upload.slots import read_scalar
from qdp_jax._upload.transfer import UploadHandle, UploadRequest

# A part's states are a temporary until they are copied into the result.
_PART_STATE_BYTES = 256 << 20
# Parts whose verdict may be outstanding. Each keeps its rows, to describe an invalid one.
_UNCHECKED_PARTS = 4


def encode_blocks(blocks: Iterable[np.ndarray], num_rows: int, job: Job, device: Any) -> jax.Array:
    """Encodes consecutive (rows, width) blocks, `num_rows` in all, as (num_rows, state_size).

    Returns once the blocks may be overwritten. Raises MemoryError before allocating, and
    `InvalidRowError`, numbered from the first block's first row, if the job says so.
    """
    device = _destination(job, device)
    rows = RowStream(blocks, num_rows, job.width)
    with job.scope():
        if placement.pieces(device, 2) > 1:
            return _encode_spread(rows, job, device)
        return _encode_by_shard(rows, job, device)


def _destination(job: Job, device: Any) -> Any:
    sharding = job.function.out_sharding if isinstance(job.function, EncoderSpec) else None
    return device if sharding is None else placement.concrete(sharding)


def _encode_by_shard(rows: RowStream, job: Job, device: Any) -> jax.Array:
    """Each device encodes its own rows."""
    shape = rows.count, job.state_size
    shards = _shards(device, shape, _on_one_device(job))
    part_rows, extra_rows = _part_rows(job, len(shards[0].rows))
    ways = rows.count // max(1, len(shards[0].rows))
    job.require_memory(rows.count, device, input_rows=ways * extra_rows)
    is_one_call = not isinstance(device, Sharding) and 0 < rows.count <= part_rows
    if is_one_call and job.raises and invalid_rows.can_serve(job, shards[0].device):
        return _encode_at_once(rows.cut(shards[0].rows), job, shards[0].device, device)
    # Where other processes hold rows too, all must raise together, or the rest would hang.
    alone = not isinstance(device, Sharding) or device.is_fully_addressable
    verdicts = _Verdicts(job, raise_at_once=alone)

    def requests() -> Iterator[UploadRequest]:
        for part, holders in _parts(rows, shards, part_rows):
            for shard in holders:
                verdicts.settle(_UNCHECKED_PARTS)
                step = functools.partial(shard.append, part=part, verdicts=verdicts)
                yield UploadRequest(part.blocks, job.row_dtype, job.narrowing, shard.device, step)

    transfer.run_uploads(requests())
    verdicts.settle(0)
    states = assemble([shard.result for shard in shards], shape, device)
    if job.raises and not alone:
        _raise_everywhere(int(_first_invalid(states, job)), verdicts.error)
    return states


def _encode_at_once(part: Part, job: Job, local: jax.Device, device: Any) -> jax.Array:
    """One part on one device, for which the way that its verdict takes is much of the time."""
    reply, results = invalid_rows.PinnedFlag.blank(local), []

    def step(handle: UploadHandle) -> jax.Array:
        with jax.profiler.TraceAnnotation("qdp_jax.encode"):
            results.append(_encode_with_reply(handle, reply.note, job, local))
        return results[0]

    transfer.run_uploads([UploadRequest(part.blocks, job.row_dtype, job.narrowing, local, step)])
    states = assemble(results, results[0].shape, device)
    if (number := reply.take(states)) >= 0:
        raise job.error(number, part.row(number))
    return states


def _encode_spread(rows: RowStream, job: Job, sharding: NamedSharding) -> jax.Array:
    """Each state spans devices, so all rows are uploaded first, and encoded by one call."""
    job.require_memory(rows.count, sharding, input_rows=rows.count)
    shape, where = (rows.count, job.width), job.row_placement(sharding)
    shards = _shards(where, shape, None)
    part_rows = max(1, transfer.PART_BYTES // (shards[0].width * job.row_dtype.itemsize))
    # The pieces of a row need one scale, which no piece can find by itself.
    scales = job.narrowing is Narrowing.SCALE_ROWS and shards[0].width < job.width
    narrowing = Narrowing.CAST if scales else job.narrowing
    parts = []

    def requests() -> Iterator[UploadRequest]:
        for part, holders in _parts(rows, shards, part_rows):
            parts.append(part)
            blocks = [scaled(block) if scales else block for block in part.blocks]
            for shard in holders:
                pieces = [block[:, shard.columns] for block in blocks]
                step = functools.partial(shard.append, part=part)
                yield UploadRequest(pieces, job.row_dtype, narrowing, shard.device, step)

    transfer.run_uploads(requests())
    states, first_invalid = job.run(assemble([shard.result for shard in shards], shape, where))
    if first_invalid is not None and (number := int(first_invalid)) >= 0:
        errors = [job.error(number, part.row(number)) for part in parts if number in part.rows]
        _raise_everywhere(number, errors[0] if errors else None)
    return jax.device_put(states, sharding) if job.op is None else states


def _on_one_device(job: Job) -> Job:
    if not isinstance(job.function, EncoderSpec) or job.function.out_sharding is None:
        return job
    return dataclasses.replace(job, function=job.function._replace(out_sharding=None))


def _part_rows(job: Job, shard_rows: int) -> tuple[int, int]:
    """The rows in a part, and the device memory that it takes, in rows of input."""
    row_bytes = job.width * job.row_dtype.itemsize
    state_bytes = job.state_size * job.dtype.itemsize
    rows = max(1, min(transfer.PART_BYTES // row_bytes, _PART_STATE_BYTES // state_bytes))
    footprint = rows + rows * state_bytes // row_bytes
    if shard_rows * row_bytes <= transfer.PART_BYTES or (rows == 1 and shard_rows <= footprint):
        return max(1, shard_rows), shard_rows
    return rows, footprint


class _Verdicts:
    """Reads each part's first invalid row a few parts later, when that no longer waits."""

    def __init__(self, job: Job, raise_at_once: bool) -> None:
        self._job, self._raise_at_once = job, raise_at_once
        self.pending: collections.deque[tuple[jax.Array, Part]] = collections.deque()
        self.error: InvalidRowError | None = None

    def settle(self, keep: int) -> None:
        while len(self.pending) > keep:
            first_invalid, part = self.pending.popleft()
            if self.error is None and (offset := read_scalar(first_invalid)) >= 0:
                self.error = self._job.error(part.rows[offset], part.row(part.rows[offset]))
        if self.error is not None and self._raise_at_once:
            raise self.error


def _raise_everywhere(number: int, error: InvalidRowError | None) -> None:
    if error is not None and error.row == number:
        raise error
    if number >= 0:
        raise InvalidRowError(number, "the process that holds it says why")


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
        self, handle: UploadHandle, part: Part, verdicts: _Verdicts | None = None
    ) -> jax.Array:
        with jax.profiler.TraceAnnotation("qdp_jax.encode"):
            if self.job is not None and self.job.op is None:
                # The user's function might move its argument, and a slot must stay put.
                handle = UploadHandle(handle.opened())
            if part.rows == self.rows:
                self.result, first_invalid = _encode(handle, self.job)
            else:
                if self.result is None:
                    dtype = handle.dtype if self.job is None else self.job.dtype
                    self.result, self.filled = _blank((len(self.rows), self.width), dtype)
                self.result, self.filled, first_invalid = _encode_into(
                    self.result, self.filled, handle, self.job
                )
        if verdicts is not None and first_invalid is not None:
            verdicts.pending.append((first_invalid, part))
        return self.result


def _shards(device: Any, shape: tuple[int, int], job: Job | None) -> list[_Shard]:
    return [
        _Shard(local, range(shape[0])[rows], columns, len(range(shape[1])[columns]), job)
        for local, (rows, columns) in shard_indices(device, shape).items()
    ]


def _parts(rows: RowStream, shards: list[_Shard], size: int) -> Iterator[tuple[Part, list[_Shard]]]:
    """The rows that this process holds, in order, each part with the shards that it goes to."""
    for span in sorted({shard.rows for shard in shards}, key=lambda span: span.start):
        holders = [shard for shard in shards if shard.rows == span]
        for offset in range(0, max(1, len(span)), size):
            yield rows.cut(span[offset : offset + size]), holders


@functools.partial(jax.jit, static_argnums=1)
def _first_invalid(states: jax.Array, job: Job) -> jax.Array:
    return job.first_invalid(states)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _encode(handle: UploadHandle, job: Job | None) -> tuple[jax.Array, jax.Array | None]:
    if job is None:
        return handle.open(), None
    states = job.states(handle.open())
    return states, job.first_invalid(states) if job.raises else None


@functools.partial(jax.jit, static_argnums=(2, 3))
def _encode_with_reply(
    handle: UploadHandle, note: jax.Array, job: Job, device: jax.Device
) -> jax.Array:
    return invalid_rows.states_with_reply(job, device, handle.open(), note)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _blank(shape: tuple[int, int], dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    return jnp.empty(shape, dtype), jnp.zeros((), np.uint32)


# The count of rows stays on the device, since a scalar from the host would queue behind the bus.
@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _encode_into(
    result: jax.Array, filled: jax.Array, handle: UploadHandle, job: Job | None
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    part, first_invalid = _encode(handle, job)
    result = jax.lax.dynamic_update_slice_in_dim(result, part, filled, 0)
    return result, filled + np.uint32(len(part)), first_invalid
