"""`encode`: from data wherever it is to states on a device."""

import math
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Sharding
from jax.typing import DTypeLike

from qdp_jax._core import checks
from qdp_jax._core.errors import InvalidRowError
from qdp_jax._eager import from_device, from_files, from_host, host_fast_path, torch_fast_path
from qdp_jax._eager.job import prepare
from qdp_jax._encodings import placement
from qdp_jax._encodings.registry import EncodingLike, resolve
from qdp_jax._encodings.spec import Spec
from qdp_jax._interop import tensors_in
from qdp_jax._readers import (
    Block,
    Columns,
    Format,
    Selection,
    Transform,
    as_values,
    is_file_or_table,
    is_sliced,
    vector_as_array,
)
from qdp_jax._upload.arrays import refuse_tracer


def encode(
    data: Any,
    num_qubits: int | None = None,
    encoding: EncodingLike = "amplitude",
    *,
    dtype: DTypeLike | None = None,
    columns: Columns = None,
    nulls: Literal["reject", "fill_zero"] = "reject",
    invalid: Literal["raise", "nan", "zero"] = "raise",
    device: jax.Device | Sharding | None = None,
    format: Format = None,
    transform: Transform = None,
) -> jax.Array:
    """Checks data, moves it to a device and encodes it. Returns once `data` may be overwritten.

    An array keeps its batch axes, while the rows of a file are flattened. So images of shape
    (5, 28, 28) give (5, 28, 32) as an array, a state for each line, and (5, 1024) as a file.
    Reshape the array to (5, 784) for a state an image.

    Args:
        data: A list, a NumPy, JAX, PyTorch or CuPy array or another DLPack producer, shaped as
            the encoding's function takes it.
            Or what `read` takes: a path, URL or list of them, a table, or an h5py, Zarr or sparse
            array.
        num_qubits: Needed for "basis", and pads "amplitude". For the others it is only checked.
        encoding: A name in any letter case, an encoder or preset (bare or in a partial), or any
            function from (rows, F) to (rows, amplitudes).
        dtype: The states' type: complex64 by default, or complex128 for 64-bit floats under
            `jax_enable_x64`. Real states may be asked for as float32 or float64.
        columns: The features of a file or table, as for `read`.
        nulls: Whether its nulls are refused or read as 0.
        invalid: "raise" names the first row that has no state; "nan" and "zero" fill such rows.
        device: A device or sharding for the result.
        format: What a file is, as for `read`: a suffix such as "parquet", or a `TextFormat`.
        transform: Maps NumPy blocks of (rows, F) to (rows, G) before they are encoded, such as a
            fitted scaler's `transform`. It runs on several threads, and must treat each row by
            itself. With it, an array is read like a file.

    Returns:
        The states: (..., 2**n) for an array of (..., F), and (rows, 2**n) for a file or table.

    Raises:
        InvalidRowError: For the first row that has no state, if `invalid` is "raise".
        ValueError: For other bad arguments or data.
        TypeError: For data that is not numbers, or is traced. Under jit, call `amplitude` or
            another pure encoder.
        FileNotFoundError: If there is no such file.
        MemoryError: If the states cannot fit, before anything is allocated.

    Example:
        >>> import qdp_jax
        >>> print(qdp_jax.encode([[3, 4], [0, 2]]).real.round(3))
        [[0.6 0.8]
         [0.  1. ]]
        >>> qdp_jax.encode([[0.1, 0.2, 0.3]], encoding="angle").shape
        (1, 8)
    """
    call = data, jax.enable_x64.value, encoding, num_qubits, dtype, invalid, device
    host_key = host_fast_path.key_of(*call)
    torch_key = torch_fast_path.key_of(*call) if host_key is None else None
    is_plain = columns is None and format is None and transform is None
    if is_plain and nulls in ("reject", "fill_zero"):
        if host_key and (states := host_fast_path.repeat(host_key, data, device)) is not None:
            return states
        if torch_key and (states := torch_fast_path.repeat(torch_key, data)) is not None:
            return states
    refuse_tracer(data, "encode")
    options: dict[str, Any] = {"num_qubits": num_qubits, "dtype": dtype, "invalid": invalid}
    data = vector_as_array(data, Selection.checked(None, nulls))
    spec = resolve(encoding, num_qubits)
    # With other axes than rows and features, it is encoded as the array that it stands for.
    is_matrix = is_sliced(data) and len(data.shape) == 2 and spec.row_axes == 1
    if is_file_or_table(data) or is_matrix or format is not None or transform is not None:
        options |= {"columns": columns, "nulls": nulls, "format": format, "transform": transform}
        source, job = from_files.open_job(data, encoding, device=device, **options)
        return from_files.encode_source(source, job, device)
    if columns is not None:
        raise ValueError("`columns` applies to files and tables, got an array. Index it instead.")

    array = tensors_in.as_array(as_values(data, nulls))
    on_host = isinstance(array, np.ndarray)
    with tensors_in.x64_scope(None if on_host else array.dtype):
        rows, batch = flat_rows(array, spec)
    if spec.out_sharding is not None and device is None:
        device, spec = placement.concrete(spec.out_sharding), spec.replace(out_sharding=None)
    result_device = device
    device = placement.for_flat_rows(result_device, len(batch) + 1)
    job = prepare(spec, rows.shape[1], rows.dtype, device=device, on_host=on_host, **options)
    try:
        if on_host:
            own = from_host.own_rows(len(rows), job.destination(device))
            blocks = [Block(span, rows[span.start : span.stop]) for span in own]
            states = from_host.encode_blocks(blocks, len(rows), job, device)
        else:
            states = from_device.encode_rows(rows, job, device, wait=tensors_in.is_tensor(data))
    except InvalidRowError as error:
        raise in_batch(error, batch) from None
    if host_key and rows is data:
        host_fast_path.remember(host_key, job, len(rows), device)
    if torch_key and rows is array:
        torch_fast_path.remember(torch_key, data, job, rows, device)
    if len(batch) == 1:
        return states
    with job.scope():
        return placement.unflattened(states, (*batch, job.state_size), result_device)


