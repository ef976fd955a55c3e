"""pyarrow and pandas objects that are already in memory."""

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


def is_vector(data: Any) -> bool:
    """Whether `data` is a lone column of plain numbers, which counts as a 1-D array."""
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return tables.is_numeric(data.type)
    return hasattr(data, "iloc") and data.ndim == 1 and tables.is_numeric(_column(data).type)


def from_arrow(data: Any, selection: Selection) -> Reader:
    if isinstance(data, pa.Tensor):
        return arrays.from_array(data.to_numpy(), selection)
    if isinstance(data, pa.Array | pa.ChunkedArray) and not pa.types.is_struct(data.type):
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
    if isinstance(series.dtype, np.dtype) and series.dtype.kind == "f":
        return pa.array(series.to_numpy())  # From a Series, pyarrow would make each NaN a null.
    try:
        if series.dtype == object:
            rows = [x.ravel() if isinstance(x, np.ndarray) else x for x in series]
            if any(isinstance(x, np.ndarray | list | tuple | float) for x in rows[:1]):
                return pa.array(rows, from_pandas=False)
        return pa.array(series)
    except (pa.ArrowException, OverflowError):
        # Mixed objects count as text: an error only if they are chosen as features.
        return pa.array(series.astype(str))
