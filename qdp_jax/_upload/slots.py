"""Upload slots: tiny device arrays whose addresses tell a compiled call what to receive.

ffi/upload/exchange.h says why an address. Opening one sets the device up, so it also proves that
the handlers run there.
"""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from qdp_jax._upload import native


@dataclasses.dataclass(eq=False)
class Slot:
    array: jax.Array
    address: int
    blocks: Sequence[np.ndarray] = ()  # Held here for as long as the workers may read them.


# None is ever freed: a call that was interrupted may yet run, and must find no other call's rows.
_opened: list[Slot] = []
native.outlive_interpreter(_opened)
_free: dict[jax.Device, list[Slot]] = collections.defaultdict(list)
_problems: dict[jax.Device, str | None] = {}


@contextlib.contextmanager
def eagerly_on(device: jax.Device) -> Iterator[None]:
    """Runs jitted calls at once, once and on this device, whatever the caller has set."""
    # The checks for NaN and Inf would run a call again, and find its slot empty.
    with (
        jax.core.eval_context(),
        jax.set_mesh(None),
        jax.default_device(device),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


@jax.jit
def _open(array: jax.Array) -> jax.Array:
    return jax.ffi.ffi_call("qdp_jax_open", jax.ShapeDtypeStruct((1,), np.int32))(array)


def acquire(device: jax.Device) -> Slot:
    try:
        # Deleting all of `jax.live_arrays()` is a common way to free memory.
        while (slot := _free[device].pop()).array.is_deleted():
            pass
    except IndexError:
        return _new(device)
    return slot


def _new(device: jax.Device) -> Slot:
    with eagerly_on(device):
        array = jax.device_put(np.zeros(1, np.int32))
        _open(array).block_until_ready()
    slot = Slot(array, array.unsafe_buffer_pointer())
    _opened.append(slot)
    return slot


def release(slot: Slot, device: jax.Device) -> None:
    _free[device].append(slot)


def read_scalar(scalar: jax.Array) -> int:
    """`int(scalar)`. JAX's own copy from a GPU passes through threads that take long to wake."""
    (device, *others) = scalar.devices()
    known = _free[device][-1:]
    if others or not known or known[0].array.is_deleted():
        return int(scalar)
    value = np.empty((), scalar.dtype)
    address = scalar.block_until_ready().unsafe_buffer_pointer()
    read = native.library().qdp_read_back
    native.check(read(known[0].address, value.ctypes.data, address, value.nbytes))
    return int(value)


def ignore_others_captures(device: jax.Device) -> None:
    """Keeps all later calls of this thread from invalidating another thread's CUDA graph."""
    if device.platform == "gpu" and handler_problem(device) is None:
        slot = acquire(device)
        native.check(native.library().qdp_ignore_captures(ctypes.c_void_p(slot.address)))
        release(slot, device)


def handler_problem(device: jax.Device) -> str | None:
    """Why the handlers cannot run on this device, or None once one has run there."""
    if device not in _problems:
        _problems[device] = _probe(device)
    return _problems[device]


def _probe(device: jax.Device) -> str | None:
    if device.platform not in ("cpu", "gpu"):
        return f"it serves CPUs and GPUs, got a {device.platform}"
    try:
        native.library()
        release(acquire(device), device)
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def handlers_run(device: jax.Device) -> bool:
    """Whether they do. If not, the user is told."""
    problem = handler_problem(device)
    if problem is not None:
        warn_once(
            f"qdp_jax's upload handler cannot run: {problem}. Data goes through jax.device_put and "
            "jax.pure_callback instead, which is several times slower."
        )
    return problem is None


@functools.lru_cache(256)
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
