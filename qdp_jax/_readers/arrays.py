"""Arrays as rows: the first axis counts the rows, and the others are flattened."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from qdp_jax._readers.packed import unpacked
from qdp_jax._readers.reader import (
    BLOCK_BYTES,
    NULL_ADVICE,
    NULL_LABEL,
    Block,
    Reader,
    Refusal,
    Selection,
    check_size,
    checked_position,
    listing,
)


class ArrayReader(Reader):
    """An array of which `fetch(index)` returns `array[index]`, for a slice of the first axis.

    With `is_in_place`, a fetch is a view and copies nothing, and each row is contiguous. Masked
    values are nulls.
    """

    seekable = True

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        fetch: Callable[[slice], np.ndarray],
        selection: Selection,
        labels: Any = None,
        is_in_place: bool = False,
    ) -> None:
        if not holds_numbers(dtype):
            raise Refusal(
                f"features must be numbers of at most 64 bits, got {dtype}. Save a plain "
                "numeric array: objects are never unpickled."
            )
        self._is_one_row = not shape or (len(shape) == 1 and not selection.vector_is_column)
        rows, *row_shape = (1, *shape) if self._is_one_row else shape
        self._stored_width = math.prod(row_shape)
        if min(shape, default=0) < 0:
            raise Refusal(f"sizes cannot be negative, got the shape {shape}.")
        check_size(rows, self._stored_width)
        if labels is not None and labels.shape[:1] != (rows,):
            raise Refusal(f"there are {rows} rows, but the labels have the shape {labels.shape}.")
        self._fetch, self._labels, self._is_in_place = fetch, labels, is_in_place
        self._features, self._label = _positions(selection, self._stored_width)
        self._fill = selection.fill_nulls
        self.part_rows = [rows]
        self.width = self._stored_width if self._features is None else len(self._features)
        self.dtype = dtype.newbyteorder("=")
        self.gives_views = is_in_place and dtype.isnative and self._features is None
        if labels is not None or self._label is not None:
            self.label_dtype = self.dtype if labels is None else labels.dtype
            self.label_shape = () if labels is None else labels.shape[1:]

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        step = max(1, BLOCK_BYTES // (self._stored_width * self.dtype.itemsize))
        for first in range(start, stop, step):
            rows = range(first, min(first + step, stop))
            index = slice(rows.start, rows.stop)
            yield self._block(rows, index, self._fetch(slice(None) if self._is_one_row else index))

    def picker(self) -> Callable[[np.ndarray], Block] | None:
        if not self._is_in_place:
            return None
        stored = self._fetch(slice(None)).reshape(-1, self._stored_width)
        return lambda rows: self._block(rows, rows, stored[rows])

    def _block(self, rows: range | np.ndarray, index: Any, values: np.ndarray) -> Block:
        values = values.reshape(len(rows), self._stored_width).astype(self.dtype, copy=False)
        labels = None if self._labels is None else self._labels[index]
        if self._label is not None:
            labels = values[:, self._label]
        if self._features is not None:
            values = values.take(self._features, axis=1)
        if isinstance(labels, np.ma.MaskedArray):
            if np.ma.is_masked(labels):
                raise Refusal(
                    f"the label of row {rows[np.nonzero(labels.mask)[0][0]]} {NULL_LABEL}"
                )
            labels = labels.data
        if isinstance(values, np.ma.MaskedArray):
            if np.ma.is_masked(values) and not self._fill:
                row = rows[np.nonzero(values.mask)[0][0]]
                raise Refusal(
                    f"row {row} has a null: a masked value or a fill value. {NULL_ADVICE}"
                )
            values = np.asarray(values.filled(0))
        return Block(rows, values, labels)


def holds_numbers(dtype: np.dtype) -> bool:
    return (jnp.issubdtype(dtype, jnp.number) or dtype.kind == "b") and dtype.char not in "gGm"


def from_array(array: Any, selection: Selection) -> Reader:
    """`array` is NumPy's, is sparse, or has a shape and a type and gives NumPy arrays by slices."""
    return _from_stored([array], None, selection)


