"""All uses of JAX's private modules. Tests cover each.

Each is imported where it is used, so that a rename in JAX breaks only the feature that needs it.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir


def require_devices_when_lowering(primitive: Primitive) -> None:
    """`custom_partitioning` needs the concrete devices, which JAX passes only on request."""
    # This runs as the package is imported. `with_concrete_mesh` raises the error instead.
    with contextlib.suppress(ImportError):
        _primitives_that_get_devices().add(primitive)


def _primitives_that_get_devices() -> set[Primitive]:
    from jax._src.dispatch import prim_requires_devices_during_lowering

    return prim_requires_devices_during_lowering


def lowering_device(ctx: Any) -> Any:
    """A device that the module is being compiled for, or None if JAX does not say."""
    context = ctx.module_context.axis_context
    if devices := getattr(context, "device_assignment", None):
        return devices[0]
    mesh = getattr(context, "mesh", None)
    return mesh.devices.flat[0] if isinstance(mesh, jax.sharding.Mesh) else None


def is_for_export(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def spans_devices(ctx: Any) -> bool:
    """Whether XLA will still partition this operation over several devices."""
    context = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return any(n > 1 for a, n in context.mesh.shape.items() if a not in context.manual_axes)
    return getattr(context, "num_devices", 1) > 1


def with_concrete_mesh(ctx: Any) -> Any:
    """Fills an abstract mesh with any devices. `custom_partitioning` needs only their number."""
    _primitives_that_get_devices()  # Raises if JAX could not be asked for them.
    module = ctx.module_context
    mesh = getattr(module.axis_context, "mesh", None)
    if not isinstance(mesh, jax.sharding.AbstractMesh):
        return ctx
    devices = np.resize(module.get_backend().devices(), mesh.axis_sizes)
    concrete = jax.sharding.Mesh(devices, mesh.axis_names, mesh.axis_types)
    context = dataclasses.replace(module.axis_context, mesh=concrete)
    return ctx.replace(module_context=module.replace(axis_context=context))


def without_tracebacks(function: Callable[..., Sequence[jax.Array]]) -> Callable[..., Any]:
    """The function of arrays, lowered with no Python stack in its operations' locations.

    XLA reads the stack frame numbers of a partitioned function as those of the caller's module.
    That can make a frame its own ancestor, and then compiling never ends.
    """

    def call(*operands: jax.Array) -> Any:
        return _without_tracebacks_p.bind(*operands, traced=jax.make_jaxpr(function)(*operands))

    return call


def _lower_without_tracebacks(ctx: Any, *values: Any, traced: Any) -> Any:
    from jax._src.config import traceback_in_locations_limit
    from jax._src.interpreters.mlir import TracebackCaches

    with traceback_in_locations_limit(0):
        module = ctx.module_context.replace(traceback_caches=TracebackCaches())
    return mlir.lower_fun(jaxpr_as_fun(traced))(ctx.replace(module_context=module), *values)


_without_tracebacks_p = Primitive("qdp_without_tracebacks")
_without_tracebacks_p.multiple_results = True
_without_tracebacks_p.def_abstract_eval(lambda *operands, traced: traced.out_avals)
mlir.register_lowering(_without_tracebacks_p, _lower_without_tracebacks)


def unchecked_variance() -> contextlib.AbstractContextManager[Any]:
    """Traces without `shard_map`'s record of what varies over devices, which kernels lack."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return contextlib.nullcontext()
    from jax._src.config import _check_vma

    return _check_vma(False)


def array_from_capsule(capsule: Any, device: Any, stream: int | None) -> jax.Array:
    """`jax.dlpack.from_dlpack` without its narrowing of 64-bit types, at a tenth of the cost."""
    from jax._src.lib import _jax

    with jax.enable_x64(True):
        return _jax.dlpack_managed_tensor_to_buffer(capsule, device, stream)


def uncommitted(array: jax.Array) -> jax.Array:
    """The same memory, as an argument that does not tie a call's results to its device."""
    make: Any = type(array)
    return make(jax.typeof(array), array.sharding, [array], committed=False)


def has_started() -> bool:
    """Whether a backend is running. Every public way to ask would start one."""
    from jax._src.xla_bridge import backends_are_initialized

    return backends_are_initialized()
