"""Threads, interruptions, exits and missing pieces."""

import concurrent.futures
import shutil
import signal
import socket
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax._core import library
from qdp_jax._upload import native, slots, transfer
from tests import oracle
from tests.upload.common import output_of, random, start


def test_eight_threads_at_once(staged, monkeypatch):
    monkeypatch.setattr(transfer, "PART_BYTES", 1 << 20)

    def work(seed):
        x = random(8, 1 << 16, seed=seed)
        host, expected = qdp_jax.HostArray(x), oracle.amplitude(x)
        for turn in range(4):
            np.testing.assert_array_equal(qdp_jax.upload(x), x.astype(np.float32))
            np.testing.assert_array_equal(host.take([turn, 7]), x[[turn, 7]].astype(np.float32))
            assert oracle.error(qdp_jax.encode(x), expected) < 5e-6

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_result_dropped_mid_copy_harms_no_other(staged):
    x = random(1 << 22, dtype=np.float32)
    host = qdp_jax.HostArray(x.reshape(4, -1))
    for _ in range(5):
        qdp_jax.upload(x)
        host.take([3, 2, 1, 0])
        # These are given the memory that has just been dropped.
        assert all((np.asarray(y) == 7).all() for y in [jnp.full(x.shape, 7.0) for _ in range(2)])


@pytest.mark.parametrize("dispatched", [False, True])
def test_an_interruption_on_either_side_of_the_dispatch(staged, monkeypatch, dispatched):
    opened = transfer.UploadHandle.opened

    def interrupted(handle):
        if dispatched:
            opened(handle)
        raise KeyboardInterrupt

    for seed in range(6):  # More than there are landing buffers.
        with monkeypatch.context() as patch:
            patch.setattr(transfer.UploadHandle, "opened", interrupted)
            with pytest.raises(KeyboardInterrupt):
                qdp_jax.upload(np.ones(1 << 20, np.float32))
        x = random(1 << 20, dtype=np.float32, seed=seed)
        np.testing.assert_array_equal(qdp_jax.upload(x), x)
    assert not any(slot.blocks for slot in slots._opened)


def test_deleted_slots_are_replaced(staged):
    qdp_jax.upload([1.0])
    for slot in slots._opened:
        slot.array.delete()
    assert qdp_jax.upload([2.0]) == 2


