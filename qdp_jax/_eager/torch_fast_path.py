"""Repeats `encode` on a PyTorch tensor on a GPU, without the checks that the last one passed.

Checking the arguments and importing the tensor take several times as long as encoding a small
batch. PyTorch hands out the same addresses again and again, so both can be remembered.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from qdp_jax._core import memory
from qdp_jax._core.jax_internals import array_from_capsule
from qdp_jax._eager import pinned_flag
from qdp_jax._eager.invalid_rows import NO_ROW
from qdp_jax._eager.job import Job
from qdp_jax._interop import tensors_in

_MAX_REMEMBERED = 256


class _Form(NamedTuple):
    """All of a tensor but its address and its values."""

    shape: Any
    dtype: Any
    gpu: int


class _Shortcut(NamedTuple):
    encode: pinned_flag.FlaggingEncoder
    device: jax.Device
    form: _Form
    needed_bytes: int


_remembered: dict[Hashable, _Shortcut] = {}


def key_of(
    data: Any, x64: bool, encoding: Any, num_qubits: Any, dtype: Any, invalid: Any, device: Any
) -> Any:
    """What tells a call from others. None unless it is on a GPU matrix, stored row by row."""
    if (
        tensors_in.is_torch(data)
        and isinstance(encoding, str)  # A function may close over values that change.
        and data.is_cuda
        and data.layout is sys.modules["torch"].strided
        and not (data.is_nested or data.is_conj() or data.is_neg() or data.is_quantized)
        and len(shape := data.shape) == 2
        and data.is_contiguous()
    ):
        # The type tells 1 from 1.0 and True.
        options = encoding, num_qubits, type(num_qubits), dtype, invalid, device
        return shape, data.dtype, data.get_device(), x64, options
    return None


def repeat(key: Any, tensor: Any, wrap: Callable[[jax.Array, Any], Any] | None = None) -> Any:
    """The states, or None if the call must go the long way, as it must to raise an error.

    With `wrap`, the result is what that makes of the states and of PyTorch's current stream. It
    runs while the GPU does, so it must not read the states.
    """
    try:
        shortcut = _remembered[key]
    except (KeyError, TypeError):  # A keyword may not be hashable.
        return None
    address = tensor.data_ptr()
    # A subclass that wraps other tensors has no address.
    if address == 0 or address % tensors_in.ALIGNMENT != 0:
        return None
    if memory.free_if_short(shortcut.needed_bytes, shortcut.device) is not None:
        return None
    rows = _view(address, shortcut.form)
    stream = tensors_in.torch_stream(shortcut.form.gpu)
    if rows.is_deleted():
        _view.cache_clear()
        return None
    # A remembered array cannot be made to wait for the tensor, so this thread does.
    stream.synchronize()
    states, flag = shortcut.encode(rows)
    try:
        if isinstance(states, jax.core.Tracer):
            return None
        result = states if wrap is None else wrap(states, stream)
    finally:
        invalid_row = flag.take(states)
    return result if invalid_row == NO_ROW else None


def remember(key: Any, tensor: Any, job: Job, rows: Any, device: Any) -> None:
    """Records that the call came to encoding `rows`, the imported tensor, on `device`."""
    if (
        pinned_flag.can_encode(job, rows)
        and device in (None, rows.device)
        and rows.dtype == job.row_dtype
        and job.row_counts.size(len(rows)) == len(rows)
        and rows.unsafe_buffer_pointer() == tensor.data_ptr()
    ):
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        encode = pinned_flag.encoder(job, rows.device, len(rows))
        form = _Form(tensor.shape, tensor.dtype, tensor.get_device())
        with contextlib.suppress(TypeError):  # A keyword may not be hashable.
            _remembered[key] = _Shortcut(encode, rows.device, form, len(rows) * job.state_bytes)


@functools.lru_cache(_MAX_REMEMBERED)
def _view(address: int, form: _Form) -> jax.Array:
    """An array over memory that it does not own. Only a call that holds the owner may read it."""
    torch = sys.modules["torch"]
    shape, dtype, gpu = form
    nbytes = shape.numel() * dtype.itemsize
    interface = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 2}
    view = types.SimpleNamespace(__cuda_array_interface__=interface)
    tensor = torch.as_tensor(view, device=f"cuda:{gpu}").view(dtype).view(shape)
    return array_from_capsule(torch.to_dlpack(tensor), tensors_in.jax_device(tensor.device), None)
