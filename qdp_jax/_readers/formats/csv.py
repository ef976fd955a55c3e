"""Delimited text.

Opening makes one pass over the file, so that the number of rows, the decimal mark and the type
of the labels rest on all of it. Chunks of an uncompressed file then decode in parallel.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qdp_jax._readers import tables, threads
from qdp_jax._readers.files import File
from qdp_jax._readers.reader import (
    CHANGED,
    NULL_ADVICE,
    NULL_LABEL,
    Ambiguity,
    Block,
    Reader,
    Refusal,
    Selection,
    quoted,
)
from qdp_jax._readers.text import cells, labels, layout, numbers
from qdp_jax._readers.text_format import TextFormat

_ENDS = ("", *cells.COMPRESSIONS)
SUFFIXES = tuple(kind + end for kind in (".csv", ".tsv") for end in _ENDS)
LOOSE_SUFFIXES = tuple(kind + end for kind in (".txt", ".data", ".dat") for end in _ENDS)

_MIN_CHUNK = 2**20


class _Survey(NamedTuple):
    """What the first pass learns of a chunk."""

    position: int
    rows: int
    filled_rows: int  # Without the empty ones at its end.
    marks: dict[str, str | None]
    labels: labels.Spelling


class _Csv(Reader):
    seekable = False
    dtype = np.dtype(np.float64)

    def __init__(self, file: File, selection: Selection, stated: TextFormat) -> None:
        self._file, self._fill = file, selection.fill_nulls
        self._encoding = stated.encoding or cells.encoding_of(file)
        # Of all that is not Unicode, only what agrees with ASCII is sure to be read as it is meant.
        is_sure = stated.encoding is not None or self._encoding.lower().startswith("utf")
        self._misread = "\N{REPLACEMENT CHARACTER}" if is_sure else "[^[:ascii:]]"
        self._nulls = list(map(str, stated.null_values))
        self._is_compressed = cells.compression(file) is not None
        wanted = [k for k in (*(selection.columns or ()), selection.labels) if isinstance(k, str)]
        with cells.open_text(file, self._encoding) as text:
            cells.skip_lines(text, stated.skip_rows)
            lines = cells.first_lines(text)
        self._layout = layout.find(lines, stated, wanted, "tsv" in file.suffix)
        delimiter, names = self._layout.delimiter, self._layout.names
        self._features, self._label = _choose(self._layout, selection)
        self.width, self.names = len(self._features), tuple(names[i] for i in self._features)
        self._splitter = cells.Splitter(
            delimiter, len(names), has_comments=self._layout.is_numeric[0]
        )
        # pyarrow converts most chunks straight to floats. The labels come last among its columns.
        label = {} if self._label is None else {self._label: pa.string()}
        self._places = {position: i for i, position in enumerate(dict.fromkeys(self._features))}
        self._as_floats = self._splitter.conversion(
            dict.fromkeys(self._places, pa.float64()) | label
        )
        self._as_sample = self._splitter.conversion({self._features[0]: pa.string()} | label)
        # Each column of each chunk has a fixed cost. Chunks are also what a loader shuffles, so
        # saved states depend on this size.
        self._chunk_size = min(max(_MIN_CHUNK, 2**10 * len(names)), 2**26)

        # Whoever writes thousands as 1.234 parts cells with neither commas nor spaces.
        is_point_plain = delimiter in ", " and len(names) > 1
        self._needs_marks = not is_point_plain and stated.decimal is None
        surveys = self._survey()
        while surveys and not surveys[-1].filled_rows:
            surveys.pop()
        rows = [survey.rows for survey in surveys[:-1]] + [s.filled_rows for s in surveys[-1:]]
        self._positions = [survey.position for survey in surveys]
        self._starts = np.cumsum([0, *rows])
        self.part_rows = [sum(rows)] if self._is_compressed else rows
        marks = (survey.marks for survey in surveys)
        self._mark = stated.decimal or numbers.choose_decimal_mark(marks, is_point_plain)
        if self._label is not None:
            spellings = [survey.labels for survey in surveys]
            self.label_dtype = labels.choose_dtype(spellings, self._mark, stated.text_labels)

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        first, last = np.searchsorted(self._starts, [start, stop - 1], side="right") - 1
        with cells.open_text(self._file, self._encoding) as text:
            if self._is_compressed:
                cells.skip_lines(text, self._layout.lines_above)
                for _ in range(first):
                    cells.read_chunk(text, self._chunk_size)
            else:
                text.seek(self._positions[first])
            for begin, end in itertools.pairwise(map(int, self._starts[first : last + 2])):
                chunk = cells.read_chunk(text, self._chunk_size)
                if rows := range(max(start, begin), min(stop, end)):
                    yield self._block(chunk, rows, rows.start - begin)

    def _block(self, chunk: str, rows: range, offset: int) -> Block:
        is_plain = self._mark == "." and not self._nulls
        tidy = self._splitter.convert(chunk, self._as_floats) if is_plain else None
        if tidy is not None and len(tidy) >= offset + len(rows):
            tidy = tidy.slice(offset, len(rows))
            features = tidy.select([self._places[position] for position in self._features])
            last = tidy.column(tidy.num_columns - 1)
            return Block(rows, features.to_tensor().to_numpy(), self._labels(last, rows))
        try:
            columns = [column.slice(offset, len(rows)) for column in self._splitter.split(chunk)]
        except cells.BadRow:
            columns = []
        if not columns or len(columns[0]) < len(rows):
            raise Refusal(CHANGED)
        row_labels = self._labels(columns[self._label or 0], rows)
        return Block(rows, self._matrix(columns, rows), row_labels)

    def _survey(self) -> list[_Survey]:
        def tasks(text: TextIO) -> Iterator[tuple[Iterator[_Survey], int]]:
            line = self._layout.lines_above + 1
            while True:
                position = 0 if self._is_compressed else text.tell()
                if not (chunk := cells.read_chunk(text, self._chunk_size)):
                    return
                yield self._survey_chunk(chunk, position, line), len(chunk)
                line += chunk.count("\n")

        surveys: list[_Survey] = []
        with cells.open_text(self._file, self._encoding) as text:
            cells.skip_lines(text, self._layout.lines_above)
            try:
                surveys.extend(threads.chain_ahead(tasks(text)))
            except cells.BadRow as bad:
                row = bad.row + sum(survey.rows for survey in surveys)
                raise Refusal(
                    f"row {row} (line {bad.line}) {bad.reason} Correct it, or state the file's "
                    "`delimiter`, `header` or `skip_rows` in a TextFormat."
                ) from None
        return surveys

    def _survey_chunk(self, chunk: str, position: int, line: int) -> Iterator[_Survey]:
        delimiter = self._layout.delimiter
        may_hold_comma = ('"' if delimiter == "," else ",") in chunk
        has_no_doubt = not may_hold_comma and not (self._needs_marks and "." in chunk)
        sample = self._splitter.convert(chunk, self._as_sample) if has_no_doubt else None
        if sample is not None and numbers.trim(sample.column(0)[-1:])[0].as_py():
            yield _Survey(
                position, len(sample), len(sample), {}, self._spelling(sample.columns[-1])
            )
            return
        try:
            columns = self._splitter.split(chunk)
        except cells.BadRow as bad:
            bad.line += line
            raise
        if not columns:
            yield _Survey(position, 0, 0, {}, labels.Spelling())
            return
        rows, filled_rows = len(columns[0]), 0
        for column in columns:
            filled = pc.indices_nonzero(pc.binary_length(numbers.trim(column[filled_rows:])))
            filled_rows += filled[-1].as_py() + 1 if len(filled) else 0
            if filled_rows == rows:
                break
        marks = numbers.decimal_marks(pa.concat_arrays([columns[i] for i in self._features]))
        if None in marks.values():
            self._needs_marks = False  # Which spares later chunks the search.
        yield _Survey(position, rows, filled_rows, marks, self._spelling(columns[self._label or 0]))

    def _spelling(self, column: pa.Array) -> labels.Spelling:
        return labels.Spelling() if self._label is None else labels.spelling(column, self._nulls)

    def _matrix(self, columns: list[pa.Array], rows: range) -> np.ndarray:
        # One conversion for all columns, since each call into Arrow has a fixed cost.
        joined = pa.concat_arrays([columns[position] for position in self._features])

        def first(mask: np.ndarray) -> tuple[int, int]:
            return divmod(int(np.argmax(mask.reshape(self.width, len(rows)).T)), self.width)

        try:
            values, nulls = numbers.to_floats(joined, self._mark, self._nulls)
        except numbers.BadCells as bad:
            row, column = first(bad.mask)
            cell = columns[self._features[column]][row].as_py().strip()
            mark = "comma" if self._mark == "," else "point"
            reason = (
                f"holds {quoted(cell)}, which is not a number with a decimal {mark} and no "
                "separator of thousands. Correct it, leave the column out with `columns`, or state "
                "`null_values`, `decimal` or `skip_rows` in a TextFormat."
            )
            raise self._refusal(rows[row], self._features[column], reason) from None
        if nulls is not None and nulls.any() and not self._fill:
            row, column = first(nulls)
            reason = f"is null. {NULL_ADVICE}"
            if rows[row] == 0 and self._layout.names[0] == "#0":
                reason += " If that row is the header, pass format=TextFormat(header=True)."
            raise self._refusal(rows[row], self._features[column], reason)
        return np.ascontiguousarray(values.reshape(self.width, len(rows)).T)

    def _labels(self, column: pa.Array, rows: range) -> np.ndarray | None:
        if self._label is None:
            return None
        is_text, reason = self.label_dtype == np.object_, NULL_LABEL
        if not is_text:
            column = numbers.trim(column)
            bad = labels.is_null(column, self._nulls)
        else:
            column = pc.utf8_trim_whitespace(cells.unquoted(column))
            bad = np.asarray(pc.is_in(column, pa.array(["", *self._nulls])))
            if not bad.any():
                bad = np.asarray(pc.match_substring_regex(column, self._misread))
                reason = "is in an unknown encoding. State its `encoding` in a TextFormat."
        if bad.any():
            raise self._refusal(rows[int(np.argmax(bad))], self._label, reason)
        if self.label_dtype == np.float64:
            return numbers.to_floats(column, self._mark)[0]
        return np.asarray(column if is_text else column.cast(pa.int64()))

    def _refusal(self, row: int, position: int, reason: str) -> Refusal:
        return tables.cell_refusal(row, self._layout.names[position], reason)


def open_file(file: File, selection: Selection) -> Reader:
    stated = selection.format if isinstance(selection.format, TextFormat) else TextFormat()
    try:
        return _Csv(file, selection, stated)
    except Ambiguity as ambiguity:
        raise ambiguity.offering(stated) from None


def _choose(found: layout.Layout, selection: Selection) -> tuple[list[int], int | None]:
    # A column that the caller chose is tried as numbers, so that an error can name its row.
    types = [
        pa.float64() if is_numeric or selection.columns else pa.string()
        for is_numeric in found.is_numeric
    ]
    try:
        features, label = tables.choose(found.names, types, selection, found.index_columns)
    except Refusal as refusal:
        raise Refusal(
            f"{refusal} If the file's columns are others, state its `delimiter` or `header` in a "
            "TextFormat."
        ) from None
    unnamed = [position for position in found.unnamed if position != label]
    if unnamed and not selection.columns:
        raise _unnamed_column(unnamed[-1], found.index_columns + found.unnamed)
    return features, label


def _unnamed_column(position: int, all_unnamed: list[int]) -> Refusal:
    doubt = f"column {position} has no name and does not count the rows, so it could be an index."
    leading = next(i for i in itertools.count() if i not in all_unnamed)
    if position >= leading:
        return Refusal(f"{doubt} Choose the features with `columns`.")
    choices = {
        "if it is one": {"index_columns": leading},
        "if it is data": {"index_columns": position},
    }
    return Ambiguity(doubt, choices)
