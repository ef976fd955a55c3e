"""Runs a kernel on real or complex arrays, with no extra pass over memory."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from qdp_jax._arithmetic.pairs import interleave
from qdp_jax.pallas_kernels.backend import launchers, lowering
from qdp_jax.pallas_kernels.backend.call import Call
from qdp_jax.pallas_kernels.backend.target import Target, TooLargeError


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
    most_registers: int | None = None,
) -> Sequence[jax.Array]:
    """Calls `kernel` with a ref to each whole operand and result; complex ones are interleaved.

    `most_registers` limits a thread's, on NVIDIA.
    """
    rows = max(result.shape[0] for result in results)
    if max(rows, programs) >= 1 << 31:
        raise TooLargeError(
            f"The kernels count rows in 32 bits, got {rows:,} on one device. Split the batch."
        )
    warps = max(warps, launchers.fewest_warps(target))
    threads = target.lanes * warps * programs
    if target.platform == "rocm" and threads >= 1 << 32:
        raise TooLargeError(
            f"HIP starts fewer than 2**32 threads at once, and a result of {results[0].shape} "
            f"takes {threads:,}. Split the batch, or pass implementation='xla'."
        )
    types = tuple(jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results)
    pairs = tuple((aliases or {}).items())
    call = Call(kernel, types, f"qdp_{name}", programs, warps, target, pairs, most_registers)
    if target.interpret:
        return _interpret(call, operands)
    return lowering.run(call, operands)


def _interpret(call: Call, operands: Sequence[jax.Array]) -> list[jax.Array]:
    reals = [interleave(x.real, x.imag) if jnp.iscomplexobj(x) else x for x in operands]
    outputs = call.on_real_arrays(interpret=True)(*reals)
    return [
        x if x.dtype == result.dtype else jax.lax.complex(x[..., ::2], x[..., 1::2])
        for x, result in zip(outputs, call.results, strict=True)
    ]
