"""Repeats `encode` on a PyTorch tensor on a GPU, without the checks that the last one passed.

Checking the arguments and importing the tensor take several times as long as encoding a small
batch. PyTorch hands out the same addresses again and again, so both can be remembered.
"""

import functools
import sys
import types
from typing import Any

import jax

from qdp_jax import _replies, _tensors
from qdp_jax._jax_internals import array_from_capsule
from qdp_jax._job import Job

_MAX_REMEMBERED = 256
_remembered: dict[Any, tuple[Job, _replies.Encoder, jax.Device]] = {}


def takes(data: Any) -> bool:
    """Whether this is a matrix on a GPU, whose memory holds its values row by row."""
    return (
        _tensors.is_torch(data)
        and data.is_cuda
        and data.layout is sys.modules["torch"].strided
        and not (data.is_nested or data.is_conj() or data.is_neg() or data.is_quantized)
        and data.ndim == 2
        and data.is_contiguous()
    )


class Call:
    """One call of `encode`, on a tensor that `takes` accepts."""

    def __init__(self, tensor: Any, encoding: Any, *keywords: Any) -> None:
        self._tensor = tensor
        self._form = tensor.shape, tensor.dtype, tensor.get_device()
        # A function may close over values that change. The types tell 1 from 1.0 and True.
        key = self._form, encoding, keywords, type(keywords[0]), jax.enable_x64.value
        self._key = key if isinstance(encoding, str) else None

    def repeat(self) -> jax.Array | None:
        """The states, or None if the call must go the long way, as it must to raise an error."""
        try:
            job, encode, device = _remembered[self._key]
        except KeyError:
            return None
        except TypeError:  # A keyword cannot be hashed.
            self._key = None
            return None
        address, (shape, _, number) = self._tensor.data_ptr(), self._form
        # A subclass that wraps other tensors has no address.
        is_readable = address and not address % _tensors.ALIGNMENT
        if not is_readable or (stream := _tensors.torch_stream(number)) is None:
            return None
        # A remembered array cannot be made to wait for the tensor, so this thread does.
        stream.synchronize()
        rows = _view(address, *self._form)
        if rows.is_deleted():
            _view.cache_clear()
            return None
        job.require_memory(shape[0], device)
        states, first_invalid = encode(rows, device)
        return None if first_invalid >= 0 or isinstance(states, jax.core.Tracer) else states

    def remember(self, job: Job, rows: Any, device: Any) -> None:
        """Notes that the call came to encoding `rows`, the imported tensor, on `device`."""
        if (
            self._key is not None
            and _replies.can_encode(job, rows)
            and device in (None, rows.device)
            and rows.dtype == job.row_dtype
            and rows.unsafe_buffer_pointer() == self._tensor.data_ptr()
        ):
            if len(_remembered) >= _MAX_REMEMBERED:
                _remembered.clear()
            _remembered[self._key] = job, _replies.encoder(job), rows.device


@functools.lru_cache(_MAX_REMEMBERED)
def _view(address: int, shape: Any, dtype: Any, number: int) -> jax.Array:
    """An array over memory that it does not own. Only a call that holds the owner may read it."""
    torch = sys.modules["torch"]
    size = shape.numel() * dtype.itemsize
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
    memory = types.SimpleNamespace(__cuda_array_interface__=interface)
    tensor = torch.as_tensor(memory, device=f"cuda:{number}").view(dtype).view(shape)
    return array_from_capsule(torch.to_dlpack(tensor), _tensors.jax_device(tensor.device), None)
