import decimal
import pathlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from qdp_jax import read
from tests.readers.samples import list_table, matrix, wide_table, write_ipc

PUBLIC_FILES = pathlib.Path(__file__).parents[3] / "shared" / "public_files"


@pytest.fixture(params=["memory", "parquet", "arrow"])
def stored(request, tmp_path):
    """Gives a table back as it is or as a file, in parts of two rows."""

    def store(table):
        table = pa.table(table)
        path = tmp_path / f"t.{request.param}"
        if request.param == "memory":
            return pa.Table.from_batches(table.to_batches(2))
        if request.param == "parquet":
            pq.write_table(table, path, row_group_size=2)
        else:
            write_ipc(path, table, rows=2)
        return path

    return store


LIST_TYPES = [pa.list_(pa.int16()), pa.large_list(pa.float32()), pa.list_(pa.uint8(), 2)]


@pytest.mark.parametrize("kind", LIST_TYPES, ids=str)
def test_list_columns(stored, kind):
    rows = [[1, 2], [3, 4], [5, 6]]
    expected = np.array(rows, kind.value_type.to_pandas_dtype())
    assert_array_equal(read(stored({"x": pa.array(rows, kind)})), expected, strict=True)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_tensor_columns_flatten_in_their_logical_order(stored, axes):
    images = matrix(3, 24).reshape(3, 2, 3, 4).transpose(axes)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(images)
    assert_array_equal(read(stored({"x": column})), images.reshape(3, 24))


def test_a_tensor_permutation_that_is_not_its_own_inverse_is_refused():
    images = matrix(3, 24).reshape(3, 2, 3, 4).transpose(0, 2, 3, 1)
    with pytest.raises(ValueError, match="C-contiguous"):
        read(pa.FixedShapeTensorArray.from_numpy_ndarray(images))


def test_nested_lists_flatten_if_rectangular(stored):
    assert read(stored({"x": [[[1, 2], [3, 4]]]})).tolist() == [[1, 2, 3, 4]]
    with pytest.raises(ValueError, match="row 1 of column 'x' is ragged"):
        read(stored({"x": [[[1, 2], [3, 4]], [[1], [2, 3, 4]]]}))


def test_columns_of_every_numeric_type(stored):
    table = {
        "bool": [True, False],
        "uint64": pa.array([2**40, 1], pa.uint64()),
        "half": np.array([0.5, -2], np.float16),
        "decimal": [decimal.Decimal("1.25"), decimal.Decimal("-3")],
        "dictionary": pa.array([7, 9]).dictionary_encode(),
    }
    assert read(stored(table)).tolist() == [[1, 2**40, 0.5, 1.25, 7], [0, 1, -2, -3, 9]]


def test_choosing_columns(stored):
    x = matrix()
    source = stored(wide_table(x, name=["a"] * len(x)))
    with pytest.raises(ValueError, match=r"'name' \(string\), 'f0' \(double\).*`columns`"):
        read(source)
    assert_array_equal(read(source, columns=["f2", 0, "f2"]), x[:, [2, 0, 2]])
    assert_array_equal(read(source, columns="f1"), x[:, [1]])
    with pytest.raises(ValueError, match=r"no column 'g'.*'f0', 'f1', 'f2', 'name'"):
        read(source, columns="g")


def test_a_list_beside_other_columns_must_be_chosen(stored):
    source = stored(list_table(matrix(), y=np.arange(23)))
    with pytest.raises(ValueError, match=r"'x' \(list of double\), 'y' \(int64\)"):
        read(source)
    assert_array_equal(read(source, columns="x"), matrix())


@pytest.mark.parametrize("nulls", ["reject", "fill_zero"])
@pytest.mark.parametrize(("rows", "bad"), [([[1, 2, 3], [4]], 1), ([[1], [2], [3], [], [5]], 3)])
def test_ragged_lists_are_refused(stored, nulls, rows, bad):
    with pytest.raises(ValueError, match=f"row {bad} of column 'x' is ragged"):
        read(stored({"x": rows}), nulls=nulls)


