"""qdp_jax's own way from a kernel to a GPU: print its jaxpr, compile that, and launch it."""

import atexit
import functools
import hashlib
import os
import pathlib
import tempfile
import zlib
from collections.abc import Sequence
from typing import Any

import jax
from qdp_jax.pallas_kernels.backend import cache, compiler
from qdp_jax.pallas_kernels.backend.call import Call, real_type
from qdp_jax.pallas_kernels.backend.printer import Printer
from qdp_jax.pallas_kernels.backend.rules import RULES

# jaxlib's launcher. It passes the kernel each buffer's address, whatever its type, and then null
# for the two scratch pointers that Triton adds.
LAUNCHER = "triton_kernel_call_ffi"


def run(call: Call, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    request = printed(call, operands)
    settings = launch_settings(request, call.programs)
    launcher = jax.ffi.ffi_call(LAUNCHER, call.results, input_output_aliases=dict(call.aliases))
    with jax.named_scope(call.name):
        return launcher(*operands, opaque=settings)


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
