"""Groups of small batches, copies, files that are replaced, and Ctrl-C."""

import copy
import gc
import itertools
import os
import pickle
import threading
import time

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

from qdp_jax import InvalidRowError, Loader
from qdp_jax._loader import batches as host_batches
from qdp_jax._loader import small_batches
from qdp_jax._readers import threads
from qdp_jax._upload import transfer
from tests.loader.test_loader import ROWS, X, every_order, rows_of
from tests.readers.samples import matrix, unit_rows, write


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(small_batches, "_shares_host_memory", lambda device: False)


@pytest.fixture(params=["as on this device", "as on a GPU"])
def each_way(request):
    if request.param == "as on a GPU":
        request.getfixturevalue("as_on_a_gpu")


@pytest.mark.parametrize(("prefetch", "uploads"), [(2, 3), (0, 52)])
def test_small_batches_share_an_upload(as_on_a_gpu, monkeypatch, prefetch, uploads):
    calls, run = [], transfer.run_uploads
    monkeypatch.setattr(transfer, "run_uploads", lambda requests: calls.append(run(requests)))
    assert rows_of(Loader(X, batch_size=2, labels=ROWS, prefetch=prefetch)) == ROWS.tolist()
    assert len(calls) == uploads


@pytest.mark.parametrize("row", [0, 51, 52, 101, 102])
def test_an_invalid_row_stops_at_its_own_batch(each_way, row):
    x, batches = X * (row != ROWS)[:, None], []
    loader = Loader(x, batch_size=2, labels=ROWS)
    with pytest.raises(InvalidRowError, match=f"Row {row} has"):
        batches.extend(loader)
    assert rows_of(batches) == list(range(row // 2 * 2))
    assert loader.get_state()["batch"] == row // 2


def test_grouped_batches_are_committed_only_to_a_chosen_device(each_way):
    device = jax.devices("cpu")[1]
    for chosen, expected in [(device, device), (None, jax.devices()[0])]:
        batches = list(Loader(X, batch_size=10, device=chosen))
        assert {(s.device, s.committed) for s in batches} == {(expected, chosen is not None)}


@pytest.mark.parametrize(
    ("x", "keywords"),
    [
        (matrix(700, 33) * np.logspace(-300, 300, 700)[:, None], {}),
        (np.arange(700 * 784).reshape(700, 784).astype(np.uint8), {}),
        (matrix(70, 4) * 1e6, {"encoding": "angle"}),
        (np.arange(70), {"encoding": "basis", "num_qubits": 6, "invalid": "zero"}),
    ],
    ids=["extreme", "bytes", "angles", "indices"],
)
def test_groups_give_what_single_batches_do(each_way, x, keywords):
    def epoch(prefetch):
        loader = Loader(x, batch_size=len(x) // 35, shuffle=True, prefetch=prefetch, **keywords)
        return np.stack(list(loader))

    assert_allclose(epoch(2), epoch(0), atol=1e-6, equal_nan=False)


@pytest.mark.parametrize("in_a_file", [False, True])
@pytest.mark.parametrize("buffer", [None, 17])
def test_picked_rows_come_in_the_order_of_copied_windows(tmp_path, monkeypatch, in_a_file, buffer):
    source = np.column_stack([X, ROWS]).astype(">f8")
    if in_a_file:
        np.save(tmp_path / "x.npy", source)
        source = tmp_path / "x.npy"

    def rest_of_epoch(prefetch):
        order = {"shuffle": True, "shuffle_buffer": buffer, "prefetch": prefetch}
        loader = Loader(source, batch_size=4, labels=-1, **order)
        loader.set_state(loader.get_state() | {"epoch": 1, "batch": 7})
        return rows_of((states, labels.astype(int)) for states, labels in loader)

    expected = rest_of_epoch(0)
    monkeypatch.delattr(host_batches, "_scattered")
    assert rest_of_epoch(2) == expected
    assert len(expected) == 75


def test_a_file_replaced_while_rows_are_picked_is_an_error(tmp_path):
    x = matrix(4000, 64)
    path = write(tmp_path, "c.npy", x)
    batches = iter(Loader(path, batch_size=10, labels=np.arange(4000), shuffle=True))
    seen = [next(batches)]
    os.replace(write(tmp_path, "c.npy", -x, "new"), path)
    with pytest.raises(ValueError, match=r"c\.npy: it has changed"):
        seen.extend(batches)
    rows_of(seen, x)


def test_a_batch_outlives_its_group_and_can_be_donated(each_way):
    first, second = itertools.islice(Loader(X, batch_size=8), 2)
    gc.collect()
    doubled = jax.jit(lambda states: 2 * states, donate_argnums=0)(first)
    list(Loader(-X, batch_size=8))
    assert_allclose(doubled, 2 * unit_rows(X[:8]), atol=1e-6)
    assert_allclose(second, unit_rows(X[8:16]), atol=1e-6)


def test_grouped_batches_keep_double_precision(each_way):
    with jax.enable_x64(True):
        loader = Loader(X[:100], batch_size=10, dtype="complex128")
    assert_allclose(np.concatenate(list(loader)), unit_rows(X[:100]), atol=1e-14)


def test_grouped_batches_come_under_a_transfer_guard_and_a_mesh():
    mesh = Mesh(jax.devices()[:1], "rows")
    with jax.transfer_guard("disallow"), jax.set_mesh(mesh):
        doubled = [jax.jit(lambda s: s + s)(states) for states in Loader(X, batch_size=4)]
    assert_allclose(np.concatenate(doubled), 2 * unit_rows(X), atol=1e-6)


def test_a_state_may_hold_numpy_and_jax_scalars():
    loader = Loader(X, batch_size=10, labels=ROWS)
    saved = loader.get_state() | {"batch": 9}
    for convert in (np.asarray, np.int64, jax.numpy.asarray):
        loader.set_state({k: convert(v) if type(v) is int else v for k, v in saved.items()})
        assert rows_of(loader) == list(range(90, 103))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_goes_on_from_the_same_place(tmp_path, clone):
    path, device = write(tmp_path, "list.parquet", X), jax.devices("cpu")[1]
    loader = Loader(path, batch_size=10, labels=ROWS, shuffle=True, device=device)
    batches = iter(loader)
    next(batches)
    copied = clone(loader)
    rest = list(copied)
    assert rest[0][0].device == device
    assert rows_of(rest) == rows_of(batches)
    assert rows_of(copied) == rows_of(loader)


def test_a_pickle_keeps_a_sharding_and_64_bit_mode():
    sharding = NamedSharding(Mesh(jax.devices("cpu")[:2], "rows"), PartitionSpec("rows"))
    with jax.enable_x64(True):
        saved = pickle.dumps(Loader(X[:4], batch_size=4, device=sharding, dtype="complex128"))
    (states,) = pickle.loads(saved)
    assert states.sharding == sharding
    assert_allclose(states, unit_rows(X[:4]), atol=1e-14)


@pytest.mark.parametrize("name", ["c.npy", "list.arrow", "x.npz", "list.parquet"])
def test_a_file_replaced_between_epochs_is_read_anew(tmp_path, name):
    loader = Loader(write(tmp_path, name, X), batch_size=10, labels=ROWS)
    rows_of(loader)
    os.replace(write(tmp_path, name, -X, "new"), tmp_path / name)
    assert rows_of(loader, -X) == ROWS.tolist()


def test_a_file_of_the_same_size_and_another_shape_is_refused(tmp_path):
    loader = Loader(write(tmp_path, "c.npy", X[:12]), batch_size=2)
    write(tmp_path, "c.npy", X[:12].reshape(9, 4))
    with pytest.raises(ValueError, match=r"c\.npy: it has changed"):
        list(loader)


@every_order
def test_a_file_rewritten_during_an_epoch_gives_no_mixed_rows(tmp_path, order):
    x = matrix(600, 64)  # Large enough to be mapped.
    path = write(tmp_path, "c.npy", x)
    batches = iter(Loader(path, batch_size=20, labels=np.arange(600), prefetch=0, **order))
    seen = [next(batches)]
    stored = np.load(path, mmap_mode="r+")
    stored[:] = -x
    stored.flush()
    os.utime(path)
    if order == {"shuffle": True}:  # All rows had been copied.
        seen += batches
    else:
        with pytest.raises(ValueError, match=r"c\.npy: it has changed"):
            seen.extend(batches)
    rows_of(seen, x)


def test_ctrl_c_as_the_thread_starts(monkeypatch):
    entered, start = threading.Event(), threading.Thread.start

    def items():
        entered.set()
        time.sleep(0.05)
        yield

    def interrupted(thread):
        start(thread)
        entered.wait()
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        next(threads.run_ahead(items(), 2))
