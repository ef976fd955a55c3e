"""HDF5. Its data sets are chosen like the arrays of an .npz file, and are read by slices."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from qdp_jax._readers import packed
from qdp_jax._readers.arrays import from_named_arrays
from qdp_jax._readers.files import File
from qdp_jax._readers.reader import Reader, Refusal, Selection, quoted

SUFFIXES = ()
# Models are saved under these names too, and often lie beside the data.
LOOSE_SUFFIXES = (".h5", ".hdf5")


class _DataSet:
    """Opens the file for each slice, so that none stays open between reads."""

    def __init__(self, file: File, stored: Any) -> None:
        import h5py

        # HDF5 would read what it cannot find of these as zeros.
        if stored.is_virtual or stored.external:
            raise Refusal(
                f"the data set {quoted(stored.name)} lies in other files. Open it with h5py, and "
                "pass the data set itself."
            )
        packed.check_written(stored)
        self._file, self._name = file, stored.name
        self.attrs = packed.read_attributes(stored)
        self._is_text = h5py.check_string_dtype(stored.dtype) is not None
        self.shape = (0,) if stored.shape is None else stored.shape
        self.dtype = np.dtype(object) if self._is_text else stored.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        with _opened(self._file) as root:
            stored = root[self._name]
            return (stored.asstr("utf-8") if self._is_text else stored)[index]


def open_file(file: File, selection: Selection) -> Reader:
    try:
        import h5py
    except ImportError as error:
        raise ImportError(f"Reading {file.name} needs h5py: install qdp-jax[hdf5].") from error

    loaders = {}

    def add(name: str, stored: Any) -> None:
        if isinstance(stored, h5py.Dataset):
            loaders[str(name)] = functools.partial(_DataSet, file, stored)

    with _opened(file) as root:
        root.visititems(add)
        return from_named_arrays(loaders, selection)


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    import h5py

    try:
        with file.open() as handle, h5py.File(handle, "r") as root:
            yield root
    except (KeyError, RuntimeError, TypeError, OverflowError) as error:  # Bad bytes, to h5py.
        raise ValueError(error) from error
