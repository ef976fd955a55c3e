"""NumPy's .npy. Each read maps the file afresh, so that pages are let go as rows are."""

import math
import tokenize
from typing import IO

import numpy as np

from qdp_jax._readers.arrays import ArrayReader
from qdp_jax._readers.files import File
from qdp_jax._readers.reader import Reader, Refusal, Selection

SUFFIXES = (".npy",)

_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
    (3, 0): np.lib.format.read_array_header_2_0,  # It differs only in the names of records' fields.
}


def open_file(file: File, selection: Selection) -> Reader:
    with file.open() as handle:
        shape, is_fortran, dtype = read_header(handle, file.size)
        offset = handle.tell()
    shape = shape or (1,)

    def values(start: int, count: int) -> np.ndarray:
        with file.open(mapped=True) as handle:
            handle.seek(offset + start * dtype.itemsize)
            return np.frombuffer(handle.read_buffer(count * dtype.itemsize), dtype)

    def fetch(index: slice) -> np.ndarray:
        start, stop, _ = index.indices(shape[0])
        width = math.prod(shape[1:])
        if not is_fortran:
            return values(start * width, (stop - start) * width)
        stored = values(0, shape[0] * width) if whole is None else whole
        return stored.reshape(shape, order="F")[index]

    is_in_place = file.is_local and not is_fortran
    reader = ArrayReader(shape, dtype, fetch, selection, is_in_place=is_in_place)
    # In Fortran order each row is spread over the whole file, which is worth fetching only once.
    whole = values(0, math.prod(shape)) if is_fortran and not file.is_local else None
    return reader


def read_header(handle: IO[bytes], size: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, order and type of an array, checked against the `size` of its file."""
    major, minor = np.lib.format.read_magic(handle)
    if (major, minor) not in _HEADER_READERS:
        raise Refusal(
            f"it is of version {major}.{minor} of NumPy's format, and 1.0 to 3.0 are known."
        )
    try:
        shape, is_fortran, dtype = _HEADER_READERS[major, minor](handle)
    except (tokenize.TokenError, SyntaxError, TypeError) as error:
        raise Refusal("its header is corrupt.") from error
    if dtype.hasobject:
        raise Refusal("it holds Python objects, which are never unpickled. Save a numeric array.")
    declared, present = math.prod(shape) * dtype.itemsize, size - handle.tell()
    if declared != present:
        cause = "truncated" if declared > present else "corrupt, or holds several arrays"
        raise Refusal(
            f"the shape {shape} of {dtype} takes {declared:,} bytes, but {present:,} follow the "
            f"header. It is {cause}."
        )
    return shape, is_fortran, dtype
