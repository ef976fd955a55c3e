"""Cuts text into chunks of whole rows, and chunks into columns of strings."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator, Mapping
from typing import TextIO

import chardet
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from qdp_jax._readers.files import File
from qdp_jax._readers.reader import Refusal

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
MAX_LINE = 2**28
_ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252".split()
_MAX_QUOTED = 2**17  # The longest cell that Python's csv module takes.


class BadRow(Exception):
    """A row of a chunk that cannot be split. The row and the line are counted from 0."""

    def __init__(self, row: int, line: int, reason: str) -> None:
        self.row, self.line, self.reason = row, line, reason


def compression(file: File) -> str | None:
    ends = ("." + name.lower().rpartition(".")[2] for name in (file.suffix, file.path))
    return next(filter(None, map(COMPRESSIONS.get, ends)), None)


@contextlib.contextmanager
def open_text(file: File, encoding: str) -> Iterator[TextIO]:
    # A byte that is not of the encoding does no harm in a title. In a cell it is refused later.
    with _open_bytes(file) as stream, io.TextIOWrapper(stream, encoding, errors="replace") as text:
        text._CHUNK_SIZE = 2**16 if file.is_local else 2**20  # type: ignore[attr-defined]
        yield text


def encoding_of(file: File) -> str:
    with _open_bytes(file) as stream:
        return (
            chardet.detect(stream.read(2**16), include_encodings=_ENCODINGS)["encoding"] or "utf-8"
        )


def _open_bytes(file: File) -> pa.NativeFile:
    codec = compression(file)
    return pa.CompressedInputStream(file.open(), codec) if codec else file.open()


def read_line(text: TextIO) -> str:
    line = text.readline(MAX_LINE)
    if len(line) == MAX_LINE:
        raise Refusal("a line must be shorter than 2**28 characters.")
    return line


def skip_lines(text: TextIO, count: int) -> None:
    while count and read_line(text):
        count -= 1


def first_lines(text: TextIO) -> list[str]:
    """Enough lines to get past a title, but only a few of a very wide table."""
    lines, size = [], 0
    while line := read_line(text):
        lines.append(_unmarked(line))
        size += len(line)
        if size > (2**16 if len(lines) >= 32 else 2**20) and len(lines) >= 8:
            break
    return lines


def read_chunk(text: TextIO, size: int) -> str:
    """About `size` characters, ending with a line and outside quotes."""
    pieces = [text.read(size) + read_line(text)]
    is_quoted, extra = pieces[0].count('"') % 2, 0
    while is_quoted and extra < _MAX_QUOTED and (line := read_line(text)):
        pieces.append(line)
        is_quoted, extra = (is_quoted + line.count('"')) % 2, extra + len(line)
    return _unmarked("".join(pieces))


def _unmarked(text: str) -> str:
    """Without a byte order mark, and without the mark that DOS puts at the end of a file."""
    return text.removeprefix("\ufeff").removesuffix("\x1a")


def unquoted(cells: pa.Array) -> pa.Array:
    """Takes off the quotes that pyarrow leaves around a cell with a space in front of it."""
    has_quotes = pc.match_substring_regex(cells, '^ +".*" *$')
    if not has_quotes.true_count:
        return cells
    inside = pc.replace_substring_regex(cells, '^ +"(.*)" *$', r"\1")
    return pc.if_else(has_quotes, pc.replace_substring(inside, '""', '"'), cells)


class Splitter:
    def __init__(self, delimiter: str, width: int, has_comments: bool) -> None:
        self._delimiter, self._width, self._has_comments = delimiter, width, has_comments
        self._names = list(map(str, range(width)))
        # With one column, an empty line is how a missing value is written.
        self._parse = pa.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=width > 1
        )
        self._as_text = self.conversion(dict.fromkeys(range(width), pa.string()))

    def conversion(self, types: Mapping[int, pa.DataType]) -> pa.csv.ConvertOptions:
        named = {self._names[position]: kind for position, kind in types.items()}
        return pa.csv.ConvertOptions(
            check_utf8=False, column_types=named, include_columns=list(named), null_values=[]
        )

    def convert(self, chunk: str, conversion: pa.csv.ConvertOptions) -> pa.RecordBatch | None:
        """Some columns by pyarrow's fast reader, or None if the chunk needs `_split_untidy`.

        A cell that is not of its column's type gives None too.
        """
        has_comment = self._has_comments and "#" in chunk and re.search("(?m)^# ", chunk)
        if has_comment or (self._delimiter == " " and "\t" in chunk):
            return None
        data = chunk.encode()
        options = pa.csv.ReadOptions(
            use_threads=False, block_size=len(data) + 1, column_names=self._names
        )
        try:
            table = pa.csv.read_csv(pa.BufferReader(data), options, self._parse, conversion)
        except pa.ArrowInvalid:
            return None
        # pyarrow lets a quote that is never closed swallow the rows after it.
        if '"' in chunk and (
            chunk.count('"') % 2 or table.num_rows != chunk.rstrip("\n").count("\n") + 1
        ):
            return None
        return table.combine_chunks().to_batches()[0] if table.num_rows else None

    def split(self, chunk: str) -> list[pa.Array]:
        """All columns of any chunk, as strings."""
        chunk = chunk.replace("\t", " ") if self._delimiter == " " else chunk
        batch = self.convert(chunk, self._as_text)
        return self._split_untidy(chunk) if batch is None else batch.columns

    def _split_untidy(self, chunk: str) -> list[pa.Array]:
        """Allows comments, lines of spaces and delimiters after rows, and finds a ragged row."""
        if '" ' in chunk:  # csv refuses spaces after a quoted cell. Those inside it must stay.
            ends, cell = re.escape(f"{self._delimiter}\n"), '"[^"]*(?:""[^"]*)*"'
            chunk = re.sub(rf"(?<![^{ends}])( *{cell})(?: +(?![^{ends}]))?", r"\1", chunk)
        lines = io.StringIO(chunk).readlines()
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)
        rows: list[list[str]] = []
        line, width = 0, self._width
        try:
            for cells in reader:
                if self._has_comments and lines[line].startswith("# "):
                    pass
                elif any(map(str.strip, cells)):
                    if len(cells) < width or any(map(str.strip, cells[width:])):
                        reason = f"is ragged: it has {len(cells)} cells, not {width}."
                        raise BadRow(len(rows), line, reason)
                    rows.append(cells[:width])
                elif len(cells) > 1 or width == 1:
                    rows.append([""] * width)
                line = reader.line_num
        except csv.Error as error:
            raise BadRow(len(rows), line, f"has a quote out of place ({error}).") from None
        return [pa.array(column, pa.string()) for column in zip(*rows, strict=True)]
