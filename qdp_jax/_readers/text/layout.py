"""Finds the table in the first lines of a text file, by the rules that docs/data.md states.

Where a line or a column could be data, and could be something else, the file is refused.
"""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from qdp_jax._readers.reader import Ambiguity, Refusal, quoted
from qdp_jax._readers.text import numbers_as_names
from qdp_jax._readers.text.numbers import is_value
from qdp_jax._readers.text.records import Record, commonest_length, split, written
from qdp_jax._readers.text_format import TextFormat

# A letter comes before any digit, unlike in 1.5x, and no decimal follows it, unlike in "ca. 1.5".
_NAME = re.compile(r"[\W_]*[^\W\d_](?!.*\s[-+]?\d+[.,]\d+$)")
# A line such as 1,5 or 13 000, and the signs that it is not two numbers.
_ONE_NUMBER = re.compile(r"[-+]?[0-9]+([, ][0-9]{3})*([.,][0-9]+)?([eE][-+]?[0-9]+)?")
_PART_OF_A_NUMBER = re.compile("[, ]0[0-9]|^-0,")
# pandas and R leave an index unnamed. Read back and saved again, it is called "Unnamed: 0".
_UNNAMED = re.compile("(Unnamed: [0-9.]+)?")
_SAVED_INDEX = re.compile("Unnamed: 0[0-9.]*")


class Layout(NamedTuple):
    delimiter: str
    lines_above: int  # Before the first row.
    names: list[str]
    is_numeric: list[bool]
    index_columns: list[int]
    unnamed: list[int]  # Columns that are named like an index, but whose cells could be data.


class _Rows:
    """The lines that look like rows: those with numbers, of the commonest length."""

    def __init__(self, records: list[Record]) -> None:
        if not (lines := written(records)):
            raise Refusal("it has no rows.")
        lines = [line for line in lines if any(map(is_value, line.cells))] or lines
        self.length = commonest_length(lines)
        self.records = [line for line in lines if len(line.cells) == self.length]
        self.width = max(record.extent for record in self.records)
        self.is_numeric = [_is_numeric(self.column(i)) for i in range(self.width)]

    def column(self, position: int) -> list[str]:
        return [record.cells[position] for record in self.records]

    def over_numbers(self, record: Record) -> list[str]:
        """A line's cells in the numeric columns."""
        return list(itertools.compress(record.cells, self.is_numeric))

    def include(self, record: Record) -> bool:
        numeric = self.over_numbers(record) if len(record.cells) == self.length else []
        return all(map(is_value, list(filter(None, numeric)) or record.filled))

    def could_hold(self, comment: Record) -> bool:
        """Whether a comment could be a row that starts with text, such as "# 1"."""
        fits = len(comment.cells) == self.length and not self.is_numeric[0]
        return fits and self.include(comment)

    def are_all_null(self, record: Record) -> bool:
        """Whether a line could be a row whose numbers are all missing."""
        fits = len(record.cells) == self.length and any(self.is_numeric)
        return fits and not any(self.over_numbers(record))


def find(lines: Sequence[str], stated: TextFormat, wanted: Collection[str], is_tsv: bool) -> Layout:
    """The layout of a table that starts within `lines`. Its header has the `wanted` names."""
    delimiter, records = split(lines, stated)
    rows = _Rows(records)
    if stated.delimiter is None and rows.width > 1:
        _check_numbers_are_whole(records, rows, delimiter, is_tsv)
    if stated.header is None:
        header, lines_above = _find_top(records, rows, wanted)
    else:
        header, lines_above = _stated_top(records, rows, stated.header)
    if header is None:
        names = [f"#{i}" for i in range(rows.width)]
        index = list(range(min(stated.index_columns or 0, rows.width)))
        return Layout(delimiter, lines_above, names, rows.is_numeric, index, [])

    rows = _Rows([record for record in records if record.line > lines_above])
    missing = max(0, rows.width - len(header.cells))
    index_columns = stated.index_columns
    if missing == 1 and stated.header and index_columns is None:
        index_columns = 1
    if missing > (index_columns or 0):
        raise _misfit(header, rows)
    names = [""] * missing + header.cells[: max(rows.width, header.extent)]
    is_numeric = rows.is_numeric + [True] * (len(names) - rows.width)
    if index_columns is None:
        index, unnamed = _find_index(names, rows)
    else:
        index, unnamed = list(range(min(index_columns, len(names)))), []
    return Layout(delimiter, lines_above, names, is_numeric, index, unnamed)


