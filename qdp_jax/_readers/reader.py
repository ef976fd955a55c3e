"""What every format provides, what the caller asks of it, and the limits on what it may declare."""

import abc
import contextlib
import dataclasses
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from qdp_jax._readers.text_format import TextFormat

Columns: TypeAlias = str | int | Iterable[str | int] | None
Format: TypeAlias = str | TextFormat | None

MAX_WIDTH = 2**30  # The largest state that one device holds.
MAX_COLUMNS = 2**21
MAX_VALUES = 2**46
BLOCK_BYTES = 32 * 2**20
# Fewer bytes than this are copied out of a mapped file: Linux allows 65,530 mappings by default.
MIN_MAPPED_BYTES = 2**16
CHANGED = "it has changed since it was opened. Open it again."
NULL_ADVICE = "Pass nulls='fill_zero' to read nulls as 0."
NULL_LABEL = "is null, and labels are never filled in. Give it a label, or remove the row."


class Refusal(Exception):
    """Input that breaks a rule. `errors_naming` makes it a `ValueError` with the file's name."""


class Ambiguity(Refusal):
    """Text that could mean several things.

    Attributes:
        choices: By what the file could mean, the arguments of a `TextFormat` that say so.
    """

    def __init__(self, doubt: str, choices: Mapping[str, Mapping[str, Any]]) -> None:
        super().__init__(doubt)
        self.choices = choices

    def offering(self, stated: TextFormat) -> "AmbiguousTextError":
        """The error for the caller, which spells out each choice on top of what is `stated`."""
        formats = [dataclasses.replace(stated, **choice) for choice in self.choices.values()]
        offers = [
            f"{_spelt(f)} {meaning}" for f, meaning in zip(formats, self.choices, strict=True)
        ]
        return AmbiguousTextError(f"{self} Pass {', or '.join(offers)}.", formats)


class AmbiguousTextError(ValueError):
    """A `ValueError` with the formats that its message offers."""

    def __init__(self, message: str, formats: Sequence[TextFormat] = ()) -> None:
        super().__init__(message)
        self.formats = formats


def _spelt(format: TextFormat) -> str:
    stated = []
    for field in dataclasses.fields(format):
        value = getattr(format, field.name)
        if value != field.default:
            stated.append(f"{field.name}={list(value) if isinstance(value, tuple) else value!r}")
    return f"format=TextFormat({', '.join(stated)})"


class Block(NamedTuple):
    """Rows, with their numbers and their labels. The arrays may be read-only or strided."""

    rows: range | np.ndarray
    features: np.ndarray
    labels: np.ndarray | None = None

    def take(self, index: Any) -> "Block":
        labels = None if self.labels is None else self.labels[index]
        return Block(self.rows[index], self.features[index], labels)


class Cutter:
    """Hands out consecutive rows of a stream of blocks, without copying them."""

    def __init__(self, blocks: Iterator[Block]) -> None:
        self._blocks = blocks
        self._rest: Block | None = None

    def take(self, count: int) -> Iterator[Block]:
        while count:
            block = next(self._blocks, None) if self._rest is None else self._rest
            if block is None:
                raise ValueError(
                    "The data has fewer rows than it declared. Do not change it while it is read."
                )
            self._rest = block.take(slice(count, None)) if count < len(block.rows) else None
            yield block.take(slice(count))
            count -= min(count, len(block.rows))


@dataclasses.dataclass(frozen=True)
class Selection:
    """The columns to read, each by name or by position, what to do with nulls, and the format."""

    columns: tuple[str | int, ...] | None = None
    labels: str | int | None = None
    fill_nulls: bool = False
    vector_is_column: bool = False  # A 1-D array is otherwise one row.
    format: Format = None

    @classmethod
    def checked(
        cls,
        columns: Columns,
        nulls: str,
        labels: Any = None,
        vector_is_column: bool = False,
        format: Format = None,
    ) -> Self:
        if not isinstance(format, str | TextFormat | None):
            raise TypeError(
                f"`format` must be a suffix such as 'parquet', or a TextFormat, got {format!r}."
            )
        if nulls not in ("reject", "fill_zero"):
            raise ValueError(f"`nulls` must be 'reject' or 'fill_zero', got {nulls!r}.")
        keys = None
        if columns is not None:
            many = isinstance(columns, Iterable) and not isinstance(columns, str | bytes)
            keys = tuple(map(_key, columns if many else [columns]))  # type: ignore[arg-type]
            if not keys:
                raise ValueError("`columns` is empty. Name at least one, or pass None for all.")
        label = None if labels is None else _key(labels)
        return cls(keys, label, nulls == "fill_zero", vector_is_column, format)

    def positions(self, names: Sequence[str]) -> tuple[list[int] | None, int | None]:
        """The positions of the features (None if left open) and of the labels among `names`."""
        by_name: dict[str, list[int]] = {}
        for position, name in enumerate(names):
            by_name.setdefault(name, []).append(position)

        def find(key: str | int) -> int:
            if isinstance(key, int):
                return checked_position(key, len(names))
            if key not in by_name:
                raise Refusal(f"there is no column {key!r}. Choose among {listing(names)}.")
            if len(by_name[key]) > 1:
                raise Refusal(f"several columns are called {key!r}. Choose by position.")
            return by_name[key][0]

        label = None if self.labels is None else find(self.labels)
        features = None if self.columns is None else [find(key) for key in self.columns]
        if label is not None and label in (features or ()):
            raise Refusal(f"column {names[label]!r} holds the labels. Take it out of `columns`.")
        return features, label


