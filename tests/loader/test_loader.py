import gc
import itertools
import json
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from qdp_jax import Loader
from qdp_jax._loader.order import permutation
from tests.readers.samples import every_format, list_table, matrix, unit_rows, wide_table, write

X = matrix(103)
ROWS = np.arange(len(X))
SHUFFLES = [{}, {"shuffle": True}, {"shuffle": True, "shuffle_buffer": 17}]
every_order = pytest.mark.parametrize("order", SHUFFLES, ids=["in order", "one window", "windows"])


def rows_of(batches, x=X):
    """The labels, which are row numbers, after checking each state against its label."""
    rows = []
    for states, labels in batches:
        assert_allclose(states, unit_rows(x[labels]), atol=1e-6)
        rows += labels.tolist()
    return rows


@every_format
@every_order
def test_every_row_comes_once_with_its_label(tmp_path, name, order):
    loader = Loader(write(tmp_path, name, X), batch_size=10, labels=ROWS, **order)
    batches = list(loader)
    assert [len(labels) for _, labels in batches] == [10] * 10 + [3]
    assert len(loader) == 11
    rows = rows_of(batches)
    assert sorted(rows) == ROWS.tolist()
    assert (rows == ROWS.tolist()) == (not order)


@every_order
def test_a_label_column_over_files_of_several_formats(tmp_path, order):
    pq.write_table(wide_table(X[:40], y=ROWS[:40]), tmp_path / "1.parquet", row_group_size=6)
    lines = [f"{c!r},{y},{a!r},{b!r}\n" for y, (a, b, c) in enumerate(X.tolist())]
    (tmp_path / "2.csv").write_text("f2,y,f0,f1\n" + "".join(lines[40:70]))
    np.savez(tmp_path / "3.npz", x=X[70:], y=ROWS[70:])
    assert sorted(rows_of(Loader(tmp_path, batch_size=10, labels="y", **order))) == ROWS.tolist()


def test_without_labels_batches_are_states():
    batches = list(Loader(X, batch_size=10, prefetch=0))
    assert all(isinstance(batch, jax.Array) for batch in batches)
    assert_allclose(np.concatenate(batches), unit_rows(X), atol=1e-6)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "labels",
    [["cat", "dög", "=1+1"], [2**60 + 1, -5, 0], [0.5, 1.0, 2.0], [[0, 1], [1, 0], [1, 1]]],
)
def test_labels_keep_their_values(labels, shuffle):
    table = list_table(np.eye(3), y=labels)
    ((states, got),) = Loader(table, batch_size=3, labels="y", shuffle=shuffle)
    assert isinstance(got, np.ndarray)
    assert got.tolist() == [labels[row] for row in np.abs(states).argmax(1)]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", " -2"], [1, -2]),
        (["9007199254740993", "1"], [2**53 + 1, 1]),
        (["1", "2.5"], [1.0, 2.5]),
        (["007", "12"], ["007", "12"]),
        ([" cat", "None"], ["cat", "None"]),
        ([' "cat"', '"cat"'], ["cat", "cat"]),
        (['"a ""b"" ,c" ', '"d\ne"'], ['a "b" ,c', "d\ne"]),
        (["1"] * 2000 + ["cat"], ["1"] * 2000 + ["cat"]),
    ],
)
def test_the_type_of_text_labels_rests_on_the_whole_file(tmp_path, small_chunks, cells, expected):
    (path := tmp_path / "a.csv").write_text("x,y\n" + "".join(f"1,{cell}\n" for cell in cells))
    ((_, labels),) = Loader(path, batch_size=len(cells), labels="y")
    assert labels.tolist() == expected
    assert type(labels.tolist()[0]) is type(expected[0])


def test_an_end_of_file_mark_is_no_part_of_the_last_label(tmp_path):
    (path := tmp_path / "a.csv").write_text("x,y\n1,2\n3,4\x1a")
    ((_, labels),) = Loader(path, batch_size=2, labels="y")
    assert labels.tolist() == [2, 4]


