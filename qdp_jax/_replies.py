"""Hears of invalid rows from inside the compiled call that encodes them.

As a second result, their number would come through threads that take longer to wake than a small
batch takes to encode.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from qdp_jax._job import Job
from qdp_jax._plan import Plan
from qdp_jax._upload import mailbox, native

# From rows and their device to the finished states, and the first invalid row or -1.
Encoder = Callable[[jax.Array, jax.Device], tuple[jax.Array, int]]
# On a CPU, a thread that watches for the reply would take a core from the encoder.
_PLATFORMS = ("gpu",)


def can_serve(job: Job, device: jax.Device) -> bool:
    """Whether the job, given rows on this device, is sure to run where its mailbox is."""
    return (
        isinstance(job.function, Plan)
        and job.function.out_sharding is None
        and device.platform in _PLATFORMS
        and mailbox.handlers_run(device)
    )


def can_encode(job: Job, rows: Any) -> bool:
    """Whether `encoder` takes these rows."""
    return (
        isinstance(rows, jax.Array)
        and isinstance(rows.device, jax.Device)
        and jax.typeof(rows).sharding.mesh.empty
        and rows.committed
        and rows.size > 0
        and can_serve(job, rows.device)
    )


def states_with_reply(job: Job, rows: jax.Array, box: jax.Array) -> jax.Array:
    """Call it under jit, with the array of a `Reply`'s mailbox."""
    states = job.states(rows)
    number = job.first_invalid(states) if job.raises else np.int32(-1)
    result = jax.ShapeDtypeStruct(states.shape, states.dtype)
    reply = jax.ffi.ffi_call("qdp_jax_reply", result, input_output_aliases={2: 0})
    return reply(box, number, states)


class Reply:
    """One call's reply. If it is not taken, its mailbox is never used again: it may yet come."""

    def __init__(self, device: jax.Device) -> None:
        self.box, self._device = mailbox.acquire(device), device

    def take(self, states: Any) -> int:
        """Waits until the call's `states` are finished. Returns the first invalid row, or -1."""
        number = ctypes.c_int32(-1)
        if not isinstance(states, jax.core.Tracer):
            arguments = self.box.address, native.POLL_MILLISECONDS, ctypes.byref(number)
            while native.check(native.library().qdp_await_reply(*arguments)) == native.PENDING:
                if states.is_ready():
                    states.block_until_ready()  # Raises what stopped the call.
        mailbox.release(self.box, self._device)
        return number.value


@functools.lru_cache(256)
def encoder(job: Job) -> Encoder:
    encode_and_reply = jax.jit(functools.partial(states_with_reply, job))

    def encode(rows: jax.Array, device: jax.Device) -> tuple[jax.Array, int]:
        reply = Reply(device)
        with job.scope():
            states = encode_and_reply(rows, reply.box.array)
        return states, reply.take(states)

    return encode
