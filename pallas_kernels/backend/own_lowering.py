"""qdp_jax's own way from a kernel to a GPU: print its jaxpr, compile that, and launch it."""

import atexit
import concurrent.futures
import functools
import hashlib
import os
import pathlib
import tempfile
import zlib
from collections.abc import Sequence
from typing import Any

import jax

from qdp_jax.pallas_kernels.backend import cache, compiler, lowerings
from qdp_jax.pallas_kernels.backend.call import Call, real_type
from qdp_jax.pallas_kernels.backend.printer import Printer
from qdp_jax.pallas_kernels.backend.rules import RULES
from qdp_jax.pallas_kernels.backend.target import Target

# jaxlib's launcher. It passes the kernel each buffer's address, whatever its type, and then null
# for the two scratch pointers that Triton adds.
LAUNCHER = "triton_kernel_call_ffi"


def run(call: Call, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    for device in devices_like(call.target)[:1]:
        _check_launcher(device, call.target)
    settings = launch_settings(printed(call, operands), call.programs)
    launcher = jax.ffi.ffi_call(LAUNCHER, call.results, input_output_aliases=dict(call.aliases))
    with jax.named_scope(call.name):
        return launcher(*operands, opaque=settings)


def devices_like(target: Target) -> list[jax.Device]:
    devices = lowerings.local_devices(target.platform)
    return [device for device in devices if device.device_kind == target.device_kind]


@functools.cache
def _check_launcher(device: jax.Device, target: Target) -> None:
    """Has XLA compile an empty kernel, so that it refuses while there is still another choice."""
    source = "@jit\ndef qdp_empty(out):\n    pass\n"
    settings = launch_settings(compiler.Request("qdp_empty", source, ("int32",), 1, target), 1)
    launcher = jax.ffi.ffi_call(LAUNCHER, jax.ShapeDtypeStruct((1,), "int32"))

    def compile_it() -> None:
        with jax.default_device(device):
            jax.jit(lambda: launcher(opaque=settings)).lower().compile()

    # Another thread has none of the caller's meshes and traces.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(compile_it).result()


def printed(call: Call, operands: Sequence[Any]) -> compiler.Request:
    traced = jax.make_jaxpr(call.on_real_arrays())(*map(real_type, operands))
    (jaxpr,) = (e.params["jaxpr"] for e in traced.eqns if e.primitive.name == "pallas_call")
    source = Printer(RULES).function(call.name, jaxpr)
    dtypes = tuple(ref.aval.dtype.name for ref in jaxpr.invars)
    return compiler.Request(call.name, source, dtypes, call.warps, call.target)


def launch_settings(request: compiler.Request, programs: int) -> bytes:
    """The compiled kernel and its grid, in the form that the launcher reads."""
    runtime, kernel, target = _runtime(), cache.compiled(request), request.target
    code = kernel.code.decode() if target.platform == "cuda" else _as_file(kernel.code)
    loadable = runtime.TritonKernel(
        request.name, request.warps, 1, kernel.shared_bytes, code, "", target.capability
    )
    # No bytes are zeroed first, and the launcher checks that each address is a multiple of 16.
    pointers = [runtime.create_array_parameter(0, 16) for _ in request.dtypes]
    call = runtime.TritonKernelCall(loadable, programs, 1, 1, pointers)
    return zlib.compress(call.to_proto(request.name, b""))


def _runtime() -> Any:
    from jaxlib import gpu_triton  # Importing it registers the launcher.

    if not hasattr(gpu_triton, "TritonKernel"):
        raise RuntimeError("jaxlib's Triton launcher is missing. It comes with JAX's GPU plugin")
    return gpu_triton


def _as_file(code: bytes) -> str:
    """On ROCm the launcher takes a file, and deletes it once read. So each process has its own."""
    path = pathlib.Path(_folder(os.getpid()).name, f"{hashlib.sha256(code).hexdigest()}.hsaco")
    cache.write_whole(path, code)
    return str(path)


@functools.cache
def _folder(process: int) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="qdp_jax-")
    atexit.register(folder.cleanup)
    return folder
