"""What engines and loaders return."""

import dataclasses
from typing import Any

import jax

from qdp_jax._interop import tensors_in, tensors_out
from qdp_jax.compat.qumat._errors import QdpError


class NativeQuantumTensor:
    """A (rows, 2**n) batch of states that one DLPack consumer may take over.

    PyTorch and CuPy may then write to it. NumPy makes a read-only array of it, so copy that
    to write. Engines and loaders make these.

    Args:
        dlpack_device: DLPack's type and number of the device.
        states: The batch, which nothing else may use.
        ready_for: A PyTorch stream that will not have to wait for the states.

    Raises:
        RuntimeError: If it is taken a second time.

    Example:
        >>> import qdp_jax.compat.qumat as qumat_qdp
        >>> import numpy as np
        >>> tensor = qumat_qdp.QdpEngine(backend="cpu").encode([3.0, 4.0], 1)
        >>> print(np.from_dlpack(tensor).real.round(3))
        [[0.6 0.8]]
    """

    def __init__(
        self, dlpack_device: tuple[int, int], states: jax.Array, ready_for: Any = None
    ) -> None:
        self._dlpack_device, capsules = dlpack_device, {}
        if ready_for is not None:
            capsule = tensors_out.capsule(states, dlpack_device, ready_for)
            capsules[tensors_out.dlpack_stream(ready_for)] = capsule
        # A list's pop is atomic, so two threads cannot both win.
        self._unclaimed: list[Any] = [(states, capsules)]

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
        # The capsule is unversioned, which every consumer takes.
        try:
            states, capsules = self._unclaimed.pop()
        except IndexError:
            raise QdpError(
                "This DLPack tensor was already consumed, and can be exported only once. Keep "
                "what the first from_dlpack returned."
            ) from None
        try:
            if copy or dl_device not in (None, self._dlpack_device):
                return _exported(states, stream, dl_device, copy)
            return capsules[stream] if stream in capsules else self._lent(states, stream)
        except Exception:
            self._unclaimed.append((states, capsules))
            raise

    def _lent(self, states: Any, stream: int | None) -> Any:
        kind, number = self._dlpack_device
        exported = _exported(states, stream)  # Makes the stream wait.
        if kind in tensors_in.GPU_PLATFORMS and tensors_in.torch_uses_gpus():
            current = tensors_in.torch_stream(number)
            if stream == tensors_out.dlpack_stream(current):
                return tensors_out.capsule(states, self._dlpack_device, current)
        return exported


def _exported(states: Any, stream: int | None, dl_device: Any = None, copy: Any = None) -> Any:
    with tensors_in.x64_scope(states.dtype):
        return states.__dlpack__(
            stream=None if stream == -1 else stream, dl_device=dl_device, copy=copy
        )


@dataclasses.dataclass
class QdpTensor:
    """Any DLPack producer, with the name of the backend that made it.

    Args:
        value: The producer.
        backend: A name, which is only kept.

    Raises:
        RuntimeError: On export, if `value` is no DLPack producer.

    Example:
        >>> import qdp_jax.compat.qumat as qumat_qdp
        >>> import numpy as np
        >>> qumat_qdp.QdpTensor(np.ones(2), "cpu").__dlpack_device__()
        (1, 0)
    """

    value: Any
    backend: str

    def __dlpack__(self, stream: int | None = None) -> Any:
        export = self._method("__dlpack__")
        return export() if stream is None else export(stream=stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._method("__dlpack_device__")()

    def to_torch(self) -> Any:
        """The same memory as a `torch.Tensor`."""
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
