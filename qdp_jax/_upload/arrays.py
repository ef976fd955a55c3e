"""`upload`: a whole host array to a device or sharding."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jax.typing import DTypeLike

from qdp_jax._core import checks, memory
from qdp_jax._core.arrays import require_fit
from qdp_jax._core.devices import default_device
from qdp_jax._core.narrowing import Narrowing
from qdp_jax._interop import tensors_in
from qdp_jax._upload.transfer import UploadHandle, UploadRequest, run_uploads

_KINDS = (np.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def upload(
    array: Any, *, dtype: DTypeLike | None = None, device: jax.Device | Sharding | None = None
) -> jax.Array:
    """Copies a host array to a device at the speed of the bus.

    The array may have any layout, and is converted on the way, so it is never copied whole on the
    host. The call returns once the array may be overwritten.

    Args:
        array: A NumPy array or memory map, or anything that `np.asarray` takes.
        dtype: The type on the device: of the same kind as the array's, or a higher one. By default
            the array's own, narrowed to 32 bits unless `jax_enable_x64` is set.
        device: A device or sharding. Each process reads only the shards that it holds.

    Returns:
        A JAX array of the same shape.

    Raises:
        TypeError: If `array` is traced, or `dtype` is of a lower kind.
        ValueError: If an integer does not fit `dtype`.
        MemoryError: If the result cannot fit, before anything is allocated.

    Example:
        >>> import numpy as np, qdp_jax
        >>> qdp_jax.upload(np.arange(3.0), dtype="float32")
        Array([0., 1., 2.], dtype=float32)
    """
    refuse_tracer(array, "upload")
    checks.placement(device)
    is_borrowed, array = tensors_in.is_tensor(array), tensors_in.as_array(array)
    if isinstance(array, jax.Array):
        dtype = device_dtype(array.dtype, dtype)
        with tensors_in.x64_scope(array.dtype):
            require_fit(array, dtype)
            result = jax.device_put(jnp.astype(array, dtype, copy=is_borrowed), device)
        return result.block_until_ready() if is_borrowed else result
    dtype = device_dtype(array.dtype, dtype)
    views = {
        local: array[(*index, ...)] for local, index in shard_indices(device, array.shape).items()
    }
    for local, view in views.items():
        memory.require(view.size * dtype.itemsize, local, f"{view.size:,} {dtype} values")
    shards: list[jax.Array] = []

    def keep(handle: UploadHandle) -> jax.Array:
        shards.append(handle.opened())
        return shards[-1]

    request = functools.partial(UploadRequest, dtype=dtype, narrowing=Narrowing.CAST, consume=keep)
    run_uploads(request([view], device=local) for local, view in views.items())
    return assemble(shards, array.shape, device)


def refuse_tracer(data: Any, name: str) -> None:
    if checks.is_traced(data):
        raise TypeError(
            f"`{name}` reads host memory, so it cannot be traced. Under jit, vmap or grad, "
            "upload with HostArray.take and encode with a pure function such as qdp_jax.amplitude."
        )


def device_dtype(own: np.dtype, requested: DTypeLike | None = None) -> np.dtype:
    """The type that an array has on the device."""
    own = own if own.isnative else own.newbyteorder("=")
    if requested is None:
        return jax.dtypes.canonicalize_dtype(checks.native(own))
    dtype = np.dtype(requested).newbyteorder("=")
    checks.numeric(dtype)
    if dtype != device_dtype(dtype):
        raise ValueError(
            f"`dtype` must be one that JAX has at present, got {dtype}. Ask for "
            f"{device_dtype(dtype)}, or for a 64-bit type set jax_enable_x64."
        )
    if _kind(dtype) < _kind(own):
        raise TypeError(
            f"`dtype` must be of the array's kind or a higher one, got {dtype} for {own} data. "
            "Round the values, or take their real part, first."
        )
    return dtype


def _kind(dtype: np.dtype) -> int:
    return next(rank for rank, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind))


def shard_indices(device: Any, shape: tuple[int, ...]) -> dict[jax.Device, Any]:
    """The slices of an array of this shape that each of this process's devices holds."""
    if not isinstance(device, Sharding):
        return {device or default_device(): (slice(None),) * len(shape)}
    device.shard_shape(shape)  # Raises unless it divides evenly.
    return dict(device.addressable_devices_indices_map(shape))


def assemble(shards: Sequence[jax.Array], shape: tuple[int, ...], device: Any) -> jax.Array:
    """One array from the shards of `shard_indices`, committed unless `device` is None."""
    if device is None:
        return shards[0]
    with jax.core.eval_context():
        if not isinstance(device, Sharding):
            return jax.device_put(shards[0], device)
        kind = shards[0].sharding.memory_kind
        assert kind is not None
        whole = jax.make_array_from_single_device_arrays(
            shape, device.with_memory_kind(kind), list(shards)
        )
        return whole if device.memory_kind == kind else jax.device_put(whole, device)
