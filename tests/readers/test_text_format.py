"""Text that could mean two things, and the `TextFormat` that settles it."""

import ast
import gzip
import io
import pickle
import random
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from qdp_jax import Loader, TextFormat, read
from tests.readers.samples import text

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
        "a b\n7 5.1 3.5\n3 4.9 3\n",
        "400,410\n5.1,3.5\n4.9,3\n",
        "400.5,410.5\n5.1,3.5\n4.9,3\n",
        "$1,$2\n5.1,3.5\n4.9,3\n",
    ],
)
def test_the_first_option_in_a_refusal_reads_the_header(saved, content):
    with pytest.raises(ValueError, match=r"line \d .*header=True") as refusal:
        read(saved(content), nulls="fill_zero")
    assert read(saved(content), format=offered(refusal.value)[0]).tolist() == VALUES


# Each file, and what it is under each option that its refusal offers.
MEANINGS = {
    "400,410,420\n.5,2,1\n": [[[0.5, 2, 1]], [[400, 410, 420], [0.5, 2, 1]], [[0.5, 2, 1]]],
    "7,3\n9.5,8\n": [[[9.5, 8]], [[7, 3], [9.5, 8]], [[9.5, 8]]],
    "2019,2020\n7000,6000\n": [[[7000, 6000]], [[2019, 2020], [7000, 6000]], [[7000, 6000]]],
    "0,1\n1,0\n": [[[1, 0]], [[0, 1], [1, 0]], [[1, 0]]],
    "0\n5\n": [[[5]], [[0], [5]], [[5]]],
    "False,True\nTrue,False\n": [[[1, 0]], [[0, 1], [1, 0]], [[1, 0]]],
    "2,1\nTrue,False\n": [[[1, 0]], [[2, 1], [1, 0]], [[1, 0]]],
    "a,a\n1,2\n7,5\n": [[[1, 2], [7, 5]], [[7, 5]]],
    "a,,b\n1,2,1\n7,5,3\n": [[[1, 2, 1], [7, 5, 3]], [[7, 5, 3]]],
    "a,b\n1,2\n.5,.25\n.1,.2\n": [[[1, 2], [0.5, 0.25], [0.1, 0.2]], [[0.5, 0.25], [0.1, 0.2]]],
    "a,b\n400,410\n5,2\n1,3\n": [[[400, 410], [5, 2], [1, 3]], [[5, 2], [1, 3]]],
    "Sizes\n7.5 1.5\n": [[[1.5]], [[7.5, 1.5]]],
    "Sizes\n\n7.5,1.5\n": [[[1.5]], [[7.5, 1.5]]],
    ",b,c\n0.5,1,2\n": [[[1, 2]], [[0.5, 1, 2]]],
    ",b\n7,1\n3,2\n": [[[1], [2]], [[7, 1], [3, 2]]],
    "Unnamed: 0,b\n0.5,1\n": [[[1]], [[0.5, 1]]],
    ",,b\n0,0,4\n0,1,5\n": [[[4], [5]], [[0, 0, 4], [0, 1, 5]]],
    "1,5\n2,25\n0,05\n": [[[1.5], [2.25], [0.05]], [[1, 5], [2, 25], [0, 5]]],
    "1,5\n-0,5\n": [[[1.5], [-0.5]], [[1, 5], [0, 5]]],
}


@pytest.mark.parametrize("content", MEANINGS)
def test_what_could_be_data_is_refused_with_an_option_for_each_meaning(saved, content):
    with pytest.raises(ValueError, match="TextFormat") as refusal:
        read(path := saved(content))
    results = [read(path, format=option).tolist() for option in offered(refusal.value)]
    assert results == MEANINGS[content]


@pytest.mark.parametrize("names", [np.arange(3) + 2019, np.geomspace(0.1, 0.9, 9).round(3)])
def test_a_series_above_numbers_of_its_own_size_could_be_a_header(saved, names):
    rows = np.random.default_rng(0).permuted(np.tile(3 * names, (20, 1)), axis=1)
    with pytest.raises(ValueError, match="line 1 is ambiguous: its numbers form a series"):
        read(saved(text(np.vstack([names, rows]))))


