"""`read`: a whole data set as NumPy arrays."""

from typing import Any, Literal, overload

import numpy as np

from qdp_jax._readers.opening import is_file_or_table, is_sliced, open_source
from qdp_jax._readers.reader import Columns, Format, Selection


@overload
def read(
    path: Any, *, columns: Columns = ..., nulls: str = ..., format: Format = ..., labels: None = ...
) -> np.ndarray: ...
@overload
def read(
    path: Any, *, columns: Columns = ..., nulls: str = ..., format: Format = ..., labels: str | int
) -> tuple[np.ndarray, np.ndarray]: ...
def read(
    path: Any,
    *,
    columns: Columns = None,
    nulls: Literal["reject", "fill_zero"] | str = "reject",
    format: Format = None,
    labels: str | int | None = None,
) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    """Reads a data set into memory, one row a sample.

    Args:
        path: A file, folder, glob or `s3://` or `gs://` URL, or a list of these. Or a table, such
            as a pandas or polars frame, a DuckDB result or a `pyarrow.dataset`. Or an h5py, Zarr
            or SciPy sparse array. An array's first axis counts the rows, and the others are
            flattened.
        columns: The features, by name or position: one column of lists, or any number of numeric
            columns. By default, all of them.
        nulls: `"reject"` or `"fill_zero"`. NaN is not null.
        format: A suffix without its dot, such as `"parquet"`, or a `TextFormat`. By default it
            follows each file's name: Parquet, Arrow IPC or Feather, .npy, .npz, HDF5, .pt or .pth,
            TensorProto .pb, or delimited text.
        labels: The name or position of a column, which is then no feature.

    Returns:
        A new array of shape (rows, features), of the type that the data has. Text gives float64.
        With `labels`, a pair of that and an array with an entry for each row.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the data is corrupt, empty, ragged, ambiguous or not numeric.
        MemoryError: If the result would not fit. `Loader` streams such files.

    Example:
        >>> import pyarrow as pa
        >>> from qdp_jax import read
        >>> table = pa.table({"a": [1, 2], "b": [3, 4], "y": ["cat", "dog"]})
        >>> rows, kinds = read(table, labels="y")
        >>> rows.tolist(), kinds.tolist()
        ([[1, 3], [2, 4]], ['cat', 'dog'])
    """
    if not (is_file_or_table(path) or is_sliced(path)):
        raise TypeError(
            "`read` takes a path, a URL, a list of these, a table, or an array that is read by "
            f"slices; got {type(path).__name__}."
        )
    whole = open_source(path, Selection.checked(columns, nulls, labels, format=format)).gather()
    return whole.features if whole.labels is None else (whole.features, whole.labels)