def flat_rows(array: Any, spec: Spec) -> tuple[Any, tuple[int, ...]]:
    """An array or tensor as (rows, width), and the batch axes that its rows stand for."""
    # A column of indices is a batch of them.
    is_column = array.ndim == 2 and array.shape[1] == 1 and spec.row_axes == 0
    rows = array if is_column else spec.as_rows(array)
    batch = tuple(rows.shape[:-1])
    if len(batch) != 1:
        rows = rows.reshape(math.prod(batch), rows.shape[-1])
    return rows, batch


def in_batch(error: InvalidRowError, batch: tuple[int, ...]) -> InvalidRowError:
    """The error for one of `flat_rows`, with the index that the row has in the caller's array."""
    # Under PyTorch's vmap, rows are numbered over axes that are hidden here.
    if len(batch) < 2 or error.row >= math.prod(batch):
        return error
    return InvalidRowError(tuple(map(int, np.unravel_index(error.row, batch))), error.reason)


def estimate_memory(
    encoding: EncodingLike, num_qubits: int, batch_size: int, *, dtype: DTypeLike | None = None
) -> int:
    """The device memory that encoding one batch takes on a GPU.

    It counts the states, the widest real input rows that make them, and the kernels' temporaries.
    For a function that is not a built-in or a preset, it counts the states alone.

    Args:
        encoding: A name, an encoder or preset (bare or in a partial), or any function.
        num_qubits: Of each state.
        batch_size: The number of rows.
        dtype: The states' type, by default complex64. A 64-bit one needs no JAX flag here.

    Returns:
        A number of bytes.

    Raises:
        ValueError: For an unknown encoding or type, or a number of qubits not from 1 to 30.

    Example:
        >>> import qdp_jax
        >>> qdp_jax.estimate_memory("angle", num_qubits=20, batch_size=128) >> 20
        1024
    """
    qubits = checks.qubit_count(checks.whole_number("num_qubits", num_qubits))
    rows = checks.whole_number("batch_size", batch_size, 0)
    spec = resolve(encoding, qubits)
    # Nothing is computed, so a 64-bit type needs no flag.
    with jax.enable_x64(True):
        if dtype is not None:
            spec = spec.replace(dtype=dtype)
        return spec.batch_bytes(rows, qubits)
