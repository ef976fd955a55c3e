"""PyTorch's side: JAX functions with autograd, an `Encoder` module, and `Loader` as a data set.

Importing this module turns off JAX's preallocation of GPU memory, unless JAX has started or the
user has set a policy.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax import _loader
from qdp_jax._core import checks, tracing
from qdp_jax._core.errors import InvalidRowError
from qdp_jax._eager import from_device
from qdp_jax._eager.api import flat_rows, in_batch
from qdp_jax._eager.job import Job, prepare
from qdp_jax._encodings.registry import EncodingLike, resolve
from qdp_jax._encodings.spec import Spec
from qdp_jax._interop import tensors_in
from qdp_jax._interop.tensors_out import to_torch

try:
    import torch
except ImportError:
    raise ImportError("qdp_jax.torch needs PyTorch: pip install 'qdp-jax[torch]'.") from None

from qdp_jax._interop import torch_autograd
from qdp_jax._interop.torch_autograd import numpy_dtype

__all__ = ["Encoder", "Loader", "as_torch"]


def as_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a JAX function of arrays into a function of tensors, with autograd.

    Derivatives of any order flow through it, forwards and backwards, also under `torch.func`. Each
    call traces it, and so sees what it closes over as that is then, but compiles it only if it
    computes something new. `jax.jit(function)` saves the tracing, and as in JAX sees no changes.

    Args:
        function: From arrays to arrays, alone or in tuples, lists and dicts. Tensors and NumPy
            arrays among its arguments are traced. Other arguments are constants, must be hashable.
            A 64-bit float tensor, or any 64-bit integers, turn on 64-bit mode
            for it. Its results are 64-bit floats only in the first case.

    Returns:
        The function on tensors. Its results are on the GPU if an argument is.

    Example:
        >>> import qdp_jax, torch
        >>> from qdp_jax.torch import as_torch
        >>> model = as_torch(lambda a: qdp_jax.expectation(qdp_jax.Circuit(1).ry(a, 0), "Z0"))
        >>> angle = torch.tensor(1.0, requires_grad=True)
        >>> model(angle).backward()
        >>> angle.grad
        tensor(-0.8415)
    """
    if not callable(function):
        raise TypeError(f"`function` must be callable, got {function!r}.")
    return _OnTensors(function)


class _OnTensors:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._is_jitted = function, isinstance(function, jax.stages.Wrapped)
        self._flattened = functools.lru_cache(64)(functools.partial(_Flattened, function))

    def __reduce__(self) -> tuple[Any, ...]:
        return as_torch, (self._function,)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._call)(arguments, keywords)
        return self._call(arguments, keywords)

    def _call(self, *arguments: Any) -> Any:
        torch_autograd.refuse_tracing()
        leaves, structure = jax.tree.flatten(arguments)
        is_array = [isinstance(x, torch.Tensor | np.ndarray | jax.Array) for x in leaves]
        arrays = [x for x, flag in zip(leaves, is_array, strict=True) if flag]
        # With its type, since 1, 1.0 and True are equal.
        fixed: Any = tuple(
            None if flag else (type(x), x) for x, flag in zip(leaves, is_array, strict=True)
        )
        if unhashable := [x[0].__name__ for x in fixed if x and not isinstance(x[1], Hashable)]:
            raise TypeError(
                f"An argument must be an array or hashable, got a {unhashable[0]}. Bind it with "
                "functools.partial before `as_torch`."
            )
        is_wide = jax.enable_x64.value or any(map(_is_wide_float, arrays))
        for_integers = not is_wide and any(map(_has_wide_integers, leaves))
        array_types = tuple((x.shape, x.dtype) for x in arrays)
        flat = self._flattened(structure, fixed, for_integers, array_types)
        function: Any = flat
        # As in JAX, a jitted function is known by its identity, and is not traced again.
        if not self._is_jitted:
            flat = dataclasses.replace(flat)
            with jax.enable_x64(is_wide or for_integers):
                function = tracing.trace(flat, *map(torch_autograd.array_kind, arrays))
        results = torch_autograd.apply(function, arrays, is_wide or for_integers)
        return jax.tree.unflatten(flat.result_structure, results)


def _is_wide_float(array: Any) -> bool:
    return isinstance(array, torch.Tensor) and array.dtype in (torch.float64, torch.complex128)


def _has_wide_integers(argument: Any) -> bool:
    if isinstance(argument, int):
        return not -(2**31) <= argument < 2**31
    if isinstance(argument, torch.Tensor):
        return argument.dtype in (torch.int64, torch.uint64)
    is_array = isinstance(argument, np.ndarray | np.generic | jax.Array)
    return is_array and argument.dtype in (np.int64, np.uint64)


def _with_narrow_floats(array: jax.Array) -> jax.Array:
    if jnp.issubdtype(array.dtype, jnp.inexact) and checks.is_wide(array.dtype):
        return checks.at_precision(array, np.dtype(np.float32))
    return array


