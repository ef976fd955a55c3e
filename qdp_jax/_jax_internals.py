"""The only uses of JAX's private modules. The sharding and lowering tests cover each."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import config, dispatch
from jax._src.lib import _jax
from jax.extend.core import Primitive


def require_devices_when_lowering(primitive: Primitive) -> None:
    """`custom_partitioning` needs the concrete devices, which JAX passes only on request."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def lowering_device(ctx: Any) -> Any:
    """A device that the module is being compiled for, or None if JAX does not say."""
    context = ctx.module_context.axis_context
    if devices := getattr(context, "device_assignment", None):
        return devices[0]
    mesh = getattr(context, "mesh", None)
    return mesh.devices.flat[0] if isinstance(mesh, jax.sharding.Mesh) else None


def spans_devices(ctx: Any) -> bool:
    """Whether XLA will still partition this operation over several devices."""
    context = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return any(n > 1 for a, n in context.mesh.shape.items() if a not in context.manual_axes)
    return getattr(context, "num_devices", 1) > 1


@contextlib.contextmanager
def unchecked_variance() -> Iterator[None]:
    """Traces without `shard_map`'s record of what varies over devices, which kernels lack."""
    with config._check_vma(False):
        yield


def array_from_capsule(capsule: Any, device: Any, stream: int | None) -> jax.Array:
    """`jax.dlpack.from_dlpack` without its narrowing of 64-bit types, at a tenth of the cost."""
    with jax.enable_x64(True):
        return _jax.dlpack_managed_tensor_to_buffer(capsule, device, stream)
