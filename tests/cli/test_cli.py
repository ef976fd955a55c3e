import contextlib
import os
import pty
import re
import runpy
import signal
import sys
import termios
import threading

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from qdp_jax._cli import bench, doctor, main
from qdp_jax._core import cpu_engine
from qdp_jax._eager import from_host
from qdp_jax._upload import slots
from tests.readers.samples import matrix, text, unit_rows, write

X = matrix()


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "list.parquet", X)


@pytest.fixture
def run(capsys):
    def run(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("dtype", "size", "error"),
    [("complex64", 5, 1e-6), ("complex128", 1, 1e-14), ("float32", 23, 1e-6)],
)
def test_encode(run, dtype, size, error):
    status, out, err = run(f"encode list.parquet -o out.npy --batch-size {size} --dtype {dtype}")
    assert (status, out, err) == (0, f"Wrote 23 {dtype} states of 2 qubits.\n", "")
    states = np.load("out.npy")
    assert states.dtype == dtype
    assert_allclose(states, unit_rows(X), atol=error, rtol=0)
    assert sorted(os.listdir()) == ["list.parquet", "out.npy"]


def test_encode_chosen_columns_and_labels(run, tmp_path):
    (tmp_path / "a.csv").write_text("kind,a,b,c\n=cat,0,,9\ndög,0,1.5707963268,9\n")
    flags = "-e ANGLE -n 2 --columns b @1:2 --nulls fill_zero --labels kind y.npy"
    assert run(f"encode a.csv a.csv -o out.npy {flags}")[0] == 0
    assert_allclose(np.load("out.npy"), np.eye(4)[[0, 1, 0, 1]], atol=1e-6)
    assert_array_equal(np.load("y.npy", allow_pickle=False), ["=cat", "dög"] * 2)


def test_kernel_matches_the_columns_of_its_two_sides_by_name(run, tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n3,4\n")
    (tmp_path / "b.csv").write_text("b,a\n4,3\n")
    (tmp_path / "c.csv").write_text("b,c\n4,3\n")
    assert "column 'a' where c.csv has 'b'" in run("kernel a.csv --against c.csv -o out.npy")[2]
    assert run("kernel a.csv --against b.csv -o out.npy")[0] == 0
    assert_allclose(np.load("out.npy"), [[1]], atol=1e-6)


def test_a_failure_spares_the_old_file(run, tmp_path):
    (tmp_path / "a.csv").write_text(text(X) + "0,0,0\n")
    (old := tmp_path / "out.npy").write_text("old")
    old.chmod(0o640)
    status, _, err = run("encode a.csv -o out.npy --batch-size 5")
    assert status == 1
    assert re.fullmatch(r"qdp-jax: Row 23 of a\.csv .* --invalid nan or --invalid zero\.\n", err)
    assert old.read_text() == "old"
    assert sorted(os.listdir()) == ["a.csv", "list.parquet", "out.npy"]
    assert run("encode a.csv -o out.npy --invalid zero")[0] == 0
    assert_allclose(np.load("out.npy"), [*unit_rows(X), np.zeros(4)], atol=1e-6)
    assert old.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required"),
        ("encode list.parquet", "--output"),
        ("encode missing\x1bc.csv -o out.npy", r"missing\\x1b.*no such file"),
        ("encode list.parquet -o out.txt", r"ends in \.npy"),
        ("encode list.parquet -o missing/out.npy", "no folder"),
        ("encode list.parquet -o out.npy -e fourier", "Unknown encoding"),
        ("encode list.parquet -o out.npy -e basis", "needs --qubits"),
        ("encode list.parquet -o out.npy -n 64", "64"),
        ("encode list.parquet -o out.npy --columns y", "no column 'y'"),
        ("encode list.parquet -o out.npy --columns @5:2", "range"),
        ("encode list.parquet -o out.npy --batch-size 0", "at least 1"),
        ("encode list.parquet -o out.npy --labels x ./out.npy", "a file each"),
        ("encode list.parquet -o out.npy -e phase --dtype float32", "complex"),
        ("encode c.npy -o c.npy", "also an input"),
        ("encode . -o c.npy", "also an input"),
        ("encode c.npy -o out.npy -n 30", "its disk has"),
        (
            "kernel list.parquet -o out.npy --memory-limit 1",
            "--memory-limit, or else the free memory, allows 1",
        ),
        ("bench -n 0", "qubit"),
        ("bench -n 30 --batch-size 4096", "bytes"),
    ],
)
def test_a_mistake_gets_one_line(run, tmp_path, line, message):
    before = write(tmp_path, "c.npy", matrix(2**14)).read_bytes()
    status, out, err = run(line)
    assert status in (1, 2)
    assert not out
    assert re.fullmatch(f"qdp-jax.*{message}.*\n", err)
    assert sorted(os.listdir()) == ["c.npy", "list.parquet"]
    assert (tmp_path / "c.npy").read_bytes() == before


