import bz2
import gzip

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from qdp_jax import read
from tests.readers.samples import matrix, text

VALUES = [[1.5, -2, 300], [4, 0.25, 6]]
CLEAN = "a,b,c\n1.5,-2,300\n4,0.25,6\n"
ROWS = CLEAN.removeprefix("a,b,c\n")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="t.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


AS_PEOPLE_SAVE = {
    "clean": CLEAN,
    "no header": ROWS,
    "no final newline": CLEAN.rstrip(),
    "title": "Measurements\n" + CLEAN,
    "title with commas": "Run 7, March, 2024\n\n" + CLEAN,
    "spreadsheet title": "Report,,\nExported,2024,\n,,\n" + CLEAN,
    "group names above the header": "size,,mass\n" + CLEAN,
    "comments": "# made by, say, numpy\n# a,b,c\n" + ROWS,
    "commented-out row": "# 7,8,9\n" + ROWS,
    "BOM": CLEAN.encode("utf-8-sig"),
    "BOM and no header": ROWS.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + ROWS).encode("utf-16-be"),
    "Windows-1252 header": CLEAN.replace("a", "°C").encode("cp1252"),
    "Shift JIS header": CLEAN.replace("a", "温度").encode("shift_jis"),
    "UTF-16 with no BOM": CLEAN.encode("utf-16-le"),
    "UTF-32": CLEAN.encode("utf-32"),
    "names with digits": "PM2.5,2nd,Sensor 3\n" + ROWS,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "double-spaced": CLEAN.replace("\n", "\r\r\n"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas, no header": ROWS.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'a,b,c\n"1,5",-2,300\n4,"0,25",6\n',
    "declared delimiter": "sep=;\n" + CLEAN.replace(",", ";"),
    "pipes": CLEAN.replace(",", "|"),
    "aligned with spaces": " 1.5    -2  300\n   4  0.25    6\n",
    "stray spaces": ' a , b,c \n 1.5 ,\t-2, "300" \n4\xa0,0.25 ,6 \n',
    "quoted": '"a","b\nwrapped","c"\n"1.5","-2","300"\n"4","0.25","6"\n',
    "trailing empty rows": CLEAN + ",,\n\n  \n , ,\n",
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters on rows alone": "a,b,c\n" + ROWS.replace("\n", ",\n"),
    "empty lines": "\n\n" + CLEAN.replace("\n4", "\n\n4"),
    "other spellings": "a,b,c\n+1.50,\u22122,3E+02\n4.,.25,006\n",
    "pandas index": ",a,b,c\n0,1.5,-2,300\n1,4,0.25,6\n",
    "pandas index and numbered columns": ",0,1,2\n0,1.5,-2,300\n1,4,0.25,6\n",
    "R row names": '"","a","b","c"\n"x",1.5,-2,300\n"y",4,0.25,6\n',
    "pandas index, saved twice": ",Unnamed: 0,a,b,c\n0,0,1.5,-2,300\n1,1,4,0.25,6\n",
    "end-of-file mark": CLEAN + "\x1a",
}


