"""Several small batches at a time. The host's work on one takes far longer than the device's."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding, make_single_device_sharding

from qdp_jax._core import forking, memory
from qdp_jax._core.devices import default_device
from qdp_jax._core.errors import InvalidRowError
from qdp_jax._core.programs import compiled
from qdp_jax._eager import invalid_rows
from qdp_jax._eager.invalid_rows import PendingChecks
from qdp_jax._eager.job import Job
from qdp_jax._loader.batches import Group
from qdp_jax._upload import slots, transfer
from qdp_jax._upload.transfer import UploadHandle, UploadRequest

_GROUP_BYTES = 16 << 20  # Of rows and states.
_GROUP_BATCHES = 32
# A CPU's call holds the encoding once for each batch, so more would take longer to compile.
_CPU_CALL_BATCHES = 4


def group_size(job: Job, device: Any, batch_size: int, full_batches: int) -> int:
    """How many batches to encode together. An epoch's groups come out about equally full."""
    # A user's function may rely on getting exactly one batch.
    if job.spec.is_opaque or job.spec.out_sharding is not None or isinstance(device, Sharding):
        return 1
    batch_bytes = batch_size * (job.state_bytes + job.row_bytes)
    most = min(_GROUP_BYTES // batch_bytes, _GROUP_BATCHES, full_batches)
    if most == 0:
        return 1
    groups = math.ceil(full_batches / most)
    return math.ceil(full_batches / groups)


@memory.raises_memory_error
def start(group: Group, batches: int, job: Job, device: Any) -> Iterator[jax.Array]:
    """Queues the work for a group of at most `batches`. The result is like that of `checked`."""
    forking.refuse_child()
    with job.scope(), jax.profiler.TraceAnnotation("qdp_jax.encode"):
        if _shares_host_memory(device):
            return _start_on_host(group, batches, job, device)
        return _start_together(group, batches, job, device)


def checked(states: Sequence[jax.Array], checks: PendingChecks) -> Iterator[jax.Array]:
    """Waits for batches of one size, and yields them up to the first with an invalid row."""
    # Waiting bounds the batches on the device, however far ahead the consumer queues its steps.
    if not checks.pending:
        states[-1].block_until_ready()
    yield from _up_to(checks.read(), states)


def _up_to(error: InvalidRowError | None, states: Sequence[jax.Array]) -> Iterator[jax.Array]:
    if error is None:
        yield from states
        return
    batch_size = len(states[0])
    yield from states[: error.row // batch_size]
    raise error


def _shares_host_memory(device: jax.Device | None) -> bool:
    return (device or default_device()).platform == "cpu"


def _filled_up(group: Group, batches: int) -> list[np.ndarray]:
    """The group's rows, with the last repeated to fill `batches`, so that one shape serves."""
    blocks = [block.features for block in group.blocks]
    if spare := (batches - group.batches) * group.size:
        blocks.append(np.broadcast_to(blocks[-1][-1], (spare, blocks[-1].shape[1])))
    return blocks


def _start_together(group: Group, batches: int, job: Job, device: Any) -> Iterator[jax.Array]:
    """One upload, one call and one check."""
    blocks = _filled_up(group, batches)
    call = compiled(_encode_and_split, group.size, job, batches, device)
    states: list[jax.Array] = []
    checks = PendingChecks(job)

    def consume(handle: UploadHandle) -> jax.Array:
        results, found = call(handle)
        states.extend(results[: group.batches])
        checks.add(found, results[-1], 0, blocks)
        return results[-1]

    local = device or default_device()
    transfer.run_uploads([UploadRequest(blocks, job.row_dtype, job.narrowing, local, consume)])
    return checked(states, checks)


def _start_on_host(group: Group, batches: int, job: Job, device: Any) -> Iterator[jax.Array]:
    """A CPU needs no upload. It encodes each batch by itself, since a split would be a copy."""
    _keep_freed_pages()
    call_batches = min(batches, _CPU_CALL_BATCHES)
    calls = math.ceil(group.batches / call_batches)
    rows = transfer.copied(_filled_up(group, calls * call_batches), job.narrowing, job.row_dtype)
    shape = call_batches, group.size, job.width
    encode = compiled(_encode_each, shape, job, device)
    states = []
    with slots.eagerly_on(device or default_device()), jax.transfer_guard_host_to_device("allow"):
        for call_rows in rows.reshape(calls, *shape):
            states.extend(encode(call_rows))
    return _checked_on_host(states[: group.batches], group, job)


def _checked_on_host(states: list[jax.Array], group: Group, job: Job) -> Iterator[jax.Array]:
    # A built-in encoding fills all of an invalid row, so one amplitude tells. To search within the
    # call would keep XLA from making the states in one pass.
    (invalid,) = np.nonzero(~np.isfinite(_first_amplitudes(states)))
    error = None
    if job.raises and len(invalid):
        error = invalid_rows.error(job, 0, [b.features for b in group.blocks], int(invalid[0]))
    yield from _up_to(error, states)


@memory.raises_memory_error
def _first_amplitudes(states: list[jax.Array]) -> np.ndarray:
    return np.concatenate([np.asarray(batch)[:, 0] for batch in states])


@functools.cache
def _keep_freed_pages() -> None:
    """Frees a large block, after which glibc reuses freed memory instead of giving it back.

    It keeps up to twice the largest block ever freed, if that is under 32 MiB. Otherwise each
    group's states would go to fresh pages, whose faults take as long as the encoding.
    """
    np.empty(30 << 20, np.uint8)


def _encode_each(job: Job, device: jax.Device | None, batches: jax.Array) -> list[jax.Array]:
    return [_committed(job.spec.of_rows(rows), device) for rows in batches]


def _encode_and_split(
    job: Job, batches: int, device: jax.Device | None, handle: UploadHandle
) -> tuple[list[jax.Array], Any]:
    states, found = invalid_rows.encode_and_search(job, handle.open())
    return jnp.split(_committed(states, device), batches), found


def _committed(states: jax.Array, device: jax.Device | None) -> jax.Array:
    """Under jit, this commits the call's results to the device that the caller chose, if any."""
    if device is None:
        return states
    return jax.lax.with_sharding_constraint(states, make_single_device_sharding(device))
