"""Tables that are held in memory: pyarrow's, pandas', and any that come as an Arrow stream."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from qdp_jax._readers import arrays, tables
from qdp_jax._readers.reader import Reader, Selection


class _InMemory(tables.TableReader):
    seekable = True

    def __init__(self, table: pa.Table, selection: Selection) -> None:
        self._table = table
        super().__init__(table.schema, [table.num_rows], selection)

    def batches(
        self, part: int, start: int, stop: int, columns: list[int], step: int
    ) -> Iterator[Sequence[pa.Array]]:
        table = self._table.select(columns).slice(start, stop - start)
        return (batch.columns for batch in table.to_batches(step) if batch.num_rows)


def as_arrow(data: Any) -> Any:
    """Another library's table or column as pyarrow's, without a copy where their layouts agree."""
    if isinstance(data, pa.Table | pa.RecordBatch | pa.Array | pa.ChunkedArray | pa.Tensor):
        return data
    if not hasattr(data, "__arrow_c_stream__"):
        return data.to_table() if hasattr(data, "to_table") else data  # A data set's scanner.
    # A stream of structs is a table, which alone keeps the metadata that names a pandas index.
    return data.read_all() if isinstance(data, pa.RecordBatchReader) else pa.chunked_array(data)


def is_vector(data: Any) -> bool:
    """Whether `data` is a lone column of plain numbers, which counts as a 1-D array."""
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return tables.is_numeric(data.type)
    return hasattr(data, "iloc") and data.ndim == 1 and tables.is_numeric(_column(data).type)


def from_arrow(data: Any, selection: Selection) -> Reader:
    if isinstance(data, pa.Tensor):
        return arrays.from_array(data.to_numpy(), selection)
    if isinstance(data, pa.Array | pa.ChunkedArray):
        if pa.types.is_struct(data.type):  # pa.table refuses one that is sliced or has nulls.
            data = pa.table(data.flatten(), names=[field.name for field in data.type])
        else:
            data = {"values": data}
    return _InMemory(pa.table(data), selection)


def from_pandas(frame: Any, selection: Selection) -> Reader:
    if frame.ndim == 1:
        frame = frame.to_frame()
    labels = list(frame.columns)

    def key(column: Any) -> Any:
        """A frame's own integer labels come before positions."""
        return str(column) if column in labels else column

    chosen = selection.columns and tuple(map(key, selection.columns))
    label = None if selection.labels is None else key(selection.labels)
    selection = dataclasses.replace(selection, columns=chosen, labels=label)
    columns = [_column(series) for _, series in frame.items()]
    return _InMemory(pa.table(columns, names=list(map(str, labels))), selection)


def _column(series: Any) -> pa.Array | pa.ChunkedArray:
    """Given a Series, pyarrow makes each NaN a null, so numbers reach it in other ways."""
    import pandas as pd

    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    try:
        if series.dtype == object:
            return _objects(series)
        if isinstance(series.dtype, np.dtype) and series.dtype.kind in "iuf":
            return pa.array(series.to_numpy(series.dtype.newbyteorder("=")))
        return pa.array(series)
    except (pa.ArrowException, OverflowError):
        # Mixed objects count as text: an error only if they are chosen as features.
        return pa.array(series.astype(str))


def _objects(series: Any) -> pa.Array | pa.ChunkedArray:
    cells = series.tolist()
    # As nested lists, arrays of several shapes are found to be ragged.
    is_even = len({cell.shape for cell in cells if isinstance(cell, np.ndarray)}) == 1
    convert: Any = np.ravel if is_even else np.ndarray.tolist
    cells = [convert(cell) if isinstance(cell, np.ndarray) else cell for cell in cells]
    try:
        return pa.array(cells, from_pandas=False)
    except pa.ArrowException:
        if any(isinstance(cell, np.ndarray | list | tuple) for cell in cells):
            raise
        return pa.array(series)  # Among strings, NaN does stand for a missing value.
