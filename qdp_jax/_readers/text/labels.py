"""Whether a column of labels holds integers, other numbers or text."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qdp_jax._readers.reader import Ambiguity, quoted
from qdp_jax._readers.text import numbers

_KINDS = {
    "integer": "-?(?:0|[1-9][0-9]{0,17})",
    "text": "[-+]?[0-9]+",  # Codes such as 007, and digits that a number would lose.
    "float": numbers.UNMARKED,
    **numbers.DECIMAL,
}


class Spelling(NamedTuple):
    """How some labels are written."""

    kinds: frozenset[str] = frozenset()  # Of "integer", "float", a decimal mark and "text".
    places: frozenset[int] = frozenset()  # The numbers of digits after the decimal mark.
    padded: str | None = None  # One whose fraction ends in a zero, as 1.10 does.


def is_null(cells: pa.Array, stated: Collection[str]) -> np.ndarray:
    """For trimmed labels that are numbers. NaN is neither a class nor a target, so it is a null."""
    return numbers.is_null(cells, stated) | numbers.matches(cells, "[-+]?(?i:nan)")


def spelling(cells: pa.Array, stated_nulls: Collection[str]) -> Spelling:
    cells = numbers.trim(pc.unique(cells))
    cells = cells.filter(~is_null(cells, stated_nulls))
    decimals = cells.filter(numbers.matches(cells, "[-+]?[0-9]*[.,][0-9]+"))
    places = pc.utf8_length(pc.replace_substring_regex(decimals, ".*[.,]", ""))
    padded = decimals.filter(numbers.matches(decimals, ".*[.,][0-9]*[1-9]0+"))
    kinds = set()
    for kind, pattern in _KINDS.items():
        if (matching := numbers.matches(cells, pattern)).any():
            kinds.add(kind)
            cells = cells.filter(~matching)
    if len(cells):
        kinds.add("text")
    example = padded[0].as_py() if len(padded) else None
    return Spelling(frozenset(kinds), frozenset(pc.unique(places).to_pylist()), example)


def choose_dtype(found: Sequence[Spelling], mark: str, are_text: bool | None) -> np.dtype:
    """The type of a whole column, given the spelling of each chunk and what the caller states."""
    kinds = {kind for chunk in found for kind in chunk.kinds}
    if are_text or not kinds <= {"integer", "float", mark}:
        return np.dtype(object)
    if kinds <= {"integer"}:
        return np.dtype(np.int64)
    # A zero that only fills a fixed number of places says nothing.
    places = {count for chunk in found for count in chunk.places}
    padded = next((chunk.padded for chunk in found if chunk.padded), None)
    if are_text is None and padded is not None and len(places) > 1:
        raise Ambiguity(
            f"the label {quoted(padded)} is ambiguous: as a number it is the same as "
            f"{quoted(padded.rstrip('0'))}.",
            {
                "if labels are numbers": {"text_labels": False},
                "if they are names": {"text_labels": True},
            },
        )
    return np.dtype(np.float64)
