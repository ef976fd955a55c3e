"""The flags that say how to read and encode files, for the subcommands that do."""

import argparse
import itertools
import re
from typing import Any

from qdp_jax._encodings.registry import NAMED
from qdp_jax._readers import Format, TextFormat
from qdp_jax._readers.reader import MAX_COLUMNS

# The flag for each argument of `TextFormat`.
_FLAGS = {
    "delimiter": "--delimiter",
    "header": "--header",
    "skip_rows": "--skip-rows",
    "decimal": "--decimal",
    "null_values": "--null-values",
    "encoding": "--text-encoding",
    "index_columns": "--index-columns",
    "text_labels": "--text-labels",
}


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
    parser.add_argument(
        "--format", metavar="SUFFIX", help="such as parquet or txt (default: as each name says)"
    )
    text = parser.add_argument_group("text files", "What is not stated is found from the file.")
    text.add_argument("--delimiter", type=_delimiter, metavar="CHARACTER", help="or tab or space")
    text.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether a line names the columns"
    )
    text.add_argument("--skip-rows", type=int, metavar="LINES", help="left out at the top")
    text.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="a point or a comma")
    text.add_argument("--null-values", nargs="+", metavar="CELL", help="beside the usual ones")
    text.add_argument("--text-encoding", metavar="NAME", help="such as cp1252")
    text.add_argument("--index-columns", type=int, metavar="COUNT", help="left out at the left")
    text.add_argument(
        "--text-labels", action=argparse.BooleanOptionalAction, help="whether 1.10 is a name"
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
    return {"columns": columns, "nulls": arguments.nulls, "format": _format(arguments)}


def _format(arguments: argparse.Namespace) -> Format:
    given = {name: getattr(arguments, flag[2:].replace("-", "_")) for name, flag in _FLAGS.items()}
    if not (stated := {name: value for name, value in given.items() if value is not None}):
        return arguments.format
    if arguments.format is not None:
        raise ValueError(f"{_FLAGS[next(iter(stated))]} says that it is text. Leave out --format.")
    return TextFormat(**stated)


def with_flags(message: str) -> str:
    """A message of the library's, with flags in place of a `TextFormat` that it spells out."""

    def flags(call: re.Match[str]) -> str:
        words = []
        for name, value in re.findall(r"(\w+)=('.+?'|\[.*?\]|\w+)", call[1]):
            flag = _FLAGS.get(name, name)
            if value == "True":
                words.append(flag)
            elif value == "False":
                words.append(flag.replace("--", "--no-"))
            else:
                words.append(f"{flag} " + value.strip("[]").replace("', '", "' '"))
        return " ".join(words)

    message = re.sub(r"format=TextFormat\((.*?)\)", flags, message)
    if "TextFormat" in message:
        for name, flag in _FLAGS.items():
            message = message.replace(f"`{name}`", flag)
    return message.replace(" in a TextFormat", "").replace("`format`", "--format")


def _delimiter(word: str) -> str:
    return {"tab": "\t", "\\t": "\t", "space": " "}.get(word, word)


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