def _check_numbers_are_whole(
    records: list[Record], rows: _Rows, delimiter: str, is_tsv: bool
) -> None:
    """Refuses lines such as 1,5 where anything says that the delimiter may be part of a number."""
    if not all(_ONE_NUMBER.fullmatch(row.text.strip()) for row in rows.records):
        return
    shown = rows.records[0]
    above = [line for line in written(records) if line.line < shown.line]
    if above and len(above[-1].cells) >= rows.width:
        return  # A header names each column.
    parted = [row for row in rows.records if _PART_OF_A_NUMBER.search(row.text.strip())]
    if parted or above or is_tsv:
        shown = parted[0] if parted else shown
        raise Ambiguity(
            f"line {shown.line} is ambiguous: {quoted(shown.text.strip())} could be one number or "
            "several. Separators of thousands are not read.",
            {
                "if a comma marks decimals": {"delimiter": ";", "decimal": ","},
                "if they are several": {"delimiter": delimiter},
            },
        )


def _stated_top(records: list[Record], rows: _Rows, has_header: bool) -> tuple[Record | None, int]:
    """The header, and the number of lines above the rows."""
    lines = (line for line in records if not line.is_comment or rows.could_hold(line))
    first = next(line for line in lines if len(line.cells) > 1 or line.text.strip())
    if not has_header:
        return None, first.line - 1
    if rows.include(first) and (comment := _naming_comment(records, first, rows)):
        _check_is_no_header(first, rows)
        return comment, comment.last_line
    return first, first.last_line


def _find_top(
    records: list[Record], rows: _Rows, wanted: Collection[str]
) -> tuple[Record | None, int]:
    """As `_stated_top`, for a file whose first lines must tell."""
    first = next(filter(rows.include, written(records)), None)
    if first is None:
        last = written(records)[-1]
        raise Refusal(
            f"it has no rows of numbers: line {last.line} is {quoted(last.text.strip())}. If that "
            "is one, state its `delimiter`, `header` or `null_values` in a TextFormat."
        )
    above = written([record for record in records if record.line < first.line])
    named = [line for line in [*above, first] if wanted and set(wanted) <= set(line.cells)]
    if named:
        header = max(named, key=lambda line: len(line.filled))
    elif above:
        header = _last_text(above, first, rows)
        _check_is_no_row(header, rows)
    elif _is_pandas_header(first, rows):
        header = first
    else:
        return _top_without_text(records, first, rows)
    _check_is_one_line(header, rows)
    return header, header.last_line


def _top_without_text(
    records: list[Record], first: Record, rows: _Rows
) -> tuple[Record | None, int]:
    """The top of a file that has only comments and empty lines above its first numbers."""
    if len(first.cells) < rows.width:
        raise _misfit(first, rows)
    comments = [record for record in records if record.is_comment and record.line < first.line]
    for comment in comments:
        if rows.could_hold(comment):
            raise _ambiguous(comment, "it could be a comment, or a row whose text starts with #")
    _check_is_no_header(first, rows)
    if header := _naming_comment(records, first, rows):
        return header, header.last_line
    # Empty cells at the very top are a row of nulls, but under a comment they are only a gap.
    return (None, first.line - 1) if comments else _stated_top(records, rows, False)


def _naming_comment(records: list[Record], first: Record, rows: _Rows) -> Record | None:
    """A comment with a name for each column, just above the rows, as numpy.savetxt writes."""
    for line in records:
        if line.is_comment and line.last_line == first.line - 1 and line.extent == rows.width:
            return None if any(map(is_value, rows.over_numbers(line))) else line
    return None


def _last_text(lines: list[Record], first: Record, rows: _Rows) -> Record:
    """The last of the lines above the rows, which must be the header. The others are titles."""
    candidates = [line for line in lines if not rows.are_all_null(line)]
    if not candidates:
        raise _ambiguous(lines[0], "it could be a row of nulls")
    *titles, header = candidates
    if titles and len(titles[-1].cells) >= rows.width and all(rows.over_numbers(titles[-1])):
        title = titles[-1]
        is_set_apart = header.line - title.last_line > first.line - header.last_line
        if not is_set_apart:
            raise Ambiguity(
                f"line {header.line} is ambiguous: {quoted(header.text.strip())} could be a header "
                "under a title, a header's second line, or a row with `null_values` of its own.",
                {
                    "if it names the columns": {"skip_rows": header.line - 1, "header": True},
                    "if it is a row": {"skip_rows": title.line - 1, "header": True},
                },
            )
    return header