@pytest.mark.parametrize("kind", LIST_TYPES[:2], ids=str)
@pytest.mark.parametrize(
    ("rows", "first", "filled"),
    [
        ([[1, 2], None, [3, 4]], 1, [[1, 2], [0, 0], [3, 4]]),
        ([None, None, None, [3, 4]], 0, [[0, 0], [0, 0], [0, 0], [3, 4]]),
        ([[1, 2], [3, 4], [5, None], None], 2, [[1, 2], [3, 4], [5, 0], [0, 0]]),
    ],
)
def test_nulls_keep_their_rows(stored, kind, rows, first, filled):
    source = stored({"x": pa.array(rows, kind)})
    assert read(source, nulls="fill_zero").tolist() == filled
    with pytest.raises(ValueError, match=f"row {first} of column 'x' is null.*fill_zero"):
        read(source)


def test_numbers_under_a_null_stay_hidden(tmp_path):
    mask = pa.array([False, True, False])
    column = pa.FixedSizeListArray.from_arrays(pa.array([1, 2, 9, 9, 3, 4]), 2, mask=mask)
    write_ipc(tmp_path / "t.arrow", pa.table({"x": column}))
    assert read(tmp_path / "t.arrow", nulls="fill_zero").tolist() == [[1, 2], [0, 0], [3, 4]]
    assert read(column[1:], nulls="fill_zero").tolist() == [[0, 0], [3, 4]]


def test_the_first_null_of_many_columns_is_named(stored):
    source = stored({"a": [1, 2, 3, None], "b": [np.nan, 2, None, 4]})
    with pytest.raises(ValueError, match="row 2 of column 'b'"):
        read(source)
    assert_array_equal(read(source, nulls="fill_zero"), [[1, np.nan], [2, 2], [3, 0], [0, 4]])


def test_lists_that_are_all_null_have_no_width(stored):
    with pytest.raises(ValueError, match="only nulls"):
        read(stored({"x": pa.array([None] * 3, LIST_TYPES[0])}), nulls="fill_zero")


def test_an_empty_first_list_is_named(stored):
    with pytest.raises(ValueError, match="first list in column 'x' is empty"):
        read(stored({"x": [[], [1, 2]]}))


def test_the_fields_of_a_struct_are_columns():
    rows = pa.array([{"a": 1, "b": 2}, None, {"a": 3, "b": 4}])
    for data in (rows[1:], pa.chunked_array([rows[1:2], rows[2:]])):
        assert read(data, nulls="fill_zero").tolist() == [[0, 0], [3, 4]]


def test_other_pyarrow_objects():
    x = matrix()
    table = list_table(x)
    for data in (table["x"], table["x"].chunk(0), table.to_batches()[0], pa.Tensor.from_numpy(x)):
        assert_array_equal(read(data), x)
    assert read(table.slice(0, 0)).shape == (0, 3)


@pytest.mark.parametrize("index_name", [None, "id"])
def test_a_pandas_index_is_no_feature(tmp_path, index_name):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(matrix(3), index=pd.Index([7, 3, 9], name=index_name))
    frame.to_parquet(tmp_path / "t.parquet")
    write_ipc(tmp_path / "t.feather", pa.Table.from_pandas(frame))
    frame.reset_index(drop=True).to_csv(tmp_path / "t.csv")
    for source in (frame, *tmp_path.iterdir()):
        assert_array_equal(read(source), matrix(3))


