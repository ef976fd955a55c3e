import pytest


@pytest.fixture
def small_chunks(monkeypatch):
    """Cuts text every KiB for each of its columns, so that a short file has many chunks."""
    monkeypatch.setattr("qdp_jax._readers.formats.csv._MIN_CHUNK", 1)
