"""What engines and loaders return."""

import contextlib
import dataclasses
import sys
from typing import Any

import jax

from qdp_jax import _tensors
from qdp_jax.compat.qumat._errors import QdpError


class NativeQuantumTensor:
    """A (rows, 2**n) batch of states that one DLPack consumer may take over, and then write to."""

    def __init__(self, states: jax.Array, dlpack_device: tuple[int, int]) -> None:
        # A list's pop is atomic, so two threads cannot both win.
        self._unclaimed = [states]
        self._dlpack_device = dlpack_device

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._dlpack_device

    def __dlpack__(
        self,
        stream: int | None = None,
        *,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        # An unversioned capsule, which every consumer takes, is never marked read-only.
        try:
            states = self._unclaimed.pop()
        except IndexError:
            raise QdpError(
                "This DLPack tensor was already consumed, and can be exported only once. Keep "
                "what the first from_dlpack returned."
            ) from None
        moves = copy or dl_device not in (None, self._dlpack_device)
        torch = sys.modules.get("torch")
        kind, number = self._dlpack_device
        on_gpu = kind in _tensors.GPU_PLATFORMS and torch and torch.cuda.is_initialized()
        if on_gpu and not moves and stream is not None:
            assert torch is not None
            if stream == _tensors.dlpack_stream(torch.cuda.current_stream(number)):
                # By way of a tensor, JAX learns when that stream is done with the memory.
                return torch.to_dlpack(_tensors.to_torch(states))
        with _tensors.admitting(states.dtype) if moves else contextlib.nullcontext():
            where: Any = dl_device
            return states.__dlpack__(
                stream=None if stream == -1 else stream, dl_device=where, copy=copy
            )


@dataclasses.dataclass
class QdpTensor:
    """Any DLPack producer, with the name of the backend that made it."""

    value: Any
    backend: str

    def __dlpack__(self, stream: int | None = None) -> Any:
        export = self._method("__dlpack__")
        return export() if stream is None else export(stream=stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._method("__dlpack_device__")()

    def to_torch(self) -> Any:
        import torch

        return torch.from_dlpack(self)

    def _method(self, name: str) -> Any:
        if not hasattr(self.value, name):
            raise QdpError(
                f"Backend {self.backend!r} gave a {type(self.value).__name__}, an object without "
                f"{name} support."
            )
        return getattr(self.value, name)


QuantumTensor = QdpTensor
