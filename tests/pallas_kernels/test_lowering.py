"""What reaches the GPU compilers. None of this needs a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qdp_jax
from qdp_jax.compat import qiskit
from qdp_jax.pallas_kernels.backend import cache, compiler
from qdp_jax.pallas_kernels.invalid_flag import with_invalid_flag
from tests import oracle
from tests.common import encoder
from tests.pallas_kernels.compiling import (
    FAMILIES,
    each_gpu,
    each_vendor,
    kernel_calls,
    launcher_for,
    lower_for,
    machine_code,
    needs_triton,
    printed_kernels,
    target_of,
)

ONE_OF_EACH = [
    ("amplitude", 4, "float32"),
    ("amplitude", 16, "float32"),
    ("amplitude", 24, "float64"),
    ("angle", 30, "float32"),
    ("iqp", 2, "float32"),
    ("iqp", 20, "float32"),
    ("iqp", 12, "float64"),
]
OTHER_TILES = [
    ("amplitude", 8, "complex64"),
    ("amplitude", 14, "complex128"),
    ("basis", 10, "int32"),
    ("phase", 3, "float64"),
    ("iqp_z", 8, "float32"),
    ("iqp", 2, "float64"),
    ("iqp", 6, "float32"),
    ("iqp", 10, "float32"),
    ("iqp", 24, "float32"),
]
each_case = pytest.mark.parametrize(("name", "qubits", "dtype"), ONE_OF_EACH + OTHER_TILES)


def case(name, qubits, dtype):
    # Enough rows for the kernels of large batches.
    shape = (5 + (1 << 23 >> qubits), *oracle.sample(name, qubits, (0,)).shape[1:])
    return encoder(name, qubits), jax.ShapeDtypeStruct(shape, dtype)


@each_vendor
@each_case
def test_nothing_follows_the_kernel(gpu, name, qubits, dtype, x64):
    lowered = lower_for(gpu, *case(name, qubits, dtype))
    last = kernel_calls(lowered)[-1]
    assert last.is_returned
    assert last.launcher == launcher_for(gpu)
    assert "complex" in last.results[0]


@each_vendor
def test_presets_and_general_states_use_the_kernels(gpu):
    x = np.ones((3, 4), np.float32)
    for function in [
        qiskit.zz_feature_map,
        qiskit.z_feature_map,
        lambda x: qdp_jax.product_state(x.reshape(3, 2, 2) * 1j),
        lambda x: qdp_jax.diagonal_state(x[:, :3], x[:, 1:]),
    ]:
        lowered = lower_for(gpu, function, x)
        assert kernel_calls(lowered)[-1].is_returned


def test_more_rows_than_the_kernels_count():
    with pytest.raises(ValueError, match=r"2,147,483,648 on one device\. Split"):
        lower_for("sm_90", qdp_jax.angle, jax.ShapeDtypeStruct((1 << 31, 1), np.float32))


def test_more_threads_than_hip_starts():
    x = jax.ShapeDtypeStruct((131072, 65536), np.float32)
    with pytest.raises(ValueError, match=r"HIP starts fewer than 2\*\*32.*Split the batch"):
        lower_for("gfx942", qdp_jax.amplitude, x)
    assert kernel_calls(lower_for("sm_80", qdp_jax.amplitude, x))


def test_vmap_is_one_launch():
    x = np.ones((3, 4, 5, 8), np.float32)
    lowered = lower_for("sm_90", jax.vmap(jax.vmap(qdp_jax.amplitude)), x)
    (call,) = kernel_calls(lowered)
    assert call.results == ["60x8xcomplex<f32>"]
    assert "while" not in lowered.as_text()


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("amplitude", "normalise_whole_rows"), ("angle", "product"), ("iqp", "thread_states")],
)
def test_the_forward_pass_under_grad_is_the_kernel(name, kernel):
    gradient = jax.grad(lambda x: jnp.sum(jnp.abs(encoder(name, 4)(x)) ** 3))
    kernels = printed_kernels("sm_90", gradient, oracle.sample(name, 4, (2,)))
    assert f"qdp_{kernel}" in [each.name for each in kernels]


def test_xla_is_used_on_request_and_on_a_cpu():
    x = np.ones((2, 3), np.float32)
    assert not kernel_calls(lower_for("sm_90", encoder("angle", 3, implementation="xla"), x))
    assert not kernel_calls(jax.jit(qdp_jax.angle).trace(x).lower(lowering_platforms=("cpu",)))


@each_gpu
@pytest.mark.parametrize(("name", "qubits", "dtype"), ONE_OF_EACH)
def test_kernels_compile_to_machine_code(gpu, name, qubits, dtype, x64):
    assert machine_code(gpu, *case(name, qubits, dtype))


@each_vendor
@pytest.mark.parametrize(("name", "qubits", "dtype"), OTHER_TILES)
def test_other_tiles_compile_to_machine_code(gpu, name, qubits, dtype, x64):
    assert machine_code(gpu, *case(name, qubits, dtype))


@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [
        *((gpu, "float32") for gpu in FAMILIES),
        *((gpu, "float64") for gpu in ("sm_90", "sm_120", "gfx942")),
    ],
)
@pytest.mark.parametrize(("name", "qubits"), [("amplitude", 16), ("angle", 12), ("iqp", 8)])
def test_backward_kernels_compile_to_machine_code(gpu, name, qubits, dtype, x64):
    def backward(x, cotangent):
        return jax.vjp(encoder(name, qubits), x)[1](cotangent)

    x = oracle.sample(name, qubits, (3,), dtype=dtype)
    assert machine_code(gpu, backward, x, np.ones((3, 1 << qubits), np.result_type(dtype, 1j)))


@each_gpu
@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (qdp_jax.amplitude, (3, 1 << 16), np.float32),
        (qiskit.zz_feature_map, (3, 4), np.float32),
        (qiskit.zz_feature_map, (1, 15), np.float32),
        (qdp_jax.fidelity_kernel, (3, 3000), np.complex64),
        (qdp_jax.fidelity_kernel, (70, 100), np.float32),
        (functools.partial(qdp_jax.fidelity_kernel, encoding="angle"), (70, 5), np.float32),
    ],
)
def test_other_kernels_compile_to_machine_code(gpu, function, shape, dtype):
    assert machine_code(gpu, function, jax.ShapeDtypeStruct(shape, dtype))


@each_vendor
@pytest.mark.parametrize(
    ("function", "shape"),
    [(qiskit.zz_feature_map, (1024, 14)), (qdp_jax.iqp, (1, 300))],
    ids=["with last phases", "before the widest butterflies"],
)
def test_summed_passes_compile_to_machine_code(gpu, function, shape):
    kernels = machine_code(gpu, function, jax.ShapeDtypeStruct(shape, np.float32))
    assert kernels[0].name == "qdp_summed"


@each_vendor
def test_bytes_past_2_to_the_31_compile_to_machine_code(gpu):
    assert machine_code(gpu, qdp_jax.amplitude, jax.ShapeDtypeStruct((3_000_000, 784), np.uint8))


@pytest.mark.parametrize(("gpu", "qubits"), [("sm_100", 18), ("sm_103", 18), ("sm_103", 19)])
def test_the_largest_tiles_of_iqp_fit_tensor_memory(gpu, qubits):
    kernels = machine_code(gpu, *case("iqp", qubits, "float32"))
    assert (kernels[0].name == "qdp_mirrored") == (qubits == 18)


@pytest.mark.parametrize(
    ("gpu", "function", "shape", "first"),
    [
        ("sm_90", qdp_jax.iqp, (4, 300), "mirrored"),
        ("sm_90", qdp_jax.iqp, (3, 300), "summed"),
        ("sm_100", qdp_jax.iqp, (4, 300), "summed"),
        ("sm_90", qiskit.zz_feature_map, (4, 24), "diagonal"),
        ("sm_90", qiskit.zz_feature_map, (4, 14), "diagonal"),
    ],
)
def test_the_first_pass_suits_the_batch_and_the_card(gpu, function, shape, first):
    kernels = printed_kernels(gpu, function, jax.ShapeDtypeStruct(shape, np.float32))
    assert kernels[0].name == f"qdp_{first}"


def two_large_dots(gpu, rows, columns, depth):
    source = f"""@jit
