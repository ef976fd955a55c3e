"""`encode`: from data wherever it is to states on a device."""

import math
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Sharding
from jax.typing import DTypeLike

from qdp_jax._core import checks
from qdp_jax._eager import from_device, from_files, from_host, torch_fast_path
from qdp_jax._eager.job import EncodingLike, InvalidRowError, resolve
from qdp_jax._encodings import placement
from qdp_jax._encodings.spec import EncoderSpec, host_array
from qdp_jax._interop import tensors_in
from qdp_jax._readers import Columns, Selection, is_file_or_table, vector_as_array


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
) -> jax.Array:
    """Checks data, moves it to a device and encodes it. Returns once `data` may be overwritten.

    Args:
        data: A list, a NumPy, JAX, PyTorch or CuPy array or another DLPack producer, shaped as
            the encoding's function takes it.
            Or what `read` takes: a path, URL or list of them, or a pyarrow or pandas object.
        num_qubits: Needed for "basis", and pads "amplitude". For the others it is only checked.
        encoding: A name in any letter case, an encoder or preset (bare or in a partial), or any
            function from (rows, F) to (rows, amplitudes).
        dtype: The states' type, as for `amplitude`.
        columns: The features of a file or table, as for `read`.
        nulls: Whether its nulls are refused or read as 0.
        invalid: "raise" names the first row that has no state; "nan" and "zero" fill such rows.
        device: A device or sharding for the result.

    Raises:
        ValueError: For bad arguments or data.
        FileNotFoundError: If there is no such file.
        MemoryError: If the states cannot fit, before anything is allocated.
    """
    given, options = data, (dtype, nulls, invalid, device)
    key = torch_fast_path.key_of(data, jax.enable_x64.value, encoding, num_qubits, *options)
    if columns is None and (states := torch_fast_path.repeat(key, data)) is not None:
        return states
    if checks.is_traced(data):
        raise TypeError(from_device.TRACED)
    data = vector_as_array(data, Selection.checked(None, nulls))
    if is_file_or_table(data):
        keywords: dict[str, Any] = {
            "columns": columns,
            "nulls": nulls,
            "dtype": dtype,
            "invalid": invalid,
        }
        opened = from_files.open_job(data, encoding, num_qubits, device=device, **keywords)
        return from_files.encode_source(*opened, device)
    if columns is not None:
        raise ValueError("`columns` applies to files and tables, got an array. Index it instead.")
    function = resolve(encoding, num_qubits)
    is_borrowed, data = tensors_in.is_tensor(data), tensors_in.as_array(data)
    on_host = not isinstance(data, jax.Array)
    with tensors_in.x64_scope(None if on_host else data.dtype):
        rows = as_rows(host_array(data) if on_host else data, function)
        batch, width = rows.shape[:-1], rows.shape[-1]
        count = math.prod(batch)
        flat = rows if len(batch) == 1 else rows.reshape(count, width)
    if isinstance(function, EncoderSpec) and function.out_sharding is not None and device is None:
        device = placement.concrete(function.out_sharding)
        function = function._replace(out_sharding=None)
    wanted, device = device, placement.for_flat_rows(device, rows.ndim)
    job = from_device.prepare(
        function,
        width,
        rows.dtype,
        num_qubits=num_qubits,
        dtype=dtype,
        invalid=invalid,
        device=device,
        on_host=on_host,
    )
    try:
        if on_host:
            states = from_host.encode_blocks([flat], count, job, device)
        else:
            states = from_device.encode_rows(flat, job, device, wait=is_borrowed)
    except InvalidRowError as error:
        if len(batch) > 1:
            index = tuple(map(int, np.unravel_index(error.row, batch)))
            raise InvalidRowError(index, error.reason) from None
        raise
    if key is not None and flat is data:
        torch_fast_path.remember(key, given, job, flat, device)
    if len(batch) == 1:
        return states
    with job.scope():
        return placement.unflattened(states, (*batch, job.state_size), wanted)


def as_rows(array: Any, function: Any) -> Any:
    if not isinstance(function, EncoderSpec):
        if array.ndim == 0:
            raise ValueError("The data needs an axis of features, got a scalar. Pass [x].")
        return array
    # A column of indices is a batch of them.
    if function.encoding.row_axes == 0 and array.ndim == 2 and array.shape[1] == 1:
        return array
    return function.encoding.as_rows(array)