def test_dictionary_labels():
    days = np.array(["2024-01-02", "2024-01-01", "2024-01-02"], "datetime64[D]")
    table = list_table(np.eye(3), y=pa.array(days).dictionary_encode())
    ((_, labels),) = Loader(table, batch_size=3, labels="y")
    assert_array_equal(labels, days, strict=True)
    table = list_table(np.eye(3), y=pa.DictionaryArray.from_arrays([0, 1, 0], ["cat", None]))
    with pytest.raises(ValueError, match="row 1 of column 'y' is null"):
        list(Loader(table, batch_size=3, labels="y"))


def test_the_labels_of_all_files_must_have_one_shape(tmp_path):
    np.savez(tmp_path / "1.npz", x=X[:3], y=np.eye(3))
    pq.write_table(list_table(X[:3], y=ROWS[:3]), tmp_path / "2.parquet")
    with pytest.raises(ValueError, match=r"1\.npz: it has labels of shape \(3,\), but .* \(\)"):
        Loader(tmp_path, batch_size=6, labels="y", shuffle=True)


def test_labels_by_position():
    data = np.column_stack([ROWS, X])
    batches = Loader(data, batch_size=10, labels=0, shuffle=True)
    assert sorted(rows_of((states, y.astype(int)) for states, y in batches)) == ROWS.tolist()


