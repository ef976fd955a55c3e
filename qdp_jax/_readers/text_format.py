"""`TextFormat`: what the caller knows of a text file."""

import dataclasses
import numbers
from collections.abc import Iterable

from qdp_jax._core import checks


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextFormat:
    """How a text file is written, for the `format` of `read`, `encode` and `Loader`.

    What it states is taken as given. What it leaves `None` is found from the file.

    Args:
        delimiter: The character between cells. With `" "`, any run of spaces and tabs.
        header: Whether the table's first line names the columns. If it names one too few, as
            R's does, the first column is an index.
        skip_rows: How many lines to leave out at the top, empty ones included.
        decimal: The decimal mark, `"."` or `","`.
        null_values: Cells that are null, beside the usual ones. A number such as `-999` matches
            in any spelling.
        encoding: A name that Python's `open` takes, such as `"cp1252"`.
        index_columns: How many of the first columns are an index, and so are no features.
        text_labels: Whether labels are strings even if they look like numbers, as `1.10` does.

    Raises:
        TypeError: If an argument is of the wrong type.
        ValueError: If it has a value that no file can have.

    Example:
        >>> import pathlib, tempfile
        >>> from qdp_jax import TextFormat, read
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "spectra.csv")
        ...     _ = path.write_text("400;410\\n0,5;-999\\n")
        ...     read(path, format=TextFormat(header=True, null_values=[-999]), nulls="fill_zero")
        array([[0.5, 0. ]])
    """

    delimiter: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    decimal: str | None = None
    null_values: Iterable[str | float] = ()
    encoding: str | None = None
    index_columns: int | None = None
    text_labels: bool | None = None

    def __post_init__(self) -> None:
        mark = self.delimiter
        is_character = isinstance(mark, str) and len(mark) == 1 and mark.isascii()
        if mark is not None and (not is_character or mark.isalnum() or mark in '"\r\n\0.+-'):
            raise ValueError(
                "`delimiter` must be one ASCII character that is no part of a number, no quote "
                f"and no line break, got {mark!r}. For any number of spaces, pass ' '."
            )
        if self.header is not None and not isinstance(self.header, bool):
            raise TypeError(
                f"`header` must be True, False or None, got {self.header!r}. To choose its line, "
                "pass `skip_rows`."
            )
        if self.text_labels is not None and not isinstance(self.text_labels, bool):
            raise TypeError(f"`text_labels` must be True, False or None, got {self.text_labels!r}.")
        if self.index_columns is not None:
            count = checks.whole_number("index_columns", self.index_columns, 0)
            object.__setattr__(self, "index_columns", count)
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"`decimal` must be '.' or ',', got {self.decimal!r}.")
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except LookupError:
            raise ValueError(
                f"`encoding` must be a text encoding such as 'cp1252', got {self.encoding!r}."
            ) from None
        object.__setattr__(self, "skip_rows", checks.whole_number("skip_rows", self.skip_rows, 0))
        object.__setattr__(self, "null_values", _cells(self.null_values))


def _cells(values: object) -> tuple[str, ...]:
    is_many = isinstance(values, Iterable) and not isinstance(values, str | bytes)
    cells = tuple(values) if is_many else (values,)  # type: ignore[arg-type]
    if not all(isinstance(cell, str | numbers.Real) for cell in cells):
        raise TypeError(f"`null_values` must hold strings or numbers, got {values!r}.")
    return tuple(str(cell).strip() for cell in cells)
