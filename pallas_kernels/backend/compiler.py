"""Compiles printed source with the `triton` package. Nothing else imports it."""

import contextlib
import dataclasses
import linecache
import re
import threading
from collections.abc import Callable
from typing import Any

from qdp_jax.pallas_kernels.backend.target import Target

# The oldest PTX for each compute capability. The driver, or XLA's ptxas, assembles it, and may be
# older than the ptxas that Triton brings and would write for.
_PTX_VERSIONS = {
    **dict.fromkeys([80, 86, 87, 89, 90], 81),
    **{100: 86, 101: 86, 120: 87, 103: 88, 121: 88, 110: 90},
}
_POINTERS = {"bool": "*u1", "bfloat16": "*bf16", "float": "*fp", "uint": "*u", "int": "*i"}
# Triton reads each source from the same entry of `linecache`.
_source_lock = threading.Lock()
# Triton sets LLVM's options, which are global, and its later stages rely on the earlier ones'.
_llvm_lock = threading.Lock()


class RoundedError(RuntimeError):
    """The compiled kernel would be less accurate than its source."""


class DoesNotFitError(RuntimeError):
    """The compiled kernel needs more shared or tensor memory than the card has."""


@dataclasses.dataclass(frozen=True)
class Request:
    """All that decides a compiled kernel, apart from Triton's version."""

    name: str
    source: str
    dtypes: tuple[str, ...]
    warps: int
    target: Target
    most_registers: int | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {
            "num_warps": self.warps,
            "num_stages": 1,
            "maxnreg": self.most_registers,
            "enable_fp_fusion": True,
            "enable_reflect_ftz": False,
            "sanitize_overflow": False,
            "ptx_version": _PTX_VERSIONS.get(self.target.capability),
        }


@dataclasses.dataclass(frozen=True)
class Compiled:
    code: bytes  # PTX, or AMD machine code
    shared_bytes: int


def compile_kernel(request: Request) -> Compiled:
    last = "ptx" if request.target.platform == "cuda" else "hsaco"
    code, metadata = run_stages(request, last)
    check_memory(request, metadata)
    if isinstance(code, bytes):
        return Compiled(code, metadata["shared"])
    # The launcher passes two addresses beyond the arrays', and any more would be rubbish.
    count = len(set(re.findall(rf"{request.name}_param_\d+", code)))
    if count > len(request.dtypes) + 2:
        raise RuntimeError(f"Triton gave {request.name} {count} parameters, which is too many")
    return Compiled(code.encode(), metadata["shared"])


def check_memory(request: Request, metadata: dict[str, Any]) -> None:
    """Triton leaves these checks to its own loader. Over a limit, its code may be a bare trap."""
    target = request.target
    for unit, wanted, most in [
        ("bytes of shared memory", metadata["shared"], target.most_shared_bytes),
        ("columns of tensor memory", metadata.get("tmem_size") or 0, target.tensor_memory_columns),
    ]:
        if wanted > most:
            raise DoesNotFitError(
                f"{request.name} needs {wanted:,} {unit}, and {target.architecture} has {most:,}"
            )
    if metadata.get("global_scratch_size") or metadata.get("profile_scratch_size"):
        raise RuntimeError(f"Triton wants scratch memory for {request.name}, which it cannot have")


def run_stages(request: Request, last: str) -> tuple[str | bytes, dict[str, Any]]:
    """The output of Triton's stage `last`, and its notes on the kernel.

    `triton.compile` would also hash Triton's 400 MB library, and assemble code that XLA must
    assemble again.
    """
    import triton
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget

    target = request.target
    if target.platform == "cuda":
        gpu = GPUTarget("cuda", target.capability, target.lanes)
    else:
        gpu = GPUTarget("hip", target.architecture, target.lanes)
    with _source_lock:
        function = define(request.name, request.source, triton.jit)
        signature = dict(zip(function.arg_names, map(pointer_type, request.dtypes), strict=True))
        aligned = {(k,): [["tt.divisibility", 16]] for k in range(len(signature))}
        source = triton.compiler.ASTSource(function, signature, {}, aligned)
        backend = triton.compiler.make_backend(gpu)
        options = backend.parse_options(request.options)
        context, stages = ir.context(), dict[str, Any]()
        ir.load_dialects(context)
        backend.load_dialects(context)
        backend.add_stages(stages, options, source.language)
        functions = backend.get_codegen_implementation(options), backend.get_module_map()
        module = source.make_ir(gpu, options, *functions, context)
    metadata = {"target": gpu, **vars(options)}
    with contextlib.ExitStack() as locks:
        for stage, run in stages.items():
            if stage == "llir":
                locks.enter_context(_llvm_lock)
            module = run(module, metadata)
            # No rule asks for TF32, but Triton may put such a dot in the place of a sum.
            if stage == "ttir" and "inputPrecision = tf32" in str(module):
                raise RoundedError(f"Triton would round a product in {request.name} to TF32")
            if stage == last:
                break
    return module if isinstance(module, bytes) else str(module), metadata


def define(name: str, source: str, jit: Callable[..., Any]) -> Any:
    """Runs the source and returns its function. Triton reads the text back through `inspect`."""
    import triton.language

    path = "<qdp_jax kernel>"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    scope = {"__name__": "qdp_jax_kernel", "jit": jit, "tl": triton.language}
    exec(compile(source, path, "exec"), scope)
    return scope[name]


def pointer_type(dtype: str) -> str:
    return next(dtype.replace(old, new) for old, new in _POINTERS.items() if dtype.startswith(old))
