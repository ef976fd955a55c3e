"""Programs written for Mahout QDP. They run on the best device present."""

import concurrent.futures
import json
import threading

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import qdp_jax.compat.qumat as qumat_qdp
from qdp_jax.compat.qumat import QdpBenchmark, QdpEngine, QuantumDataLoader, _backends
from tests import oracle
from tests.interop.common import ROOT, each_place

X = oracle.sample("amplitude", 2, (5,), dtype=np.float64)


def values(result):
    with jax.enable_x64(True):
        return np.asarray(jax.dlpack.from_dlpack(result))


def joined(loader):
    return np.concatenate([values(batch) for batch in loader])


def write(path, rows=X):
    if path.suffix.lower() == ".npy":
        with path.open("wb") as file:
            np.save(file, rows)
    elif path.suffix == ".parquet":
        pq.write_table(pa.table({"x": list(rows)}), path)
    else:
        table = pa.table({"x": list(rows), "label": range(len(rows))})
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    return path


@pytest.mark.parametrize("name", oracle.ENCODINGS)
def test_mahouts_own_states_in_float64_with_x64_off(name):
    cases = json.loads((ROOT / "tests/golden/mahout.json").read_text())["cases"]
    case = [case for case in cases if case["encoding"] == name.replace("_", "-")][-1]
    engine = QdpEngine(0, precision="Double")
    states = values(engine.encode(case["input"], case["num_qubits"], case["encoding"].upper()))
    expected = np.array([case["real"]]) + 1j * np.array([case["imag"]])
    assert states.dtype == np.complex128
    assert oracle.error(states, expected) < 1e-12
    assert not jax.config.read("jax_enable_x64")


@pytest.mark.parametrize("data", [X * 1e300, X.astype("f4"), X.tolist(), np.asfortranarray(X)])
def test_batches(data, x64):
    states = values(QdpEngine().encode(data=data, num_qubits=3, encoding_method="amplitude"))
    assert states.dtype == np.complex64
    assert oracle.error(states, oracle.amplitude(X, 3)) < 5e-6


@each_place
@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_tensors(precision, place):
    torch = pytest.importorskip("torch")
    engine = QdpEngine(precision=precision, backend=place)
    tensor = torch.from_numpy(X).to(place)
    for data, expected in ((tensor, X), (tensor[1], X[1:2]), (tensor.T[:, :4], X.T[:, :4])):
        states = torch.from_dlpack(engine.encode(data, 2))
        assert states.device.type == place
        tolerance = 5e-6 if precision == "float32" else 1e-12
        assert oracle.error(states.cpu().numpy(), oracle.amplitude(expected)) < tolerance
    kind = "CUDA tensor" if place == "cuda" else "tensor"
    with pytest.raises(RuntimeError, match=f"Unsupported {kind} shape: 3D"):
        engine.encode(tensor[None], 2)
    with pytest.raises(RuntimeError, match=f"{kind} cannot be empty"):
        engine.encode(tensor[:0], 2)
    wrapped = qumat_qdp.QdpTensor(engine.encode([3], 2, "basis"), engine.backend)
    assert wrapped.to_torch().tolist() == [[0, 0, 0, 1]]


@pytest.mark.parametrize("name", ["x.parquet", "x.arrow", "x.feather", "x.ipc", "X.NPY"])
def test_files(name, tmp_path):
    path = write(tmp_path / name)
    for data in (path, str(path)):
        states = values(QdpEngine().encode(data, 2))
        assert states.dtype == np.complex64
        assert oracle.error(states, oracle.amplitude(X)) < 5e-6
    loader = QuantumDataLoader().qubits(2).batches(1, size=2).source_file(path)
    assert [len(values(batch)) for batch in loader] == [2, 2, 1]
    assert oracle.error(joined(loader), oracle.amplitude(X)) < 5e-6


@pytest.mark.parametrize("pattern", ["", "*", "part-?.*", "*.feather"])
def test_folders_and_globs_of_arrow_files_with_labels(pattern, tmp_path):
    write(tmp_path / "part-1.feather", X[:2])
    write(tmp_path / "part-2.feather", X[2:])
    states = values(QdpEngine().encode(tmp_path / pattern, 2))
    assert oracle.error(states, oracle.amplitude(X)) < 5e-6


