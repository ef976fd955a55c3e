"""PyTorch's side: a differentiable `Encoder` module, and `Loader` as a data set.

Importing this module turns off JAX's preallocation of GPU memory, unless JAX has started or the
user has set a policy.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from qdp_jax import _loader
from qdp_jax._core import checks
from qdp_jax._core.errors import InvalidRowError
from qdp_jax._core.programs import compiled
from qdp_jax._eager import from_device
from qdp_jax._eager.api import flat_rows, in_batch
from qdp_jax._eager.job import Job, prepare
from qdp_jax._encodings.registry import EncodingLike, resolve
from qdp_jax._interop import tensors_in
from qdp_jax._interop.tensors_out import to_torch

try:
    import torch
except ImportError:
    raise ImportError("qdp_jax.torch needs PyTorch: pip install 'qdp-jax[torch]'.") from None

__all__ = ["Encoder", "Loader"]

tensors_in.share_gpu_memory()


class Encoder(torch.nn.Module):
    """An encoding as a layer: from a tensor to states on the same device, with gradients.

    Derivatives of any order flow through it, forwards and backwards, also under `torch.func`.

    Args:
        encoding: As for `qdp_jax.encode`, like `num_qubits`. A function is compiled as by jit, so
            if what it closes over changes, assign it to the module's `encoding` again.
        dtype: The states' type. By default complex128 for 64-bit floats, and otherwise complex64.
            JAX's 64-bit mode need not be on.
        invalid: "raise" names the first row that has no state, and so waits for the GPU. "nan" and
            "zero" fill such rows, give them no gradient, and do not wait.
    """

    def __init__(
        self,
        encoding: EncodingLike = "amplitude",
        num_qubits: int | None = None,
        *,
        dtype: Any = None,
        invalid: Literal["raise", "nan", "zero"] = "raise",
    ) -> None:
        super().__init__()
        # Resolved once, so that a mistake shows here and a function is not compiled at each batch.
        self._spec = resolve(encoding, num_qubits)
        self.encoding, self.num_qubits, self.dtype = encoding, num_qubits, dtype
        self.invalid = checks.one_of("invalid", invalid, ("raise", "nan", "zero"))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "encoding" and hasattr(self, name):
            self._spec = resolve(value, self.num_qubits)
        elif name == "num_qubits" and hasattr(self, name):
            self._spec = resolve(self.encoding, value)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_spec"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("_function", None)  # Version 0.1.0 saved it.
        super().__setstate__(state)
        self._spec = resolve(self.encoding, self.num_qubits)

    def extra_repr(self) -> str:
        names = "encoding", "num_qubits", "dtype", "invalid"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._encode)(x)
        return self._encode(x)

    def _encode(self, x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, torch.Tensor):
            raise TypeError(
                f"Encoder takes a torch.Tensor, got {type(x).__name__}. For other data call "
                "qdp_jax.encode."
            )
        if _is_recording():
            raise RuntimeError(
                "PyTorch cannot trace or export an Encoder, whose work is done by JAX. Keep it "
                "outside the traced model, or use torch.compile."
            )
        rows, batch = flat_rows(tensors_in.expanded(x), self._spec)
        row_dtype, dtype = _numpy_dtype(rows.dtype), _numpy_dtype(self.dtype)
        with tensors_in.x64_scope(row_dtype, dtype):
            options = {"num_qubits": self.num_qubits, "dtype": dtype, "invalid": self.invalid}
            job = prepare(self._spec, rows.shape[1], row_dtype, on_host=False, **options)
        try:
            (states,) = _Apply.apply(_States(job), rows)
        except InvalidRowError as error:
            raise in_batch(error, batch) from None
        return states if len(batch) == 1 else states.reshape(*batch, job.state_size)


def _is_recording() -> bool:
    """Whether a graph is being traced, which would keep this batch's states as a constant."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return torch.jit.is_tracing() or (proxies is not None and proxies.get_proxy_mode() is not None)


def _numpy_dtype(dtype: Any) -> Any:
    if isinstance(dtype, torch.dtype):
        return jnp.dtype(str(dtype).removeprefix("torch."))
    return dtype


