"""Every function that takes host data takes the same kinds."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
import scipy.sparse

import qdp_jax

ROWS = np.array([[3.0, 1.0], [0.5, 0.0]])
STATES = ROWS / np.linalg.norm(ROWS, axis=1, keepdims=True)


def tensor(**options):
    torch = pytest.importorskip("torch")
    return torch.tensor(ROWS, dtype=torch.bfloat16, **options)


def table():
    return pa.table({"a": ROWS[:, 0], "b": ROWS[:, 1] > 0})


def polars_frame():
    return pytest.importorskip("polars").from_arrow(table())


KINDS = {
    "frame of arrays": lambda: pd.DataFrame({"x": list(ROWS)}),
    "series of lists": lambda: pd.Series(ROWS.tolist()),
    "frame of decimals and categories": lambda: pd.DataFrame(
        {"a": [Decimal(3), Decimal("0.5")], "b": pd.Categorical([1, 0])}
    ),
    "table with pandas' index": lambda: pa.table(pd.DataFrame(ROWS, index=[7, 3])),
    "table of decimals and categories": lambda: pa.table(
        {"a": [Decimal(3), Decimal("0.5")], "b": pa.array([1, 0]).dictionary_encode()}
    ),
    "column of tensors": lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS[:, None]),
    "sliced column of lists": lambda: pa.array([[9, 9], *ROWS.tolist()])[1:],
    "stream": lambda: table().to_reader(1),
    "data set": lambda: pyarrow.dataset.dataset(table()),
    "polars frame": polars_frame,
    "DuckDB result": lambda: pytest.importorskip("duckdb").from_arrow(table()),
    "sparse": lambda: scipy.sparse.coo_array(ROWS),
    "mixed frame": lambda: pd.DataFrame({"a": ROWS[:, 0], "b": ROWS[:, 1] > 0}),
    "table of lists": lambda: pa.table({"x": ROWS.tolist()}),
    "bfloat16 tensor": tensor,
    "tensor in a graph": lambda: tensor(requires_grad=True).float(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_what_encode_takes_the_others_take(kind):
    for function, expected in [
        (qdp_jax.encode, STATES),
        (qdp_jax.amplitude, STATES),
        (qdp_jax.fidelity_kernel, (STATES @ STATES.T) ** 2),
        (qdp_jax.upload, ROWS),
    ]:
        result = np.asarray(function(KINDS[kind]()))
        np.testing.assert_allclose(result.astype(complex), expected, atol=1e-6)


def test_a_transposed_tensor_is_read_as_by_the_readers():
    images = np.arange(12.0).reshape(2, 3, 2).transpose(0, 2, 1)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(images)
    np.testing.assert_array_equal(qdp_jax.upload(column), images.reshape(2, 6))
    np.testing.assert_array_equal(qdp_jax.read(column), images.reshape(2, 6))


def test_a_null_makes_an_invalid_row():
    states = qdp_jax.amplitude(pa.table({"a": [3, 1, None], "b": [True, None, False]}))
    assert np.isnan(states).all(1).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"a": [1, 2], "b": ["1", "2"]}, "must be numbers"),
        ({"x": [[1, 2], [3]]}, "same length"),
        ({"x": [[1, 2], None]}, "same length"),
        ({"x": [[1, 2], [3, 4]], "y": [1, 2]}, "one column of lists"),
    ],
)
@pytest.mark.parametrize("make", [pa.table, pd.DataFrame])
def test_a_table_that_is_no_matrix(make, columns, words):
    with pytest.raises((TypeError, ValueError), match=words):
        qdp_jax.amplitude(make(columns))


def test_packed_values_are_not_taken_as_they_are_stored(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "x.h5", "w") as file:
        file["x"] = ROWS
        np.testing.assert_allclose(qdp_jax.amplitude(file["x"]), STATES, atol=1e-6)
        file["x"].attrs["add_offset"] = 5.0
        with pytest.raises(ValueError, match="add_offset"):
            qdp_jax.fidelity_kernel(file["x"])


@pytest.mark.parametrize("first", [table, polars_frame, lambda: table().to_pandas()])
def test_a_kernel_matches_columns_by_name(first):
    backwards = table().select(["b", "a"])
    for second in (backwards, backwards.to_pandas(), backwards.to_reader()):
        matrix = qdp_jax.fidelity_kernel(first(), second)
        np.testing.assert_allclose(matrix, (STATES @ STATES.T) ** 2, atol=1e-6)
    for second in (backwards.rename_columns(["c", "d"]), ROWS[:, ::-1]):
        matrix = qdp_jax.fidelity_kernel(first(), second)
        np.testing.assert_allclose(matrix, (STATES @ STATES[:, ::-1].T) ** 2, atol=1e-6)
    for names in (["b", "c"], ["a", "a"]):
        with pytest.raises(ValueError, match="name their columns differently"):
            qdp_jax.fidelity_kernel(first(), backwards.rename_columns(names))


@pytest.mark.gpu
@pytest.mark.parametrize("wide", [False, True])
def test_a_gpu_tensor_may_be_overwritten_after_a_pure_function(wide):
    data = tensor(device="cuda")
    data = data.double() if wide else data.float()
    states, matrix = qdp_jax.amplitude(data), qdp_jax.fidelity_kernel(data)
    data.zero_()
    np.testing.assert_allclose(states, STATES, atol=1e-6)
    np.testing.assert_allclose(matrix, (STATES @ STATES.T) ** 2, atol=1e-6)


def test_the_index_of_a_column_names_no_features():
    x, y = pd.Series([0, 1], index=[5, 6]), pd.Series([0, 1], index=[6, 5])
    matrix = qdp_jax.fidelity_kernel(x, y, encoding="basis", num_qubits=1)
    np.testing.assert_array_equal(matrix, np.eye(2))
