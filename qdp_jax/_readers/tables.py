"""Arrow columns as rows: which columns are the features, and their values as a matrix."""

import abc
import itertools
import json
import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from qdp_jax._readers.reader import (
    BLOCK_BYTES,
    NULL_ADVICE,
    NULL_LABEL,
    Block,
    Reader,
    Refusal,
    Selection,
    check_fits_memory,
    check_size,
    listing,
    quoted,
)

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


class TableReader(Reader):
    """A format with Arrow columns. It provides `batches`, and calls this `__init__` last."""

    def __init__(self, schema: pa.Schema, part_rows: Sequence[int], selection: Selection) -> None:
        self.part_rows = part_rows
        self._schema, self._fill = schema, selection.fill_nulls
        if min(part_rows, default=0) < 0:
            raise Refusal("it declares a negative number of rows, so it is corrupt.")
        check_size(sum(part_rows), 1)
        self._starts = np.cumsum([0, *part_rows])
        if not self._starts[-1] and not len(schema):
            raise Refusal("it has no rows.")
        index = () if selection.columns else _pandas_index(schema)
        self._features, self._label = choose(schema.names, schema.types, selection, index)
        self.names = tuple(schema.field(position).name for position in self._features)
        types = {schema.field(position).type for position in self._features}
        self.dtype = np.result_type(*map(_numpy_type, types))
        self._shape = self._row_shape(self._features[0])
        self.width = len(self._features) * math.prod(self._shape)
        check_size(int(self._starts[-1]), self.width)
        if self._label is not None:
            self.label_shape = self._row_shape(self._label)
            label_type = schema.field(self._label).type
            if is_numeric(_leaf(label_type)):
                self.label_dtype = _numpy_type(label_type)
            else:
                none = _decoded(pa.nulls(0, label_type))
                self.label_dtype = none.to_numpy(zero_copy_only=False).dtype

    @abc.abstractmethod
    def batches(
        self, part: int, start: int, stop: int, columns: list[int], step: int
    ) -> Iterator[Sequence[pa.Array]]:
        """Yields `columns` for the rows `start` to `stop` of a part, about `step` at a time."""

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        part = int(np.searchsorted(self._starts, start, side="right")) - 1
        offset = int(self._starts[part])
        columns = self._features + ([] if self._label is None else [self._label])
        step = max(1, BLOCK_BYTES // (self.width * self.dtype.itemsize))
        for arrays in self.batches(part, start - offset, stop - offset, columns, step):
            rows = range(start, start + len(arrays[0]))
            labels = None if self._label is None else self._labels(arrays[-1], start)
            yield Block(rows, self._matrix(arrays[: len(self._features)], start), labels)
            start = rows.stop

    def _matrix(self, arrays: Sequence[pa.Array], first_row: int) -> np.ndarray:
        values, faults = [], []
        for position, array in zip(self._features, arrays, strict=True):
            try:
                values.append(_values(array, self._shape, self._fill))
            except _Fault as fault:
                faults.append((fault.row, position, fault.reason or f"is null. {NULL_ADVICE}"))
        if faults:
            row, position, reason = min(faults)
            raise self._refusal(first_row + row, position, reason)
        if len(values) == 1:
            return values[0].reshape(len(arrays[0]), self.width)
        return np.ascontiguousarray(np.array(values, self.dtype).T)

    def _labels(self, array: pa.Array, first_row: int) -> np.ndarray:
        assert self._label is not None
        try:
            if is_numeric(_leaf(array.type)):
                return _values(array, self.label_shape, fill=False)
            array = _decoded(array)
            if array.null_count:
                raise _Fault(_first_null(array))
            return array.to_numpy(zero_copy_only=False)
        except _Fault as fault:
            reason = fault.reason or NULL_LABEL
            raise self._refusal(first_row + fault.row, self._label, reason) from None

    def _refusal(self, row: int, position: int, reason: str) -> Refusal:
        return cell_refusal(row, self._schema.field(position).name, reason)

    def _row_shape(self, position: int) -> tuple[int, ...]:
        """The sizes of a column's lists, from its type or else from its first complete row."""
        field = self._schema.field(position)
        if not is_numeric(_leaf(field.type)):
            return ()
        shape = _shape(pa.nulls(0, _storage(field.type)))
        if shape is None and not self._starts[-1]:
            return (1,)
        # A row can be large, so look at one before looking at many.
        for step, (part, rows) in itertools.product((1, 64), enumerate(self.part_rows)):
            if shape is None and rows:
                batches = self.batches(part, 0, 1 if step == 1 else rows, [position], step)
                shape = next(filter(None, (_shape(array) for (array,) in batches)), None)
        if shape is None:
            raise Refusal(f"column {quoted(field.name)} holds only nulls, so it has no width.")
        if 0 in shape:
            raise Refusal(
                f"the first list in column {quoted(field.name)} is empty, so it has no width."
            )
        check_size(1, math.prod(shape))
        check_fits_memory(8 * math.prod(shape), "one row")
        return shape


def cell_refusal(row: int, column: str, reason: str) -> Refusal:
    return Refusal(f"row {row} of column {quoted(column)} {reason}")


def choose(
    names: list[str], types: list[pa.DataType], selection: Selection, index: Collection[int]
) -> tuple[list[int], int | None]:
    """The positions of the features and of the labels. A saved `index` is no feature by default."""
    features, label = selection.positions(names)
    if features is None:
        features = [i for i in range(len(names)) if i != label and i not in index]
        if not features:
            raise Refusal("it has no column of features.")
    kinds = {types[i] for i in features}
    if all(map(is_numeric, kinds)) or (len(features) == 1 and is_numeric(_leaf(*kinds))):
        return features, label
    # The columns at fault come first, since a long list is cut short.
    features = sorted(features, key=lambda i: is_numeric(types[i]))
    found = listing([names[i] for i in features], [_kind(types[i]) for i in features[:12]])
    if selection.columns and _holds_bytes(types[features[0]]):
        raise Refusal(
            f"column {quoted(names[features[0]])} holds bytes, not numbers. If they are image "
            "files or packed values, decode them into lists of numbers first."
        )
    remedy = "Choose others" if selection.columns else "Choose them with `columns`"
    raise Refusal(
        f"features must be numeric columns, or one column of numeric lists; got {found}. {remedy}."
    )


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):  # Hugging Face keeps an image as its bytes and its path.
        return any(_holds_bytes(field.type) for field in kind)
    return "binary" in _kind(kind)