@dataclasses.dataclass(frozen=True)
class _Operation:
    """A function of (rows, width) arrays, each row on its own. Derivatives are such functions."""

    job: Job

    def trace(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        raise NotImplementedError

    def run(self, *arrays: Any) -> Sequence[jax.Array]:
        return compiled(type(self).trace, arrays[0].shape, self)(*arrays)


@dataclasses.dataclass(frozen=True)
class _States(_Operation):
    def trace(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        return (self.job.spec.of_rows(*arrays),)

    def run(self, *arrays: Any) -> Sequence[jax.Array]:
        return (from_device.encode_rows(arrays[0], self.job),)


@dataclasses.dataclass(frozen=True)
class _Pullback(_Operation):
    """From the `count` inputs of `of` and its outputs' gradients to the inputs' gradients."""

    of: _Operation
    count: int

    def trace(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        _, pull = jax.vjp(self.of.trace, *arrays[: self.count])
        # PyTorch's complex gradients are the conjugates of JAX's.
        return tuple(map(jnp.conj, pull(tuple(map(jnp.conj, arrays[self.count :])))))


@dataclasses.dataclass(frozen=True)
class _Pushforward(_Operation):
    """From the inputs of `of` and their tangents to its outputs' tangents."""

    of: _Operation

    def trace(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        count = len(arrays) // 2
        return jax.jvp(self.of.trace, arrays[:count], arrays[count:])[1]


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(operation: _Operation, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        device = tensors[0].device
        # Held until PyTorch's stream waits for the results, after which it may reuse the inputs.
        arrays = [tensors_in.as_array(tensor) for tensor in tensors]
        with operation.job.scope(), contextlib.ExitStack() as stack:
            if not isinstance(arrays[0], jax.Array):
                stack.enter_context(jax.default_device(tensors_in.jax_device(torch.device("cpu"))))
            results = operation.run(*arrays)
        return tuple(to_torch(result).to(device) for result in results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.operation, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        inputs = ctx.saved_tensors
        pullback = _Pullback(ctx.operation.job, ctx.operation, len(inputs))
        return None, *_Apply.apply(pullback, *inputs, *gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[torch.Tensor, ...]:
        pushforward = _Pushforward(ctx.operation.job, ctx.operation)
        return _Apply.apply(pushforward, *ctx.saved_tensors, *tangents[1:])

    @staticmethod
    def vmap(info: Any, axes: Any, operation: _Operation, *tensors: torch.Tensor) -> Any:
        stacks = [
            tensor.expand(info.batch_size, -1, -1) if axis is None else tensor.movedim(axis, 0)
            for tensor, axis in zip(tensors, axes[1:], strict=True)
        ]
        results = _Apply.apply(operation, *(stack.flatten(0, 1) for stack in stacks))
        return tuple(result.unflatten(0, stacks[0].shape[:2]) for result in results), 0


class Loader(_loader.Loader, torch.utils.data.IterableDataset):
    """`qdp_jax.Loader` as a data set whose items are whole batches of tensors.

    It takes the same arguments. `dtype` and `device` may be PyTorch's, and a 64-bit `dtype` needs
    no flag. Numeric labels come as tensors on the states' device, and others as NumPy arrays.
    Iterate over it directly, or in `DataLoader(loader, batch_size=None)`.
    """

    def __init__(
        self,
        source: Any,
        encoding: EncodingLike = "amplitude",
        *,
        dtype: Any = None,
        device: Any = None,
        labels: Any = None,
        **keywords: Any,
    ) -> None:
        if isinstance(device, str | int | torch.device):
            wanted = torch.device(device)
            if (device := tensors_in.jax_device(wanted)) is None:
                raise ValueError(
                    f"JAX has no device {wanted}; it has {jax.local_devices()}. `qdp-jax doctor` "
                    "says what is missing."
                )
        if not isinstance(device, jax.Device | None):
            raise TypeError(f"A tensor lies on one device, so `device` must be one; got {device}.")
        if isinstance(labels, torch.Tensor):
            labels = tensors_in.expanded(labels)
            labels = (labels.float() if labels.dtype == torch.bfloat16 else labels).numpy(
                force=True
            )
        dtype = _numpy_dtype(dtype)
        with tensors_in.x64_scope(dtype):
            super().__init__(
                source, encoding, dtype=dtype, device=device, labels=labels, **keywords
            )

    def __iter__(self) -> Generator[Any]:
        tensors_in.refuse_torch_workers()
        with contextlib.closing(super().__iter__()) as batches:
            yield from map(_as_tensors, batches)

    def state_dict(self) -> dict[str, Any]:
        """`get_state`, by the name that PyTorch's checkpointing looks for."""
        return self.get_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """`set_state`, by the name that PyTorch's checkpointing looks for."""
        self.set_state(state)


def _as_tensors(batch: Any) -> Any:
    if not isinstance(batch, tuple):
        return to_torch(batch)
    states, labels = to_torch(batch[0]), batch[1]
    if labels.dtype.kind in "biufc":
        native = labels.astype(labels.dtype.newbyteorder("="))
        labels = torch.from_numpy(native).to(states.device, non_blocking=True)
    return states, labels
