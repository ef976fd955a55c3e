"""Text that could mean two things, and the `TextFormat` that settles it."""

import ast
import gzip
import io
import random
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from qdp_jax import TextFormat, read

VALUES = [[5.1, 3.5], [4.9, 3]]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="t.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def offered(error):
    """Each `TextFormat` that a message spells out."""
    calls = [ast.parse(call).body[0].value for call in re.findall(r"TextFormat\(.*?\)", str(error))]
    return [TextFormat(**{k.arg: k.value.value for k in call.keywords}) for call in calls]


@pytest.mark.parametrize(
    "content",
    [
        '"a" "b"\n"1" 5.1 3.5\n"2" 4.9 3\n',
        " a b\n0 5.1 3.5\n1 4.9 3\n",
        " 400 410\n7 5.1 3.5\n3 4.9 3\n",
        "a,b\nx,5.1,3.5\ny,4.9,3\n",
        ",400,410\n0,5.1,3.5\n1,4.9,3\n",
        "0,1\n5.1,3.5\n4.9,3\n",
        '"400","410"\n5.1,3.5\n4.9,3\n',
        "Spectra\n\nid,400\n5.1,3.5\n4.9,3\n",
    ],
)
def test_the_first_option_in_a_refusal_reads_the_header(saved, content):
    with pytest.raises(ValueError, match=r"line \d .*header=True") as refusal:
        read(saved(content), nulls="fill_zero")
    assert read(saved(content), format=offered(refusal.value)[0]).tolist() == VALUES


@pytest.mark.parametrize("content", ["a b\n{}", "     a    b\n{}"])
def test_the_index_of_a_sample_of_rows_is_no_feature(saved, content):
    path = saved(content.format("17 5.1 3.5\n4 4.9 3\n90 5.1 3.5\n8 4.9 3\n"))
    with pytest.raises(ValueError, match="names no index") as refusal:
        read(path)
    assert read(path, format=offered(refusal.value)[0]).tolist() == VALUES * 2


def test_columns_that_were_not_found_name_the_delimiter(saved):
    path = saved("x y\n5.1 cat\n4.9 dog\n")
    with pytest.raises(ValueError, match=r"no column 'y'.*`delimiter`"):
        read(path, labels="y")
    assert read(path, labels="y", format=TextFormat(delimiter=" "))[0].tolist() == [[5.1], [4.9]]


def test_the_other_options_keep_or_skip_the_line(saved):
    path = saved("0,1\n5.1,3.5\n4.9,3\n")
    with pytest.raises(ValueError, match="ambiguous") as refusal:
        read(path)
    results = [read(path, format=option).tolist() for option in offered(refusal.value)]
    assert results == [VALUES, [[0, 1], *VALUES], VALUES]


@pytest.mark.parametrize(
    "content",
    [
        ",,a,b\n0,0,5.1,3.5\n0,1,4.9,3\n",
        "# a b\n5.1 3.5\n4.9 3\n",
        "# Lengths, widths, and so on, in cm\n5.1 3.5\n4.9 3\n",
        "# a note of many more words than columns\n5.1,3.5\n4.9,3\n# the end\n",
    ],
)
def test_indices_and_comments_are_no_features(saved, content):
    assert read(saved(content)).tolist() == VALUES


def test_a_comment_can_name_the_columns(saved):
    assert read(saved("# a b\n5.1 3.5\n4.9 3\n"), columns="b").tolist() == [[3.5], [3]]


def test_a_question_mark_is_a_null(saved):
    path = saved("?,?,?\n1,2,3\n5,6,7\n")
    assert read(path, nulls="fill_zero").tolist() == [[0, 0, 0], [1, 2, 3], [5, 6, 7]]
    with pytest.raises(ValueError, match=r"row 0 of column '#0' is null.*header=True"):
        read(path)


@pytest.mark.parametrize(
    ("content", "stated"),
    [
        ("2,2,setosa,versicolor\n5.1,3.5\n4.9,3\n", {"skip_rows": 1, "header": False}),
        ("5.1:3.5\n4.9:3\n", {"delimiter": ":"}),
        ("5.1\t\t3.5\n 4.9 \t3\n", {"delimiter": " "}),
        ('"5.1" \\3.5\n4.9\\"3" \n', {"delimiter": "\\"}),
        ("a\tb\n5,100\t3,500\n4,900\t3\n", {"decimal": ","}),
        ("a;b\n5.100;3.500\n4.900;3\n", {"decimal": "."}),
        ("a,b\n5.1,3.5\n4.9,3\n".encode("cp500"), {"encoding": "cp500"}),
        ("1,2\n5.1,3.5\n4.9,3\n", {"header": True}),
    ],
)
def test_what_is_stated_is_taken_as_given(saved, content, stated):
    assert read(saved(content), format=TextFormat(**stated)).tolist() == VALUES


