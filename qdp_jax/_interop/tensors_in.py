"""Lists, tables and other frameworks' tensors as arrays. No framework is imported for it."""

import contextlib
import functools
import numbers
import os
import sys
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._core import checks, forking
from qdp_jax._core.arrays import host_array
from qdp_jax._core.jax_internals import array_from_capsule
from qdp_jax._interop import tables_in
from qdp_jax.pallas_kernels.backend import installed

if TYPE_CHECKING:
    import torch

# DLPack's device types. The second set is host memory: plain, or pinned by CUDA or ROCm.
GPU_PLATFORMS = {2: "cuda", 10: "rocm"}
_HOST_TYPES = {1, 3, 11}
# XLA refuses an argument on a GPU whose address is not a multiple of this.
ALIGNMENT = 16
# With these attributes, the values that an HDF5 or Zarr array holds are not those that it means.
_PACKING = ("scale_factor", "add_offset", "_FillValue")
_MEMORY_SETTINGS = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_CLIENT_MEM_FRACTION",
)


@functools.cache
def share_gpu_memory() -> None:
    """Stops JAX from taking most of each GPU as it starts, unless the user has set a policy."""
    if not any(os.environ.get(name) for name in _MEMORY_SETTINGS):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def x64_scope(*dtypes: Any) -> contextlib.AbstractContextManager[Any]:
    """A scope in which JAX keeps these types, whether or not its 64-bit mode is on."""
    return jax.enable_x64(True) if _any_wide(dtypes) else contextlib.nullcontext()


@functools.cache
def _any_wide(dtypes: tuple[Any, ...]) -> bool:
    return any(dtype is not None and checks.is_wide(dtype) for dtype in dtypes)


def is_torch(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tensor(data: Any) -> bool:
    """Whether this is another framework's array."""
    return hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray | jax.Array)


