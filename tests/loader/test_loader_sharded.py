import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

from qdp_jax import Loader
from tests.loader.test_loader import every_order, rows_of
from tests.readers.samples import list_table, matrix, unit_rows
from tests.upload.common import KEEP_BYTECODE

X = matrix(43, 4)
ROWS = np.arange(len(X))


def sharding(*spec):
    return NamedSharding(Mesh(np.array(jax.devices("cpu")[:4]).reshape(2, 2), ("a", "b")), P(*spec))


@every_order
@pytest.mark.parametrize(
    ("spec", "size"), [((("a", "b"),), 8), (("b",), 4), ((), 2), (("a", "b"), 8)], ids=str
)
def test_sharded_batches_equal_unsharded_ones(order, spec, size):
    # Two rows to a device wherever that can be, since each shape is compiled for each device.
    keywords = {"batch_size": size, "labels": ROWS, "drop_last": True, **order}
    batches = list(Loader(X, device=sharding(*spec), **keywords))
    assert all(states.sharding.is_equivalent_to(sharding(*spec), 2) for states, _ in batches)
    assert rows_of(batches, X) == rows_of(Loader(X, **keywords), X)


@pytest.mark.parametrize(("spec", "rows"), [((("a", "b"),), 42), (("a", "b"), 43)], ids=str)
def test_a_last_batch_that_does_not_divide_loses_no_row(spec, rows):
    with pytest.warns(UserWarning, match=f"last batch, of {rows - 40} rows"):
        loader = Loader(X[:rows], batch_size=8, labels=ROWS[:rows], device=sharding(*spec))
    batches = list(loader)
    assert rows_of(batches, X) == ROWS[:rows].tolist()
    assert batches[-1][0].sharding.is_equivalent_to(sharding(None, *spec[1:]), 2)


def test_the_batch_size_must_divide():
    with pytest.raises(ValueError, match=r"`batch_size` must divide.*got 7"):
        Loader(X, batch_size=7, device=sharding("a"))


@pytest.mark.parametrize(("spec", "size"), [(("a",), 4), (("a", "b"), 8)], ids=str)
def test_an_invalid_row_of_a_later_shard_is_named(spec, size):
    x = np.where(ROWS[:, None] == 14, 0, X)
    with pytest.raises(ValueError, match="Row 14 has no valid state"):
        list(Loader(x, batch_size=size, drop_last=True, device=sharding(*spec)))


def test_inside_a_mesh_context():
    with jax.set_mesh(sharding().mesh):
        loader = Loader(X[:40], batch_size=4, labels=ROWS[:40], prefetch=0, device=sharding("a"))
        assert rows_of(loader, X) == ROWS[:40].tolist()


PROCESS = """
import json, pathlib, sys
import jax, numpy as np, pyarrow.parquet as pq, qdp_jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

address, index, path, short = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
)
sharding = NamedSharding(Mesh(jax.devices(), "rows"), P("rows"))

groups, iter_batches = [], pq.ParquetFile.iter_batches
def recording(self, size, row_groups, *rest, **keywords):
    groups.extend(row_groups)
    return iter_batches(self, size, row_groups, *rest, **keywords)
pq.ParquetFile.iter_batches = recording

def held(states):
    shards = {shard.index[0].start: shard.data for shard in states.addressable_shards}
    return np.concatenate([shards[start] for start in sorted(shards)]).real.tolist()

def epoch(**keywords):
    loader = qdp_jax.Loader(path, batch_size=8, labels="y", device=sharding, **keywords)
    return [(len(states), labels.tolist(), held(states)) for states, labels in loader]

report = {"ordered": epoch(), "groups": sorted(groups)}
report["shuffled"] = epoch(shuffle=True, shuffle_buffer=16)
report["encoded"] = held(qdp_jax.encode(short, device=sharding))
pathlib.Path(f"{path}.{index}").write_text(json.dumps(report))

# An iterator that is still open must neither hold up the exit nor spoil it.
left_open = iter(qdp_jax.Loader(path, batch_size=2, labels="y", shuffle=True))
next(left_open)
"""


def test_two_processes_see_every_row_once_and_exit_cleanly(tmp_path):
    x, path, short = matrix(44, 4), tmp_path / "a.parquet", tmp_path / "one_batch.parquet"
    pq.write_table(list_table(x, y=np.arange(44)), path, row_group_size=2)
    pq.write_table(list_table(x[:8]), short, row_group_size=3)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= KEEP_BYTECODE | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    environment["JAX_CPU_COLLECTIVES_IMPLEMENTATION"] = "gloo"
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", PROCESS, address, str(index), path, short],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for index in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=180)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], "".join(outputs)
    assert "Traceback" not in "".join(outputs)
    reports = [json.loads((tmp_path / f"a.parquet.{index}").read_text()) for index in range(2)]

    for name, keywords in [("ordered", {}), ("shuffled", {"shuffle": True, "shuffle_buffer": 16})]:
        rows = []
        for batch in zip(*(report[name] for report in reports), strict=True):
            for size, labels, states in batch:
                assert len(labels) == size // 2
                assert_allclose(states, unit_rows(x[labels]), atol=1e-6)
                rows += labels
        assert sorted(rows) == list(range(44))
        assert rows == rows_of(Loader(path, batch_size=8, labels="y", **keywords), x)
    assert sorted(reports[0]["groups"] + reports[1]["groups"]) == list(range(22))
    assert_allclose(reports[0]["encoded"] + reports[1]["encoded"], unit_rows(x[:8]), atol=1e-6)
