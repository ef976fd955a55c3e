"""Tells paths, tables and arrays apart by what they can do, and opens each as a `Source`."""

import concurrent.futures
import dataclasses
import functools
import os
import sys
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from qdp_jax._readers import arrays, packed, threads
from qdp_jax._readers.reader import Selection, errors_naming
from qdp_jax._readers.source import Member, Source, is_reordered
from qdp_jax._readers.transform import Transform

if TYPE_CHECKING:
    from qdp_jax._readers.files import File


def is_file_or_table(data: Any) -> bool:
    """Whether `data` is a path, a list of paths, or a table or column of any library."""
    return bool(_paths(data)) or _is_table(data)


def is_sliced(data: Any) -> bool:
    """Whether `data` is an array that becomes NumPy a slice at a time: h5py, Zarr, SciPy sparse."""
    if isinstance(data, np.ndarray | np.generic | jax.Array) or hasattr(data, "__dlpack__"):
        return False
    shape, dtype = getattr(data, "shape", ()), getattr(data, "dtype", None)
    can_slice = hasattr(data, "__getitem__") or hasattr(data, "tocsr")
    return isinstance(dtype, np.dtype) and bool(shape) and can_slice and not _is_table(data)


def open_source(data: Any, selection: Selection, transform: Transform = None) -> Source:
    """Opens what `is_file_or_table` or `is_sliced` accepts, or a NumPy array."""
    if paths := _paths(data):
        return Source(_open_files(paths, selection), transform)
    if selection.format is not None:
        raise ValueError(f"`format` applies to files, got {type(data).__name__}. Leave it out.")
    data = vector_as_array(data, selection)
    if _is_table(data):
        return Source(_open_table(data, selection), transform)
    with errors_naming("The array"):
        reader = arrays.from_array(data, selection)
    return Source([Member("The array", reader)], transform)


def as_values(data: Any, nulls: str = "reject") -> Any:
    """A stored array that is packed or has a fill value, as NumPy's. Other data is left alone."""
    if not is_sliced(data):
        return data
    with errors_naming("The array"):
        if packed.unpacked(data) is data:
            return data
    return open_source(data, Selection.checked(None, nulls)).gather().features.reshape(data.shape)


def rereadable(data: Any) -> Any:
    """Some tables are streams that can be read only once. Use the result in place of `data`."""
    if not _is_table(data) or _is_pandas(data) or _is_dataset(data):
        return data
    from qdp_jax._readers import memory

    return memory.as_arrow(data)


def vector_as_array(data: Any, selection: Selection) -> Any:
    """A lone column of numbers as a NumPy vector. Other data comes back `rereadable`."""
    if _is_table(data := rereadable(data)):
        from qdp_jax._readers import memory

        if memory.is_vector(data):
            column = Source(_open_table(data, Selection(fill_nulls=selection.fill_nulls)))
            return column.gather().features[:, 0]
    return data


def _paths(data: Any) -> list[str | os.PathLike]:
    paths = data if isinstance(data, list | tuple) else [data]
    return list(paths) if all(isinstance(path, str | os.PathLike) for path in paths) else []


def _is_table(data: Any) -> bool:
    if isinstance(data, np.ndarray | jax.Array):  # Spares small calls the rest.
        return False
    return hasattr(data, "__arrow_c_stream__") or _is_from("pyarrow", data) or _is_pandas(data)


def _is_pandas(data: Any) -> bool:
    return _is_from("pandas", data) and hasattr(data, "iloc")


def _is_from(package: str, data: Any) -> bool:
    """Recognises a library's objects without importing it."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(data).__mro__)


def _is_dataset(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("pyarrow.dataset"), "Dataset", ()))


def _open_table(data: Any, selection: Selection) -> list[Member]:
    from qdp_jax._readers import datasets, memory

    if _is_dataset(data):
        return datasets.open_members(data, selection)
    opener = memory.from_pandas if _is_pandas(data) else memory.from_arrow
    with errors_naming("The table"):
        return [Member("The table", opener(data, selection))]


def _open_files(paths: list[str | os.PathLike], selection: Selection) -> list[Member]:
    from qdp_jax._readers import files, formats

    searches = formats.searches(selection.format)
    found = [file for path in paths for file in files.find(path, *searches)]
    if len(found) == 1:
        opened = [_open_file(found[0], selection)]
    else:
        with concurrent.futures.ThreadPoolExecutor(threads.num_workers()) as pool:
            opened = list(pool.map(functools.partial(_open_file, selection=selection), found))
    # Tools that write a file a partition leave some with no rows.
    members, names = [], None
    for file, member in zip(found, opened, strict=True):
        if any(member.reader.part_rows):
            names = names or member.reader.names
            if is_reordered(member.reader.names, names):
                member = _open_file(file, dataclasses.replace(selection, columns=names))
            members.append(member)
    if not members:
        raise ValueError(f"{found[0].name}: it has no rows.")
    return members


def _open_file(file: "File", selection: Selection) -> Member:
    from qdp_jax._readers import formats

    with errors_naming(file.name, *formats.FAILURES):
        file = file.current() or file
        reader = formats.open_file(file, selection)
    reopen = functools.partial(_open_file, file, selection)
    return Member(file.name, reader, formats.FAILURES, file, reopen)
