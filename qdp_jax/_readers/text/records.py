"""Splits the first lines of a text file into cells, and finds the delimiter that does it."""

import collections
import csv
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from qdp_jax._readers.reader import MAX_COLUMNS, Refusal
from qdp_jax._readers.text.numbers import is_value
from qdp_jax._readers.text_format import TextFormat


class Record(NamedTuple):
    line: int  # Counted from 1, as editors do.
    last_line: int
    text: str
    cells: list[str]
    is_comment: bool

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def extent(self) -> int:
        """The number of cells, without the empty ones at the end."""
        return next((i for i in range(len(self.cells), 0, -1) if self.cells[i - 1]), 0)


def written(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if record.filled and not record.is_comment]


def commonest_length(records: Sequence[Record]) -> int:
    return collections.Counter(len(record.cells) for record in records).most_common(1)[0][0]


def split(lines: Sequence[str], stated: TextFormat) -> tuple[str, list[Record]]:
    """Splits by the delimiter that is stated, or else that leaves the most digits in numbers."""
    if any("\0" in line for line in lines):
        raise Refusal("it is not text. Pass its `format`, or its `encoding` in a TextFormat.")
    marks = stated.delimiter or "\t;|, "
    lines = [line.replace("\t", " ") for line in lines] if marks == " " else lines
    if declared := re.fullmatch(r'"?sep=([\t;,| ])"?[\t;,|]*\s*', lines[0] if lines else ""):
        marks, lines = stated.delimiter or declared[1], ["\n", *lines[1:]]
    elif stated.decimal == "," and not stated.delimiter and not any('",' in x for x in lines):
        marks = "\t;| "
    counts = {mark: max((line.count(mark) for line in lines), default=0) for mark in marks}
    if (most := max(counts.values())) >= MAX_COLUMNS:
        raise Refusal(f"a line can have at most 2**21 cells, got {most + 1:,}.")
    usual = next(mark for mark in f",;{marks}" if mark in marks)  # Also splits a single column.
    splits = {m: _records(lines, m, stated) for m in marks if counts[m] or m == usual}
    best = max(splits, key=lambda mark: _score(mark, splits[mark], mark == usual))
    # Spaces or commas may instead part a list inside one cell, which only the header shows.
    first = next((r for r in written(splits[best]) if any(map(is_value, r.cells))), None)
    if first and first.line > stated.skip_rows + 1 and not _is_even(splits[best], first.line - 1):
        stronger = itertools.takewhile(lambda mark: mark != best, splits)
        best = next((mark for mark in stronger if _is_even(splits[mark], first.line - 1)), best)
    return best, splits[best]


def _is_even(records: list[Record], line: int) -> bool:
    """Whether a line has several cells, and each row after it has as many."""
    rest = [record for record in records if record.last_line >= line]
    if not rest or len(rest[0].filled) < 2 or rest[0].is_comment:
        return False
    return all(len(record.cells) == len(rest[0].cells) for record in written(rest))


def _score(delimiter: str, records: list[Record], is_usual: bool) -> int:
    records = written(records)
    values = [[cell for cell in record.cells if is_value(cell)] for record in records]
    if delimiter == " ":  # Spaces also part the words of a title, and pad a single column.
        pairs = zip(values, records, strict=True)
        values = [found if 2 * len(found) > len(r.filled) > 1 else [] for found, r in pairs]
    rows = list(itertools.compress(records, values)) or records
    if not is_usual and (not rows or commonest_length(rows) == 1):
        return -1
    return len(re.sub("[^0-9]", "", "".join(itertools.chain(*values))))


def _records(lines: Sequence[str], delimiter: str, stated: TextFormat) -> list[Record]:
    # numpy.savetxt writes its header as a comment, so a comment has cells too.
    bare = [re.sub(r"^ *# +", "", line) for line in lines]
    reader = csv.reader(bare, delimiter=delimiter, skipinitialspace=True)
    records, start, skipped = [], 0, stated.skip_rows
    try:
        for cells in reader:
            cells = ["NA" if c and c in stated.null_values else c for c in map(str.strip, cells)]
            is_remark = lines[start].startswith("#") and not any(map(is_value, cells))
            is_comment = is_remark or lines[start].lstrip(' "').startswith("# ")
            place = skipped + start + 1, skipped + reader.line_num
            records.append(Record(*place, lines[start], cells, is_comment))
            start = reader.line_num
    except csv.Error:  # A huge cell, as the wrong delimiter makes of a long line.
        pass
    return records
