"""Mahout's inputs as arguments for `qdp_jax.encode` and `qdp_jax.Loader`."""

import math
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from qdp_jax._interop import tensors_in
from qdp_jax.compat.qumat import _arguments
from qdp_jax.compat.qumat._errors import QdpError


def as_batch(data: Any, device: Any, takes_indices: bool, vector_is_batch: bool) -> Any:
    """An array or tensor as two axes, the first of which counts samples."""
    if tensors_in.is_torch(data) and data.is_cuda and not data.is_nested and data.ndim == 2:
        # Left as it is, so that `encode` can remember the call.
        array, is_tensor, on_gpu, place = data, True, True, tensors_in.jax_device(data.device)
    else:
        array, is_tensor = tensors_in.as_array(data), tensors_in.is_tensor(data)
        on_gpu = is_tensor and isinstance(array, jax.Array)
        place = array.device if on_gpu else None
    kind = "CUDA tensor" if on_gpu else "tensor" if is_tensor else "array"
    if array.ndim not in (1, 2):
        raise QdpError(
            f"Unsupported {kind} shape: {array.ndim}D. Pass one sample as 1D, or a batch as 2D."
        )
    if 0 in array.shape:
        raise QdpError(f"The {kind} cannot be empty, got the shape {tuple(array.shape)}.")
    if on_gpu and device.platform == "gpu" and place != device:
        raise QdpError(
            f"Device mismatch: the tensor is on {place}, but the engine on {device}. Move "
            "the tensor, or pass its device_id to the engine."
        )
    vector_is_batch &= takes_indices and array.ndim == 1
    if takes_indices and array.shape[-1] != 1 and not vector_is_batch:
        raise QdpError(
            f"basis encoding expects exactly 1 value a sample (sample_size=1), got "
            f"{array.shape[-1]}. Pass a batch of indices with the shape (rows, 1)."
        )
    if array.ndim == 2:
        return array
    with tensors_in.x64_scope(array.dtype):
        return array.reshape((-1, 1) if vector_is_batch else (1, -1))


def columns_of(path: str) -> list[int] | None:
    """Checks the file's format, and says which of its columns are the features."""
    import pyarrow as pa

    from qdp_jax._readers import files, formats
    from qdp_jax._readers.formats import arrow

    suffix = os.path.splitext(path)[1]
    # Mahout's callers expect .txt, for one, to be refused.
    usual, hdf5 = formats.searches(None)
    is_data = path.lower().endswith(usual + hdf5)
    if is_data and not path.lower().endswith(arrow.SUFFIXES):
        return None
    is_unknown = suffix and not (is_data or "*" in suffix or os.path.isdir(path))
    file = None if is_unknown else files.find(path, usual, hdf5)[0]
    if file is None or not file.path.lower().endswith(usual + hdf5):
        raise QdpError(
            f"Unsupported file format: {path}. Unsupported file extension {suffix!r}; use "
            ".parquet, .arrow, .feather, .ipc, .npy, .npz, .h5, .pt, .pth, .pb, .csv or .tsv."
        )
    if not file.path.lower().endswith(arrow.SUFFIXES):
        return None
    # Mahout reads an Arrow file's first column, which must hold lists, and ignores the rest.
    try:
        with file.open() as handle:
            first = pa.ipc.open_file(handle).schema.types[0]
    except (pa.ArrowException, IndexError):
        return None  # A stream, or a broken file, of which the reader has more to say.
    return [0] if pa.types.is_nested(first) else None


def synthetic_batches(
    method: str, num_qubits: int, batch_size: int, count: int, seed: int, dtype: Any = None
) -> Iterator[np.ndarray]:
    """Mahout's test pattern: a ramp, turned one place further in each row. It is not random."""
    firsts = range(seed, seed + count * batch_size, batch_size)
    if method == "basis":
        size = 1 << num_qubits
        return ((first % size + np.arange(batch_size)[:, None]) % size for first in firsts)
    width = _arguments.row_width(method, num_qubits)
    if dtype is None:
        dtype = np.float32 if method == "amplitude" and num_qubits <= 24 else np.float64
    step = (1 if method == "amplitude" else math.tau) / width
    ramps = np.resize((np.arange(width) * step).astype(dtype), 2 * width + batch_size)
    rows = np.lib.stride_tricks.sliding_window_view(ramps, width)
    return (rows[first % width :][:batch_size] for first in firsts)
