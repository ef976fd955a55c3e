"""Data frames and Arrow tables as arrays, with the names of their columns.

This is for whole tables in memory. Choosing columns, filling nulls and streaming are the readers'
work. pyarrow is imported only once there is a table for it.
"""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from qdp_jax._core.arrays import host_array


class Named(NamedTuple):
    """An array, and the names of the entries along its last axis if they have any."""

    array: Any
    names: tuple[str, ...] | None = None


def is_table(data: Any) -> bool:
    """Whether this is a table or a column: pandas', pyarrow's, or one that gives Arrow data."""
    packages = {kind.__module__.partition(".")[0] for kind in type(data).__mro__}
    return _is_pandas(data) or "pyarrow" in packages or hasattr(data, "__arrow_c_stream__")


def as_named(table: Any) -> Named:
    """A table as (rows, features), and a lone column of numbers as a vector. A null is NaN."""
    return _from_pandas(table) if _is_pandas(table) else _from_arrow(table)


def in_order_of(first: Named, second: Named) -> Any:
    """The second array, with its features in the order of the first's names."""
    wanted, names = first.names, second.names
    if wanted is None or names is None or len(names) != len(wanted):
        return second.array
    shared = set(wanted) & set(names)
    moved = [
        a for a, b in zip(wanted, names, strict=True) if a != b and (a in shared or b in shared)
    ]
    if not moved:
        return second.array
    if len(shared) < len(names):
        raise ValueError(
            f"The two tables name their columns differently, first at {moved[0]!r}, and share only "
            "some names or repeat one. Give both the same columns, or pass arrays to match them by "
            "position."
        )
    positions = {name: position for position, name in enumerate(names)}
    return second.array[..., [positions[name] for name in wanted]]


def _is_pandas(data: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame | pandas.Series)


def _from_pandas(frame: Any) -> Named:
    names = tuple(map(str, frame.axes[-1]))
    values = np.asarray(frame)
    if values.dtype != object:
        return Named(host_array(values), names)
    if frame.ndim == 1:
        values = host_array(frame.tolist())
        return Named(values, names) if values.ndim == 1 else _joined([values], names)
    columns = [np.asarray(series) for _, series in frame.items()]
    return _joined([host_array(x.tolist() if x.dtype == object else x) for x in columns], names)


def _from_arrow(data: Any) -> Named:
    import pyarrow as pa

    if isinstance(data, pa.Tensor):
        return Named(data.to_numpy())
    if hasattr(data, "to_table") and not hasattr(data, "__arrow_c_stream__"):  # A data set.
        data = data.to_table()
    elif isinstance(data, pa.RecordBatchReader):
        data = data.read_all()
    if not isinstance(data, pa.Table | pa.RecordBatch):
        column = data if isinstance(data, pa.Array) else pa.chunked_array(data)
        if not pa.types.is_struct(column.type):
            values = _arrow_values(column)
            return Named(values) if values.ndim == 1 else _joined([values], ())
        data = pa.table(column.flatten(), names=[field.name for field in column.type])
    index = (data.schema.pandas_metadata or {}).get("index_columns", ())
    features = [
        position
        for position, name in enumerate(data.schema.names)
        if name not in index and not name.startswith("__index_level_")
    ]
    data = data.select(features)
    return _joined([_arrow_values(column) for column in data.columns], tuple(data.schema.names))


def _arrow_values(column: Any) -> np.ndarray:
    """One entry for each row: a number, or the array that the row's lists hold."""
    import pyarrow as pa

    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    kind = column.type
    if isinstance(kind, pa.FixedShapeTensorType) and kind.permutation:
        axes = [0, *(axis + 1 for axis in kind.permutation)]
        if axes != np.argsort(axes).tolist():
            raise ValueError(
                f"The table's tensors have the permutation {kind.permutation}, which writers "
                "disagree about. Make them from a C-contiguous array."
            )
        return _arrow_values(column.storage).reshape(-1, *kind.shape).transpose(axes)
    if isinstance(kind, pa.BaseExtensionType):
        return _arrow_values(column.storage)
    if pa.types.is_dictionary(kind) and not pa.types.is_string_view(kind.value_type):
        return _arrow_values(column.dictionary_decode())
    if hasattr(column, "value_lengths"):
        lengths = set(column.value_lengths().unique().to_pylist())
        if len(lengths) > 1 or None in lengths:
            raise ValueError("Rows must all have the same length, but a list is ragged or null.")
        values = _arrow_values(column.flatten())
        return values.reshape(len(column), max(lengths, default=1), *values.shape[1:])
    is_plain = pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    if not (is_plain or pa.types.is_decimal(kind) or pa.types.is_null(kind)):
        raise TypeError(f"The data must be numbers, got a column of {kind}. Leave that one out.")
    if not is_plain or (column.null_count and pa.types.is_boolean(kind)):
        column = column.cast(pa.float64())
    return column.to_numpy(zero_copy_only=False)


def _joined(columns: list[np.ndarray], names: tuple[str, ...]) -> Named:
    if columns and all(column.ndim == 1 for column in columns):
        return Named(np.stack(columns, axis=1), names)
    if len(columns) != 1:
        raise ValueError("A table's features must be numeric columns, or one column of lists.")
    (lists,) = columns
    return Named(lists.reshape(len(lists), math.prod(lists.shape[1:])))
