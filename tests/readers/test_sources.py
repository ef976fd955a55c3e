"""Sources known by what they can do: Arrow streams, data sets, sliced and sparse arrays."""

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from qdp_jax import Loader, encode, read
from tests.readers.samples import matrix, unit_rows, wide_table, write

X = matrix()
Y = np.arange(len(X))


class Stream:
    """A table that has nothing but the protocol, and can be read once."""

    def __init__(self, table):
        self._reader = table.to_reader(5)

    def __arrow_c_stream__(self, requested_schema=None):
        return self._reader.__arrow_c_stream__(requested_schema)


def _duckdb(table):
    return pytest.importorskip("duckdb").connect().from_arrow(table)


TABLES = {
    "stream": Stream,
    "reader": lambda table: table.to_reader(5),
    "dataset": pa.dataset.dataset,
    "scanner": lambda table: pa.dataset.dataset(table).scanner(),
    "polars": lambda table: pytest.importorskip("polars").from_arrow(table),
    "duckdb": _duckdb,
}


@pytest.mark.parametrize("kind", TABLES)
def test_tables_have_columns_labels_and_nulls(kind):
    table = pa.table({"a": [1.5, None, 3], "y": ["u", "v", "w"], "b": [4, 5, 6]})
    rows, labels = read(TABLES[kind](table), labels="y", nulls="fill_zero")
    assert (rows.tolist(), labels.tolist()) == ([[1.5, 4], [0, 5], [3, 6]], ["u", "v", "w"])
    with pytest.raises(ValueError, match="row 1 of column 'a' is null"):
        read(TABLES[kind](table), columns="a")