def test_a_comment_does_not_make_a_row_of_a_stated_header(saved):
    with pytest.raises(ValueError, match="line 2 is ambiguous") as refusal:
        read(
            path := saved("# my spectra\n400 410\n5.1 3.5\n4.9 3\n"), format=TextFormat(header=True)
        )
    assert read(path, format=offered(refusal.value)[0]).tolist() == VALUES


def test_a_first_row_whose_text_starts_like_a_comment(saved):
    with pytest.raises(ValueError, match="line 1 is ambiguous: it could be a comment") as refusal:
        read(path := saved("# 1,5.1,3.5\nb,4.9,3\n"), labels=0)
    assert read(path, labels=0, format=offered(refusal.value)[1])[0].tolist() == VALUES


def test_an_unnamed_column_that_is_chosen_is_data(saved):
    path = saved(",b\n0.5,1\n")
    assert read(path, columns=[0, 1]).tolist() == [[0.5, 1]]
    assert read(path, labels=0)[1].tolist() == [0.5]


def test_labels_that_differ_only_as_text(saved):
    with pytest.raises(ValueError, match=r"label '1\.10' is ambiguous") as refusal:
        read(path := saved("x,y\n1,1.1\n2,1.10\n"), labels="y")
    results = [read(path, labels="y", format=f)[1].tolist() for f in offered(refusal.value)]
    assert results == [[1.1, 1.1], ["1.1", "1.10"]]
    assert read(saved("x,y\n1,1.10\n2,0.25\n"), labels="y")[1].tolist() == [1.1, 0.25]
    assert read(saved("x,y\n1,1.0\n2,0.25\n"), labels="y")[1].tolist() == [1, 0.25]


@pytest.mark.parametrize("other", ["1", "0.5"])
def test_nan_among_numeric_labels_is_a_null(saved, other):
    with pytest.raises(ValueError, match="row 1 of column 'y' is null"):
        read(saved(f"x,y\n1,{other}\n2,NaN\n"), labels="y")


@pytest.mark.parametrize(
    ("content", "as_read"),
    [
        ("400,410\n5.1,3.5\n4.9,3\n", {"header": False}),
        ("Sizes\n5.1 3.5\n4.9 3\n", {"skip_rows": 1}),
        (",a,b\n7,5.1,3.5\n3,4.9,3\n", {"index_columns": 1}),
    ],
)
def test_a_loader_that_was_pickled_with_no_format_keeps_its_rows(saved, content, as_read):
    """Version 0.1.0 read these files unaided, so its pickles hold no `format`."""
    loader = Loader(saved(content), batch_size=1, shuffle=True, format=TextFormat(**as_read))
    loader._arguments["format"] = None
    restored = pickle.loads(pickle.dumps(loader))
    assert_array_equal(list(restored), list(loader))


@pytest.mark.parametrize("content", ["a b\n{}", "     a    b\n{}"])
def test_the_index_of_a_sample_of_rows_is_no_feature(saved, content):
    path = saved(content.format("17 5.1 3.5\n4 4.9 3\n90 5.1 3.5\n8 4.9 3\n"))
    with pytest.raises(ValueError, match="names no index") as refusal:
        read(path)
    assert read(path, format=offered(refusal.value)[0]).tolist() == VALUES * 2


def test_columns_that_were_not_found_name_the_delimiter(saved):
    path = saved("x y\n5.1 cat\n4.9 dog\n")
    with pytest.raises(ValueError, match=r"line 3 is '4.9 dog'.*`delimiter`"):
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
        ",,a,b\nx,0,5.1,3.5\nx,1,4.9,3\n",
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
        {"index_columns": -1},
        {"text_labels": 1},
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
        path, stated = saved(content), None
        for _ in range(3):
            try:
                result = read(path, format=stated)
                break
            except ValueError as error:
                # The writer knows its delimiter, and the message says what else to state.
                stated = TextFormat(**vars(offered(error)[0]) | {"delimiter": delimiter})
        else:
            pytest.fail(f"{stated} does not read {content!r}")
        unaided += stated is None
        assert_array_equal(result, x, content)
    assert unaided > 70
