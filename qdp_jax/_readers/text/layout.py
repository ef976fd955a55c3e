"""Finds the table in the first lines of a text file: its delimiter, header and first row.

A line is passed over only if it cannot be a row. Where it could be, the file is refused.
"""

import collections
import csv
import dataclasses
import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from qdp_jax._readers.reader import MAX_COLUMNS, Refusal, quoted
from qdp_jax._readers.text.numbers import is_value

_DELIMITERS = "\t;|, "
_ONE_NUMBER = re.compile(r"[-+]?[0-9]+(,[0-9]+|( [0-9]{3})+([.,][0-9]+)?)?")
_NAME_A_COLUMN = "If it is the header, choose `columns` or `labels` by name."


@dataclasses.dataclass(frozen=True)
class Layout:
    delimiter: str
    lines_above: int  # Before the first row.
    names: list[str]
    is_numeric: list[bool]


class _Record(NamedTuple):
    line: int  # Counted from 1, as editors do.
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def extent(self) -> int:
        """The number of cells, without the empty ones at the end."""
        return next((i for i in range(len(self.cells), 0, -1) if self.cells[i - 1]), 0)

    @property
    def is_comment(self) -> bool:
        first = self.cells[0] if self.cells else ""
        has_values = any(map(is_value, self.cells)) if first.startswith("#") else True
        return first.startswith("# ") or not has_values


def find(lines: Sequence[str], wanted: Collection[str], is_tsv: bool) -> Layout:
    """The layout of a file that starts with `lines`. Its header has the `wanted` names, if any."""
    delimiter, records = _split(lines)
    return _find(lines, delimiter, records, wanted, is_tsv)


def _find(
    lines: Sequence[str],
    delimiter: str,
    records: list[_Record],
    wanted: Collection[str],
    is_tsv: bool,
) -> Layout:
    written = [record for record in records if record.filled and not record.is_comment]
    if not written:
        raise Refusal("it has no rows.")
    with_values = [record for record in written if any(map(is_value, record.cells))]
    cell_count = _commonest_length(with_values or written)
    body = [record for record in with_values or written if len(record.cells) == cell_count]
    width = max(record.extent for record in body)
    is_numeric = [_is_numeric([record.cells[i] for record in body]) for i in range(width)]

    def is_row(record: _Record) -> bool:
        numeric = [cell for cell in itertools.compress(record.cells, is_numeric) if cell]
        fits = len(record.cells) == cell_count and numeric and all(map(is_value, numeric))
        return bool(fits) or all(map(is_value, record.filled))

    first = next(filter(is_row, written), None)
    above = list(itertools.takewhile(lambda record: record is not first, records))
    if cell_count > 1 and _is_double_spaced(body):
        above = _single_spaced(above)
    header = _named_header([*above, first] if first else above, wanted)
    if header is not None and len(header.cells) < width:
        if len(header.cells) == 1 and delimiter == "," and _could_be_numbers(lines, body):
            return _find(lines, ";", _records(lines, ";"), wanted, is_tsv)
        raise _misfit(header, body[0])
    if header is None:
        header = _header_above(above, width, is_numeric)
        if first is not None and above:
            _check_not_nulls(header or above[-1], cell_count, is_numeric)
    if header is None and first is not None:
        following = next((record for record in written if record.line > first.line), None)
        header = _numbered_header(first, following)
    if header is not None:
        names = _names(header)[: max(width, header.extent)]
        names += [""] * (width - len(names))
        rows = [record for record in body if record.line > header.line]
        columns = itertools.zip_longest(*(record.cells for record in rows))
        is_numeric = [*map(_is_numeric, columns), *[True] * len(names)][: len(names)]
        return Layout(delimiter, header.last_line, names, is_numeric)
    if first is None:
        raise Refusal(f"line {written[0].line} and those after it hold no row of numbers.")
    _check_headerless(lines, delimiter, above, body, is_tsv)
    # Empty cells at the very top are a row of nulls, but under a title they are only a gap.
    top = first
    if not any(record.filled for record in above):
        top = next(
            r for r in records if len(r.cells) > 1 or (r.cells and lines[r.line - 1].strip())
        )
    return Layout(delimiter, top.line - 1, [f"#{i}" for i in range(width)], is_numeric)


