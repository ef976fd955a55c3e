"""What only a real GPU can show: the kernels run, at full size."""

import functools
import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax.compat import qiskit
from qdp_jax.pallas_kernels.backend import installed
from tests import oracle
from tests.common import encoder
from tests.pallas_kernels.compiling import launcher_for

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", oracle.ENCODINGS)
def test_the_default_is_the_kernel(name):
    x = oracle.sample(name, 10, (7,))
    compiled = jax.jit(encoder(name, 10)).lower(x).compile()
    launcher = launcher_for("gfx942" if installed.local_devices("rocm") else "sm_90")
    assert {*re.findall('custom_call_target="(.*?)"', compiled.as_text())} == {launcher}
    assert oracle.error(compiled(x), oracle.state(name, x, 10)) < 5e-6


def test_data_on_a_gpu_while_the_default_device_is_the_cpu():
    host = oracle.sample("iqp", 7, (5,))
    x = jax.device_put(host, jax.devices()[0])
    with jax.default_device(jax.devices("cpu")[0]):
        results = qdp_jax.iqp(x, implementation="pallas"), qdp_jax.encode(x, encoding="iqp")
    for states in results:
        assert states.devices() == x.devices()
        assert oracle.error(states, oracle.iqp(host)) < 5e-6


def test_kernels_under_vmap_and_shard_map_in_a_loop():
    x = oracle.sample("angle", 6, (3, 4, 5))
    mesh, rows = jax.sharding.Mesh(jax.devices()[:1], "rows"), jax.P("rows")
    encode = jax.vmap(encoder("angle", 6, implementation="pallas"))
    step = jax.shard_map(encode, mesh=mesh, in_specs=rows, out_specs=rows)
    assert oracle.error(jax.jit(lambda x: jax.lax.map(step, x))(x), oracle.angle(x)) < 5e-6


_REPLAYED = """
import jax, numpy as np, qdp_jax
from tests import oracle

events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
encode = jax.jit(lambda x: qdp_jax.iqp(x, implementation="pallas"))
kept = []
for seed in range(4):  # New addresses each time, for the command buffer to replay.
    x = oracle.sample("iqp", 15, (3,), seed=seed)
    kept.append(encode(x))
    assert oracle.error(kept[-1], oracle.iqp(x)) < 5e-6
print(events.count("/jax/compilation_cache/cache_misses"))
"""