@dataclasses.dataclass(eq=False)
class _Flattened:
    """A function from just the arrays among its arguments to the leaves of its result."""

    function: Callable[..., Any]
    structure: Any
    fixed: tuple[tuple[type, Any] | None, ...]
    # Whether 64-bit mode is on for the sake of integers alone.
    keeps_floats_narrow: bool
    # Only tells instances apart, since the result's structure may depend on the arrays' types.
    array_types: Hashable
    result_structure: Any = None

    def __call__(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        remaining = map(self._converted, arrays)
        leaves = [next(remaining) if x is None else x[1] for x in self.fixed]
        arguments, keywords = jax.tree.unflatten(self.structure, leaves)
        results, self.result_structure = jax.tree.flatten(self.function(*arguments, **keywords))
        return [self._converted(result) for result in results]

    def _converted(self, value: Any) -> jax.Array:
        array = jnp.asarray(value)
        return _with_narrow_floats(array) if self.keeps_floats_narrow else array


class Encoder(torch.nn.Module):
    """An encoding as a layer: from a tensor to states on the same device, with gradients.

    Derivatives of any order flow through it, forwards and backwards, also under `torch.func`.

    Args:
        encoding: As for `qdp_jax.encode`, like `num_qubits`. Each call traces a function of your
            own, as `as_torch` does.
        dtype: The states' type. By default complex128 for 64-bit floats, and otherwise complex64.
            JAX's 64-bit mode need not be on.
        invalid: "raise" names the first row that has no state, and so waits for the GPU. "nan" and
            "zero" fill such rows, give them no gradient, and do not wait.

    Raises:
        InvalidRowError: When it is called on a row that has no state, if `invalid` is "raise".

    Example:
        >>> import torch
        >>> from qdp_jax.torch import Encoder
        >>> model = torch.nn.Sequential(torch.nn.Linear(20, 4), Encoder("angle"))
        >>> states = model(torch.randn(8, 20))
        >>> states.shape, states.dtype, states.requires_grad
        (torch.Size([8, 16]), torch.complex64, True)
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
        # Resolved once, so that a mistake shows here.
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
        """The arguments, as PyTorch prints them."""
        names = "encoding", "num_qubits", "dtype", "invalid"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """From rows of (..., F) to states of (..., 2**n)."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._encode)(x)
        return self._encode(x)

    def _encode(self, x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, torch.Tensor):
            raise TypeError(
                f"Encoder takes a torch.Tensor, got {type(x).__name__}. For other data call "
                "qdp_jax.encode."
            )
        torch_autograd.refuse_tracing()
        self._spec.refresh()
        rows, batch = flat_rows(tensors_in.expanded(x), self._spec)
        row_dtype, dtype = numpy_dtype(rows.dtype), numpy_dtype(self.dtype)
        with tensors_in.x64_scope(row_dtype, dtype):
            options = {"num_qubits": self.num_qubits, "dtype": dtype, "invalid": self.invalid}
            job = prepare(self._spec, rows.shape[1], row_dtype, on_host=False, **options)
        is_wide = checks.is_wide(row_dtype) or checks.is_wide(job.dtype)
        try:
            (states,) = torch_autograd.apply(_States(job), [rows], is_wide)
        except InvalidRowError as error:
            raise in_batch(error, batch) from None
        return states if len(batch) == 1 else states.reshape(*batch, job.state_size)


@dataclasses.dataclass(frozen=True)
class _States(torch_autograd.RowFunction):
    job: Job

    def __call__(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        (rows,) = arrays
        return [self.job.spec.of_rows(rows)]

    def run(self, rows: Any) -> Sequence[jax.Array]:
        with self.job.scope():
            return [from_device.encode_rows(rows, self.job)]

    @property
    def may_change(self) -> bool:
        return self.job.spec.follows_closure

    def frozen(self, rows: jax.ShapeDtypeStruct) -> tuple["_TracedStates", Sequence[Any]]:
        spec, constants = self.job.spec.traced(rows, differentiable=True)
        return _TracedStates(spec), constants


@dataclasses.dataclass(frozen=True)
class _TracedStates:
    spec: Spec

    def __call__(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        *constants, rows = arrays
        return [self.spec.of_rows(rows, *constants)]


class Loader(_loader.Loader, torch.utils.data.IterableDataset):
    """`qdp_jax.Loader` as a data set whose items are whole batches of tensors.

    Iterate over it directly, or in `DataLoader(loader, batch_size=None)`.

    Args:
        source: Files, a table or an array, as for `qdp_jax.Loader`.
        encoding: A name, an encoder or preset, or any function from rows to states.
        dtype: The states' type, which may be PyTorch's. A 64-bit one needs no JAX flag.
        device: One device, PyTorch's or JAX's.
        labels: A column's name or position, or an array or tensor with an entry for each row.
            Numeric labels come as tensors on the states' device, and others as NumPy arrays.
        **keywords: The other arguments of `qdp_jax.Loader`, of which `batch_size` is required.

    Raises:
        ValueError: For bad arguments or data, or a device that JAX does not have.
        RuntimeError: When it is read by a `DataLoader` that has workers.

    Example:
        >>> import numpy as np
        >>> from qdp_jax.torch import Loader
        >>> for states, labels in Loader(np.ones((3, 4)), batch_size=2, labels=[7, 8, 9]):
        ...     print(states.shape, labels.tolist())
        torch.Size([2, 4]) [7, 8]
        torch.Size([1, 4]) [9]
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
        dtype = numpy_dtype(dtype)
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
