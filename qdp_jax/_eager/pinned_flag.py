"""Gets the first invalid row's number from a GPU without a copy.

The call's last kernel stores it in pinned memory. As a second result, the number would come
through threads that take longer to wake than a small batch takes to encode; a copy queued behind
the kernels takes up to a quarter of the call on a busy host.
"""

import collections
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._core import backends, jax_internals
from qdp_jax._core.programs import compiled
from qdp_jax._eager.invalid_rows import NO_ROW, first_invalid
from qdp_jax._eager.job import Job
from qdp_jax._interop import tensors_out
from qdp_jax._upload import native, slots

# Starts to encode rows on its device. The flag must be taken before the states are used.
FlaggingEncoder = Callable[[jax.Array], tuple[jax.Array, "PinnedFlag"]]
_BLANK = -2  # Neither a row's number nor `NO_ROW`.


class PinnedFlag:
    """A pinned word, and a device array over it. One that is not taken is never used again."""

    def __init__(self, device: jax.Device) -> None:
        library = native.library()
        slot = slots.acquire(device)
        address = ctypes.c_void_p()
        native.check(library.qdp_pin_word(slot.address, ctypes.byref(address)))
        dlpack_device = slot.array.__dlpack_device__()  # type: ignore[attr-defined]
        slots.release(slot, device)
        self._word = (ctypes.c_int32 * 1).from_address(address.value or 0)
        self._free = _free[device]
        capsule = tensors_out.placed_capsule(np.ctypeslib.as_array(self._word)[None], dlpack_device)
        with slots.eagerly_on(device):
            array = jax_internals.array_from_capsule(capsule, device, None)
            self.array = jax_internals.uncommitted(array)

    @staticmethod
    def blank(device: jax.Device) -> "PinnedFlag":
        try:
            # Deleting all of `jax.live_arrays()` is a common way to free memory.
            flag = _free[device].pop()
            while flag.array.is_deleted():
                flag = _free[device].pop()
        except IndexError:
            flag = PinnedFlag(device)
        flag._word[0] = _BLANK
        return flag

    def take(self, states: Any) -> int:
        """Waits until the call's `states` are finished. Returns what `first_invalid` would."""
        number = self._word[0]
        if number == _BLANK:
            number = NO_ROW if isinstance(states, jax.core.Tracer) else self._awaited(states)
        self._free.append(self)
        return number

    def _awaited(self, states: Any) -> int:
        watch = native.library().qdp_watch_word
        while (number := watch(self._word, _BLANK, native.POLL_MILLISECONDS)) == _BLANK:
            if states.is_ready():
                states.block_until_ready()  # Raises what stopped the call.
                if self._word[0] == _BLANK:
                    raise RuntimeError("A kernel's store to pinned memory did not reach the host.")
        return number


_free: dict[jax.Device, list[PinnedFlag]] = collections.defaultdict(list)


def can_serve(job: Job, device: jax.Device) -> bool:
    """Whether the job, given rows on this device, is sure to run there, and can set a flag."""
    return (
        not job.spec.is_opaque
        and job.spec.out_sharding is None
        and job.spec.implementation in (None, "pallas")
        and device.platform == "gpu"
        and slots.handlers_run(device)
        and _flags_arrive(device)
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


@functools.cache
def _flags_arrive(device: jax.Device) -> bool:
    """Tries one, since neither XLA nor DLPack promises it. If it fails, the user is told."""
    if (target := backends.device_target(device)) is None:
        return False

    @jax.jit
    def second_row_invalid(flag: jax.Array) -> jax.Array:
        from qdp_jax.pallas_kernels.invalid_flag import with_invalid_flag

        return with_invalid_flag(jnp.array([[1], [np.nan]], np.float32), flag, None, target)

    try:
        flag = PinnedFlag.blank(device)
        with slots.eagerly_on(device), jax.disable_jit(False):
            if (number := flag.take(second_row_invalid(flag.array))) != 1:
                raise RuntimeError(f"It said row {number} for row 1.")
    except Exception as error:  # A later JAX may break the kernel in any way.
        slots.warn_once(
            "qdp_jax cannot report invalid rows through pinned memory, so small batches take "
            f"longer: {str(error).splitlines()[0]}"
        )
        return False
    return True


def encode_and_flag(job: Job, device: jax.Device, rows: jax.Array, flag: jax.Array) -> jax.Array:
    """Call it under jit, with the array of a blank `PinnedFlag`."""
    from qdp_jax.pallas_kernels.invalid_flag import MAX_SEARCHED, with_invalid_flag

    states = job.spec.of_rows(rows)
    target = backends.device_target(device)
    assert target is not None
    if not job.raises:
        found = jnp.int32(NO_ROW)
    elif len(states) > MAX_SEARCHED:
        found = first_invalid(is_opaque=False, states=states)
    else:
        found = None  # The flag's own kernel searches.
    return with_invalid_flag(states, flag, found, target)


def encoder(job: Job, device: jax.Device, count: int) -> FlaggingEncoder:
    call = compiled(encode_and_flag, count, job, device)

    def encode(rows: jax.Array) -> tuple[jax.Array, PinnedFlag]:
        flag = PinnedFlag.blank(device)
        with job.scope():
            return call(rows, flag.array), flag

    return encode
