"""Runs a simulation on the arrays of NumPy, Autograd, JAX or PyTorch, with their derivatives."""

from collections.abc import Sequence
from typing import Any

import autograd.extend
import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qml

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
    return _on_host(function, is_wide, *arrays)


def _jax_argument(array: Any) -> Any:
    # A copy, since JAX may read a NumPy array after the call has returned.
    return array if isinstance(array, jnp.ndarray) else np.array(array)


@autograd.extend.primitive
def _on_host(function: derivatives.Function, is_wide: bool, *arrays: Any) -> tuple[Any, ...]:
    # 64-bit mode cannot be switched on for part of a caller's trace, so this leaves the trace.
    with jax.core.eval_context(), jax.enable_x64(is_wide):
        return tuple(map(np.array, derivatives.run(function, *map(np.asarray, arrays))))


def _pullback(positions: Sequence[int], _: Any, arguments: Sequence[Any], __: Any) -> Any:
    function, is_wide, *arrays = arguments
    wanted = tuple(position - 2 for position in positions)
    pullback = derivatives.Pullback(function, len(arrays), wanted, conjugates=False)
    return lambda gradients: tuple(_on_host(pullback, is_wide, *arrays, *gradients))


autograd.extend.defvjp_argnums(_on_host, _pullback)
