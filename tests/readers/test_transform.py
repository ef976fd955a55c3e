import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from qdp_jax import Loader, TextFormat, encode
from tests.readers.samples import matrix, unit_rows, write

X = matrix(40, 5)


def test_a_fitted_pipeline_runs_while_streaming(tmp_path):
    pytest.importorskip("sklearn")
    from sklearn import decomposition, pipeline, preprocessing

    model = pipeline.make_pipeline(preprocessing.StandardScaler(), decomposition.PCA(3)).fit(X)
    expected, path = unit_rows(model.transform(X)), write(tmp_path, "list.parquet", X)
    assert_allclose(encode(path, transform=model.transform), expected, atol=1e-6)
    order = {"batch_size": 8, "labels": np.arange(40), "shuffle": True, "shuffle_buffer": 16}
    plain, reduced = Loader(path, **order), Loader(path, transform=model.transform, **order)
    reduced.set_state(plain.get_state())
    for (_, rows), (states, labels) in zip(plain, reduced, strict=True):
        assert_array_equal(labels, rows)
        assert_allclose(states, expected[rows], atol=1e-6)


def test_a_transform_may_work_in_place():
    x = X.copy()
    states = encode(x, transform=lambda block: np.add(block, 1, out=block))
    assert_allclose(states, unit_rows(X + 1), atol=1e-6)
    assert_array_equal(x, X)


def test_its_error_names_the_file_and_the_rows(tmp_path):
    def failing(block):
        return block if X[17, 0] not in block else {}["missing"]

    path, batches = write(tmp_path, "list.parquet", X), []
    message = r"list\.parquet: `transform` of rows 15 to 19 raised KeyError"
    with pytest.raises(ValueError, match=message) as caught:
        batches.extend(Loader(path, batch_size=4, transform=failing))
    assert isinstance(caught.value.__cause__, KeyError)
    assert_allclose(np.concatenate(batches), unit_rows(X[:12]), atol=1e-6)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda block: block[:1], r"must give numbers of the shape \(40, features\)"),
        (lambda block: block.sum(1), "must give numbers"),
        (lambda block: block[:, : len(block)], "must treat all alike"),
        ("scale", "`transform` must be a function"),
    ],
)
def test_bad_transforms(transform, message):
    with pytest.raises((TypeError, ValueError), match=message):
        encode(X, transform=transform)


def test_encode_and_the_loader_take_a_format(tmp_path):
    (path := tmp_path / "rows").write_text("0,1\n3,4\n")
    stated = TextFormat(header=True)
    for states in (encode(path, format=stated), *Loader(path, batch_size=1, format=stated)):
        assert_allclose(states, [[0.6, 0.8]], atol=1e-6)
    with pytest.raises(ValueError, match="`format` applies to files"):
        encode(X, format="csv")