@pytest.mark.parametrize("form", AS_PEOPLE_SAVE)
def test_files_as_people_save_them(saved, form):
    assert read(saved(AS_PEOPLE_SAVE[form])).tolist() == VALUES


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("3,1\n5,9\n", [[3, 1], [5, 9]]),
        ("100,200\n150,250\n", [[100, 200], [150, 250]]),
        ("1,2,3\n4,5,6\n", [[1, 2, 3], [4, 5, 6]]),
        ("0,0\n0,1\n1,0\n", [[0, 0], [0, 1], [1, 0]]),
        ("0,0\n0.5,0.25\n", [[0, 0], [0.5, 0.25]]),
        ("a,b\n1,2\n3,5\n7,9.5\n", [[1, 2], [3, 5], [7, 9.5]]),
        ("a,b\n1,05\n", [[1, 5]]),
        ("7", [[7]]),
        ("1\n2\n\x1a", [[1], [2]]),
        ("x\n 1 \n2\n\n\n", [[1], [2]]),
        ("Title\n\nx\n1\n", [[1]]),
        ("a,b\nTrue,FALSE\n", [[1, 0]]),
        ("1.234,5\n7.125,6\n", [[1.234, 5], [7.125, 6]]),
        ("1.234\t5\n7.5\t6\n", [[1.234, 5], [7.5, 6]]),
        ("1.234;0.567\n", [[1.234, 0.567]]),
        ("nan,inf\n1,-Infinity\n", [[np.nan, np.inf], [1, -np.inf]]),
    ],
)
def test_small_files(saved, content, expected):
    assert_array_equal(read(saved(content)), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n3\n5,6\n", r"row 1 \(line 3\) is ragged: it has 1 cells, not 2"),
        ("1,2\n3,4,5\n6,7,8\n", "line 1 has 2 cells, but the rows below it have 3"),
        ("a,b,c\n1,2\n3,4\n", r"row 0 \(line 2\) is ragged"),
        ("a,b\n1,2\n3,x\ny,6\n7,8\n", "row 1 of column 'b' holds 'x'"),
        ("a,b\nm,kg\n1,2\n3,4\n", "line 2 is ambiguous: 'm,kg'"),
        ("x\noops\n1\n2\n", "line 2 is ambiguous: 'oops'"),
        ("a,b\n1,2\n3,4\nTotal,6\n", "row 2 of column 'a' holds 'Total'"),
        ("a;b\n0,5;1\n1.234;2\n", "row 1 of column 'a' holds '1.234'.*decimal comma"),
        ('a,b\n2,3\n"1,234.5",1\n4,5\n', "row 1 of column 'a' holds '1,234.5'"),
        ("1.5x\n2.5\n3.5\n", "line 1 is ambiguous.*'1.5x' in column 0 is not a number"),
        ("$1,$2\n3,4\n5,6\n", r"line 1 is ambiguous.*'\$1' in column 0 is not a number"),
        ("ca. 1.5\n2.5\n", "line 1 is ambiguous.*'ca. 1.5'"),
        ("-,-\n1,2\n", "line 1 is ambiguous.*'-'"),
        ("1.5x,cat\n2.5,dog\n", "line 1 is ambiguous.*'1.5x'"),
        ("1 200\n13 000\n", "line 2 is ambiguous: '13 000'.*decimal=.*delimiter="),
        ("1,200.50\n13,000.25\n", "line 2 is ambiguous: '13,000.25' could be one number"),
        ("a,Unnamed: 0\n1,7\n2,3\n", "column 1 has no name.*`columns`"),
        ("a,b\n1,2\n3,\n", "row 1 of column 'b' is null"),
        ("a,b\n1,2\n,\n3,4\n", "row 1 of column 'a' is null"),
        ("x\n1\n\n3\n", "row 1 of column 'x' is null"),
        ('""\n1\n2\n', "row 0 of column '#0' is null"),
        (",,cat\n1,2,dog\n", "line 1 is ambiguous.*row of nulls"),
        ("a,cat,,\nb,dog,1,2\n", "line 1 is ambiguous.*row of nulls"),
        ("id,0,1\na,0.5,0.25\n", "line 1 is ambiguous.*pandas"),
        ("label,pixels\n0,70 80 82\n1,15 3 200\n", r"'pixels' \(string\)"),
        ("a,b\n1,cat\n2,dog\n", r"'b' \(string\), 'a' \(double\)"),
        ("1,x,3\n4,5,6\n7,8,9\n", "line 1 is ambiguous.*'x' in column 1"),
        ("0,1,2\n0.5,0.25,0.125\n", "line 1 is ambiguous.*pandas"),
        ("x\n1,5\n2,25\n", "line 2 is ambiguous: '1,5' could be one number"),
        ("a\tb\n1,234\t5\n", "'1,234' is ambiguous.*thousands"),
        ("a\tb\n15\t2\n4.000\t5\n", "'4.000' is ambiguous.*thousands"),
        ("a\n15\n4.000\n", "'4.000' is ambiguous.*thousands"),
        ("a;b\n1,234;5\n", "'1,234' is ambiguous.*thousands"),
        ("a;b\n1.234;5\n", "'1.234' is ambiguous.*thousands"),
        ('"a","b"\n"1",2,3\n"2",4,5\n', "line 1 has 2 cells, but the rows below it have 3"),
        ("#DIV/0!,2\n3,4\n", "row 0 of column '#0' holds '#DIV/0!'"),
        ("#7,2\n3,4\n", "line 1 is ambiguous"),
        ("5.1*\n3\n4\n", "line 1 is ambiguous"),
        ("just some words\n", "no rows"),
        (" \n\n", "no rows"),
        (b"PK\x03\x04\x14\x00\x00\x00", "not text"),
    ],
)
def test_refusals_name_the_cause(saved, content, message):
    with pytest.raises(ValueError, match=rf"t\.csv: .*{message}"):
        read(saved(content))


