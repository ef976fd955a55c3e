"""How numbers are spelt, and the values of cells. Arrow does the converting."""

import re
from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qdp_jax._readers.reader import Refusal, quoted

NULLS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N", "?")
_MINUS = "\N{MINUS SIGN}"
_SIGN = f"[-+{_MINUS}]?"
_EXPONENT = f"(?:[eE]{_SIGN}[0-9]+)?"
_DECIMAL = {
    ".": rf"{_SIGN}(?:[0-9]+\.[0-9]*|\.[0-9]+){_EXPONENT}",
    ",": f"{_SIGN}[0-9]*,[0-9]+{_EXPONENT}",
}
_UNMARKED = f"{_SIGN}(?:[0-9]+{_EXPONENT}|(?i:nan|inf|infinity))"
_PLAIN_NUMBER = re.compile(r"(?i)[-+]?(nan|inf|[0-9]+[.,]?[0-9]*(e[-+]?[0-9]+)?)")
_SPREADSHEET_ERROR = "#[A-Z/0]+[!?]"
_NUMBER = re.compile(
    "|".join([_UNMARKED, *_DECIMAL.values(), "(?i:true|false)", _SPREADSHEET_ERROR])
)


class BadCells(Exception):
    def __init__(self, mask: np.ndarray) -> None:
        self.mask = mask


def is_value(cell: str) -> bool:
    """Whether a cell is a number, with either decimal mark, or stands in for one."""
    return bool(cell) and (cell in NULLS or _NUMBER.fullmatch(cell) is not None)


def trim(cells: pa.Array) -> pa.Array:
    # Quotes remain around a cell that has a space in front of it.
    return pc.utf8_trim(cells, ' \t"\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}')


def is_null(cells: pa.Array, stated: Collection[str]) -> np.ndarray:
    return _mask(pc.is_in(cells, pa.array([*NULLS, *stated])))


def decimal_marks(cells: pa.Array) -> dict[str, str | None]:
    """The marks in use, each with None if it is surely a decimal mark, or else a doubtful cell."""
    marks: dict[str, str | None] = {}
    text = np.frombuffer(cells.buffers()[2] or b"", np.uint8)
    for mark, pattern in _DECIMAL.items():
        if ord(mark) not in text:
            continue
        for sample in (cells[:256], cells):
            sample = trim(sample)
            decimals = sample.filter(_matches(sample, pattern))
            if not _matches(decimals, f"{_SIGN}[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}").all():
                marks[mark] = None
                break
            if len(decimals):
                marks[mark] = decimals[0].as_py()
    return marks


def choose_decimal_mark(found: Iterable[dict[str, str | None]], delimiter: str) -> str:
    doubtful: dict[str, str] = {}
    for marks in found:
        for mark, cell in marks.items():
            if cell is None:
                return mark
            doubtful.setdefault(mark, cell)
    usual = "," if delimiter == ";" else "."
    for mark, cell in doubtful.items():
        if mark != usual:
            raise Refusal(
                f"{quoted(cell)} is ambiguous: {mark!r} could mark decimals or thousands, and no "
                "other number tells. If it marks decimals, pass "
                f"format=TextFormat(decimal={mark!r}). Otherwise save the file without it."
            )
    return usual


def to_floats(
    cells: pa.Array, mark: str, stated: Collection[str] = ()
) -> tuple[np.ndarray, np.ndarray | None]:
    """The values of cells, nulls as 0, and which are null. Raises `BadCells` for anything else."""
    if mark == "." and not stated:
        try:
            return pc.cast(cells, pa.float64()).to_numpy(), None
        except pa.ArrowInvalid:
            pass  # Some cell needs tidying, which most files are spared.
    cells = trim(cells)
    nulls = is_null(cells, stated)
    cells = pc.if_else(nulls, "0", cells)
    for word, value in (("true", "1"), ("false", "0")):
        cells = pc.if_else(pc.equal(pc.ascii_lower(cells), word), value, cells)
    if not (valid := _matches(cells, f"{_UNMARKED}|{_DECIMAL[mark]}")).all():
        raise BadCells(~valid)
    cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), _MINUS, "-")
    values = pc.cast(cells, pa.float64())
    marked = [float(cell.replace(",", ".")) for cell in stated if _PLAIN_NUMBER.fullmatch(cell)]
    nulls = nulls | _mask(pc.is_in(values, pa.array(marked, pa.float64())))
    return np.where(nulls, 0, values), nulls


def label_kinds(cells: pa.Array, stated: Collection[str]) -> set[str]:
    """Which of "integer", "float", a decimal mark and "text" occur among cells."""
    cells = trim(cells)
    kinds = set()
    patterns = {
        "integer": "-?(?:0|[1-9][0-9]{0,17})",
        "text": "[-+]?[0-9]+",  # Codes such as 007, and digits that a number would lose.
        "float": _UNMARKED,
        **_DECIMAL,
    }
    cells = cells.filter(~is_null(cells, stated))
    for kind, pattern in patterns.items():
        if (matching := _matches(cells, pattern)).any():
            kinds.add(kind)
            cells = cells.filter(~matching)
    return kinds | {"text"} if len(cells) else kinds


def _matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return _mask(pc.match_substring_regex(cells, f"^(?:{pattern})$"))


def _mask(flags: pa.Array) -> np.ndarray:
    return flags.to_numpy(zero_copy_only=False)
