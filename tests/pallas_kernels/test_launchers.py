"""What each launcher is given, and the choice between them."""

import os
import pathlib
import re
import subprocess
import sys
import zlib
from unittest import mock

import jax
import numpy as np
import pytest

import qdp_jax
from qdp_jax._core import backends
from qdp_jax.pallas_kernels.backend import compiler, installed, launchers, ops
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.target import Target
from tests.pallas_kernels.compiling import (
    GPUS,
    kernel_calls,
    lower_as_installed,
    needs_triton,
    printed_kernels,
    target_of,
)

TARGET = Target("cuda", "", "sm_90")


def transposing(rows):
    """A kernel that sends `rows` times 128 words through shared memory."""
    source = f"""@jit
def qdp_transpose(x, out):
    rows, columns = tl.arange(0, {rows}), tl.arange(0, 128)
    values = tl.load(x + rows[:, None] * 128 + columns[None, :])
    tl.store(out + columns[:, None] * {rows} + rows[None, :], tl.trans(values))
"""
    return compiler.Request("qdp_transpose", source, ("int32", "int32"), 4, TARGET)


def instructions(ptx):
    return [
        line.split("//")[0].split() for line in ptx.splitlines() if re.match(r"\s*[a-z@]", line)
    ]


@needs_triton
def test_xla_gets_every_instruction_and_a_parameter_for_each_array():
    kernel = compiler.compile_kernel(transposing(16))
    given = launchers.attributes(launchers.XLA, transposing(16), 300)
    code = given["kernel_data"]
    assert instructions(code) == instructions(kernel.code.decode()) != []
    assert {*re.findall(r"_param_(\d+)", code)} == {"0", "1"}
    assert not re.findall(r"//|\.loc\b|\.file|\.debug", code)
    assert (given["grid_x"], given["block_x"], given["shared_mem_bytes"]) == (300, 128, 0)
    assert kernel.shared_bytes > 0
    assert f"\n.shared .align 1024 .b8 global_smem[{kernel.shared_bytes}];" in code


@needs_triton
def test_more_shared_memory_than_code_can_declare_is_asked_of_xla(monkeypatch):
    monkeypatch.setattr(launchers, "_MAX_DECLARED_BYTES", 16)
    given = launchers.attributes(launchers.XLA, transposing(16), 1)
    assert given["shared_mem_bytes"] == compiler.compile_kernel(transposing(16)).shared_bytes
    assert ".extern .shared" in given["kernel_data"]


@needs_triton
def test_jaxlib_takes_a_compiled_kernel():
    from jaxlib import gpu_triton

    if not hasattr(gpu_triton, "TritonKernel"):
        pytest.skip("needs JAX's CUDA plugin, though no GPU")
    opaque = launchers.attributes(launchers.JAXLIB, transposing(16), 300)["opaque"]
    assert gpu_triton.get_serialized_metadata(opaque) == b""
    assert compiler.compile_kernel(transposing(16)).code in zlib.decompress(opaque)


@pytest.mark.parametrize("warps", [1, 4])
@pytest.mark.parametrize(("gpu", "lanes"), [("gfx942", 64), ("gfx1100", 32), ("gfx1201", 32)])
def test_jaxlib_starts_the_threads_that_an_amd_kernel_was_compiled_for(
    gpu, lanes, warps, monkeypatch
):
    """JAX's ROCm plugin starts 64 threads for each warp that it is told of, on any card."""
    from jaxlib import gpu_triton

    def copy(x):
        def kernel(x_ref, out_ref):
            ops.store(out_ref, 0, ops.positions(256, 1), x_ref[...])

        options = {"programs": 1, "warps": warps, "target": target_of(gpu)}
        return launch(kernel, [x], [x], name="copy", **options)

    pytest.importorskip("triton")
    (request,) = printed_kernels(gpu, copy, np.ones((1, 256), np.float32))
    plugin = mock.Mock()
    plugin.TritonKernelCall.return_value.to_proto.return_value = b""
    for name in ("TritonKernel", "TritonKernelCall", "create_array_parameter"):
        monkeypatch.setattr(gpu_triton, name, getattr(plugin, name), raising=False)
    launchers.attributes(launchers.JAXLIB, request, 1)
    threads = 64 * plugin.TritonKernel.call_args.args[1]
    assembly, _ = compiler.run_stages(request, "amdgcn")
    assert threads == max(lanes * warps, 64)
    assert re.search(rf"\.wavefront_size: +{lanes}\n", assembly)
    assert re.search(rf"\.max_flat_workgroup_size: +{threads}\n", assembly)


def test_if_xla_refuses_jaxlib_takes_over_with_one_warning(monkeypatch):
    """The CPU refuses XLA's launcher in the place of a GPU."""

    def only_xla(launcher, *others, original=launchers._try):
        return launcher == launchers.JAXLIB or original(launcher, *others)

    monkeypatch.setattr(installed, "triton_version", lambda: "3.6.0")
    monkeypatch.setattr(launchers, "attributes", lambda *_: {})
    monkeypatch.setattr(launchers, "devices_like", lambda _: jax.devices("cpu"))
    monkeypatch.setattr(launchers, "_try", only_xla)
    with pytest.warns(RuntimeWarning, match=r"through jaxlib.*xla\.gpu\.ptx") as warned:
        programs = [
            lower_as_installed(*GPUS["sm_90"], function, np.ones((7, 3), np.float32))
            for function in (qdp_jax.angle, qdp_jax.phase)
        ]
    launchers._first_that_works.cache_clear()
    assert [call.launcher for p in programs for call in kernel_calls(p)] == [launchers.JAXLIB] * 2
    assert len(warned) == 1


_ON_A_GPU = """
import warnings
import jax, qdp_jax
from qdp_jax._core import backends
from qdp_jax.pallas_kernels.backend import launchers
from tests import oracle

device = jax.devices()[0]
with warnings.catch_warnings(record=True) as warned:
    launcher = launchers.chosen(backends.device_target(device))
    print(launcher, device.memory_stats()["num_allocs"], len(warned))
x = oracle.sample("iqp", 7, (5,))
assert oracle.error(qdp_jax.iqp(x, implementation="pallas"), oracle.iqp(x)) < 5e-6
jax.effects_barrier()
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("disabled", "expected"), [("0", f"{launchers.XLA} 0 0"), ("1", f"{launchers.JAXLIB} 0 1")]
)
def test_the_choice_follows_the_driver_and_allocates_nothing(disabled, expected):
    if backends.device_target(jax.devices()[0]).platform != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    settings = os.environ | {"CUDA_DISABLE_PTX_JIT": disabled, "CUDA_CACHE_DISABLE": disabled}
    command, root = [sys.executable, "-c", _ON_A_GPU], pathlib.Path(__file__).parents[2]
    assert subprocess.check_output(command, env=settings, cwd=root, text=True).strip() == expected