class Reader(abc.ABC):
    """One opened file or table. `blocks` may be called from several threads at once.

    Rows lie in parts that can be decoded independently, such as Parquet's row groups.
    """

    part_rows: Sequence[int]
    seekable: bool  # Whether reading can start inside a part without decoding the rows before.
    width: int
    dtype: np.dtype
    label_dtype: np.dtype | None = None
    label_shape: tuple[int, ...] = ()  # Of one row's label.
    names: tuple[str, ...] | None = None  # Of the feature columns.
    gives_views = False  # Whether its blocks are views of memory or of a mapped file.
    packed: "Reader | None" = None  # The same rows as they are stored, if that is not as values.

    @property
    def layout(self) -> tuple:
        """All that its users rely on, apart from the values."""
        labels = self.label_dtype, self.label_shape
        return list(self.part_rows), self.seekable, self.width, self.dtype, self.names, labels

    @abc.abstractmethod
    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        """Yields the rows from `start` to `stop`, which lie in one part, in order."""

    def picker(self) -> Callable[[np.ndarray], Block] | None:
        """A function that copies out rows by their numbers, or None if random access is slow."""
        return None


def _key(column: Any) -> str | int:
    if isinstance(column, str):
        return str(column)
    if isinstance(column, bool) or not hasattr(column, "__index__"):
        raise TypeError(f"A column is chosen by its name or its position, got {column!r}.")
    return operator.index(column)


def checked_position(position: int, count: int) -> int:
    if not -count <= position < count:
        raise Refusal(f"there is no column {position}: positions run from 0 to {count - 1}.")
    return position % count


def listing(names: Sequence[str], kinds: Sequence[Any] | None = None) -> str:
    """The first few names, quoted so that text from a file cannot pass for part of a message."""
    shown = [quoted(name) for name in names[:12]]
    if kinds is not None:
        shown = [f"{name} ({kind})" for name, kind in zip(shown, kinds, strict=False)]
    return ", ".join(shown) + (f" and {len(names) - 12} more" if len(names) > 12 else "")


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:60] + "…")


def check_size(rows: int, width: int) -> None:
    if not 1 <= width <= MAX_WIDTH:
        raise Refusal(f"a row must hold from 1 to 2**30 values, got {width}.")
    if not 0 <= rows * width <= MAX_VALUES:
        raise Refusal(f"at most 2**46 values can be read, but it declares {rows} rows of {width}.")


def check_fits_memory(nbytes: int, what: str) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if nbytes > memory:
        raise MemoryError(
            f"{what} needs {nbytes:,} bytes at once, and this machine has {memory:,}. "
            "`Loader` streams Parquet, Arrow, .npy, HDF5 and text files of any size."
        )


@contextlib.contextmanager
def errors_naming(name: str, *failures: type[Exception]) -> Iterator[None]:
    """Names the file in a refusal, and in the `failures` by which a library reports bad bytes."""
    try:
        yield
    except Refusal as refusal:
        raise ValueError(f"{name}: {refusal}") from None
    except AmbiguousTextError as error:
        raise AmbiguousTextError(f"{name}: {error}", error.formats) from None
    except MemoryError as error:
        raise MemoryError(f"{name}: {error}") from None
    except failures as error:
        if getattr(error, "errno", None):  # The system's own complaint, such as a permission.
            raise
        cause = str(error).strip().partition("\n")[0][:300]
        raise ValueError(
            f"{name}: cannot be read ({cause!r}). "
            "Check that it is complete, and of the format that its suffix or `format` says."
        ) from error