def _check_is_no_row(header: Record, rows: _Rows) -> None:
    """Refuses a line of text that could be a title, or a row with a fault in it."""
    if len(header.cells) < rows.width or (len(header.filled) == 1 and header.extent < rows.width):
        raise _misfit(header, rows)
    cells = rows.over_numbers(header)
    if cells and (any(map(is_value, cells)) or not any(map(_NAME.match, cells))):
        word = next(cell for cell in cells + header.filled if cell and not is_value(cell))
        place = f"{quoted(word)} in column {header.cells.index(word)}"
        raise _ambiguous(header, f"it could be a row, but {place} is not a number")


def _check_is_one_line(header: Record, rows: _Rows) -> None:
    """Refuses a header whose names could go on in the next line."""
    below = [row for row in rows.records if row.line > header.line]
    if not below or len(header.cells) < rows.width:
        return
    names = list(itertools.dropwhile(lambda name: not name, rows.over_numbers(header)))
    if "" in names or len(set(names)) < len(names):
        doubt: str | None = "the names above it repeat or leave gaps"
    else:
        cells, *cells_below = map(rows.over_numbers, below)
        doubt = numbers_as_names.under_a_header(cells, cells_below)
    if doubt:
        raise Ambiguity(
            f"line {below[0].line} is ambiguous: {doubt}, so it could be the header's second line.",
            {
                "if it is a row": {"skip_rows": header.line - 1, "header": True},
                "if it names the columns": {"skip_rows": below[0].line - 1, "header": True},
            },
        )


def _check_is_no_header(first: Record, rows: _Rows) -> None:
    """Refuses a first line of numbers that could be names."""
    below = [row for row in rows.records if row.line > first.line]
    if not below or len(first.cells) != rows.length:
        return
    if not first.cells[0] and below[0].cells[0]:
        raise _ambiguous(first, "it could be names beside an index, or start with a null")
    if first.text.count('"') == 2 * rows.length > below[0].text.count('"'):
        raise _ambiguous(first, "its numbers are in quotes, and those below are not")
    cells, *cells_below = map(rows.over_numbers, [first, *below])
    if doubt := numbers_as_names.at_the_top(cells, cells_below):
        raise _ambiguous(first, doubt)


def _is_pandas_header(first: Record, rows: _Rows) -> bool:
    """Whether it is ",0,1,2", which pandas writes for a frame with an index and no names."""
    names = first.cells[1 : first.extent]
    has_index = len(rows.records) > 1 and all(rows.column(0)[1:])
    return not first.cells[0] and has_index and numbers_as_names.count_up(names, 0)


def _find_index(names: list[str], rows: _Rows) -> tuple[list[int], list[int]]:
    """The unnamed columns that hold text or count the rows, and the other unnamed columns."""
    leading = len(list(itertools.takewhile(_UNNAMED.fullmatch, names)))
    index, unnamed = [], []
    for position, name in enumerate(names[: rows.width]):
        if position < leading or _SAVED_INDEX.fullmatch(name):
            cells = rows.column(position)
            counts = numbers_as_names.count_up(cells, 0) or numbers_as_names.count_up(cells, 1)
            if counts or not any(map(is_value, cells)):
                index.append(position)
            else:
                unnamed.append(position)
    return index, unnamed


def _is_numeric(column: Sequence[str]) -> bool:
    """Goes by the majority, so that a stray word is reported with its row."""
    filled = [cell for cell in column if cell]
    return 2 * sum(map(is_value, filled)) >= len(filled)


def _misfit(line: Record, rows: _Rows) -> Refusal:
    as_header: dict[str, int] = {"skip_rows": line.line - 1, "header": True}
    if (missing := rows.width - len(line.cells)) > 1:
        as_header["index_columns"] = missing
    return Ambiguity(
        f"line {line.line} has {line.extent} cells, but the rows below it have {rows.width}.",
        {
            "if it is a header that names no index": as_header,
            "if it is a title": {"skip_rows": line.last_line, "header": None},
        },
    )


def _ambiguous(line: Record, doubt: str) -> Refusal:
    return Ambiguity(
        f"line {line.line} is ambiguous: {doubt}.",
        {
            "if it is the header": {"skip_rows": line.line - 1, "header": True},
            "if it is a row": {"skip_rows": line.line - 1, "header": False},
            "to leave it out": {"skip_rows": line.last_line, "header": False},
        },
    )
