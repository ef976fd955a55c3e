"""One numbering of rows over any number of files, decoded on threads."""

import concurrent.futures
import dataclasses
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from qdp_jax._readers import arrays, threads
from qdp_jax._readers.reader import (
    BLOCK_BYTES,
    MIN_MAPPED_BYTES,
    Block,
    Columns,
    Reader,
    Refusal,
    Selection,
    blame,
    check_fits_memory,
    listing,
)

# Reading across a gap smaller than this is cheaper than starting a new read.
_GAP_BYTES = 2**18


class Source:
    """Readers of the same columns, end to end."""

    def __init__(self, readers: Sequence[tuple[str, Reader]], *failures: type[Exception]) -> None:
        """Readers of files come with the `failures` that mean bad bytes."""
        self._readers, self._failures = readers, failures
        self.file_names = [name for name, _ in readers] if failures else []
        self.name, first = readers[0]
        named = next((pair for pair in readers if pair[1].names), readers[0])
        for name, reader in readers:
            _check_alike(*named, name, reader)
        if len(readers) > 1:
            self.name += f" and {len(readers) - 1} more"
        self.width, self.names = first.width, named[1].names
        self.dtype = np.result_type(*{reader.dtype for _, reader in readers})
        label_dtypes = {r.label_dtype for _, r in readers if r.label_dtype is not None}
        self.label_dtype = np.result_type(*label_dtypes) if label_dtypes else None
        parts = [(i, rows) for i, (_, r) in enumerate(readers) for rows in r.part_rows if rows]
        self._part_reader = [index for index, _ in parts]
        self.part_starts = np.cumsum([0, *(rows for _, rows in parts)])
        self.part_is_seekable = [readers[index][1].seekable for index in self._part_reader]
        self.file_starts = np.cumsum([0, *(sum(reader.part_rows) for _, reader in readers)])
        self.num_rows = int(self.file_starts[-1])

    def locate(self, row: int) -> tuple[str, int]:
        """The name of the file that holds a row, and the row's number in it."""
        index = int(np.searchsorted(self.file_starts, row, side="right")) - 1
        return self._readers[index][0], row - int(self.file_starts[index])

    def blocks(self, spans: Iterable[range] | None = None) -> Generator[Block]:
        """Yields the rows of each span in turn, or all rows. Close it to stop its threads."""
        row_bytes = self.width * self.dtype.itemsize
        return threads.chain_ahead(
            (self._decode(part, group), (group[-1].stop - group[0].start) * row_bytes)
            for part, group in self._reads([range(self.num_rows)] if spans is None else spans)
        )

    def _reads(self, spans: Iterable[range]) -> Iterator[tuple[int, list[range]]]:
        """Cuts spans at the ends of parts, and groups those that one pass over a part serves."""
        row_bytes = self.width * self.dtype.itemsize
        block_rows = max(1, BLOCK_BYTES // row_bytes)
        group: list[range] = []
        group_part = -1
        for span in spans:
            start = span.start
            while start < span.stop:
                part = int(np.searchsorted(self.part_starts, start, side="right")) - 1
                stop = min(span.stop, int(self.part_starts[part + 1]))
                joins = part == group_part and start >= group[-1].stop
                if self.part_is_seekable[part]:
                    stop = min(stop, start + block_rows)
                    joins = joins and stop - group[0].start <= block_rows
                    joins = joins and (start - group[-1].stop) * row_bytes <= _GAP_BYTES
                if not joins:
                    if group:
                        yield group_part, group
                    group, group_part = [], part
                group.append(range(start, stop))
                start = stop
        if group:
            yield group_part, group

    def _decode(self, part: int, spans: list[range]) -> Iterator[Block]:
        index = self._part_reader[part]
        name, reader = self._readers[index]
        offset = int(self.file_starts[index])
        position, stop = spans[0].start, spans[-1].stop
        remaining = iter(spans)
        span: range | None = next(remaining)
        with blame(name, *self._failures):
            for _, features, labels in reader.blocks(position - offset, stop - offset):
                rows = range(position, position + len(features))
                copy = features.nbytes < MIN_MAPPED_BYTES
                if labels is not None:
                    labels = labels.astype(self.label_dtype, copy=copy)
                block = Block(rows, features.astype(self.dtype, copy=copy), labels)
                while span is not None and span.start < rows.stop:
                    yield block.take(slice(max(span.start - position, 0), span.stop - position))
                    if span.stop > rows.stop:
                        break
                    span = next(remaining, None)
                position = rows.stop
            if position != stop:
                raise Refusal(
                    f"it declares at least {stop - offset} rows, but its data ends at row "
                    f"{position - offset}. It is corrupt, or has changed since it was opened."
                )


def is_file_or_table(data: Any) -> bool:
    """Whether `data` is a path, a list of paths, or a pyarrow or pandas object."""
    return bool(_locations(data)) or _package(data) is not None


def open_source(data: Any, selection: Selection) -> Source:
    """Opens what `is_file_or_table` accepts, or a NumPy array."""
    if locations := _locations(data):
        return _open_files(locations, selection)
    data = vector_as_array(data, selection)
    if _package(data):
        return _open_table(data, selection)
    with blame("The array"):
        return Source([("The array", arrays.from_array(data, selection))])


def vector_as_array(data: Any, selection: Selection) -> Any:
    """A pandas or pyarrow vector of numbers as a NumPy one. Other data comes back as it is."""
    if _package(data):
        from qdp_jax._readers import memory

        if memory.is_vector(data):
            return gather(_open_table(data, Selection(fill_nulls=selection.fill_nulls)))[:, 0]
    return data


def read(path: Any, *, columns: Columns = None, nulls: str = "reject") -> np.ndarray:
    """Reads a data set into memory, one row a sample.

    Args:
        path: A file, folder, glob or `s3://` or `gs://` URL, a list of these, or a pyarrow or
            pandas object. The format follows the suffix: Parquet, Arrow IPC or Feather, .npy,
            .npz, .pt or .pth, TensorProto .pb, CSV or TSV.
        columns: The features, by name or position: one column of lists, or any number of numeric
            columns. By default, all of them.
        nulls: `"reject"` or `"fill_zero"`. NaN is not null.

    Returns:
        A new array of shape (rows, features), of the type that the data has. Text gives float64.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the data is corrupt, empty, ragged or not numeric.
        MemoryError: If the result would not fit. `Loader` streams such files.
    """
    if not is_file_or_table(path):
        raise TypeError(
            "`read` takes a path, a URL, a list of these, or a pyarrow or pandas object; "
            f"got {type(path).__name__}."
        )
    return gather(open_source(path, Selection.checked(columns, nulls)))


def gather(source: Source) -> np.ndarray:
    check_fits_memory(source.num_rows * source.width * source.dtype.itemsize, source.name)
    result = np.empty((source.num_rows, source.width), source.dtype)
    for rows, features, _ in source.blocks():
        result[rows[0] : rows[-1] + 1] = features
    return result


def is_reordered(names: Sequence[str] | None, others: Sequence[str] | None) -> bool:
    """Whether two tables have the same columns, in different orders."""
    return names != others and sorted(names or ()) == sorted(others or ())


def _locations(data: Any) -> list[str | os.PathLike]:
    paths = data if isinstance(data, list | tuple) else [data]
    return list(paths) if all(isinstance(path, str | os.PathLike) for path in paths) else []


def _package(data: Any) -> str | None:
    """Recognises a pandas or pyarrow object without importing either."""
    packages = {kind.__module__.partition(".")[0] for kind in type(data).__mro__}
    if "pandas" in packages and hasattr(data, "iloc"):
        return "pandas"
    return "pyarrow" if "pyarrow" in packages else None


def _open_table(data: Any, selection: Selection) -> Source:
    from qdp_jax._readers import memory

    opener = memory.from_pandas if _package(data) == "pandas" else memory.from_arrow
    with blame("The table"):
        return Source([("The table", opener(data, selection))])


def _open_files(locations: list[str | os.PathLike], selection: Selection) -> Source:
    from qdp_jax._readers import files, formats

    found = [file for location in locations for file in files.find(location, formats.is_data)]

    def open_file(file: files.File, chosen: Selection = selection) -> tuple[str, Reader | None]:
        with blame(file.name, *formats.FAILURES):
            return file.name, formats.open_file(file, chosen)

    if len(found) == 1:
        opened = [open_file(found[0])]
    else:
        with concurrent.futures.ThreadPoolExecutor(threads.num_workers()) as pool:
            opened = list(pool.map(open_file, found))
    # Tools that write a file a partition leave some with no rows.
    readers, names = [], None
    for file, (name, reader) in zip(found, opened, strict=True):
        if reader is not None and any(reader.part_rows):
            names = names or reader.names
            if is_reordered(reader.names, names):
                _, reader = open_file(file, dataclasses.replace(selection, columns=names))
            readers.append((name, reader))
    if not readers:
        raise ValueError(f"{found[0].name}: it has no rows.")
    return Source(readers, *formats.FAILURES)  # type: ignore[arg-type]


def _check_alike(first_name: str, first: Reader, name: str, reader: Reader) -> None:
    if reader.width != first.width:
        difference = f"rows of {reader.width} values", f"{first.width}"
    elif first.names and reader.names and reader.names != first.names:
        difference = f"the columns {listing(reader.names)}", listing(first.names)
    elif _label_kind(reader) != _label_kind(first):
        difference = f"labels of type {reader.label_dtype}", f"{first.label_dtype}"
    elif reader.label_shape != first.label_shape:
        difference = f"labels of shape {reader.label_shape}", f"{first.label_shape}"
    else:
        return
    raise ValueError(
        f"{name}: it has {difference[0]}, but {first_name} has {difference[1]}. "
        "Files that are read together must be alike; `columns` can choose what they share."
    )


def _label_kind(reader: Reader) -> str | None:
    if reader.label_dtype is None:
        return None
    return "number" if reader.label_dtype.kind in "biuf" else reader.label_dtype.kind
