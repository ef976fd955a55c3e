"""Runs a simulation on the arrays of NumPy, Autograd, JAX or PyTorch, with their derivatives."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import autograd.extend
import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qml

from qdp_jax._core.devices import default_device
from qdp_jax._interop import derivatives
from qdp_jax.compat._pennylane.parameters import dtype_name


def framework_of(parameters: Sequence[Any], interface: str | None) -> str:
    """The parameters' framework, or for plain numbers the QNode's stated `interface`."""
    # One of each type, since asking takes a while.
    name = qml.math.get_interface(*{type(value): value for value in parameters}.values())
    if name in ("numpy", "scipy"):
        name = (interface or "numpy").removesuffix("-jit")
    if name not in ("numpy", "autograd", "jax", "torch"):
        raise qml.exceptions.DeviceError(
            f"The {name} interface is not supported with qdp_jax.qubit. Use JAX, PyTorch or NumPy."
        )
    return name


def state_dtype(parameters: Sequence[Any], framework: str) -> np.dtype:
    """complex64 if the framework's floats among the parameters are all narrow."""
    if framework == "jax" and not jax.enable_x64.value:
        return np.dtype(np.complex64)
    typed = {
        (type(x), x.dtype): x
        for x in parameters
        if hasattr(x, "dtype") and not getattr(x, "weak_type", False)
    }
    own = [x for x in typed.values() if qml.math.get_interface(x) == framework]
    names = {dtype_name(x) for x in own}
    is_narrow = names & {"float16", "bfloat16", "float32", "complex64"}
    is_wide = names & {"float64", "complex128"}
    return np.dtype(np.complex64 if is_narrow and not is_wide else np.complex128)


def run(
    function: derivatives.Function, arrays: Sequence[Any], framework: str, is_wide: bool
) -> Sequence[Any]:
    if framework == "jax":
        return derivatives.run(function, *map(_jax_argument, arrays))
    if framework == "torch":
        from qdp_jax._interop import torch_autograd

        return torch_autograd.apply(function, arrays, is_wide)
    wanted = tuple(k for k, x in enumerate(arrays) if isinstance(x, autograd.extend.Box))
    # Their owner may change constants before a higher derivative reads them again.
    arrays = [x if k in wanted else np.array(x) for k, x in enumerate(arrays)]
    return _on_host(_Call(function, is_wide, default_device(), wanted), *arrays)


def _jax_argument(array: Any) -> Any:
    # A copy, since JAX may read a NumPy array after the call has returned.
    return array if isinstance(array, jnp.ndarray) else np.array(array)


@dataclasses.dataclass
class _Call:
    """If some inputs are `wanted`, the forward pass keeps what their gradients start from."""

    function: derivatives.Function
    is_wide: bool
    device: Any
    wanted: tuple[int, ...] = ()
    saved: derivatives.Saved | None = None

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        # 64-bit mode cannot be switched on for part of a caller's trace, so this leaves the trace.
        with jax.core.eval_context(), jax.enable_x64(self.is_wide), jax.default_device(self.device):
            yield


@autograd.extend.primitive
def _on_host(call: _Call, *arrays: Any) -> tuple[Any, ...]:
    with call.scope():
        results, call.saved = derivatives.run_and_save(
            call.function, [np.array(x) for x in arrays], call.wanted, conjugates=False
        )
        return tuple(map(np.array, results))


def _pullback(positions: Sequence[int], _: Any, arguments: Sequence[Any], __: Any) -> Any:
    call, *arrays = arguments
    wanted = tuple(position - 1 for position in positions)

    def pull_back(gradients: Any) -> tuple[Any, ...]:
        given = [*arrays, *gradients]
        is_last = not any(isinstance(x, autograd.extend.Box) for x in given)
        if is_last and call.saved is not None and wanted == call.wanted:
            with call.scope():
                return tuple(map(np.array, call.saved(list(map(np.asarray, gradients)))))
        function = derivatives.Pullback(call.function, len(arrays), wanted, conjugates=False)
        return tuple(_on_host(_Call(function, call.is_wide, call.device), *given))

    return pull_back


autograd.extend.defvjp_argnums(_on_host, _pullback)
