"""What engines and loaders return."""

import dataclasses
from typing import Any

import jax

from qdp_jax import _lending, _tensors
from qdp_jax.compat.qumat._errors import QdpError


class NativeQuantumTensor:
    """A (rows, 2**n) batch of states that one DLPack consumer may take over, and then write to."""

    def __init__(
        self, states: jax.Array, dlpack_device: tuple[int, int], is_finished: bool = False
    ) -> None:
        # A list's pop is atomic, so two threads cannot both win.
        self._unclaimed: list[Any] = [states]
        self._dlpack_device, self._is_finished = dlpack_device, is_finished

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
        try:
            return self._export(states, stream, dl_device, copy)
        except Exception:
            self._unclaimed.append(states)
            raise

    def _export(self, states: Any, stream: int | None, dl_device: Any, copy: bool | None) -> Any:
        moves = copy or dl_device not in (None, self._dlpack_device)
        kind, number = self._dlpack_device
        if kind in _tensors.GPU_PLATFORMS and not moves:
            current = _tensors.torch_stream(number)
            if current is not None and stream == _lending.dlpack_stream(current):
                if not self._is_finished:
                    states.__dlpack__(stream=stream)  # Makes the stream wait.
                return _lending.capsule(states, self._dlpack_device, current)
        with _tensors.admitting(states.dtype):
            return states.__dlpack__(
                stream=None if stream == -1 else stream, dl_device=dl_device, copy=copy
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
