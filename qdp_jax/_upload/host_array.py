"""`HostArray`: rows of host memory, taken by traced index."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.typing import ArrayLike

from qdp_jax._core.arrays import require_fit
from qdp_jax._core.devices import default_device
from qdp_jax._core.narrowing import Narrowing, narrow
from qdp_jax._interop import tensors_in
from qdp_jax._upload import host_registry, native, slots, stats
from qdp_jax._upload.arrays import device_dtype, refuse_tracer

_INT32 = np.iinfo(np.int32)


@jax.tree_util.register_pytree_node_class
class HostArray:
    """An array that stays in host memory, and whose rows compiled code can take.

    It is a pytree, so it can be an argument to jit; another of the same shape and dtype compiles
    nothing new. The array is not copied, and is read when the computation runs.

    Args:
        array: A NumPy array or memory map of any layout, with rows along its first axis.

    Raises:
        TypeError: If `array` is traced, or of a type that cannot be read in place.
        ValueError: If it has no axis, or 2**31 - 1 rows or more.

    Example:
        >>> import jax, numpy as np, qdp_jax
        >>> host = qdp_jax.HostArray(np.array([[1.0, 0.0], [3.0, 4.0]]))
        >>> step = jax.jit(lambda host, batch: qdp_jax.amplitude(host.take(batch)))
        >>> print(step(host, np.array([1])).real.round(3))
        [[0.6 0.8]]
    """

    def __init__(self, array: Any) -> None:
        refuse_tracer(array, "HostArray")
        array = np.asarray(tensors_in.as_array(array))
        if array.ndim == 0 or len(array) >= _INT32.max:
            raise ValueError(
                f"A HostArray has a first axis, of fewer than {_INT32.max:,} rows; got shape "
                f"{array.shape}. Reshape the array."
            )
        if not native.reads(array.dtype):
            raise TypeError(f"A HostArray cannot hold {array.dtype}. Convert it to float32 first.")
        self._shape, self._dtype = array.shape, array.dtype.newbyteorder("=")
        self._handle: Any = host_registry.add(array)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the rows that `take` gives: 32-bit unless `jax_enable_x64` is set."""
        return device_dtype(self._dtype)

    def __len__(self) -> int:
        return self._shape[0]

    def __repr__(self) -> str:
        return f"HostArray(shape={self._shape}, dtype={self._dtype})"

    def take(self, indices: ArrayLike) -> jax.Array:
        """Copies rows to the device. It works under jit, vmap and scan.

        Args:
            indices: Integers of any shape. One that is negative or past the end gives a row of NaN.

        Returns:
            The rows, of shape `indices.shape + shape[1:]`.

        Raises:
            TypeError: If `indices` are not integers.
            ValueError: For an index out of range in integer data, which has no NaN. If the index is
                on the device, the computation fails instead.
        """
        staged = slots.handlers_run(default_device())
        if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(indices)):
            indices = _past_guard(self._host_indices(indices))
        indices = jnp.asarray(indices)
        _require_integers(indices.dtype)
        handle = self._handle
        if isinstance(handle, np.ndarray):
            handle = _past_guard(_keep_p.bind(handle, number=handle.item()))
        return _take(handle, indices, self._shape[1:], self.dtype, staged)

    def _host_indices(self, indices: Any) -> np.ndarray:
        """As int32. JAX would wrap a larger index round, into a valid one."""
        indices = np.asarray(indices)
        if indices.size:
            _require_integers(indices.dtype)
        return np.where(_in_range(indices, len(self), self.dtype), indices, -1).astype(np.int32)

    def tree_flatten(self) -> tuple[tuple[Any], Any]:
        """For JAX: the only leaf is a number that stands for the array."""
        return (_past_guard(self._handle),), (self._shape, self._dtype)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "HostArray":
        self = object.__new__(cls)
        (self._shape, self._dtype), (self._handle,) = static, leaves
        # A copy from jit or device_put must keep the array alive as the original does.
        if _is_device_handle(self._handle):
            original = host_registry.handle_of(jax.device_get(self._handle).item())
            self._handle = self._handle if original is None else original
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # The handle means nothing to another process.
        return HostArray, (host_registry.arrays[self._handle.item()],)