def windows(
    batches: Iterable[pa.RecordBatch], start: int, stop: int, step: int
) -> Iterator[pa.RecordBatch]:
    """The rows `start` to `stop` of consecutive batches, at most `step` at a time."""
    for batch in batches:
        for first in range(max(start, 0), min(stop, batch.num_rows), step):
            yield batch.slice(first, min(step, stop - first))
        start, stop = start - batch.num_rows, stop - batch.num_rows
        if stop <= 0:
            return


class _Fault(Exception):
    """A row that is null, or has some other `reason` to be refused."""

    def __init__(self, row: int, reason: str | None = None) -> None:
        self.row, self.reason = row, reason


def _values(array: pa.Array, shape: tuple[int, ...], fill: bool) -> np.ndarray:
    """An array of shape (len(array), *shape), without a copy where Arrow's layout allows."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        values = _values(array.storage, shape, fill)
        if isinstance(kind, pa.FixedShapeTensorType) and kind.permutation:
            axes = [0, *(axis + 1 for axis in kind.permutation)]
            if axes != np.argsort(axes).tolist():
                # pyarrow writes the inverse of what Arrow's specification reads.
                raise Refusal(
                    f"its tensors have the permutation {kind.permutation}, which writers disagree "
                    "about. Save them from a C-contiguous array."
                )
            values = values.reshape(-1, *kind.shape).transpose(axes).reshape(values.shape)
        return values
    if pa.types.is_dictionary(kind):
        return _values(_decoded(array), shape, fill)
    if pa.types.is_decimal(kind) or pa.types.is_null(kind):
        array = array.cast(pa.float64())

    present = np.flatnonzero(array.is_valid()) if array.null_count else None
    if shape:
        try:
            lengths = array.value_lengths().drop_null().to_numpy()
            if len(ragged := np.flatnonzero(lengths != shape[0])):
                reason = f"is ragged: its list has {lengths[ragged[0]]} values, not {shape[0]}."
                raise _Fault(int(ragged[0]) * shape[0], f"{reason} Pad the rows to one length.")
            values = _values(array.flatten(), shape[1:], fill).reshape(-1, *shape)
        except _Fault as fault:
            row = fault.row // shape[0]
            fault.row = row if present is None else int(present[row])
            if fault.reason is None and present is not None:
                fault.row = min(fault.row, _first_null(array))
            raise
    else:
        values = (array if present is None else array.drop_null()).to_numpy(zero_copy_only=False)
    if present is None:
        return values
    if not fill:
        raise _Fault(_first_null(array))
    filled = np.zeros((len(array), *shape), values.dtype)
    filled[present] = values
    return filled


def _decoded(array: pa.Array) -> pa.Array:
    """A dictionary's own `null_count` leaves out the nulls among its values."""
    if not pa.types.is_dictionary(array.type):
        return array
    values = array.dictionary
    # pyarrow cannot pick from string views, which polars writes.
    is_view = pa.types.is_string_view(values.type)
    return (values.cast(pa.large_string()) if is_view else values).take(array.indices)


def _first_null(array: pa.Array) -> int:
    return int(np.argmax(array.is_null()))


def _shape(array: pa.Array) -> tuple[int, ...] | None:
    """The sizes of the first list at each depth, or None if some depth has only nulls."""
    if isinstance(array.type, pa.BaseExtensionType):
        return _shape(array.storage)
    if not isinstance(array.type, _LISTS):
        return ()
    if isinstance(array.type, pa.FixedSizeListType):
        size = array.type.list_size
    elif len(lengths := array.value_lengths().drop_null()):
        size = lengths[0].as_py()
    else:
        return None
    inner = _shape(array.flatten()) if size else ()
    return None if inner is None else (size, *inner)


def _storage(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def _leaf(kind: pa.DataType) -> pa.DataType:
    return _leaf(_storage(kind).value_type) if isinstance(_storage(kind), _LISTS) else kind


def is_numeric(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return is_numeric(kind.value_type)
    tests = ("is_floating", "is_integer", "is_boolean", "is_decimal", "is_null")
    return any(getattr(pa.types, test)(kind) for test in tests)


def _numpy_type(kind: pa.DataType) -> np.dtype:
    return _values(pa.nulls(0, _leaf(kind)), (), fill=False).dtype


def _kind(kind: pa.DataType) -> str:
    """A type's name, without the field names that a file can put inside it."""
    if isinstance(_storage(kind), _LISTS):
        return f"list of {_kind(_leaf(kind))}"
    return str(kind).partition("<")[0].partition("[")[0]


def _pandas_index(schema: pa.Schema) -> list[int]:
    try:
        described = json.loads((schema.metadata or {}).get(b"pandas", "{}"))
        saved = list(described.get("index_columns", ()))
    except (ValueError, AttributeError, TypeError):
        raise Refusal("its pandas metadata is corrupt. Choose features with `columns`.") from None
    names = enumerate(schema.names)
    return [i for i, name in names if name in saved or name.startswith("__index_level_")]
