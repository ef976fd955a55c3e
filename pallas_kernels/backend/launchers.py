"""The two custom calls that can start a compiled kernel, and the choice between them."""

import atexit
import concurrent.futures
import functools
import hashlib
import os
import pathlib
import re
import tempfile
import warnings
import zlib
from typing import Any

import jax
import numpy as np

from qdp_jax.pallas_kernels.backend import cache, compiler, installed
from qdp_jax.pallas_kernels.backend.target import Target

# Both pass a kernel each buffer's address, whatever its type.
# XLA's own takes PTX, and treats the kernel like one of its fusions.
XLA = "__gpu$xla.gpu.ptx"
# jaxlib's also serves ROCm. It costs microseconds more a call, and never frees a kernel.
JAXLIB = "triton_kernel_call_ffi"
NAMES = {XLA: "XLA", JAXLIB: "jaxlib"}

_SHARED = re.compile(r"\.extern \.shared \.align \d+ \.b8 (\w+)\[\]")
_MAX_DECLARED_BYTES = 48 << 10
# jaxlib's launcher starts this many threads for each warp that it is told of, whatever the card.
_JAXLIB_LANES = {"cuda": 32, "rocm": 64}


def chosen(target: Target) -> str:
    """The launcher for the target. Raises if a local device of its kind refuses all of them."""
    for device in devices_like(target)[:1]:
        return _first_that_works(device, target)
    return XLA if target.platform == "cuda" else JAXLIB


def fewest_warps(target: Target) -> int:
    """On a Radeon card, jaxlib can only start warps in pairs."""
    return _JAXLIB_LANES["rocm"] // target.lanes if target.platform == "rocm" else 1


def devices_like(target: Target) -> list[jax.Device]:
    devices = installed.local_devices(target.platform)
    return [device for device in devices if device.device_kind == target.device_kind]


def attributes(launcher: str, request: compiler.Request, programs: int) -> dict[str, Any]:
    """The compiled kernel and its grid, in the form that the launcher reads."""
    form = _for_xla if launcher == XLA else _for_jaxlib
    return form(request, cache.compiled(request), programs)


@functools.cache
def _first_that_works(device: jax.Device, target: Target) -> str:
    if target.platform != "cuda":
        _try(JAXLIB, device, target)
        return JAXLIB
    try:
        _try(XLA, device, target)
    except jax.errors.JaxRuntimeError as error:
        _try(JAXLIB, device, target)
        warnings.warn(
            "qdp_jax is starting its kernels through jaxlib, which takes microseconds longer a "
            f"call, since XLA or the driver refuses their PTX: {str(error).splitlines()[0]}",
            RuntimeWarning,
            stacklevel=1,
        )
        return JAXLIB
    return XLA


def _try(launcher: str, device: jax.Device, target: Target) -> None:
    """Tries an empty kernel, so that a refusal comes while there is still another choice."""
    source = "@jit\ndef qdp_empty(out):\n    pass\n"
    request = compiler.Request("qdp_empty", source, ("int32",), fewest_warps(target), target)
    settings = attributes(launcher, request, 1)
    # A result of any size would make JAX take most of the memory of a device that may go unused.
    call = jax.ffi.ffi_call(launcher, jax.ShapeDtypeStruct((0,), "int32"), has_side_effect=True)

    def run() -> None:
        with jax.default_device(device):
            program = jax.jit(lambda: call(**settings)).lower().compile()
            # The driver assembles PTX only when it first runs.
            if launcher == XLA:
                program()
                jax.effects_barrier()

    # Another thread has none of the caller's meshes and traces.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()


def _for_xla(request: compiler.Request, kernel: compiler.Compiled, programs: int) -> dict[str, Any]:
    code, shared = _bare(request, kernel.code.decode()), kernel.shared_bytes
    # For a launch that asks for any shared memory, XLA shrinks the L1 cache to its least. That
    # would cost circuits a tenth of their speed, so the code declares its own where it can.
    if 0 < shared <= _MAX_DECLARED_BYTES and (wanted := _SHARED.search(code)):
        code, shared = code.replace(wanted[0], f".shared .align 1024 .b8 {wanted[1]}[{shared}]"), 0
    sizes = {"grid_x": programs, "grid_y": 1, "grid_z": 1, "shared_mem_bytes": shared}
    sizes |= {"block_x": request.target.lanes * request.warps, "block_y": 1, "block_z": 1}
    texts = {"name": request.name, "kernel_type": "ptx", "kernel_data": code}
    return texts | {name: np.int32(size) for name, size in sizes.items()}


def _bare(request: compiler.Request, code: str) -> str:
    """The PTX without its comments, its line numbers, and the parameters that XLA will not pass.

    Triton adds those for scratch memory. Were one of them read, the driver would refuse the code.
    """
    code = re.split(r"\.section\s+\.debug", code, maxsplit=1)[0]
    code = re.sub(r"//.*|\t\.(?:loc|file)\s.*", "", code)
    head, entry, rest = code.partition(f".entry {request.name}(")
    parameters, body = rest.split(")", 1)
    passed = ",".join(parameters.split(",")[: len(request.dtypes)])
    return "\n".join(filter(None, map(str.strip, f"{head}{entry}{passed}){body}".splitlines())))


def _for_jaxlib(
    request: compiler.Request, kernel: compiler.Compiled, programs: int
) -> dict[str, Any]:
    from jaxlib import gpu_triton  # Importing it registers the launcher.

    if not hasattr(gpu_triton, "TritonKernel"):
        raise RuntimeError("jaxlib's Triton launcher is missing. It comes with JAX's GPU plugin")
    runtime: Any = gpu_triton
    target = request.target
    code = kernel.code.decode() if target.platform == "cuda" else _as_file(kernel.code)
    warps = request.warps * target.lanes // _JAXLIB_LANES[target.platform]
    loadable = runtime.TritonKernel(
        request.name, warps, 1, kernel.shared_bytes, code, "", target.capability
    )
    # No bytes are zeroed first, and the launcher checks that each address is a multiple of 16.
    # After them it passes null for Triton's two scratch pointers.
    pointers = [runtime.create_array_parameter(0, 16) for _ in request.dtypes]
    call = runtime.TritonKernelCall(loadable, programs, 1, 1, pointers)
    return {"opaque": zlib.compress(call.to_proto(request.name, b""))}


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
