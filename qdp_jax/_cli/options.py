"""The flags that say how to read and encode files, for the subcommands that do."""

import argparse
import itertools
import re
from typing import Any

from qdp_jax._encodings.registry import NAMED
from qdp_jax._readers.reader import MAX_COLUMNS


def add_reading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        nargs="+",
        type=_columns,
        metavar="COLUMN",
        help="the features: names, or positions from 0 such as @3 and @1:785 (default: all)",
    )
    parser.add_argument(
        "--nulls", choices=["reject", "fill_zero"], default="reject", help="(default: reject)"
    )


def add_encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-e", "--encoding", default="amplitude", help=f"{', '.join(NAMED)} (default: amplitude)"
    )
    parser.add_argument(
        "-n", "--qubits", type=int, help="needed for basis (default: as the rows' width gives)"
    )


def reading(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `read`."""
    columns = arguments.columns and list(itertools.chain(*arguments.columns))
    return {"columns": columns, "nulls": arguments.nulls}


def column(word: str) -> str | int:
    return int(word[1:]) if re.fullmatch("@-?[0-9]+", word) else word


def positive(word: str) -> int:
    if not re.fullmatch("0*[1-9][0-9]*", word):
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {word!r}")
    return int(word)


def _columns(word: str) -> list[str | int]:
    span = re.fullmatch("@([0-9]+):([0-9]+)", word)
    if span is None:
        return [column(word)]
    start, stop = map(int, span.groups())
    if not start < stop <= start + MAX_COLUMNS:
        raise argparse.ArgumentTypeError(f"a range must hold from 1 to 2**21 positions, got {word}")
    return list(range(start, stop))
