"""Fixtures that several folders of tests share."""

import pytest

import qdp_jax
from qdp_jax._eager import host_fast_path
from qdp_jax._upload import slots, transfer


@pytest.fixture(autouse=True)
def _no_earlier_shortcuts():
    """One that another test left would skip whatever this test has patched."""
    host_fast_path._remembered.clear()


@pytest.fixture
def small_chunks(monkeypatch):
    """Cuts text every KiB for each of its columns, so that a short file has many chunks."""
    monkeypatch.setattr("qdp_jax._readers.formats.csv._MIN_CHUNK", 1)


@pytest.fixture
def staged(monkeypatch):
    """Sends even the smallest input through the handler, and fails a test that staged nothing."""
    monkeypatch.setattr(transfer, "DIRECT_BYTES", 1)
    before = qdp_jax.upload_stats().staged_bytes
    yield
    assert qdp_jax.upload_stats().staged_bytes > before


@pytest.fixture(params=["handler", "numpy"])
def route(request, monkeypatch):
    """Runs a test through the handler, and again as it would go without one."""
    if request.param == "handler":
        request.getfixturevalue("staged")
        yield
        return
    monkeypatch.setattr(slots, "handlers_run", lambda device: False)
    before = qdp_jax.upload_stats().staged_bytes
    yield
    assert qdp_jax.upload_stats().staged_bytes == before


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(transfer, "PART_BYTES", 4096)