def qdp_product(x, out):
    inner = tl.arange(0, {depth})
    rows, columns = tl.arange(0, {rows})[:, None], tl.arange(0, {columns})[None, :]
    left = tl.load(x + rows * {depth} + inner[None, :])
    right = tl.load(x + inner[:, None] * {columns} + columns)
    first = tl.zeros(({rows}, {columns}), tl.float32)
    second = tl.zeros(({rows}, {columns}), tl.float32)
    for _ in range(tl.program_id(0)):
        first = tl.dot(left, right, first, input_precision="ieee")
        second = tl.dot(left, right * right, second, input_precision="ieee")
    tl.store(out + rows * {columns} + columns, first * second)
"""
    return compiler.Request("qdp_product", source, ("float16", "float32"), 8, target_of(gpu))


@needs_triton
@pytest.mark.parametrize(
    ("gpu", "shape", "message"),
    [
        ("sm_100", (256, 256, 16), r"needs [\d,]+ columns of tensor memory, and sm_100 has 512"),
        ("sm_120", (64, 64, 512), r"needs [\d,]+ bytes of shared memory, and sm_120 has 101,376"),
        ("gfx1100", (128, 16, 512), r"bytes of shared memory, and gfx1100 has 65,536"),
    ],
    ids=["tensor memory", "shared memory", "shared memory of a Radeon"],
)
def test_a_kernel_over_a_cards_limit_is_refused_and_not_kept(
    gpu, shape, message, tmp_path, monkeypatch
):
    monkeypatch.setenv("QDP_CACHE_DIR", str(tmp_path))
    with pytest.raises(compiler.DoesNotFitError, match=message):
        cache.compiled(two_large_dots(gpu, *shape))
    assert not list(tmp_path.iterdir())


def test_the_largest_complex128_tile_fits_a_card_without_float64_dots(x64):
    assert machine_code("sm_120", qiskit.zz_feature_map, np.ones((1, 17)))


@each_gpu
@pytest.mark.parametrize("known", [None, np.int32(3)])
def test_the_invalid_flag_compiles_to_machine_code(gpu, known):
    function = functools.partial(with_invalid_flag, target=target_of(gpu))
    arguments = np.ones((77, 4), np.complex64), np.ones((1, 1), np.int32), known
    assert machine_code(gpu, function, *arguments)