def _from_stored(arrays: list[Any], labels: Any, selection: Selection) -> Reader:
    """One array of rows, or several that are a column each, with the values that they mean."""
    meant = list(map(unpacked, arrays))
    reader = _joined(meant, None if labels is None else unpacked(labels), selection)
    if any(new is not old for new, old in zip(meant, arrays, strict=True)):
        reader.packed = _joined(arrays, labels, selection)
    return reader


def _joined(arrays: list[Any], labels: Any, selection: Selection) -> Reader:
    labels = None if labels is None else _with_an_axis(labels)
    if len(arrays) == 1:
        return _from_one(arrays[0], labels, selection)

    def fetch(index: slice) -> np.ndarray:
        columns = [array[index] for array in arrays]
        if any(map(np.ma.isMaskedArray, columns)):
            return np.ma.stack(columns, axis=1)
        return np.stack(columns, axis=1)

    dtype = np.result_type(*(array.dtype for array in arrays))
    return ArrayReader((*arrays[0].shape, len(arrays)), dtype, fetch, selection, labels)


def _from_one(array: Any, labels: Any, selection: Selection) -> Reader:
    array = array.tocsr() if hasattr(array, "tocsr") else _with_an_axis(array)

    def fetch(index: slice) -> np.ndarray:
        values = array[index]
        if isinstance(values, np.ma.MaskedArray):
            return values
        return np.asarray(values.toarray() if hasattr(values, "toarray") else values)

    is_plain = isinstance(array, np.ndarray) and not isinstance(array, np.ma.MaskedArray)
    is_in_place = is_plain and array.flags.c_contiguous and isinstance(labels, np.ndarray | None)
    return ArrayReader(tuple(array.shape), array.dtype, fetch, selection, labels, is_in_place)


def _with_an_axis(array: Any) -> Any:
    return array if array.shape else np.atleast_1d(array[()])


def from_named_arrays(loaders: Mapping[str, Callable[[], Any]], selection: Selection) -> Reader:
    """Arrays stored together, as in an .npz file, are chosen like the columns of a table."""
    names = list(loaders)
    chosen, label = selection.positions(names)
    if chosen is None:
        chosen = [position for position in range(len(names)) if position != label]
        if not chosen:
            raise Refusal("it holds no array of features.")
        if len(chosen) > 1:
            raise Refusal(f"it holds the arrays {listing(names)}. Choose one with `columns`.")
    arrays = [loaders[names[position]]() for position in chosen]
    labels = None if label is None else loaders[names[label]]()
    if len(arrays) > 1 and any(
        len(array.shape) != 1 or array.shape != arrays[0].shape or array.dtype.kind not in "biufc"
        for array in arrays
    ):
        shapes = listing([names[i] for i in chosen], [f"{a.dtype}{list(a.shape)}" for a in arrays])
        raise Refusal(f"choose one array, or numeric 1-D arrays of equal length; got {shapes}.")
    has_many_labels = labels is not None and bool(labels.shape) and labels.shape[0] > 1
    is_column = selection.vector_is_column or has_many_labels
    whole = Selection(fill_nulls=selection.fill_nulls, vector_is_column=is_column)
    return _from_stored(arrays, labels, whole)


def _positions(selection: Selection, width: int) -> tuple[np.ndarray | None, int | None]:
    def find(key: str | int) -> int:
        if isinstance(key, str):
            raise Refusal(f"an array's columns have no names, got {key!r}. Choose by position.")
        return checked_position(key, width)

    label = None if selection.labels is None else find(selection.labels)
    if selection.columns is not None:
        features = np.array([find(key) for key in selection.columns])
        if label in features:
            raise Refusal(f"column {label} holds the labels. Take it out of `columns`.")
        return features, label
    if label is None:
        return None, None
    if width == 1:
        raise Refusal("its only column holds the labels, which leaves no features.")
    return np.delete(np.arange(width), label), label