def test_labels_that_are_missing_or_mangled_are_refused(tmp_path):
    (tmp_path / "null.csv").write_text("x,y\n1,3\n2,NA\n")
    (tmp_path / "bytes.csv").write_bytes("x,y\n1,a\n2,Müller\n".encode("cp1252"))
    for source in (pa.table({"x": [1, 2], "y": [3, None]}), *tmp_path.iterdir()):
        with pytest.raises(
            ValueError, match=r"row 1 of column 'y' is (null|in an unknown encoding)"
        ):
            list(Loader(source, batch_size=2, labels="y", nulls="fill_zero"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"labels": ROWS[1:]}, "each of the 103 rows"),
        ({"labels": "f0", "columns": ["f0", "f1"]}, "holds the labels"),
        ({"shuffle_buffer": 0}, "shuffle_buffer"),
        ({"prefetch": -1}, "prefetch"),
        ({"num_qubits": 31}, "31"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        Loader(wide_table(X), **{"batch_size": 10} | arguments)


@every_order
def test_drop_last(order):
    loader = Loader(X, batch_size=10, labels=ROWS, drop_last=True, **order)
    epochs = [set(rows_of(loader)) for _ in range(2)]
    assert (len(loader), len(epochs[0])) == (10, 100)
    assert (epochs[0] == epochs[1]) == (not order)
    with pytest.warns(UserWarning, match="no batch.*all 103 rows"):
        assert list(Loader(X, batch_size=200, drop_last=True, **order)) == []


@pytest.mark.parametrize("order", SHUFFLES[1:])
def test_the_order_follows_seed_and_epoch(order):
    def epochs(seed):
        loader = Loader(X, batch_size=10, labels=ROWS, seed=seed, **order)
        return [tuple(rows_of(loader)) for _ in range(2)]

    assert epochs(0) == epochs(0)
    assert len({*epochs(0), *epochs(1)}) == 4


def test_a_sorted_file_is_mixed_beyond_the_buffer():
    x = matrix(4000)
    loader = Loader(x, batch_size=100, labels=np.arange(4000), shuffle=True, shuffle_buffer=200)
    _, labels = next(iter(loader))
    assert set(labels // 1000) == {0, 1, 2, 3}


def test_permutations_are_uniform():
    counts = np.zeros((5, 5))
    for epoch in range(2000):
        counts[np.arange(5), permutation(5, 0, epoch, 0)] += 1
    assert np.abs(counts - 400).max() < 72  # Four standard deviations.


@every_order
@pytest.mark.parametrize("name", ["list.parquet", "c.npy", "x.csv.gz"])
def test_resuming_at_every_batch(tmp_path, name, order):
    path = write(tmp_path, name, X[:43])

    def make():
        return Loader(path, batch_size=10, labels=ROWS[:43], seed=3, **order)

    loader = make()
    list(loader)
    states, rows = [json.dumps(loader.get_state())], []
    for batch in loader:
        rows += rows_of([batch])
        states.append(json.dumps(loader.get_state()))
    following = rows_of(loader)
    for done, saved in enumerate(states):
        resumed = make()
        resumed.set_state(json.loads(saved))
        assert rows_of(resumed) == rows[10 * done :]
        assert rows_of(resumed) == following


def test_an_abandoned_epoch_is_not_taken_up_again():
    abandoned, finished = (Loader(X, batch_size=10, labels=ROWS, shuffle=True) for _ in range(2))
    next(iter(abandoned))
    list(finished)
    assert rows_of(abandoned) == rows_of(finished)


# Written by release 0.1. Every later release must give these rows for these states.
SAVED = {
    "x.npz": (
        '{"version": 1, "epoch": 1, "batch": 6, "rows": 100, "width": 2, "data": '
        '"e521e21cbe4bcd45", "batch_size": 8, "drop_last": false, "shuffle": true, "seed": 7,'
        ' "shuffle_buffer": 1048576, "runs": "49fc9f11711db625"}',
        [61, 73, 26, 41, 76, 3, 52, 16],
    ),
    "c.npy": (
        '{"version": 1, "epoch": 1, "batch": 6, "rows": 100, "width": 2, "data": '
        '"e521e21cbe4bcd45", "batch_size": 8, "drop_last": false, "shuffle": true, "seed": 7,'
        ' "shuffle_buffer": 40, "runs": "980575ea3941af56"}',
        [20, 58, 18, 3, 70, 24, 32, 7],
    ),
    "list.parquet": (
        '{"version": 1, "epoch": 1, "batch": 6, "rows": 100, "width": 2, "data": '
        '"e521e21cbe4bcd45", "batch_size": 8, "drop_last": false, "shuffle": true, "seed": 7,'
        ' "shuffle_buffer": 40, "runs": "dc776395f575191a"}',
        [92, 6, 84, 91, 34, 94, 82, 33],
    ),
    "x.csv": (
        '{"version": 1, "epoch": 1, "batch": 12006, "rows": 200000, "width": 2, "data": '
        '"e521e21cbe4bcd45", "batch_size": 8, "drop_last": false, "shuffle": true, "seed": 7,'
        ' "shuffle_buffer": 40, "runs": "08097e8fedd04b89"}',
        [154307, 154310, 154306, 154332, 154317, 154301, 154329, 154297],
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_states_saved_by_an_earlier_release(tmp_path, name):
    saved, expected = SAVED[name]
    loader = stable_loader(tmp_path, name)
    loader.set_state(json.loads(saved))
    assert next(iter(loader))[1].tolist() == expected


def stable_loader(folder, name):
    rows = 200_000 if name == "x.csv" else 100  # Text is cut into runs of about a megabyte.
    path = write(folder, name, np.arange(1.0, 2 * rows + 1).reshape(rows, 2))
    buffer = None if name == "x.npz" else 40
    keywords = {"shuffle": True, "seed": 7, "shuffle_buffer": buffer}
    return Loader(path, batch_size=8, labels=np.arange(rows), **keywords)


def test_a_state_must_be_of_the_same_data_and_settings(tmp_path):
    def make(source=X, **changes):
        return Loader(source, **{"batch_size": 10, "shuffle": True, "shuffle_buffer": 20} | changes)

    saved = make().get_state()
    make(write(tmp_path, "c.npy", X)).set_state(saved)
    for other, message in [
        (make(X[:-1]), "rows=102, not 103"),
        (make(X[::-1]), "first rows"),
        (make(write(tmp_path, "list.parquet", X)), "row groups"),
        (make(batch_size=5), "batch_size=5, not 10"),
        (make(seed=1), "seed=1, not 0"),
        (make(shuffle=False), "shuffle=False"),
        (make(shuffle_buffer=30), "shuffle_buffer=30"),
        (make(drop_last=True), "drop_last=True"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.set_state(saved)
    for change in ({"version": 2}, {"batch": 12}, {"epoch": -1}, {"epoch": "0"}):
        with pytest.raises(ValueError, match=r"version 1|corrupt"):
            make().set_state(saved | change)


@every_order
@pytest.mark.parametrize("fault", ["null", "zero"])
def test_an_error_reaches_the_consumer_with_file_and_row(tmp_path, order, fault):
    rows = X[:50].tolist()
    pq.write_table(pa.table({"x": rows}), tmp_path / "1.parquet")
    rows[37] = None if fault == "null" else [0, 0, 0]
    pq.write_table(pa.table({"x": rows}), tmp_path / "2.parquet", row_group_size=10)
    before, batches = threading.enumerate(), []
    with pytest.raises(ValueError, match=r"2\.parquet: row 37 |Row 37 of .*2\.parquet"):
        batches.extend(Loader(tmp_path, batch_size=10, **order))
    assert order or len(batches) == 8
    assert threading.enumerate() == before


def test_a_file_that_changes_is_noticed(tmp_path):
    loader = Loader(write(tmp_path, "c.npy", X), batch_size=10)
    write(tmp_path, "c.npy", X[:50])
    with pytest.raises(ValueError, match=r"c\.npy: it has changed"):
        list(loader)


@every_order
@pytest.mark.parametrize("name", ["list.parquet", "list.arrow", "c.npy", "x.csv.gz"])
def test_breaking_out_leaves_no_thread_or_file(tmp_path, name, order):
    process = pytest.importorskip("psutil").Process()
    loader = Loader(write(tmp_path, name, X), batch_size=10, **order)
    before = threading.enumerate()
    gc.disable()
    try:
        for _ in loader:
            assert threading.enumerate() != before
            break
    finally:
        gc.enable()
    assert threading.enumerate() == before
    assert not [file for file in process.open_files() if name in file.path]


def test_only_a_few_parts_are_read_ahead(tmp_path, monkeypatch):
    path = write(tmp_path, "list.parquet", matrix(10_000))
    opened, original = [], pq.ParquetFile
    monkeypatch.setattr(pq, "ParquetFile", lambda *a, **k: opened.append(1) or original(*a, **k))
    list(itertools.islice(Loader(path, batch_size=10), 3))
    assert 6 <= len(opened) < 300  # Of 2,000.


@pytest.mark.parametrize("name", ["group.parquet", "c.npy"])
def test_parts_larger_than_a_block(tmp_path, monkeypatch, name):
    for module in ("arrays", "tables", "source", "threads"):
        monkeypatch.setattr(f"qdp_jax._readers.{module}.BLOCK_BYTES", 100)
    pq.write_table(list_table(X), tmp_path / "group.parquet")
    write(tmp_path, "c.npy", X)
    for order in SHUFFLES:
        loader = Loader(tmp_path / name, batch_size=10, labels=ROWS, **order)
        assert sorted(rows_of(loader)) == ROWS.tolist()


@pytest.mark.filterwarnings("ignore:The results of `encoding` are not states")
def test_the_settings_of_the_calling_thread_apply():
    device = jax.devices("cpu")[1]
    with jax.enable_x64(True), jax.default_device(device):
        (states,) = Loader(X, lambda x: x * jnp.ones(()), batch_size=len(X))
        assert states.devices() == {device}
        assert_array_equal(states, X, strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["list.parquet", "list.arrow", "c.npy", "fortran.npy"])
def test_large_batches_on_a_gpu(tmp_path, name):
    x = matrix(203, 2**15 - 1)
    path = write(tmp_path, name, x)
    for order in SHUFFLES:
        batches = list(Loader(path, batch_size=48, labels=np.arange(203), **order))
        assert {device.platform for states, _ in batches for device in states.devices()} == {"gpu"}
        assert sorted(rows_of(batches, x)) == list(range(203))
