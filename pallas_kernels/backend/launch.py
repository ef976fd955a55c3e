"""Runs a kernel on real or complex arrays, with no extra pass over memory.

Triton has no complex type, and viewing a real result as complex costs XLA a whole copy. A complex
array is already interleaved (re, im) in memory, so the kernel is traced on real arrays of twice the
width and only the types on its custom call are changed. This leans on how JAX lowers
`pallas_call`; the tests check it on the oldest and newest supported JAX.
"""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from qdp_jax.pallas_kernels.arithmetic.pairs import interleave
from qdp_jax.pallas_kernels.backend.target import Target

# `catch_warnings` swaps a global, so two threads must not be inside it at once.
_warnings_lock = threading.RLock()


def launch(
    kernel: Callable[..., None],
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    *,
    name: str,
    programs: int,
    warps: int,
    target: Target,
    aliases: Mapping[int, int] | None = None,
) -> Sequence[jax.Array]:
    """Calls `kernel` with a ref to each whole operand and result; complex ones are interleaved."""
    rows = max(result.shape[0] for result in results)
    if max(rows, programs) >= 1 << 31:
        raise ValueError(
            f"The kernels count rows in 32 bits, got {rows:,} on one device. Split the batch."
        )
    operands = [*map(_addressable, operands)]
    call = pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(t.shape, t.dtype) for t in map(_real_type, results)],
        grid=(programs,),
        input_output_aliases=dict(aliases or {}),
        compiler_params=plt.CompilerParams(num_warps=warps, num_stages=1),
        interpret=target.interpret,
        name=f"qdp_{name}",
    )
    if not target.interpret:
        return _retyped_call_p.bind(*operands, call=call, results=tuple(results))
    outputs = call(*(interleave(x.real, x.imag) if _is_complex(x) else x for x in operands))
    return [
        jax.lax.complex(x[..., ::2], x[..., 1::2]) if _is_complex(result) else x
        for x, result in zip(outputs, results, strict=True)
    ]


def _addressable(x: jax.Array) -> jax.Array:
    """Pallas keeps to signed 32-bit offsets up to 4 GiB, and those of single bytes would wrap."""
    return x.astype(jnp.int16) if x.dtype.itemsize == 1 and 1 << 31 < x.size <= 1 << 32 else x


def _is_complex(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.complexfloating)


def _real_type(array: Any) -> jax.core.ShapedArray:
    if not _is_complex(array):
        return jax.core.ShapedArray(array.shape, array.dtype)
    shape = (*array.shape[:-1], 2 * array.shape[-1])
    return jax.core.ShapedArray(shape, jnp.finfo(array.dtype).dtype)


def _result_types(*_: Any, call: Any, results: Sequence[Any]) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(result.shape, result.dtype) for result in results]


def _lower(ctx: Any, *operands: ir.Value, call: Any, results: Sequence[Any]) -> Sequence[ir.Value]:
    real_ctx = ctx.replace(
        avals_in=[*map(_real_type, ctx.avals_in)], avals_out=[*map(_real_type, results)]
    )
    with _warnings_lock, warnings.catch_warnings():
        # Users cannot act on this deprecation; the docs state it instead.
        warnings.filterwarnings("ignore", "The Pallas Triton backend", DeprecationWarning)
        values = mlir.lower_fun(call, multiple_results=True)(real_ctx, *operands)
    for value, result in zip(values, results, strict=True):
        if value.owner.name != "stablehlo.custom_call" or (*value.owner.operands,) != operands:
            raise RuntimeError(
                f"JAX {jax.__version__} lowers Pallas kernels in a way that qdp_jax does not know. "
                "Pass implementation='xla', or install a supported JAX."
            )
        value.set_type(ir.RankedTensorType.get(result.shape, mlir.dtype_to_ir_type(result.dtype)))
    return values


_retyped_call_p = Primitive("qdp_kernel")
_retyped_call_p.multiple_results = True
_retyped_call_p.def_abstract_eval(_result_types)
mlir.register_lowering(_retyped_call_p, _lower)