def test_pandas_frames():
    pd = pytest.importorskip("pandas")
    nullable = pd.array([None, 4], "Int64")
    frame = pd.DataFrame({5: [1.0, np.nan], 0: nullable, "mixed": [1, "a"]})
    assert_array_equal(read(frame, columns=[0, 5], nulls="fill_zero"), [[0, 1], [4, np.nan]])
    with pytest.raises(ValueError, match="'mixed'"):
        read(frame)
    images = matrix(3, 4).reshape(3, 2, 2)
    assert_array_equal(read(pd.Series(list(images))), matrix(3, 4))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([1, np.nan, None], [[1], [np.nan], [0]]),
        ([None, [1.0, np.nan]], [[0, 0], [1, np.nan]]),
        ([None, np.array([[1.0], [np.nan]])], [[0, 0], [1, np.nan]]),
    ],
)
def test_nan_among_pandas_objects_is_not_null(cells, expected):
    pd = pytest.importorskip("pandas")
    frame = pd.Series(cells, dtype=object).to_frame()
    assert_array_equal(read(frame, nulls="fill_zero"), expected)


def test_pandas_images_must_have_one_shape():
    pd = pytest.importorskip("pandas")
    with pytest.raises(ValueError, match=r"row 1 .* is ragged"):
        read(pd.Series([np.ones((2, 3)), np.ones((3, 2))]))


def test_pandas_columns_that_pyarrow_does_not_take():
    pd = pytest.importorskip("pandas")
    swapped, sparse = np.array([1.5, 2], ">f4"), pd.arrays.SparseArray([0, 3])
    frame = pd.DataFrame({"a": swapped, "b": sparse, "long": np.ones(2, np.longdouble)})
    assert read(frame, columns=["a", "b"]).tolist() == [[1.5, 0], [2, 3]]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [({"nulls": "drop"}, ValueError), ({"columns": []}, ValueError), ({"columns": 1.5}, TypeError)],
)
def test_bad_arguments(arguments, error):
    with pytest.raises(error, match=r"nulls|column"):
        read(wide_table(matrix()), **arguments)


@pytest.mark.skipif(not PUBLIC_FILES.is_dir(), reason="Apache's test files are not at hand")
def test_apache_test_files():
    def filled(name, **arguments):
        return read(PUBLIC_FILES / name, nulls="fill_zero", **arguments)

    def refused(name, reason, **arguments):
        with pytest.raises(ValueError, match=f"{name}: .*{reason}"):
            read(PUBLIC_FILES / name, **arguments)

    x = filled("byte_stream_split.zstd.parquet")
    assert x.shape == (300, 2)
    assert x[0].tolist() == [1.764052391052246, -1.3065268517353166]
    assert x.sum(0) == pytest.approx([8.258872919715941, -41.22919022747558], rel=1e-12)

    x = filled("float16_nonzeros_and_nans.parquet")
    assert_array_equal(x.T, [[0, 1, -2, np.nan, 0, -1, 0, 2]])
    refused("float16_nonzeros_and_nans.parquet", "row 0")

    x = filled("int32_with_null_pages.parquet")
    assert (x.shape, x[0, 0], x[-1, 0]) == ((1000, 1), -654807448, 303403251)
    assert x.sum() == -12383254597
    refused("int32_with_null_pages.parquet", "is null")

    x = filled("datapage_v2.snappy.parquet", columns=["b", "c"])
    assert x.tolist() == [[1, 2], [2, 3], [3, 4], [4, 5], [5, 2]]
    refused("datapage_v2.snappy.parquet", "'a'")
    refused("datapage_v2.snappy.parquet", "row 4 .* ragged", columns="e")

    assert filled("datapage_v2_empty_datapage.snappy.parquet").tolist() == [[0]]
    refused("datapage_v2_empty_datapage.snappy.parquet", "row 0")
    assert filled("old_list_structure.parquet").tolist() == [[1, 2, 3, 4]]

    x = filled("nested.arrow", columns="fixedsizelist_nullable")
    assert (x.shape, x.sum()) == ((17, 4), -313016680)
    refused("nested.arrow", "row 9 .* ragged", columns="list_nullable", nulls="fill_zero")
    refused("primitive_no_batches.arrow", "no rows")