def test_an_arrow_table_of_numbers_is_read_whole(tmp_path):
    table = pa.table(dict(zip("abcd", X.T, strict=True)))
    with pa.ipc.new_file(tmp_path / "x.arrow", table.schema) as writer:
        writer.write_table(table)
    states = values(QdpEngine().encode(tmp_path / "x.arrow", 2))
    assert oracle.error(states, oracle.amplitude(X)) < 5e-6


def test_nulls_are_zeros_unless_rejected(tmp_path):
    path = write(tmp_path / "x.parquet", [None, [0.5, None]])
    expected = oracle.angle([[0, 0], [0.5, 0]])
    assert oracle.error(values(QdpEngine().encode(path, 2, "angle")), expected) < 5e-6
    loader = QuantumDataLoader().qubits(2).encoding("angle").source_file(path, streaming=True)
    assert oracle.error(joined(loader), expected) < 5e-6
    with pytest.raises(RuntimeError, match="null"):
        joined(loader.null_handling("reject"))


@pytest.mark.parametrize(
    ("data", "qubits", "method", "phrase"),
    [
        ("data.txt", 2, "amplitude", "Unsupported file format"),
        ("missing.npy", 2, "amplitude", "File not found"),
        ({"x": 1}, 2, "amplitude", "Unsupported data type"),
        ([1.0], 1, "Fourier", "Unknown encoding: Fourier"),
        ([1j], 1, "angle", "float64 or float32 for angle encoding"),
        ([[1, 1], [0, 0]], 1, "amplitude", "Sample 1 has zero or non-finite norm"),
        ([1, np.nan], 1, "amplitude", "zero or non-finite norm"),
        ([1, 2, 3], 1, "amplitude", "exceeds state vector size"),
        ([-1], 2, "basis", "non-negative"),
        ([1.5], 2, "basis", "integer"),
        ([4], 2, "basis", "exceeds state vector size"),
        ([1, 0], 2, "basis", "expects exactly 1"),
        ([], 2, "amplitude", "empty"),
        ([0.1], 2, "angle", "expects 2 values"),
        ([0.1] * 40, 2, "angle", "expects 2 values"),
        ([[0.1] * 3], 2, "phase", "sample_size=2, one angle per qubit"),
        ([0.1] * 4, 2, "iqp", "expects 3 values"),
        ([np.inf, 0], 2, "angle", "must be finite"),
        ([1.0], 0, "amplitude", "at least 1"),
        ([1.0], 31, "amplitude", "at most 30"),
        (np.ones((2, 2, 2)), 1, "amplitude", "Unsupported array shape: 3D"),
        (np.ones((4096, 30)), 30, "angle", "bytes"),
    ],
)
def test_engine_errors(data, qubits, method, phrase):
    with pytest.raises(RuntimeError, match=phrase):
        QdpEngine().encode(data, qubits, method)


def test_a_result_is_exported_once():
    result = QdpEngine().encode([3, 4], 1)
    assert isinstance(result, qumat_qdp.NativeQuantumTensor)
    with pytest.raises(BufferError):
        result.__dlpack__(dl_device=(4, 0))
    assert oracle.error(values(result), np.array([[0.6, 0.8]])) < 5e-6
    with pytest.raises(RuntimeError, match="already consumed"):
        result.__dlpack__()
    assert result.__dlpack_device__() == (2 if qumat_qdp.is_cuda_available() else 1, 0)


def test_a_result_copies_itself_to_the_host_on_request():
    result = QdpEngine(precision="f64").encode(X, 2)
    states = np.from_dlpack(result, device="cpu", copy=True)
    assert oracle.error(states, oracle.amplitude(X)) < 1e-12


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="NumPy shares only the host's memory")
def test_numpy_gets_a_read_only_result():
    assert not np.from_dlpack(QdpEngine().encode(X, 2)).flags.writeable


