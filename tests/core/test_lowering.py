"""What reaches the GPU compilers. None of this needs a GPU."""

import functools
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.mlir import ir

import qdp_jax
from qdp_jax._core import backends
from qdp_jax.compat import qiskit
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.invalid_flag import with_invalid_flag
from tests import oracle
from tests.core.common import encoder, lower_for

CASES = [
    ("amplitude", 4, "float32"),
    ("amplitude", 16, "float32"),
    ("amplitude", 24, "float64"),
    ("amplitude", 8, "complex64"),
    ("amplitude", 14, "complex128"),
    ("angle", 30, "float32"),
    ("basis", 10, "int32"),
    ("phase", 3, "float64"),
    ("iqp_z", 8, "float32"),
    ("iqp", 2, "float32"),
    ("iqp", 2, "float64"),
    ("iqp", 6, "float32"),
    ("iqp", 10, "float32"),
    ("iqp", 22, "float32"),
    ("iqp", 12, "float64"),
]
each_case = pytest.mark.parametrize(("name", "qubits", "dtype"), CASES)
each_platform = pytest.mark.parametrize("platform", ["cuda", "rocm"])


def lowered_case(platform, name, qubits, dtype):
    # Enough rows for the kernels of large batches.
    shape = (5 + (1 << 23 >> qubits), *oracle.sample(name, qubits, (0,)).shape[1:])
    return lower_for(platform, encoder(name, qubits), jax.ShapeDtypeStruct(shape, dtype))


def kernel_calls(lowered):
    calls = []

    def visit(op):
        if op.name == "stablehlo.custom_call" and "triton" in str(
            op.attributes["call_target_name"]
        ):
            calls.append(op)
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir("stablehlo").operation.walk(visit)
    return calls


def last_operation(lowered):
    """The operation whose result the module returns."""
    (main,) = (f for f in lowered.compiler_ir("stablehlo").body if f.name.value == "main")
    *_, returned = main.entry_block.operations
    return returned.operands[0].owner


@each_platform
@each_case
def test_nothing_follows_the_kernel(platform, name, qubits, dtype, x64):
    lowered = lowered_case(platform, name, qubits, dtype)
    last = last_operation(lowered)
    assert last == kernel_calls(lowered)[-1]
    assert "complex" in str(last.results[0].type)


@each_platform
def test_presets_and_general_states_use_the_kernels(platform):
    x = np.ones((3, 4), np.float32)
    for function in [
        qiskit.zz_feature_map,
        qiskit.z_feature_map,
        lambda x: qdp_jax.product_state(x.reshape(3, 2, 2) * 1j),
        lambda x: qdp_jax.diagonal_state(x[:, :3], x[:, 1:]),
    ]:
        lowered = lower_for(platform, function, x)
        assert last_operation(lowered) == kernel_calls(lowered)[-1]


def test_bytes_past_2_to_the_31_are_widened_for_their_offsets():
    x = jax.ShapeDtypeStruct((3_000_000, 784), np.uint8)
    (call,) = kernel_calls(lower_for("cuda", qdp_jax.amplitude, x))
    assert str(call.operands[0].type) == "tensor<3000000x784xi16>"


def test_more_rows_than_the_kernels_count():
    with pytest.raises(ValueError, match=r"2,147,483,648 on one device\. Split"):
        lower_for("cuda", qdp_jax.angle, jax.ShapeDtypeStruct((1 << 31, 1), np.float32))


def test_vmap_is_one_launch():
    x = np.ones((3, 4, 5, 8), np.float32)
    lowered = lower_for("cuda", jax.vmap(jax.vmap(qdp_jax.amplitude)), x)
    (call,) = kernel_calls(lowered)
    assert ir.RankedTensorType(call.results[0].type).shape == [60, 8]
    assert "while" not in lowered.as_text()


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("amplitude", "normalise_whole_rows"), ("angle", "product"), ("iqp", "thread_states")],
)
def test_the_forward_pass_under_grad_is_the_kernel(name, kernel):
    gradient = jax.grad(lambda x: jnp.sum(jnp.abs(encoder(name, 4)(x)) ** 3))
    assert f'"qdp_{kernel}"' in lower_for("cuda", gradient, oracle.sample(name, 4, (2,))).as_text()


def test_xla_is_used_on_request_and_on_a_cpu():
    x = np.ones((2, 3), np.float32)
    assert not kernel_calls(lower_for("cuda", encoder("angle", 3, implementation="xla"), x))
    assert not kernel_calls(jax.jit(qdp_jax.angle).trace(x).lower(lowering_platforms=("cpu",)))