def as_array(data: Any) -> Any:
    """The one way in for data: a NumPy array of numbers if it is on the host, or else a JAX array.

    The array has the data's type, 64-bit ones too, and shares its memory where it can.
    """
    forking.refuse_child()
    if isinstance(data, jax.Array):
        return data
    if is_torch(data):
        share_gpu_memory()
        return _from_torch(data, sys.modules["torch"])
    if _is_table(data):
        return tables_in.as_named(data).array
    if not is_tensor(data):
        return _from_host(data)
    share_gpu_memory()
    if isinstance(data, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return _from_cupy(data)
    return _from_producer(data)


def as_aligned_arrays(*sets: Any, vector_is_row: bool) -> list[Any]:
    """`as_array` of each set of rows. Tables get their columns in the order of the first's.

    If a `vector_is_row`, the index of a pandas Series names its features.
    """
    forking.refuse_child()
    first, *others = (
        tables_in.as_named(data) if _is_table(data) else tables_in.Named(as_array(data))
        for data in sets
    )
    if not vector_is_row and any(each.array.ndim == 1 for each in (first, *others)):
        first = tables_in.Named(first.array)
    return [first.array, *(tables_in.in_order_of(first, other) for other in others)]


def _is_table(data: Any) -> bool:
    # The first test spares small calls the second.
    return not isinstance(data, np.ndarray | jax.Array) and tables_in.is_table(data)


def _from_host(data: Any) -> Any:
    if isinstance(data, np.ndarray | Sequence | numbers.Number):
        try:
            return host_array(data)
        except jax.errors.TracerArrayConversionError:
            return jnp.asarray(data)
    if packing := [name for name in _PACKING if name in getattr(data, "attrs", ())]:
        raise ValueError(
            f"The array has the attribute {packing[0]}, so its values need unpacking. Pass "
            "qdp_jax.read(array), or array[...] for the values as they are stored."
        )
    if hasattr(data, "toarray"):
        return host_array(data.toarray())
    if hasattr(data, "__array__") or hasattr(data, "__array_interface__"):
        return host_array(data)
    if isinstance(getattr(data, "dtype", None), np.dtype) and hasattr(data, "__getitem__"):
        return host_array(data[:])
    raise TypeError(
        f"Unsupported data type: {type(data).__module__}.{type(data).__qualname__}. Pass a list, a "
        "NumPy, JAX, PyTorch or CuPy array, another DLPack producer, or a table. `encode` and "
        "`Loader` also take a path."
    )


def _from_torch(tensor: Any, torch: Any) -> Any:
    if tensor.requires_grad:
        tensor = tensor.detach()
    tensor = expanded(tensor).resolve_conj().resolve_neg()
    if tensor.is_cuda and (device := jax_device(tensor.device)):
        if not tensor.is_contiguous() or tensor.data_ptr() % ALIGNMENT:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        stream = torch.cuda.current_stream(tensor.get_device())
        if stream.query():  # Idle, so there is nothing to be ordered after.
            return array_from_capsule(torch.to_dlpack(tensor), device, None)
        ready = _ready_stream(device, tensor.get_device())
        ready.wait_stream(stream)
        return array_from_capsule(torch.to_dlpack(tensor), device, ready.cuda_stream)
    if not tensor.is_cpu:
        _warn_of_host_copy(tensor.device)
        tensor = tensor.cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy()


def expanded(tensor: "torch.Tensor") -> "torch.Tensor":
    """The tensor as NumPy and the kernels read it: dense, with no 8-bit floats or complex32."""
    torch = sys.modules["torch"]
    if tensor.is_meta or tensor.is_nested:
        kind = "meta" if tensor.is_meta else "nested"
        raise TypeError(f"Unsupported data type: a {kind} tensor. Pass an ordinary one.")
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    dtype = tensor.dtype
    if dtype.is_complex and dtype.itemsize == 4:
        return tensor.to(torch.complex64)
    return tensor.float() if dtype.is_floating_point and dtype.itemsize == 1 else tensor


def _from_cupy(array: Any) -> Any:
    kind, number = array.__dlpack_device__()
    device = _gpu(GPU_PLATFORMS.get(kind), number)
    with array.device:
        if device is None:
            _warn_of_host_copy(f"DLPack device {int(kind)}:{number}")
            return array.get()
        if not array.flags.c_contiguous or array.data.ptr % ALIGNMENT:
            array = array.copy("C")
        return _imported(array, device)


def _from_producer(producer: Any) -> Any:
    kind, number = producer.__dlpack_device__()
    if kind in _HOST_TYPES:
        try:
            return np.from_dlpack(producer)
        except (BufferError, RuntimeError):
            # NumPy has no bfloat16.
            return np.asarray(jax.dlpack.from_dlpack(producer))
    device = _gpu(GPU_PLATFORMS.get(kind), number)
    if device is not None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Its strides leave gaps.
            array = _imported(producer, device)
            row_major = array.format.layout.major_to_minor == tuple(range(array.ndim))
            if row_major and array.unsafe_buffer_pointer() % ALIGNMENT == 0:
                return array
    # DLPack has no way to ask for another layout, but NumPy reads any.
    where = f"DLPack device {int(kind)}:{number}"
    try:
        array = np.from_dlpack(producer, device="cpu")
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(
            f"JAX cannot read this {type(producer).__name__} on {where} in place, nor will it copy "
            f"itself to the host ({error}). Pass a contiguous copy on the host or on JAX's GPU."
        ) from None
    _warn_of_host_copy(where)
    return array


def _imported(producer: Any, device: Any) -> Any:
    stream = device.get_stream_for_external_ready_events()
    return array_from_capsule(producer.__dlpack__(stream=stream), device, stream)


def _warn_of_host_copy(where: Any) -> None:
    warnings.warn(
        f"JAX cannot read this tensor on {where} in place, so it is copied through the host. "
        "Install JAX for that device (`qdp-jax doctor` says how), and pass a contiguous tensor.",
        RuntimeWarning,
        stacklevel=5,
    )


def devices(platform: str | None) -> list[Any]:
    """This process's devices on a platform, or none if JAX does not have it."""
    return installed.local_devices(platform) if platform else []


@functools.cache
def _gpu(platform: str | None, number: int) -> Any:
    return next((gpu for gpu in devices(platform) if gpu.local_hardware_id == number), None)


def jax_device(device: "torch.device") -> Any:
    """JAX's name for one of PyTorch's devices, or None if it has none."""
    torch = sys.modules["torch"]
    if device.type != "cuda":
        return next(iter(devices("cpu")), None) if device.type == "cpu" else None
    number = torch.cuda.current_device() if device.index is None else device.index
    return _gpu("rocm" if torch.version.hip else "cuda", number)


@functools.cache
def _ready_stream(device: Any, number: int) -> Any:
    """The stream on which JAX waits for a buffer that it is lent."""
    stream = device.get_stream_for_external_ready_events()
    return sys.modules["torch"].cuda.ExternalStream(stream, number)


def torch_uses_gpus() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()


def torch_stream(number: int) -> "torch.cuda.Stream":
    """PyTorch's current stream on a GPU, once `torch_uses_gpus`."""
    # Asking for the handle takes a twentieth as long as making an object of it.
    return _stream_object(number, sys.modules["torch"]._C._cuda_getCurrentRawStream(number))


@functools.lru_cache(256)
def _stream_object(number: int, _current_handle: int) -> "torch.cuda.Stream":
    return sys.modules["torch"].cuda.current_stream(number)


def refuse_torch_workers() -> None:
    if sys.modules["torch"].utils.data.get_worker_info() is not None:
        raise RuntimeError(
            "This data set reads on its own threads, and in a DataLoader's workers each would "
            "yield every row. Pass num_workers=0."
        )
