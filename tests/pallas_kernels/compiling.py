"""Compiles a function's kernels for a GPU that need not be present."""

import contextlib
import dataclasses
import re
import subprocess
import tempfile
from unittest import mock

import jax
import pytest
from jax.extend.mlir import ir

from qdp_jax.pallas_kernels.backend import compiler, installed, launchers
from qdp_jax.pallas_kernels.backend.target import Target

# A device's kind decides its tiles, and names the architecture of an abstract device.
GPUS = {
    "sm_80": ("cuda", "NVIDIA A100 sm_80"),
    "sm_90": ("cuda", "NVIDIA H100 sm_90"),
    "sm_100": ("cuda", "NVIDIA B200 sm_100"),
    "sm_103": ("cuda", "NVIDIA B300 sm_103"),
    "sm_120": ("cuda", "NVIDIA GeForce RTX 5090 sm_120"),
    "gfx942": ("rocm", "AMD Instinct MI300X gfx942"),
    "gfx1100": ("rocm", "AMD Radeon RX 7900 XTX gfx1100"),
    "gfx1201": ("rocm", "AMD Radeon RX 9070 XT gfx1201"),
}

needs_triton = pytest.mark.skipif(not installed.triton_version(), reason="needs triton")
# sm_103 gets the code of sm_100, so only the tiles that come near a limit are compiled for it.
FAMILIES = [gpu for gpu in GPUS if gpu != "sm_103"]
each_gpu = pytest.mark.parametrize("gpu", FAMILIES)
each_vendor = pytest.mark.parametrize("gpu", ["sm_90", "gfx942"])


def target_of(gpu):
    return Target(*GPUS[gpu], gpu)


def launcher_for(gpu):
    return launchers.JAXLIB if GPUS[gpu][0] == "rocm" else launchers.XLA


@contextlib.contextmanager
def abstract_gpu(platform, kind):
    device = jax.sharding.AbstractDevice(kind, None, platform)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        yield


def lower_as_installed(platform, kind, function, *arguments):
    """Lowers for an abstract device, with the Triton that is installed or with none."""
    with abstract_gpu(platform, kind):
        traced = jax.jit(lambda *given: function(*given)).trace(*arguments)
        return traced.lower(lowering_platforms=(platform,))


@contextlib.contextmanager
def printing_only():
    """Yields the kernels that are printed meanwhile. Needs neither Triton nor JAX's GPU plugin."""
    requests = []

    def record(launcher, request, programs):
        requests.append(request)
        return {}

    with (
        mock.patch.object(installed, "triton_version", return_value="3.6.0"),
        mock.patch.object(launchers, "attributes", record),
        mock.patch.object(launchers, "devices_like", return_value=[]),
    ):
        yield requests


def lower_for(gpu, function, *arguments):
    """`function`, lowered for one of the `GPUS`. The result can be read, but not run."""
    with printing_only():
        return lower_as_installed(*GPUS[gpu], function, *arguments)


def printed_kernels(gpu, function, *arguments):
    """A `compiler.Request` for each distinct kernel that `function` launches."""
    with printing_only() as requests:
        lower_as_installed(*GPUS[gpu], function, *arguments)
    return list(dict.fromkeys(requests))


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """A custom call that launches a kernel. Types are written as in "3x4xf32"."""

    launcher: str
    operands: list[str]
    results: list[str]
    is_returned: bool


def kernel_calls(lowered):
    calls = []

    def visit(op):
        is_call = op.name == "stablehlo.custom_call"
        if is_call and (launcher := op.attributes["call_target_name"].value) in launchers.NAMES:
            types = ([str(x.type)[7:-1] for x in values] for values in (op.operands, op.results))
            users = {use.owner.name for use in op.results[0].uses}
            calls.append(KernelCall(launcher, *types, "func.return" in users))
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir("stablehlo").operation.walk(visit)
    return calls


@dataclasses.dataclass(frozen=True)
class MachineCode:
    name: str
    binary: bytes
    shared_bytes: int


def machine_code(gpu, function, *arguments):
    """Compiles each kernel of `function`, and checks that it would load on that GPU."""
    pytest.importorskip("triton")
    kernels = []
    for request in printed_kernels(gpu, function, *arguments):
        last = "cubin" if request.target.platform == "cuda" else "hsaco"
        binary, metadata = compiler.run_stages(request, last)
        assert binary.startswith(b"\x7fELF")
        assert request.name.encode() in binary
        compiler.check_memory(request, metadata)
        assert request.target.is_large or metadata["shared"] <= 64 << 10
        if gpu == "sm_90":
            # Where CUDA 12's assembler wrongly drops a dot, it leaves one that has no result.
            assert not re.search(r"HGMMA\S* RZ", _disassembled(binary))
        kernels.append(MachineCode(request.name, binary, metadata["shared"]))
    assert kernels
    return kernels


def _disassembled(cubin):
    from triton import knobs

    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", file.name]
        return subprocess.check_output(command, text=True)