@pytest.fixture
def screen():
    """A terminal to write to, and a function that returns all that it was sent."""
    reading, writing = pty.openpty()
    termios.tcsetwinsize(writing, (24, 80))

    def shown():
        print("\0", end="", file=terminal, flush=True)
        content = b""
        while not content.endswith(b"\0"):
            content += os.read(reading, 4096)
        return content.decode()

    with open(writing, "w", encoding="utf-8") as terminal:
        yield terminal, shown
    os.close(reading)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_partial_file(tmp_path, monkeypatch, request, screen, number):
    (tmp_path / "out.npy").write_text("old")
    terminal, shown = screen
    before, during, encode_blocks = sorted(os.listdir()), [], from_host.encode_blocks

    def interrupting(blocks, *arguments):
        if blocks[0].rows[0] == 10:
            during.extend(os.listdir())
            signal.pthread_kill(threading.main_thread().ident, number)
        return encode_blocks(blocks, *arguments)

    monkeypatch.setattr(from_host, "encode_blocks", interrupting)
    line = "qdp-jax encode list.parquet -o out.npy --batch-size 5"
    monkeypatch.setattr(sys, "argv", line.split())
    # A shell's background jobs ignore SIGINT, and an unhandled SIGTERM would end pytest.
    previous = signal.signal(number, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(number, previous))
    with contextlib.redirect_stderr(terminal), pytest.raises(SystemExit) as stop:
        runpy.run_module("qdp_jax._cli", run_name="__main__")
    assert stop.value.code == 128 + number
    assert re.search(r"\| [0-9]+/23", shown())
    assert len(during) == len(before) + 1
    assert sorted(os.listdir()) == before
    assert (tmp_path / "out.npy").read_text() == "old"


@pytest.fixture
def one_device(monkeypatch):
    devices = jax.local_devices()[:1]
    monkeypatch.setattr(jax, "local_devices", lambda *_, **__: devices)
    return devices[0]


def test_doctor(run, one_device):
    status, out, _ = run("doctor")
    assert f"jax {jax.__version__}\n" in out
    assert re.search("ok +encoders: .*agree with NumPy", out)
    assert re.search("ok +circuits: a value and its gradient are right", out)
    if one_device.platform == "cpu":
        instructions = cpu_engine.instruction_sets()[0].upper()
        assert f"route: the native engine, with {instructions} instructions\n" in out
        assert "implementation='native'" in out
    handler_runs = slots.handler_problem(one_device) is None
    assert ("ok      upload handler: it moved 16 MiB" in out) == handler_runs
    assert status == (0 if handler_runs else 1)


def test_doctor_finds_faults(run, one_device, monkeypatch):
    monkeypatch.setitem(doctor.NAMED, "phase", doctor.NAMED["angle"])
    monkeypatch.setattr(slots, "handler_problem", lambda _: "it was not built. Reinstall")
    status, out, _ = run("doctor")
    assert status == 1
    assert "FAILED  encoders: phase gives wrong states" in out
    assert "FAILED  upload handler: it was not built. Reinstall." in out


@pytest.mark.gpu
def test_doctor_on_a_gpu(run):
    status, out, _ = run("doctor")
    assert status == 0
    assert "the Pallas kernels ran" in out
    assert re.search("ok +route: kernels for (sm_|gfx)", out)


def test_bench(run, monkeypatch):
    monkeypatch.setattr(bench, "NAMED", ["angle", "basis"])  # Rows of values, and of one index.
    status, out, _ = run("bench -n 3 --batch-size 8")
    assert status == 0
    lines = [line.replace(",", "").split() for line in out.splitlines()[2:]]
    assert [line[0] for line in lines] == ["angle", "basis"]
    for *_, host_ms, rate in lines:
        assert float(rate) == pytest.approx(8e3 / float(host_ms), rel=0.05, abs=1)
    status, out, _ = run("bench list.parquet --batch-size 5")
    assert status == 0
    assert "Second epoch: 23 rows" in out


def test_a_refusal_names_the_flags_that_read_the_file(run, tmp_path):
    (tmp_path / "x.txt").write_text("Spectra\n\n0\t1\t2\n3,0\t4,0\t-9,0\n")
    line = "encode x.txt -o out.npy --nulls fill_zero"
    assert "or --skip-rows 1 if it is a title" in run(line)[2]
    status, _, err = run(f"{line} --skip-rows 1")
    assert (status, "Pass --header --skip-rows 2 if it is the header" in err) == (1, True)
    flags = "--skip-rows 2 --header --delimiter tab --decimal , --null-values -9 --index-columns 0"
    assert run(f"{line} {flags} --text-encoding ascii")[0] == 0
    assert_allclose(np.load("out.npy"), [[0.6, 0.8, 0, 0]], atol=1e-6)


def test_the_format_of_a_file_whose_name_does_not_tell(run):
    os.rename("list.parquet", "blob")
    assert "Pass a --format" in run("encode blob -o out.npy")[2]
    assert run("encode blob -o out.npy --format parquet")[0] == 0
    assert_allclose(np.load("out.npy"), unit_rows(X), atol=1e-6)
