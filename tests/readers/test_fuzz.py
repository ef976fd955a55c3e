"""Seeded damage to files. QDP_FUZZ_ROUNDS sets how many of each format, for a longer search."""

import os
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from qdp_jax import TextFormat, read
from tests.readers.samples import WRITERS, matrix, write, write_ipc

ROUNDS = int(os.environ.get("QDP_FUZZ_ROUNDS", "60"))
TOKENS = [
    *'0123456789,,,;;\t|  ..""\n\n\n\r#-e',
    "a",
    "b",
    "nan",
    "NA",
    "sep=",
    "é",
    "\x1a",
    "\ufeff",
]


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(content))
        kind = rng.random()
        if kind < 0.6:
            content[at] = rng.choice([0, 1, 127, 128, 255, rng.randrange(256)])
        elif kind < 0.8:
            content[at : at + 4] = rng.choice([b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4)])
        else:
            content[at : at + rng.randint(1, 8)] = rng.randbytes(rng.randint(1, 8))
    return bytes(content)


def outcome(path, **arguments):
    """The rows, or None after an error that names the file."""
    try:
        rows = read(path, **arguments)
    except (ValueError, MemoryError) as error:
        message, cause = str(error), error.__cause__
    else:
        assert rows.ndim == 2
        assert rows.size
        return rows
    assert message.startswith(str(path))
    assert "\n" not in message
    if path.suffix == ".csv":
        assert cause is None, "All that can be wrong with text has a message of its own."
    return None


@pytest.mark.filterwarnings("ignore")  # NumPy and PyTorch remark on odd headers.
@pytest.mark.parametrize("name", [*WRITERS, "nested.arrow", "nested.parquet"])
def test_damaged_files_give_rows_or_a_clear_error(tmp_path, name):
    path, rng = tmp_path / name, random.Random(name)
    nested = pa.table({"x": [[[1.0, None]], None, [[3.0, 4.0]]]})
    if name == "nested.arrow":
        write_ipc(path, nested, rows=2)
    elif name == "nested.parquet":
        pq.write_table(nested, path)
    else:
        write(tmp_path, name, matrix(6, 2))
    whole, refused = path.read_bytes(), 0
    for _ in range(ROUNDS):
        path.write_bytes(damaged(whole, rng))
        refused += outcome(path, nulls="fill_zero") is None
    assert refused


def test_random_text_gives_rows_or_a_clear_error(tmp_path):
    path, rng, accepted = tmp_path / "a.csv", random.Random(0), 0
    for _ in range(10 * ROUNDS):
        path.write_bytes("".join(rng.choices(TOKENS, k=rng.randint(1, 24))).encode())
        columns = rng.choice([None, None, "a", 1])
        accepted += outcome(path, nulls="fill_zero", columns=columns) is not None
    assert 0 < accepted < 10 * ROUNDS


def test_random_text_and_formats_give_rows_or_a_clear_error(tmp_path):
    path, rng, accepted = tmp_path / "a.csv", random.Random(2), 0
    choices = {
        "delimiter": ",; \t#\\]",
        "header": [True, False],
        "skip_rows": [1, 2, 10**30],
        "decimal": ".,",
        "null_values": [["-"], [1], ["a", '"'], [np.nan]],
        "encoding": ["utf-8-sig", "cp1252", "utf-16-le"],
    }
    for _ in range(5 * ROUNDS):
        stated = {key: rng.choice(each) for key, each in choices.items() if rng.random() < 0.3}
        text = list("a,b\n1,2\n3,4\n".replace(",", stated.get("delimiter", ",")))
        for _ in range(rng.randint(1, 4)):
            text.insert(rng.randrange(len(text)), rng.choice(TOKENS))
        path.write_bytes("".join(text).encode())
        accepted += outcome(path, nulls="fill_zero", format=TextFormat(**stated)) is not None
    assert 0 < accepted < 5 * ROUNDS


def test_random_dialects_are_read_exactly_or_refused(tmp_path):
    path, rng, accepted = tmp_path / "a.csv", random.Random(1), 0
    for _ in range(5 * ROUNDS):
        shape, digits = (rng.randint(1, 5), rng.randint(1, 4)), rng.choice([0, 1, 3, 6])
        x = np.round(matrix(*shape, seed=rng.randrange(2**32)) * rng.choice([1, 1000]), digits)
        delimiter, mark = rng.choice([",.", ";.", ";,", "\t.", "\t,", "|."])
        lines = [[f"{value:.{digits}f}".replace(".", mark) for value in row] for row in x]
        # Without a header, a column of 1,5 and 2,5 is the same text as two columns.
        if rng.random() < 0.6 or (shape[1] == 1 and mark == ","):
            lines.insert(0, [f"x {i}" for i in range(shape[1])])
        cell = rng.choice(["{}", "{}", " {}", "{} ", '"{}"'])
        lines = [delimiter.join(map(cell.format, line)) for line in lines]
        title = rng.choice([[], [], ["Run 7"], ["# 3, 4"], ["Taken on 1.2.2024; by me, too", ""]])
        end = rng.choice([[], [""], ["", " "], [delimiter * (shape[1] - 1)] * 2])
        text = rng.choice(["\n", "\r\n"]).join(title + lines + end)
        path.write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
        if (rows := outcome(path)) is not None:
            assert_array_equal(rows, x, err_msg=repr(text), strict=True)
            accepted += 1
    assert accepted > 4 * ROUNDS