def test_ctrl_c_and_then_exit_with_work_in_flight():
    process = start("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        x = np.random.default_rng(0).random((64, 1 << 16))
        expected = np.asarray(qdp_jax.encode(x))
        try:
            print("started", flush=True)
            while True:
                qdp_jax.encode(x.copy())
        except KeyboardInterrupt:
            print(np.array_equal(qdp_jax.encode(x), expected))

        def epoch(host):
            step = lambda total, i: (total + host.take(i % 64).sum(), None)
            return jax.lax.scan(step, 0.0, np.arange(1000))[0]

        unfinished = jax.jit(epoch)(qdp_jax.HostArray(x.copy())), qdp_jax.upload(x)
        jax.jit(epoch)(qdp_jax.HostArray(x.copy()))
    """)
    assert process.stdout.readline() == "started\n"
    process.send_signal(signal.SIGINT)
    assert output_of(process) == "True"


@pytest.mark.gpu
@pytest.mark.parametrize("commands", ["", "FUSION,CUSTOM_CALL,CUBLAS,WHILE,CONDITIONAL"])
def test_command_buffers_off_and_on(commands):
    script = """
        step = lambda host, i: (host, jax.numpy.abs(host.take(i * 7 % 64) * 2) + 1)
        epoch = jax.jit(lambda host: jax.lax.scan(step, host, np.arange(32).reshape(8, 4))[1])
        for seed in range(4):  # A command buffer is replayed only from the second call on.
            x = np.random.default_rng(seed).random((64, 1 << 14), np.float32)
            rows = x[np.arange(32).reshape(8, 4) * 7 % 64]
            np.testing.assert_array_equal(epoch(qdp_jax.HostArray(x)), rows * 2 + 1)
            states = x / np.linalg.norm(x.astype(float), axis=1, keepdims=True)
            np.testing.assert_allclose(qdp_jax.encode(x), states, atol=1e-7)
        print(qdp_jax.upload_stats().staged_bytes >> 20)
    """
    flags = f"--xla_gpu_enable_command_buffer={commands} --xla_gpu_graph_min_graph_size=1"
    assert output_of(start(script, XLA_FLAGS=flags)) == "24"


@pytest.mark.gpu
def test_more_than_four_gibibytes():
    rows = np.broadcast_to(np.arange(1100, dtype=np.int32)[:, None], (1100, 1 << 20))
    result = qdp_jax.upload(rows)
    np.testing.assert_array_equal([result.min(1), result.max(1)], [rows[:, 0]] * 2)
    assert qdp_jax.upload_stats().pinned_bytes < 256 << 20


def test_each_process_uploads_only_its_own_rows():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = """
        address = f"127.0.0.1:{sys.argv[1]}"
        jax.distributed.initialize(
            address, 2, int(sys.argv[2]), cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("a",)), jax.P("a"))
        x = np.random.default_rng(0).random((8, 1 << 16))
        (shard,) = qdp_jax.encode(x, device=sharding).addressable_shards
        states = x / np.linalg.norm(x, axis=1, keepdims=True)
        np.testing.assert_allclose(shard.data, states[shard.index], atol=1e-7)
        print("staged", qdp_jax.upload_stats().staged_bytes)
        x[5] = 0
        try:
            qdp_jax.encode(x, device=sharding)
        except ValueError as error:
            print(error)
    """
    alone = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    for process in [start(script, port, number, **alone) for number in range(2)]:
        assert f"staged {1 << 20}\nRow 5 has no valid state" in output_of(process)


@pytest.fixture
def unprobed(monkeypatch):
    monkeypatch.setattr(slots, "_problems", {})
    monkeypatch.setattr(slots, "_free", {jax.devices()[0]: []})
    slots.warn_once.cache_clear()


@pytest.mark.parametrize(
    ("module", "name", "value", "words"),
    [
        (library, "_FILE_NAME", "absent.so", "was not built"),
        (library, "_FILE_NAME", "native.py", "Reinstall"),
        (library.jaxlib.version, "__version__", "0.9.0", "built for jaxlib"),
    ],
)
def test_without_the_library(monkeypatch, unprobed, module, name, value, words):
    x = random(4, 1 << 16)
    monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(native, "_handlers", library.Handlers({}, print))
    with pytest.warns(RuntimeWarning, match=words) as warned:
        results = qdp_jax.upload(x), qdp_jax.HostArray(x).take(np.arange(4))
    assert len(warned) == 1
    np.testing.assert_array_equal(results, [x.astype(np.float32)] * 2)


def test_a_failed_pinned_allocation_is_a_warned_fallback():
    script = """
        import resource, warnings
        from qdp_jax._upload import slots, native
        x = np.ones(1 << 18, np.float32)
        native.library()
        with slots.eagerly_on(jax.devices()[0]):
            array = jax.device_put(np.zeros(1, np.int32))
            slots._open = slots._open.lower(array).compile()
        pages = int(open("/proc/self/statm").read().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (8 << 20), -1))
        with warnings.catch_warnings(record=True) as warned:
            print(np.asarray(qdp_jax.upload(x)).sum(), warned[0].message)
    """
    output = output_of(start(script, JAX_PLATFORMS="cpu", MALLOC_ARENA_MAX="1"))
    assert output.startswith("262144.0 ")
    assert "could not allocate pinned memory" in output


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_missing_symbol_is_an_exception(tmp_path):
    hollow = tmp_path / "libamdhip64.so.7"
    subprocess.run(["cc", "-shared", "-xc", "/dev/null", "-o", hollow], check=True)
    script = """
        from qdp_jax._upload import native
        try:
            native.check(native.library().qdp_load_driver(native.PLATFORMS.index("ROCM")))
        except RuntimeError as error:
            print(error)
    """
    output = output_of(start(script, LD_LIBRARY_PATH=str(tmp_path)))
    assert "libamdhip64.so.7 has no symbol hipHostMalloc" in output


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="the driver is installed")
def test_a_missing_driver_is_an_exception():
    with pytest.raises(RuntimeError, match=r"could not load the GPU driver: libcuda\.so\.1"):
        native.check(native.library().qdp_load_driver(native.PLATFORMS.index("CUDA")))
