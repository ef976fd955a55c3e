"""Write the fidelity matrix of the rows of files to a .npy file."""

import argparse
import re
import warnings

import jax
import numpy as np

from qdp_jax._cli import options, output
from qdp_jax._eager import from_files
from qdp_jax._encodings.registry import resolve
from qdp_jax._readers.reader import quoted
from qdp_jax._readers.source import Source, is_reordered
from qdp_jax._similarity.fidelity import fidelity_kernel

# Rows of the matrix are computed and written about this many bytes at a time.
_STRIP_BYTES = 1 << 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", nargs="+", help="the matrix's rows: files, folders, globs or URLs")
    parser.add_argument("--against", nargs="+", metavar="INPUT", help="its columns (default: same)")
    parser.add_argument("-o", "--output", required=True, metavar="FILE.npy")
    options.add_encoding(parser)
    options.add_reading(parser)
    parser.add_argument(
        "--dtype", choices=["float32", "float64"], default="float32", help="(default: float32)"
    )
    parser.add_argument(
        "--invalid",
        choices=["raise", "nan"],
        default="raise",
        help="what becomes of a row that has no state (default: raise)",
    )
    parser.add_argument(
        "--memory-limit",
        type=_size,
        metavar="SIZE",
        help="working memory, such as 512M or 4G (default: a quarter of the device's)",
    )


def run(arguments: argparse.Namespace) -> int:
    keywords = {"encoding": arguments.encoding, "num_qubits": arguments.qubits}
    keywords |= {"dtype": arguments.dtype, "memory_limit": arguments.memory_limit}
    sources = _open(arguments)
    tables = [source.gather().features for source in sources]
    x, y, dtype = tables[0], tables[-1], np.dtype(arguments.dtype)
    names = [name for source in sources for name in source.file_names]
    height = max(_STRIP_BYTES // (len(y) * dtype.itemsize), 1)

    with (
        jax.enable_x64(dtype == np.float64),
        # A warning would number the rows of a strip. `_check` numbers those of the file.
        warnings.catch_warnings(),
        output.replacing(arguments.output, len(x) * len(y) * dtype.itemsize, names) as file,
    ):
        warnings.filterwarnings("ignore", r"Row \d+ of `[xy]` has no valid state")
        output.write_header(file, (len(x), len(y)), dtype)
        for top in range(0, len(x), height):
            against = None if y is x and height >= len(x) else y
            strip = np.ascontiguousarray(
                fidelity_kernel(x[top : top + height], against, **keywords)
            )
            if arguments.invalid == "raise":
                _check(strip, top, sources)
            file.write(strip.data)
    print(f"Wrote a {len(x):,} by {len(y):,} {dtype} matrix.")
    return 0


def _open(arguments: argparse.Namespace) -> list[Source]:
    """The matrix's rows and, if they are others, its columns, with features in the same order."""
    function, reading = resolve(arguments.encoding, arguments.qubits), options.reading(arguments)
    rows = from_files.open_rows(arguments.input, function, **reading)
    if not arguments.against:
        return [rows]
    columns = from_files.open_rows(arguments.against, function, **reading)
    if is_reordered(columns.names, rows.names):
        reading["columns"] = rows.names
        columns = from_files.open_rows(arguments.against, function, **reading)
    pairs = zip(rows.names or (), columns.names or (), strict=False)
    shared = set(rows.names or ()) & set(columns.names or ())
    for name, other in pairs:
        if name != other and (name in shared or other in shared):
            raise ValueError(
                f"{rows.name} has the column {quoted(name)} where {columns.name} has "
                f"{quoted(other)}, and they share only some names. Choose those with --columns."
            )
    return [rows, columns]


def _check(strip: np.ndarray, top: int, sources: list[Source]) -> None:
    """An invalid row shows as a whole row or column of NaN."""
    missing = np.isnan(strip)
    if not missing.any():
        return
    rows, columns = np.flatnonzero(missing.all(1)), np.flatnonzero(missing.all(0))
    places = []
    if rows.size:
        places.append(sources[0].locate(top + int(rows[0])))
    # If all is NaN, either side may be the cause.
    if columns.size and (not rows.size or missing.all()):
        places.append(sources[-1].locate(int(columns[0])))
    named = dict.fromkeys(f"{place} of {name}" for name, place in places)
    raise ValueError(
        f"Row {' or '.join(named)} has no valid state. Fix or drop the row, or pass --invalid nan."
    )


def _size(word: str) -> int:
    match = re.fullmatch("([1-9][0-9]*)(?:([KMGT])(?:i?B)?)?", word, re.IGNORECASE)
    if match is None:
        raise argparse.ArgumentTypeError(f"must be a size such as 512M or 4G, got {word!r}")
    return int(match[1]) << 10 * " KMGT".index((match[2] or " ").upper())