def _split(lines: Sequence[str]) -> tuple[str, list[_Record]]:
    """Splits by the delimiter that leaves the most digits in numbers."""
    if any("\0" in line for line in lines):
        raise Refusal("it is not text. Check its suffix, or save it as UTF-8.")
    counts = {mark: max((line.count(mark) for line in lines), default=0) for mark in _DELIMITERS}
    if (most := max(counts.values())) >= MAX_COLUMNS:
        raise Refusal(f"a line can have at most 2**21 cells, got {most + 1:,}.")
    if declared := re.fullmatch(r'"?sep=([\t;,| ])"?[\t;,|]*\s*', lines[0] if lines else ""):
        return declared[1], _records(["\n", *lines[1:]], declared[1])
    splits = {mark: _records(lines, mark) for mark in _DELIMITERS if counts[mark] or mark == ","}
    best = max(splits, key=lambda mark: _score(mark, splits[mark]))
    # Spaces or commas may instead part a list inside one cell, which only the header shows.
    written = (record for record in splits[best] if record.filled and not record.is_comment)
    first = next((record for record in written if any(map(is_value, record.cells))), None)
    if first is not None and first.line > 1 and not _is_even(splits[best], first.line - 1):
        stronger = itertools.takewhile(lambda mark: mark != best, splits)
        best = next((mark for mark in stronger if _is_even(splits[mark], first.line - 1)), best)
    return best, splits[best]


def _is_even(records: list[_Record], line: int) -> bool:
    """Whether a line has several cells, and each row after it has as many."""
    rest = [record for record in records if record.last_line >= line]
    if not rest or len(rest[0].filled) < 2 or rest[0].is_comment:
        return False
    return all(len(record.cells) == len(rest[0].cells) for record in rest if record.filled)


def _score(delimiter: str, records: list[_Record]) -> int:
    written = [record for record in records if record.filled and not record.is_comment]
    values = [[cell for cell in record.cells if is_value(cell)] for record in written]
    if delimiter == " ":  # Spaces also part the words of a title, and pad a single column.
        pairs = zip(values, written, strict=True)
        values = [found if 2 * len(found) > len(r.filled) > 1 else [] for found, r in pairs]
    rows = list(itertools.compress(written, values)) or written
    # A single column is split by commas, of which it has none.
    if delimiter != "," and (not rows or _commonest_length(rows) == 1):
        return -1
    return len(re.sub("[^0-9]", "", "".join(itertools.chain(*values))))


