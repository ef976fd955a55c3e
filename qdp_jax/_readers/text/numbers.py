"""How numbers are spelt, and the values of cells. Arrow does the converting."""

import math
import re
from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qdp_jax._readers.reader import Ambiguity, quoted

NULLS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N", "?")
_MINUS = "\N{MINUS SIGN}"
_SIGN = f"[-+{_MINUS}]?"
_EXPONENT = f"(?:[eE]{_SIGN}[0-9]+)?"
DECIMAL = {
    ".": rf"{_SIGN}(?:[0-9]+\.[0-9]*|\.[0-9]+){_EXPONENT}",
    ",": f"{_SIGN}[0-9]*,[0-9]+{_EXPONENT}",
}
UNMARKED = f"{_SIGN}(?:[0-9]+{_EXPONENT}|(?i:nan|inf|infinity))"
_PLAIN_NUMBER = re.compile(r"(?i)[-+]?(nan|inf|[0-9]+[.,]?[0-9]*(e[-+]?[0-9]+)?)")
_SPREADSHEET_ERROR = "#[A-Z/0]+[!?]"
_NUMBER = re.compile("|".join([UNMARKED, *DECIMAL.values(), "(?i:true|false)", _SPREADSHEET_ERROR]))


class BadCells(Exception):
    def __init__(self, mask: np.ndarray) -> None:
        self.mask = mask


def is_value(cell: str) -> bool:
    """Whether a cell is a number, with either decimal mark, or stands in for one."""
    return bool(cell) and (cell in NULLS or _NUMBER.fullmatch(cell) is not None)


def finite_values(cells: Iterable[str]) -> list[float]:
    """The values of those cells that are plain numbers, with either decimal mark."""
    values = (float(cell.replace(",", ".")) for cell in cells if _PLAIN_NUMBER.fullmatch(cell))
    return list(filter(math.isfinite, values))


def trim(cells: pa.Array) -> pa.Array:
    # Quotes remain around a cell that has a space in front of it.
    return pc.utf8_trim(cells, ' \t"\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}')


def is_null(cells: pa.Array, stated: Collection[str]) -> np.ndarray:
    return _mask(pc.is_in(cells, pa.array([*NULLS, *stated])))


def decimal_marks(cells: pa.Array) -> dict[str, str | None]:
    """The marks in use, each with None if it is surely a decimal mark, or else a doubtful cell."""
    marks: dict[str, str | None] = {}
    text = np.frombuffer(cells.buffers()[2] or b"", np.uint8)
    for mark, pattern in DECIMAL.items():
        if ord(mark) not in text:
            continue
        for sample in (cells[:256], cells):
            sample = trim(sample)
            decimals = sample.filter(matches(sample, pattern))
            if not matches(decimals, f"{_SIGN}[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}").all():
                marks[mark] = None
                break
            if len(decimals):
                marks[mark] = decimals[0].as_py()
    return marks


def choose_decimal_mark(found: Iterable[dict[str, str | None]], is_point_plain: bool) -> str:
    """The mark that some number shows. With `is_point_plain`, 1.234 shows it too."""
    doubtful: dict[str, str] = {}
    for marks in found:
        for mark, cell in marks.items():
            if cell is None:
                return mark
            doubtful.setdefault(mark, cell)
    for mark, cell in doubtful.items():
        if mark == "," or not is_point_plain:
            raise Ambiguity(
                f"{quoted(cell)} is ambiguous: {mark!r} could mark decimals or thousands, and no "
                "other number tells. Separators of thousands are not read.",
                {"if it marks decimals": {"decimal": mark}},
            )
    return "."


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
    if not (valid := matches(cells, f"{UNMARKED}|{DECIMAL[mark]}")).all():
        raise BadCells(~valid)
    cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), _MINUS, "-")
    values = pc.cast(cells, pa.float64())
    marked = [float(cell.replace(",", ".")) for cell in stated if _PLAIN_NUMBER.fullmatch(cell)]
    nulls = nulls | _mask(pc.is_in(values, pa.array(marked, pa.float64())))
    return np.where(nulls, 0, values), nulls


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return _mask(pc.match_substring_regex(cells, f"^(?:{pattern})$"))


def _mask(flags: pa.Array) -> np.ndarray:
    return flags.to_numpy(zero_copy_only=False)