def test_a_gpu_without_triton_warns_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    backends._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="plain-XLA.*no Pallas-Triton") as warned:
        modules = [lower_for("cuda", qdp_jax.phase, np.ones((77, n), np.float32)) for n in (2, 3)]
    assert len(warned) == 1
    assert not any(map(kernel_calls, modules))
    for implementation in ("pallas", "interpret"):
        function = encoder("phase", 2, implementation=implementation)
        with pytest.raises(ValueError, match=r"no Pallas-Triton.*0\.12\.1"):
            lower_for("cuda", function, np.ones((77, 2), np.float32))


def test_a_card_too_old_for_triton():
    card = types.SimpleNamespace(platform="gpu", device_kind="Tesla T4", compute_capability="7.5")
    with pytest.raises(ValueError, match=r"Tesla T4 has 7\.5"):
        backends.target("pallas", "cuda", card)


def machine_code(lowered, platform, folder):
    """Compiles each kernel with the `triton` package, which differs a little from XLA's copy."""
    import triton
    from jax._src.pallas.triton.lowering import _new_ir_context
    from triton.backends.compiler import GPUTarget

    target, binary = {
        "cuda": (GPUTarget("cuda", 90, 32), "cubin"),
        "rocm": (GPUTarget("hip", "gfx942", 64), "hsaco"),
    }[platform]
    for number, call in enumerate(kernel_calls(lowered)):
        config = ir.DictAttr(call.attributes["mhlo.backend_config"])
        bytecode, warps = ir.StringAttr(config["ir"]).value_bytes, config["num_warps"].value
        path = folder / f"kernel{number}.ttir"
        with _new_ir_context():
            path.write_text(ir.Module.parse(bytecode).operation.get_asm())
        options = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": False}
        kernel = triton.compile(str(path), target, options)
        yield kernel.asm[binary], kernel.metadata.shared


@each_platform
@each_case
def test_kernels_compile_to_machine_code(platform, name, qubits, dtype, tmp_path, x64):
    pytest.importorskip("triton")
    check_machine_code(lowered_case(platform, name, qubits, dtype), platform, tmp_path)


@each_platform
@pytest.mark.parametrize(("name", "qubits"), [("amplitude", 16), ("angle", 12), ("iqp", 8)])
def test_backward_kernels_compile_to_machine_code(platform, name, qubits, tmp_path):
    pytest.importorskip("triton")

    def backward(x, cotangent):
        return jax.vjp(encoder(name, qubits), x)[1](cotangent)

    arguments = oracle.sample(name, qubits, (3,)), np.ones((3, 1 << qubits), np.complex64)
    check_machine_code(lower_for(platform, backward, *arguments), platform, tmp_path)


@each_platform
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (qdp_jax.amplitude, (3, 1 << 16)),
        (qiskit.zz_feature_map, (3, 4)),
        (qiskit.zz_feature_map, (1, 18)),
    ],
)
def test_other_kernels_compile_to_machine_code(platform, function, shape, tmp_path):
    pytest.importorskip("triton")
    lowered = lower_for(platform, function, np.ones(shape, np.float32))
    check_machine_code(lowered, platform, tmp_path)


def test_the_largest_passes_keep_to_64_kib_on_unmeasured_cards(tmp_path):
    pytest.importorskip("triton")
    check_machine_code(lowered_case("rocm", "iqp", 24, "float32"), "rocm", tmp_path)


@each_platform
def test_the_fidelity_kernels_compile_to_machine_code(platform, tmp_path):
    pytest.importorskip("triton")
    lowered = lower_for(platform, qdp_jax.fidelity_kernel, np.ones((3, 3000), np.complex64))
    check_machine_code(lowered, platform, tmp_path)


@each_platform
@pytest.mark.parametrize("known", [None, np.int32(3)])
def test_the_flag_kernel_compiles_to_machine_code(platform, known, tmp_path):
    pytest.importorskip("triton")
    function = functools.partial(with_invalid_flag, target=Target(platform, ""))
    arguments = np.ones((77, 4), np.complex64), np.ones((1, 1), np.int32), known
    check_machine_code(lower_for(platform, function, *arguments), platform, tmp_path)


def check_machine_code(lowered, platform, folder):
    kernels = list(machine_code(lowered, platform, folder))
    assert kernels
    for binary, shared_bytes in kernels:
        assert binary.startswith(b"\x7fELF")
        assert shared_bytes <= 64 << 10
