"""Stored arrays whose cells are not their values: packed, marked as missing, or never written.

The attributes are those of the CF conventions, which netCDF and xarray write to HDF5 and Zarr.
"""

import math
import sys
from typing import Any

import numpy as np

from qdp_jax._readers.reader import Refusal, quoted

_MARKS_OF_NULLS = ("_FillValue", "missing_value")


class _Unpacked:
    """An array whose slices hold the values that it means, with its nulls masked."""

    def __init__(self, stored: Any, attributes: dict[str, Any]) -> None:
        self._stored, self.shape = stored, stored.shape
        self._scale = _number(attributes, "scale_factor")
        self._offset = _number(attributes, "add_offset")
        marks = [np.ravel(attributes[name]) for name in _MARKS_OF_NULLS if name in attributes]
        self._nulls = [value for mark in marks if mark.dtype.kind in "iuf" for value in mark]
        self._cell_dtype = np.dtype(stored.dtype)
        if self._cell_dtype.kind == "f":  # A float64 mark stands for the nearest float32.
            with np.errstate(over="ignore"):
                self._nulls = list(np.array(self._nulls).astype(self._cell_dtype))
        elif np.ravel(attributes.get("_Unsigned", "")).tolist() in (["true"], [b"true"]):
            self._cell_dtype = np.dtype(self._cell_dtype.str.replace("i", "u"))
        is_scaled = self._scale is not None or self._offset is not None
        self.dtype = np.dtype(np.float64) if is_scaled else self._cell_dtype

    def __getitem__(self, index: Any) -> np.ma.MaskedArray:
        cells = np.asarray(self._stored[index])
        is_null = np.isin(cells, self._nulls)
        if np.isnan(self._nulls).any():
            is_null = is_null | np.isnan(cells)
        values = cells.view(self._cell_dtype).astype(self.dtype, copy=False)
        if self._scale is not None:
            values = values * self._scale
        if self._offset is not None:
            values = values + self._offset
        return np.ma.MaskedArray(values, is_null)


def unpacked(stored: Any) -> Any:
    """The array that a stored one means. It is `stored` itself if its attributes say nothing."""
    if isinstance(stored, getattr(sys.modules.get("h5py"), "Dataset", ())):
        check_written(stored)
    attributes = read_attributes(stored)
    if attributes and stored.dtype.kind in "iuf":
        return _Unpacked(stored, attributes)
    return stored


def read_attributes(stored: Any) -> dict[str, Any]:
    """Those of an array's attributes that bear on its values."""
    given = getattr(stored, "attrs", {})
    names = ("scale_factor", "add_offset", "_Unsigned", *_MARKS_OF_NULLS)
    return {name: given[name] for name in names if name in given}


def check_written(data_set: Any) -> None:
    """Refuses an h5py data set with parts that were never written, which HDF5 reads as zeros."""
    import h5py

    if not data_set.size or data_set.is_virtual or data_set.external:
        return
    if data_set.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
        return
    if data_set.chunks is None:
        is_complete = data_set.id.get_storage_size() > 0
    else:
        sizes = zip(data_set.shape, data_set.chunks, strict=True)
        chunks = math.prod(-(-size // chunk) for size, chunk in sizes)
        is_complete = data_set.id.get_num_chunks() >= chunks
    if not is_complete:
        raise Refusal(
            f"parts of the data set {quoted(data_set.name or '')} were never written, and it has "
            "no fill value. Write them, or pass the rows that are there, as `data_set[:rows]`."
        )


def _number(attributes: dict[str, Any], name: str) -> float | None:
    if name not in attributes:
        return None
    value = np.ravel(attributes[name])
    if value.dtype.kind not in "iuf" or value.size != 1:
        raise Refusal(f"its {name} must be one number, got {quoted(str(attributes[name]))}.")
    return float(value[0])