def test_backends():
    on_gpu = jax.default_backend() == "gpu"
    probes = {"cuda": qumat_qdp.is_cuda_available(), "amd": qumat_qdp.is_triton_amd_available()}
    assert sum(probes.values()) == on_gpu
    assert QdpEngine().backend == next((name for name in probes if probes[name]), "cpu")
    for name in (name for name in probes if not probes[name]):
        with pytest.raises(RuntimeError, match=f"{name} backend is unavailable"):
            QdpEngine(backend=name)
    with pytest.raises(ValueError, match="Unsupported backend"):
        QdpEngine(backend="tpu")
    with pytest.raises(RuntimeError, match="Unsupported precision"):
        QdpEngine(precision="half")
    with pytest.raises(RuntimeError, match="Invalid device_id 99"):
        QdpEngine(99)
    qumat_qdp.force_backend(qumat_qdp.Backend.PYTORCH)
    assert qumat_qdp.get_backend() is qumat_qdp.Backend.PYTORCH
    qumat_qdp.force_backend(None)
    assert qumat_qdp.get_backend() is qumat_qdp.BACKEND is qumat_qdp.Backend.RUST_CUDA


def test_the_amd_route_with_a_cpu_standing_in(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setitem(_backends._PLATFORMS, "amd", "cpu")
    engine = qumat_qdp.TritonAmdEngine(precision="f64")
    engine.check_runtime()
    assert engine.encode_basis([1, 0], 1).tolist() == [[0, 1], [1, 0]]
    assert oracle.error(engine.encode_iqp(X, 4, enable_zz=False).numpy(), oracle.iqp_z(X)) < 1e-12
    assert isinstance(QdpEngine(backend="triton_amd").encode(X, 2), torch.Tensor)


def test_threads_share_engines_of_both_precisions():
    engines = QdpEngine(precision="f32"), QdpEngine(precision="f64")

    def work(k):
        return values(engines[k % 2].encode(X + k, 2))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for k, states in enumerate(pool.map(work, range(16))):
            assert oracle.error(states, oracle.amplitude(X + k)) < (5e-6, 1e-12)[k % 2]


@pytest.mark.parametrize("name", oracle.ENCODINGS)
def test_the_synthetic_source(name):
    seed, width = 2**63 + 5, oracle.sample(name, 3, (1,)).size
    if name == "basis":
        rows = [(seed + r) % 8 for r in range(10)]
    else:
        scale = 1 if name == "amplitude" else 2 * np.pi
        rows = [[scale * ((i + seed + r) % width) / width for i in range(width)] for r in range(10)]
    loader = QuantumDataLoader(seed=seed).qubits(3).encoding(name).batches(9, 5).source_synthetic(2)
    for _ in range(2):
        assert oracle.error(joined(loader), oracle.state(name, np.array(rows), 3)) < 5e-6


def test_batches_resets_the_size():
    (batch,) = QuantumDataLoader(num_qubits=1, batch_size=3).batches(1)
    assert values(batch).shape == (64, 2)


@pytest.mark.parametrize(
    ("setter", "arguments"),
    [
        ("qubits", [0]),
        ("batches", [1, 0]),
        ("encoding", ["fourier"]),
        ("seed", [2**64]),
        ("seed", [0.5]),
        ("dtype", ["int8"]),
        ("null_handling", ["drop"]),
        ("backend", ["jax"]),
        ("source_file", [""]),
        ("source_file", ["x.npy", True]),
        ("source_file", ["s3://bucket/x.parquet?versionId=1"]),
    ],
)
def test_builder_errors(setter, arguments):
    with pytest.raises(ValueError, match=r"must be|Unknown|Unsupported|support"):
        getattr(QuantumDataLoader(), setter)(*arguments)


def test_loader_errors_come_when_mahouts_do(tmp_path):
    def loader(path, qubits=2):
        return QuantumDataLoader().qubits(qubits).batches(1, 2).source_file(path)

    path = write(tmp_path / "x.npy", X * (np.arange(5) != 3)[:, None])
    with pytest.raises(ValueError, match="Cannot set both synthetic and file sources"):
        iter(loader(path).source_synthetic())
    with pytest.raises(ValueError, match="Unsupported file extension"):
        iter(loader("x.bin"))
    with pytest.raises(FileNotFoundError):
        iter(loader(tmp_path / "missing.npy"))
    with pytest.raises(RuntimeError, match="expects 8 values"):
        iter(loader(path, 3))
    batches = iter(loader(path))
    next(batches)
    with pytest.raises(RuntimeError, match=r"Sample 3 of .*x\.npy has zero or non-finite norm"):
        next(batches)
    assert oracle.error(joined(batches), oracle.amplitude(X[4:])) < 5e-6


def test_a_dropped_iterator_leaves_no_thread(tmp_path):
    loader = QuantumDataLoader().qubits(2).batches(1, 1).source_file(write(tmp_path / "x.npy"))
    joined(loader)
    before = set(threading.enumerate())
    for _ in loader:
        break
    assert set(threading.enumerate()) <= before


def test_the_native_engines_loaders(tmp_path):
    engine = qumat_qdp.RustQdpEngine(0, "float64")
    path = write(tmp_path / "x.parquet")
    batches = engine.create_streaming_file_loader(path, 2, 2, "amplitude", batch_limit=2)
    assert oracle.error(joined(batches), oracle.amplitude(X[:4])) < 1e-12
    batches = engine.create_synthetic_loader(2, 2, 2, "basis", seed=1)
    assert oracle.error(joined(batches), oracle.basis([1, 2, 3, 0], 2)) == 0


def test_a_tensor_proto(tmp_path):
    pytest.importorskip("google.protobuf")
    # DT_DOUBLE, the shape (2,), and 16 bytes of content.
    header = bytes.fromhex("0802 1204 1202 0802 2210")
    (tmp_path / "x.pb").write_bytes(header + np.array([3, 4], "<f8").tobytes())
    result = qumat_qdp.RustQdpEngine().encode_from_tensorflow(tmp_path / "x.pb", 1, "amplitude")
    assert oracle.error(values(result), np.array([[0.6, 0.8]])) < 5e-6


def test_torch_batches(tmp_path):
    torch = pytest.importorskip("torch")
    loader = QuantumDataLoader().qubits(2).batches(2, 2).source_file(write(tmp_path / "x.npy"))
    dataset = torch.utils.data.DataLoader(loader.as_torch_dataset(), batch_size=None)
    assert oracle.error(torch.cat(list(dataset)).cpu().numpy(), oracle.amplitude(X)) < 5e-6
    states = torch.cat(list(loader.backend("pytorch").qubits(3)))
    assert oracle.error(states.cpu().numpy(), oracle.amplitude(X[:4], 3)) < 1e-12


def test_the_benchmark_encodes_what_it_counts(monkeypatch):
    seen, encode = [], qumat_qdp._engines.Route.encode

    def recording(route, rows, *arguments):
        seen.append((rows.shape, rows.dtype))
        return encode(route, rows, *arguments)

    monkeypatch.setattr(qumat_qdp._engines.Route, "encode", recording)
    benchmark = QdpBenchmark().qubits(2).encoding("angle").batches(3, 5).prefetch(4).warmup(2)
    throughput = benchmark.run_throughput()
    assert seen == [((5, 2), np.float64)] * 5
    assert throughput.vectors_per_sec * throughput.duration_sec == pytest.approx(15)
    latency = benchmark.dtype("f32").run_latency()
    assert seen[-1] == ((5, 2), np.float32)
    benchmark.dtype(name="f64").dtype(dtype=" f32 ").run_latency()
    assert seen[-1] == ((5, 2), np.float32)
    assert latency.latency_ms_per_vector * 15 == pytest.approx(1e3 * latency.duration_sec)
    with pytest.raises(ValueError, match="qubits and batches"):
        QdpBenchmark().qubits(2).run_latency()
    with pytest.warns(RuntimeWarning, match="no PyTorch implementation"):
        benchmark.backend("pytorch")