def _records(lines: Sequence[str], delimiter: str) -> list[_Record]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    records, line = [], 1
    try:
        for cells in reader:
            records.append(_Record(line, reader.line_num, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error:  # A huge cell, as the wrong delimiter makes of a long line.
        pass
    return records


def _commonest_length(records: Sequence[_Record]) -> int:
    return collections.Counter(len(record.cells) for record in records).most_common(1)[0][0]


def _is_numeric(column: Sequence[str | None]) -> bool:
    """Goes by the majority, so that a stray word is reported with its row."""
    filled = [cell for cell in column if cell]
    return 2 * sum(map(is_value, filled)) >= len(filled)


def _is_double_spaced(rows: Sequence[_Record]) -> bool:
    gaps = [lower.line - upper.last_line for upper, lower in itertools.pairwise(rows)]
    return min(gaps, default=1) > 1


def _single_spaced(records: list[_Record]) -> list[_Record]:
    """Without the empty line after each, which here does not set a title apart from a bad row."""
    ends = {record.last_line for record in records if record.filled}
    return [record for record in records if record.cells or record.line - 1 not in ends]


def _names(header: _Record) -> list[str]:
    # numpy.savetxt writes its header as a comment.
    return [re.sub(r"^# +(?=.)", "", header.cells[0]), *header.cells[1:]]


def _named_header(records: list[_Record], wanted: Collection[str]) -> _Record | None:
    named = (r for r in records if wanted and r.cells and set(wanted) <= set(_names(r)))
    return max(named, key=lambda record: len(record.filled), default=None)


def _header_above(above: list[_Record], width: int, is_numeric: list[bool]) -> _Record | None:
    """The fullest line of the paragraph before the rows. Lines after it are rows, bad or not."""
    paragraphs = [list(run) for filled, run in itertools.groupby(above, _is_filled) if filled]
    paragraph = paragraphs[-1] if paragraphs else []
    header = None
    for record in paragraph:
        is_title = len(record.filled) == 1 and width > (1 if record.cells[0] else 2)
        is_remark = record.is_comment and record is not paragraph[-1]
        is_candidate = len(record.cells) >= width and not is_title and not is_remark
        if is_candidate and (header is None or len(record.filled) > len(header.filled)):
            header = record
    over_numbers = list(itertools.compress(header.cells if header else (), is_numeric))
    # Over a lone column of numbers, nothing else tells a name from a number with a blemish.
    is_blemished = len(over_numbers) == 1 and re.fullmatch(r"\W*\d[\W\d]*", over_numbers[0])
    if header is None or not (is_blemished or any(map(is_value, over_numbers))):
        return header
    if header.is_comment:
        return None
    words = [(i, cell) for i, cell in enumerate(header.cells) if cell and not is_value(cell)]
    column, word = max(words, key=lambda word: word[0] < width and is_numeric[word[0]])
    raise Refusal(
        f"line {header.line} is ambiguous: it has numbers like a row, but {quoted(word)} in "
        f"column {column} is not a number. {_NAME_A_COLUMN} If it is row 0, correct it."
    )


def _check_not_nulls(record: _Record, cell_count: int, is_numeric: list[bool]) -> None:
    """Refuses a title or header that has words only where the rows have words too."""
    fits = record.filled and len(record.cells) == cell_count and not record.is_comment
    if fits and any(is_numeric) and not any(itertools.compress(record.cells, is_numeric)):
        raise Refusal(
            f"line {record.line} is ambiguous: it could be a row of nulls. If it is, write one of "
            f"them as NA. {_NAME_A_COLUMN} If it is a title, put an empty line after it."
        )


def _is_filled(record: _Record) -> bool:
    return bool(record.filled)


def _numbered_header(first: _Record, following: _Record | None) -> _Record | None:
    """pandas calls unnamed columns 0, 1, 2 and so on, which looks like a row."""
    cells = first.cells[: first.extent]
    start = next(i for i, cell in enumerate(cells) if is_value(cell))
    numbers = list(itertools.takewhile(is_value, cells[start:]))
    if following is None or not numbers or numbers != [str(i) for i in range(len(numbers))]:
        return None
    if cells[:start] == [""]:  # An unnamed index.
        return first if following.cells[0] else None
    below = following.cells[start : start + len(numbers)]
    has_decimals = all(re.search("[.,eE]", cell) for cell in below)
    if len(numbers) > 2 or has_decimals:
        raise Refusal(
            f"line {first.line} is ambiguous: it counts up from 0, as a header written by pandas "
            f"does. {_NAME_A_COLUMN} If it is a row, write its 0 as 0.0."
        )
    return None


def _check_headerless(
    lines: Sequence[str], delimiter: str, above: list[_Record], body: list[_Record], is_tsv: bool
) -> None:
    """Refuses a file whose rows may have been split otherwise than its header was."""
    last = above[-1] if above and above[-1].filled and not above[-1].is_comment else None
    if last is not None and len(last.filled) > 1 and delimiter != " ":
        raise _misfit(last, body[0])
    is_split = delimiter in ", " and body[0].extent > 1
    if is_split and (last is not None or is_tsv) and _could_be_numbers(lines, body):
        raise Refusal(
            f"line {body[0].line} is ambiguous: {quoted(lines[body[0].line - 1].strip())} could "
            "be one number or several. Name every column in a header, and choose `columns` by name."
        )


def _could_be_numbers(lines: Sequence[str], body: list[_Record]) -> bool:
    return all(_ONE_NUMBER.fullmatch(lines[record.line - 1].strip()) for record in body)


def _misfit(header: _Record, row: _Record) -> Refusal:
    return Refusal(
        f"line {header.line} has {header.extent} cells, but the rows below it have {row.extent}. "
        "If it is the header, name every column. If it is a title, put an empty line after it."
    )
