"""Writes .npy files that appear whole or not at all."""

import contextlib
import os
import pathlib
import secrets
import shutil
from collections.abc import Collection, Iterator
from typing import BinaryIO

import numpy as np


@contextlib.contextmanager
def replacing(name: str, nbytes: int, inputs: Collection[str]) -> Iterator[BinaryIO]:
    """A new file of about `nbytes`, which takes the name only if the block ends normally."""
    if "://" in name or not name.lower().endswith(".npy"):
        raise ValueError(f"An output must be a local file whose name ends in .npy, got {name}.")
    path = pathlib.Path(name).expanduser().resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{name}: there is no folder {path.parent}. Create it.")
    if path.exists():
        if not path.is_file():
            raise ValueError(f"{name}: it is not a regular file. Choose another name.")
        if any(os.path.exists(source) and path.samefile(source) for source in inputs):
            raise ValueError(f"{name}: it is also an input. Write somewhere else.")
    if nbytes > (free := shutil.disk_usage(path.parent).free):
        raise OSError(f"{name}: it needs {nbytes:,} bytes, and its disk has {free:,} free.")
    # Hidden, so that a reader of the folder passes over it.
    partial = path.with_name(f".qdp-jax-{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_header(file: BinaryIO, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Starts an array, whose rows can then be written one after another."""
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, fields)