def test_a_partitioned_data_set_with_a_filter(tmp_path):
    table = wide_table(X, part=Y // 12)
    pq.write_to_dataset(table, tmp_path, ["part"], use_threads=False, row_group_size=5)
    dataset = pa.dataset.dataset(tmp_path, partitioning="hive")
    rows, labels = read(dataset, labels="part")
    assert_array_equal(rows, X)
    assert_array_equal(labels, Y // 12)
    assert_array_equal(read(dataset.filter(pa.dataset.field("f0") > 0))[:, :3], X[X[:, 0] > 0])


def test_categorical_labels_from_polars(tmp_path):
    pl = pytest.importorskip("polars")
    kinds = pl.Series(["cat", "dog", "cat"], dtype=pl.Categorical)
    pl.DataFrame({"x": [1.0, 2, 3], "y": kinds}).write_ipc(tmp_path / "t.arrow")
    assert read(tmp_path / "t.arrow", labels="y")[1].tolist() == ["cat", "dog", "cat"]


@pytest.mark.parametrize("cell", [b"\x89PNG", {"bytes": b"\x89PNG", "path": "0.png"}])
def test_a_column_of_images_is_said_to_hold_bytes(cell):
    with pytest.raises(ValueError, match="'image' holds bytes, not numbers"):
        read(pa.table({"image": [cell], "y": [1]}), columns="image")


@pytest.mark.parametrize("form", ["csr_matrix", "csc_array", "coo_matrix", "lil_array"])
def test_sparse_rows(form):
    dense = np.where(X > 0, X, 0)
    assert_array_equal(read(getattr(pytest.importorskip("scipy.sparse"), form)(dense)), dense)


def test_a_zarr_array():
    images = np.arange(60, dtype=np.uint8).reshape(5, 3, 4)
    assert_array_equal(read(pytest.importorskip("zarr").array(images)), images.reshape(5, 12))


def test_the_data_sets_of_hdf5_are_columns(tmp_path):
    h5py = pytest.importorskip("h5py")
    names = [f"é{i}" for i in Y]
    with h5py.File(path := tmp_path / "t.hdf5", "w") as file:
        file.create_dataset("train/x", data=X, compression="gzip", chunks=(4, 3))
        file["train/y"], file["names"] = Y, names
        assert_array_equal(read(file["train/x"]), X)
    with pytest.raises(ValueError, match=r"'names', 'train/x', 'train/y'\. Choose one"):
        read(path)
    rows, labels = read(path, columns="train/x", labels="names")
    assert_array_equal(rows, X)
    assert labels.tolist() == names


@pytest.fixture
def h5(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "t.h5", "w") as file:
        yield file


def test_packed_hdf5_gives_the_values_that_it_means(h5):
    h5["x"], h5["y"] = np.int16([[[2, 4]], [[6, -9999]]]), np.int8([-56, 3])
    h5["x"].attrs.update(scale_factor=[0.5], add_offset=10, _FillValue=np.int16(-9999))
    h5["y"].attrs["_Unsigned"] = np.bytes_("true")
    h5.flush()
    rows, labels = read(h5.filename, labels="y", nulls="fill_zero")
    assert (rows.tolist(), labels.tolist()) == ([[11, 12], [13, 0]], [200, 3])
    assert read(h5["x"], columns=0).tolist() == [[11], [13]]
    assert_allclose(encode(h5["x"], nulls="fill_zero")[:, 0], unit_rows(rows), atol=1e-6)
    for function, source in [(read, h5["x"]), (encode, h5["x"])]:
        with pytest.raises(ValueError, match="row 1 has a null"):
            function(source)
    h5["x"].attrs["scale_factor"] = "a half"
    with pytest.raises(ValueError, match="scale_factor must be one number"):
        read(h5["x"])


@pytest.mark.parametrize("mark", [1e20, np.nan])
@pytest.mark.parametrize("attribute", ["_FillValue", "missing_value"])
def test_a_fill_value_is_a_null(h5, attribute, mark):
    h5["a"], h5["b"] = np.float32([1, mark]), [3, 4]
    h5["a"].attrs[attribute] = mark
    h5.flush()
    assert read(h5.filename, columns=["a", "b"], nulls="fill_zero").tolist() == [[1, 3], [0, 4]]
    with pytest.raises(ValueError, match="label of row 1 is null"):
        read(h5.filename, labels="a", nulls="fill_zero")


def test_a_state_that_was_saved_over_packed_numbers_still_opens(h5):
    h5["x"] = X
    h5["x"].attrs["scale_factor"] = -2
    h5.flush()
    loader = Loader(h5.filename, batch_size=len(X))
    loader.set_state(Loader(X, batch_size=len(X)).get_state())
    assert_allclose(next(iter(loader)), -unit_rows(X), atol=1e-6)


@pytest.mark.parametrize("chunks", [None, (2, 3)])
def test_hdf5_that_was_never_written_is_refused(h5, chunks):
    blank = h5.create_dataset("blank", (5, 3), float, chunks=chunks)
    h5.create_dataset("filled", (5, 3), float, chunks=chunks, fillvalue=7)
    if chunks:
        blank[:4] = 1
    with pytest.raises(ValueError, match="'/blank' were never written"):
        read(blank)
    h5.flush()
    with pytest.raises(ValueError, match="'/blank' were never written"):
        read(h5.filename, columns="blank")
    assert_array_equal(read(h5.filename, columns="filled"), np.full((5, 3), 7))
    blank[:] = 2
    assert_array_equal(read(blank), np.full((5, 3), 2))


def test_models_beside_the_data_are_passed_over(tmp_path):
    write(tmp_path, "x.h5", -X)
    assert_array_equal(read(tmp_path), -X)
    write(tmp_path, "c.npy", X)
    assert_array_equal(read(tmp_path), X)


def test_a_url_says_that_it_is_decoded(tmp_path):
    (folder := tmp_path / "t=10%3A00").mkdir()
    path = write(folder, "c.npy", X)
    with pytest.raises(FileNotFoundError, match="URLs are decoded"):
        read(f"file://{path}")
    assert_array_equal(read(path.as_uri()), X)


@pytest.mark.parametrize("kind", TABLES)
def test_tables_are_encoded_and_loaded(kind):
    assert_allclose(encode(TABLES[kind](wide_table(X))), unit_rows(X), atol=1e-6)
    loader = Loader(TABLES[kind](wide_table(X, y=Y)), batch_size=len(X), labels="y", shuffle=True)
    for _ in range(2):
        ((states, labels),) = loader
        assert_allclose(states, unit_rows(X[labels]), atol=1e-6)


def test_a_sparse_row_is_encoded():
    row = pytest.importorskip("scipy.sparse").csr_matrix([[0, 3, 0, 4]])
    assert_allclose(encode(row), [[0, 0.6, 0, 0.8]], atol=1e-6)


def test_a_sliced_array_is_never_read_whole(monkeypatch):
    lengths = []

    class Sliced:
        shape, dtype = X.shape, X.dtype

        def __getitem__(self, index):
            lengths.append(len(X[index]))
            return X[index]

    monkeypatch.setattr("qdp_jax._readers.arrays.BLOCK_BYTES", 5 * X[0].nbytes)
    for states in (encode(Sliced()), *Loader(Sliced(), batch_size=len(X))):
        assert_allclose(states, unit_rows(X), atol=1e-6)
    assert max(lengths) == 5


def test_images_keep_their_axes_in_an_array_and_lose_them_in_a_file(tmp_path):
    images = np.random.default_rng(0).random((5, 3, 3))
    path = write(tmp_path, "x.h5", images)
    assert_allclose(encode(path), unit_rows(images.reshape(5, 9)), atol=1e-6)
    with pytest.importorskip("h5py").File(path) as file:
        states = encode(file["x"])
    assert_allclose(states, unit_rows(images.reshape(15, 3)).reshape(5, 3, 4), atol=1e-6)