def _past_guard(leaf: Any) -> Any:
    """Under `jax.transfer_guard`, a NumPy array may reach a jitted call only by `device_put`."""
    is_guarded = jax.transfer_guard_host_to_device.value not in (None, "allow")
    if not (is_guarded and isinstance(leaf, np.ndarray)):
        return leaf
    with jax.core.eval_context():
        return jax.device_put(leaf)


def _is_device_handle(leaf: Any) -> bool:
    concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return concrete and (leaf.shape, leaf.dtype) == ((1,), np.int32) and not leaf.is_deleted()


def _require_integers(dtype: np.dtype) -> None:
    if not jnp.issubdtype(dtype, jnp.integer):
        raise TypeError(f"`indices` must be integers, got {dtype}. Convert them first.")


def _in_range(indices: np.ndarray, rows: int, dtype: np.dtype) -> np.ndarray:
    inside = (indices >= 0) & (indices < rows)
    if not jnp.issubdtype(dtype, jnp.inexact) and not inside.all():
        raise ValueError(
            f"An index into integer data must be at least 0 and below {rows}, got "
            f"{indices[~inside][0]}. Only float data has NaN to mark such a row."
        )
    return inside


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _take(
    handle: jax.Array, indices: jax.Array, row_shape: tuple[int, ...], dtype: np.dtype, staged: bool
) -> jax.Array:
    limits = jnp.iinfo(indices.dtype)
    indices = jnp.clip(indices, max(limits.min, _INT32.min), min(limits.max, _INT32.max))
    # One operand, so that the handler waits for one copy from the device.
    requests = jnp.stack(jnp.broadcast_arrays(handle[0], indices.astype(np.int32)), -1)
    result = jax.ShapeDtypeStruct(indices.shape + row_shape, dtype)
    with jax.named_scope("qdp_jax.take"):
        if not staged:
            gather = functools.partial(_gather, row_shape=row_shape, dtype=dtype)
            rows = jax.pure_callback(gather, result, requests, vmap_method="expand_dims")
        else:
            call = jax.ffi.ffi_call("qdp_jax_take", result, vmap_method="expand_dims")
            rows = call(requests, type=np.int32(native.TYPE_CODES[dtype]))
    # Inside shard_map, the rows differ between devices wherever the indices do.
    varying = (
        jax.typeof(requests).manual_axis_type.varying - jax.typeof(rows).manual_axis_type.varying
    )
    return jax.lax.pcast(rows, tuple(varying), to="varying") if varying else rows


def _gather(requests: Any, row_shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """What the handler does, for when it cannot run."""
    numbers, indices = np.asarray(requests).reshape(-1, 2).T
    rows = np.empty((len(indices), *row_shape), dtype)
    for number in np.unique(numbers):
        array = host_registry.arrays[number]
        chosen = numbers == number
        inside = chosen.copy()
        inside[chosen] = _in_range(indices[chosen], len(array), dtype)
        picked = array[indices[inside]]
        require_fit(picked, dtype)
        rows[inside] = narrow(picked, Narrowing.CAST, dtype)
        if not np.array_equal(inside, chosen):
            rows[chosen & ~inside] = np.nan
    stats.count_direct(rows.nbytes)
    return rows.reshape(requests.shape[:-1] + row_shape)


def _lower_keep(context: Any, handle: Any, *, number: int) -> Any:
    context.module_context.add_keepalive(host_registry.handle_of(number))
    return [handle]


# Marks a handle that a function has closed over. Its jaxpr holds the handle as a constant, and
# through this so does the executable, which may outlive the jaxpr.
_keep_p = Primitive("keep_host_array")
_keep_p.def_impl(lambda handle, *, number: handle)
_keep_p.def_abstract_eval(lambda handle, *, number: handle)
mlir.register_lowering(_keep_p, _lower_keep)
