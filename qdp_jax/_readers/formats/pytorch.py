"""PyTorch's .pt: a tensor, or a dict, list or tuple of tensors. Only tensors are unpickled."""

import functools
import io
import pickle
from typing import Any

import jax.numpy as jnp
import numpy as np

from qdp_jax._readers.arrays import from_array, from_named_arrays
from qdp_jax._readers.files import File
from qdp_jax._readers.reader import MIN_MAPPED_BYTES, Reader, Refusal, Selection, check_fits_memory

SUFFIXES = (".pt", ".pth")


def open_file(file: File, selection: Selection) -> Reader:
    try:
        import torch
    except ImportError as error:
        raise ImportError(f"Reading {file.name} needs PyTorch: install qdp-jax[torch].") from error

    source: Any = file.path
    with file.open() as handle:
        is_zip = handle.read_at(2, 0) == b"PK"  # The older format cannot be mapped.
        is_mapped = is_zip and file.is_local and file.size >= MIN_MAPPED_BYTES
        if not is_mapped:
            check_fits_memory(file.size, "loading it")
            source = io.BytesIO(handle.read_at(file.size, 0))
    try:
        saved = torch.load(source, map_location="cpu", weights_only=True, mmap=is_mapped)
    except pickle.UnpicklingError as error:
        raise Refusal(
            "it is corrupt, or holds objects other than tensors, which are never unpickled. "
            "Save a tensor, or a dict of tensors."
        ) from error
    except Exception as error:  # Bad bytes come out of torch.load as almost any exception.
        raise ValueError(error) from error
    if isinstance(saved, list | tuple):
        saved = dict(enumerate(saved))
    if isinstance(saved, dict):
        loaders = {str(key): functools.partial(_array, value) for key, value in saved.items()}
        return from_named_arrays(loaders, selection)
    return from_array(_array(saved), selection)


def _array(tensor: Any) -> np.ndarray:
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise Refusal(f"expected a tensor, got {type(tensor).__name__}.")
    try:
        if tensor.dtype == torch.bfloat16:  # NumPy has no such type of its own.
            return tensor.detach().view(torch.int16).numpy().view(jnp.bfloat16)
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError):
        raise Refusal(
            f"expected a dense tensor of a plain type, got {tensor.layout} and {tensor.dtype}. "
            "Save `tensor.to_dense().float()`."
        ) from None