def test_command_buffers_and_the_persistent_cache(tmp_path):
    settings = os.environ | {
        "XLA_FLAGS": "--xla_gpu_enable_command_buffer=FUSION,CUSTOM_CALL "
        "--xla_gpu_graph_min_graph_size=1",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command, root = [sys.executable, "-c", _REPLAYED], pathlib.Path(__file__).parents[2]
    misses = [int(subprocess.check_output(command, env=settings, cwd=root)) for _ in range(2)]
    assert misses[0] > 0
    # On ROCm, a kernel is a file whose name belongs to the process.
    assert misses[1] == 0 or installed.local_devices("rocm")


@pytest.mark.parametrize("name", oracle.ENCODINGS)
@pytest.mark.parametrize("qubits", [20, 24])
def test_accuracy_at_size(name, qubits):
    x = oracle.sample(name, qubits, size=1000)
    assert oracle.error(encoder(name, qubits)(x), oracle.state(name, x, qubits)) < 5e-6


@pytest.mark.parametrize(("qubits", "reps"), [(7, 3), (15, 3), (16, 2), (17, 2), (20, 2)])
def test_a_preset_and_its_gradient_in_complex128(qubits, reps, x64):
    x, direction = (oracle.sample("angle", qubits, seed=k, dtype=float) for k in (0, 1))
    cotangent = np.random.default_rng(0).normal(size=2 << qubits).view(complex)
    states, pull_back = jax.vjp(functools.partial(qiskit.zz_feature_map, reps=reps), x)
    exact = functools.partial(oracle.zz_feature_map, reps=reps)
    assert oracle.error(states, exact(x)) < 1e-11
    step = 1e-7 * direction
    slope = (exact(x + step) - exact(x - step)) @ cotangent / 2e-7
    np.testing.assert_allclose(pull_back(cotangent)[0] @ direction, slope.real, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "qubits"), [("amplitude", 10), ("amplitude", 16), ("phase", 10), ("iqp", 14)]
)
def test_the_last_row_of_an_output_past_2_to_the_31(name, qubits, large):
    rows = (1 << 31 >> qubits) + 3
    width = oracle.sample(name, qubits).size
    x = jax.jit(lambda: jax.random.uniform(jax.random.key(0), (rows, width)))()
    states = encoder(name, qubits)(x)
    for part in (slice(0, 2), slice(rows // 2 - 2, rows // 2 + 2), slice(-5, None)):
        assert oracle.error(states[part], oracle.state(name, x[part], qubits)) < 5e-6


def test_the_last_rows_of_more_than_2_to_the_31_bytes(large):
    first = np.random.default_rng(0).integers(1, 256, (1001, 1000), np.uint8)
    x = jax.jit(lambda rows: jnp.tile(rows, (2200, 1)))(first)
    states = qdp_jax.amplitude(x, dtype="float32")
    assert oracle.error(states[-1001:], oracle.amplitude(first)) < 5e-6


@jax.jit
def distance_from_product(state, high, low):
    expected = high[:, None] * low[None, :]
    return jnp.sqrt(jnp.sum(jnp.abs(state.reshape(expected.shape) - expected) ** 2))


@pytest.mark.parametrize("name", oracle.ENCODINGS)
def test_30_qubits(name, large):
    """Takes states that are products of two halves, which the oracle can compute."""
    high, low = (oracle.sample(name, 15, seed=seed) for seed in (1, 2))
    if name == "amplitude":
        x = jnp.outer(high, low).ravel()
    elif name == "basis":
        x = (high << 15) + low
    elif name == "iqp":
        pairs = np.zeros((30, 30), np.float32)
        pairs[:15, :15][np.triu_indices(15, 1)] = low[15:]
        pairs[15:, 15:][np.triu_indices(15, 1)] = high[15:]
        x = np.concatenate([low[:15], high[:15], pairs[np.triu_indices(30, 1)]])
    else:
        x = np.concatenate([low, high])
    halves = (oracle.state(name, half, 15).astype(np.complex64) for half in (high, low))
    assert distance_from_product(encoder(name, 30)(x), *halves) < 5e-6


def test_cooperating_programs_give_the_same_bits_every_time():
    x = jax.random.normal(jax.random.key(0), (37, 1 << 19))
    first = qdp_jax.amplitude(x)
    assert oracle.error(first[-2:], oracle.amplitude(x[-2:])) < 5e-6
    assert all(jnp.array_equal(qdp_jax.amplitude(x), first) for _ in range(50))


@pytest.mark.parametrize("seed", range(int(os.environ.get("QDP_SWEEP", 24))))
def test_random_shapes_types_and_options(seed):
    rng = np.random.default_rng(seed)
    name, qubits = oracle.ENCODINGS[seed % 6], int(rng.integers(1, 20))
    rows = int(rng.integers(1, 2 + (1 << min(8, 20 - qubits))))
    given = rng.choice(["float32", "float32", "float64", "float16", "int16"])
    is_real = name in ("amplitude", "angle", "basis") and rng.random() < 0.3
    dtype = rng.choice(
        ["float32", "float64"] if is_real else ["complex64", "complex64", "complex128"]
    )
    x = oracle.sample(name, qubits, (rows,), size=1000, seed=seed, dtype=given)
    options = {}
    if name == "amplitude":
        x = x[:, : rng.integers(1, x.shape[1] + 1)]
        x[:, 0] = 7
        x = x + 1j * x[:, ::-1] if not is_real and rng.random() < 0.3 else x
    elif name != "basis":
        options["order"] = str(rng.choice(["little", "big"]))
    with jax.enable_x64(True):
        states = encoder(name, qubits, dtype=dtype, implementation="pallas", **options)(x)
    bound = 1e-11 if dtype in ("float64", "complex128") else 5e-6
    assert oracle.error(states, oracle.state(name, x, qubits, **options)) < bound
