"""JAX's own way from a kernel to a GPU, which it has up to 0.12.1.

Viewing a real result as complex would cost XLA a whole copy, so the kernel is lowered on real
arrays and only the types on its custom call are changed.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental.pallas.triton as plt
import jax.numpy as jnp
from jax._src.pallas.triton import lowering, pallas_call_registration
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from qdp_jax.pallas_kernels.backend import formulas, primitives
from qdp_jax.pallas_kernels.backend.call import Call, real_type
from qdp_jax.pallas_kernels.backend.target import Target

# `catch_warnings` swaps a global, so two threads must not be inside it at once.
_warnings_lock = threading.RLock()


def run(call: Call, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    return _retyped_call_p.bind(*map(_addressable, operands), call=call)


def _addressable(x: jax.Array) -> jax.Array:
    """Pallas keeps to signed 32-bit offsets up to 4 GiB, and those of single bytes would wrap."""
    return x.astype(jnp.int16) if x.dtype.itemsize == 1 and 1 << 31 < x.size <= 1 << 32 else x


def _abstract(arrays: Any) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(array.shape, array.dtype) for array in arrays]


def _lower(ctx: Any, *operands: ir.Value, call: Call) -> Sequence[ir.Value]:
    real_ctx = ctx.replace(
        avals_in=_abstract(map(real_type, ctx.avals_in)),
        avals_out=_abstract(map(real_type, call.results)),
    )
    options = plt.CompilerParams(num_warps=call.warps, num_stages=1)
    function = call.on_real_arrays(compiler_params=options)
    with _warnings_lock, warnings.catch_warnings(), _compiling_for(call.target):
        # Users cannot act on this deprecation.
        warnings.filterwarnings("ignore", "The Pallas Triton backend", DeprecationWarning)
        values = mlir.lower_fun(function, multiple_results=True)(real_ctx, *operands)
    for value, result in zip(values, call.results, strict=True):
        if value.owner.name != "stablehlo.custom_call" or (*value.owner.operands,) != operands:
            raise RuntimeError(
                f"JAX {jax.__version__} lowers Pallas kernels in a way that qdp_jax does not know. "
                "Install triton, or pass implementation='xla'."
            )
        value.set_type(ir.RankedTensorType.get(result.shape, mlir.dtype_to_ir_type(result.dtype)))
    return values


def _compiling_for(target: Target) -> contextlib.AbstractContextManager[Any]:
    """From 0.11, JAX would look up its default device in a list of cards, and fail on others."""
    cards = getattr(pallas_call_registration, "gpu_info_lib", None)
    if cards is None or not target.architecture:
        return contextlib.nullcontext()
    if target.capability:
        card = cards.GpuInfo(
            gpu_version=None,
            arch_name=str(target.capability / 10),
            compute_capability=target.capability,
        )
        cards.registry[target.architecture] = lambda: card
    device = jax.sharding.AbstractDevice(target.architecture, None, target.platform)
    mesh = jax.sharding.get_abstract_mesh().update(abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


def _inline_ptx(value: jax.Array, *, instruction: str) -> jax.Array:
    return plt.elementwise_inline_asm(
        f"{instruction} $0, $1;",
        args=[value],
        constraints="=f,f",
        pack=1,
        result_shape_dtypes=[jax.ShapeDtypeStruct(value.shape, value.dtype)],
    )[0]


def _teach(primitive: Primitive, function: Callable[..., jax.Array]) -> None:
    rule = lowering.lower_fun(function, multiple_results=False)
    lowering.triton_lowering_rules.setdefault(primitive, rule)


_teach(primitives.max_contiguous_p, lambda index, *, runs: plt.max_contiguous(index, runs))
_teach(primitives.ptx_p, _inline_ptx)
_teach(jax.lax.round_p, formulas.rounded)

_retyped_call_p = Primitive("qdp_kernel")
_retyped_call_p.multiple_results = True
_retyped_call_p.def_abstract_eval(lambda *_, call: _abstract(call.results))
mlir.register_lowering(_retyped_call_p, _lower)