def test_stated_nulls_add_to_the_usual_ones(saved):
    path, stated = saved("-,-\n-999.0,NA\n1,2\n"), TextFormat(null_values=["-", -999])
    assert read(path, format=stated, nulls="fill_zero").tolist() == [[0, 0], [0, 0], [1, 2]]


def test_labels_in_a_stated_encoding(saved):
    path = saved("x,town\n1,Malmö\n".encode("cp1252"))
    assert read(path, labels="town", format=TextFormat(encoding="cp1252"))[1].tolist() == ["Malmö"]
    with pytest.raises(ValueError, match="`encoding`"):
        read(path, labels="town")


@pytest.mark.parametrize(
    "stated",
    [
        {"delimiter": "::"},
        {"delimiter": "1"},
        {"header": 0},
        {"skip_rows": -1},
        {"decimal": ";"},
        {"null_values": [None]},
        {"encoding": "no such"},
    ],
)
def test_bad_options_are_named(stated):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(stated))}`"):
        TextFormat(**stated)


def test_loose_suffixes_are_text_only_when_named(saved, tmp_path):
    for name in ("iris.data", "x.txt", "x.dat"):
        assert read(saved("5.1,3.5\n4.9,3\n", name)).tolist() == VALUES
    with pytest.raises(FileNotFoundError, match="`format`"):
        read(tmp_path)
    assert read(tmp_path, format="txt").tolist() == VALUES
    saved("1,2\n")
    assert read(tmp_path).tolist() == [[1, 2]]


def test_format_for_a_name_that_does_not_tell(saved):
    np.save(stream := io.BytesIO(), VALUES)
    assert read(saved(stream.getvalue(), "blob"), format="npy").tolist() == VALUES
    packed = saved(gzip.compress(b"5.1,3.5\n4.9,3\n"), "rows.gz")
    assert read(packed, format=TextFormat()).tolist() == VALUES
    with pytest.raises(ValueError, match="`format` must be"):
        read(packed, format="xlsx")


def _by_pandas(x, names, delimiter, choose):
    pd = pytest.importorskip("pandas")
    frame, count = pd.DataFrame(x, columns=names), np.arange(len(x))
    index = choose([None, None, count, [f"r{i}" for i in count], [count // 2, count % 2]])
    frame.index = frame.index if index is None else index
    options = {"decimal": choose("..,"), "quoting": choose([0, 0, 1, 2])}
    header = index is not None or choose([True, False])
    return frame.to_csv(sep=delimiter, index=index is not None, header=header, **options)


def _by_polars(x, names, delimiter, choose):
    return (
        pytest.importorskip("polars")
        .DataFrame(x, schema=names, orient="row")
        .write_csv(
            separator=delimiter,
            include_header=choose([True, False]),
            include_bom=choose([True, False]),
            quote_style=choose(["necessary", "always", "non_numeric"]),
        )
    )


def _by_numpy(x, names, delimiter, choose):
    header = choose(["", delimiter.join(names or ()), "Made on 3 May, by us, with care"])
    options = {"footer": choose(["", "the end"]), "fmt": choose(["%.18e", "%r", "%12.4f"])}
    x = x.astype(object) if options["fmt"] == "%r" else x
    np.savetxt(stream := io.StringIO(), x, delimiter=delimiter, header=header, **options)
    return stream.getvalue()


@pytest.mark.parametrize("write", [_by_pandas, _by_polars, _by_numpy])
def test_written_files_read_back_or_name_the_option(saved, write):
    choose, rng, unaided = random.Random(0).choice, np.random.default_rng(0), 0
    for _ in range(120):
        shape = choose([2, 5, 40]), choose([2, 3, 5])
        x = rng.integers(-(10**6), 10**6, shape) / 10**4
        names = choose([None, [f"c{i}" for i in range(shape[1])], list("λμéνξ")])
        content = write(x, names and names[: shape[1]], delimiter := choose(",,;\t |"), choose)
        try:
            result = read(saved(content))
            unaided += 1
        except ValueError as error:
            # The writer knows its delimiter, and the message says what else to state.
            stated = vars(offered(error)[0]) | {"delimiter": delimiter}
            result = read(saved(content), format=TextFormat(**stated))
        assert_array_equal(result, x, content)
    assert unaided > 80
