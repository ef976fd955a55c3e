"""`qdp-jax kernel`."""

import numpy as np
import pytest

from qdp_jax._cli import kernel, main
from tests import oracle


@pytest.fixture
def x(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = oracle.sample("angle", 40, (7,), size=0.2, dtype=np.float64) + 1e6
    np.savetxt("x.csv", rows, delimiter=",")
    np.save("y.npy", rows[:3])
    return rows


def expected(x, y):
    return np.prod(np.cos(x[:, None] - y[None]) ** 2, -1)


@pytest.mark.parametrize("strip_bytes", [1 << 30, 60])
def test_one_file(x, strip_bytes, monkeypatch):
    monkeypatch.setattr(kernel, "_STRIP_BYTES", strip_bytes)
    assert main(["kernel", "x.csv", "-o", "k.npy", "-e", "angle", "--memory-limit", "1M"]) == 0
    np.testing.assert_allclose(np.load("k.npy"), expected(x, x), atol=3e-6)


def test_two_files_in_float64(x):
    words = "kernel x.csv --against y.npy -o k.npy -e ANGLE --dtype float64"
    assert main(words.split()) == 0
    np.testing.assert_allclose(np.load("k.npy"), expected(x, x[:3]), atol=1e-12)


def test_an_invalid_row(x, tmp_path, capsys):
    x[2, 5] = np.nan
    np.save("y.npy", x[:3])
    words = ["kernel", "x.csv", "--against", "y.npy", "-o", "k.npy", "-e", "angle"]
    assert main(words) == 1
    assert "Row 2 of y.npy has no valid state" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["x.csv", "y.npy"]
    assert main([*words, "--invalid", "nan"]) == 0
    assert np.isnan(np.load("k.npy")).all(0).tolist() == [False, False, True]