@pytest.mark.parametrize("form", [form for form in AS_PEOPLE_SAVE if "title" in form])
def test_titles_in_double_spaced_files(saved, form):
    assert read(saved(AS_PEOPLE_SAVE[form].replace("\n", "\r\r\n"))).tolist() == VALUES


@pytest.mark.parametrize("row", ["1,x", "-,-,-", "none,none,none"])
def test_double_spacing_does_not_make_a_header_of_a_bad_row(saved, row):
    with pytest.raises(ValueError, match=f"line 3 is ambiguous: '{row}'"):
        read(saved(f"a,b,c\n{row}\n{ROWS}".replace("\n", "\r\r\n")))


def test_naming_a_column_settles_a_header_of_numbers(saved):
    assert read(saved("0,1,2\n0.5,0.25,4\n"), columns=["2", "0"]).tolist() == [[4, 0.5]]
    assert read(saved("id,2019\n1,5\n2,6\n"), columns="2019").tolist() == [[5], [6]]


def test_a_class_that_is_called_like_its_column_is_no_header(saved):
    rows, labels = read(saved("x,y\n1,y\n2,n\n"), labels="y")
    assert (rows.tolist(), labels.tolist()) == ([[1], [2]], ["y", "n"])


def test_a_windows_header_names_its_columns(saved):
    assert read(saved("Größe;°C\n1,5;2\n".encode("cp1252")), columns="°C").tolist() == [[2]]


def test_naming_a_column_does_not_say_which_one_it_is(saved):
    with pytest.raises(ValueError, match="could be one number"):
        read(saved("x\n0,5\n1,7\n"), columns="x")
    with pytest.raises(ValueError, match="line 1 has 2 cells"):
        read(saved("a,b\n1,2,3\n4,5,6\n"), columns="a")


def test_numbers_inside_a_cell_do_not_decide_the_delimiter(saved):
    path = saved("x\tids\n1\t11,22,33\n2\t44,55,66\n")
    assert read(path, columns="x").tolist() == [[1], [2]]


def test_nan_is_not_a_null(saved):
    path = saved("a,b\nnan,\nNA,2\n")
    assert_array_equal(read(path, nulls="fill_zero"), [[np.nan, 0], [0, 2]])


def test_an_open_quote_cannot_swallow_rows(saved):
    assert read(saved('a,note\n1,5" disk\n2,"x,\ny"\n'), columns="a").tolist() == [[1], [2]]
    with pytest.raises(ValueError, match=r"row 1 \(line 3\) has a quote out of place"):
        read(saved('a,note\n1,x\n2,"open\n3,y\n'), columns="a")


@pytest.mark.parametrize("last", ["0.5", "0,5"])
def test_a_fraction_after_many_blocks_of_integers(saved, small_chunks, last):
    x = read(saved("a;b\n" + "1234567;7654321\n" * 500 + f"{last};2\n"))
    assert_array_equal(x, [[1234567, 7654321]] * 500 + [[0.5, 2]])


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_many_chunks_with_quoted_line_breaks(saved, small_chunks, name):
    note = '"' + "é, \r\n" * 20 + '"'
    content = "i,note\r\n" + "".join(f"{i},{note}\r\n" for i in range(200))
    pack = gzip.compress if name.endswith("gz") else bytes
    path = saved(pack(content.encode("utf-16")), name)
    assert_array_equal(read(path, columns="i")[:, 0], np.arange(200))
    with pytest.raises(ValueError, match=r"row 200 \(line 4202\) is ragged"):
        read(saved(pack((content + "1,2,3\n").encode()), name), columns="i")


def test_very_wide_rows(saved):
    x = matrix(2, 2**13)  # A line is longer than the longest cell that `csv` takes.
    assert_array_equal(read(saved(bz2.compress(text(x).encode()), "t.csv.bz2")), x)


def test_too_many_columns(saved):
    with pytest.raises(ValueError, match=r"at most 2\*\*21 cells"):
        read(saved("1," * 2**21 + "1\n"))
