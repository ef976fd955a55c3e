import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

from qdp_jax import encode
from tests.readers.samples import every_format, list_table, matrix, unit_rows, wide_table, write


@every_format
def test_every_format_gives_the_same_states(tmp_path, name):
    x = matrix() * 1e200  # Beyond float32, so that narrowing too early would show.
    assert_allclose(encode(write(tmp_path, name, x)), unit_rows(matrix()), atol=1e-6)


def test_tables_in_memory_give_the_same_states():
    pd = pytest.importorskip("pandas")
    x = matrix()
    for table in (list_table(x), wide_table(x), list_table(x)["x"], pd.DataFrame(x)):
        assert_allclose(encode(table), unit_rows(x), atol=1e-6)
    for vector in (pd.Series([3, 4]), pa.array([3, 4])):
        assert_allclose(encode(vector), [0.6, 0.8], atol=1e-6)
    assert encode(list_table(x[:0])).shape == (0, 4)


@pytest.mark.parametrize("encoding", ["angle", "ANGLE"])
def test_a_parquet_row_as_angles(tmp_path, x64, encoding):
    pq.write_table(pa.table({"x": [[0.1, 0.2, 0.3]]}), tmp_path / "a.parquet")
    states = encode(tmp_path / "a.parquet", 3, encoding)
    assert states.shape == (1, 8)
    assert complex(states[0, 0]) == pytest.approx(0.9316157966884513, abs=1e-14)


@pytest.mark.parametrize("name", ["c.npy", "x.csv", "wide.parquet"])
def test_a_column_of_basis_indices(tmp_path, name):
    indices = np.array([3, 0, 5])
    path = write(tmp_path, name, indices if name == "c.npy" else indices[:, None])
    assert_array_equal(encode(path, 3, "basis"), np.eye(8)[indices])


def test_an_invalid_row_is_named_with_its_file(tmp_path):
    write(tmp_path, "c.npy", matrix(21), "1")
    (tmp_path / "2.csv").write_text("1,5,3\n1,nan,3\n")
    with pytest.raises(ValueError, match=r"Row 1 of .*2\.csv .*finite"):
        encode(tmp_path, nulls="fill_zero")
    states = encode(tmp_path, invalid="zero")
    assert_allclose(states[:21], unit_rows(matrix(21)), atol=1e-6)
    assert not states[22].any()


def test_columns_and_nulls():
    table = pa.table({"a": [3, None], "b": [4, 2], "name": ["x", "y"]})
    states = encode(table, columns=["a", "b"], nulls="fill_zero")
    assert_allclose(states, [[0.6, 0.8], [0, 1]], atol=1e-6)
    with pytest.raises(ValueError, match="row 1 of column 'a' is null"):
        encode(table, columns=["a", "b"])
    with pytest.raises(ValueError, match="files and tables"):
        encode(np.ones((2, 2)), columns=0)


def test_a_width_that_does_not_suit_names_the_file(tmp_path):
    with pytest.raises(ValueError, match=r"c\.npy: .*3 values"):
        encode(write(tmp_path, "c.npy", matrix()), 5, "angle")


def test_states_that_cannot_fit(tmp_path):
    with pytest.raises(MemoryError, match="bytes"):
        encode(write(tmp_path, "c.npy", matrix(4096)), 30)


def test_a_file_over_several_devices(tmp_path):
    sharding = NamedSharding(Mesh(jax.devices("cpu")[:2], "rows"), P("rows"))
    states = encode(write(tmp_path, "list.parquet", matrix(46)), device=sharding)
    assert states.sharding.is_equivalent_to(sharding, 2)
    assert_allclose(states, unit_rows(matrix(46)), atol=1e-6)
    with pytest.raises(ValueError, match="23 rows do not divide"):
        encode(write(tmp_path, "list.parquet", matrix()), device=sharding)
