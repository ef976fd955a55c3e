"""|⟨a|b⟩|² for all pairs of long vectors, to float32's accuracy even on float16 matrix units."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from qdp_jax.pallas_kernels.arithmetic.bits import ceil_log2
from qdp_jax.pallas_kernels.arithmetic.scaling import scale_for
from qdp_jax.pallas_kernels.backend.target import Target

# Amplitudes summed by one matrix product. Matrix units truncate as they add, which costs a long sum
# of positive terms over 1e-4; sums this short, added up in float32, lose about 1e-5.
_CHUNK = 1024
# Small blocks take several chunks a step, until a step makes about this many partial sums.
_STEP_ENTRIES = 1 << 20

# From a side, 0 or 1, and a step to that side's (planes × group, rows, values).
_Operand = Callable[[int, jax.Array], jax.Array]


def squared_overlaps(a: jax.Array, b: jax.Array, target: Target | None) -> jax.Array:
    """(A, N) and (B, N), both real or both complex, to (A, B).

    Given a target, float32 goes through the matrix units, in a way that has no derivative. Complex
    overlaps take three real products: of re, of im, and of re − im with re + im.
    """
    real, planes = a.real.dtype, 3 if jnp.iscomplexobj(a) else 1
    length = min(max(1 << ceil_log2(a.shape[1]), 16), _CHUNK)
    chunks = -(-a.shape[1] // length)
    group = min(_STEP_ENTRIES // (len(a) * len(b)), chunks // 8, 2 * length // max(len(a), len(b)))
    group = 1 << max(group.bit_length() - 1, 0)
    steps = -(-chunks // group)
    if target is not None and real == jnp.float32:
        operand, scales = _halves((a, b), group, length, target)
    else:
        operand, scales = _planes((a, b), group, length, steps), []

    def add(total: jax.Array, step: jax.Array) -> tuple[jax.Array, None]:
        precision = "default" if scales else "highest"
        sides = operand(0, step), operand(1, step)
        return total + jnp.einsum(
            "pak,pbk->pab", *sides, precision=precision, preferred_element_type=real
        ), None

    zeros = jnp.zeros((planes * group, len(a), len(b)), real)
    sums, _ = jax.lax.scan(
        add if scales else jax.checkpoint(add), zeros, jnp.arange(steps, dtype=jnp.int32)
    )
    sums = sums.reshape(planes, group, len(a), len(b)).sum(1)
    if scales:
        sums = sums / scales[0][None] / scales[1].T[None]
    if planes == 1:
        return jnp.square(sums[0])
    return jnp.square(sums[0] + sums[1]) + jnp.square(sums[2] - sums[0] + sums[1])


def _planes(vectors: tuple[jax.Array, ...], group: int, length: int, steps: int) -> _Operand:
    padding = (0, 0), (0, steps * group * length - vectors[0].shape[1])
    chunks = [jnp.pad(x, padding).reshape(len(x), steps, group, length) for x in vectors]

    def operand(side: int, step: jax.Array) -> jax.Array:
        part = jax.lax.dynamic_index_in_dim(chunks[side], step, 1, False).swapaxes(0, 1)
        if not jnp.iscomplexobj(part):
            return part
        mixed = part.real + part.imag if side else part.real - part.imag
        return jnp.concatenate([part.real, part.imag, mixed])

    return operand


def _halves(
    vectors: tuple[jax.Array, ...], group: int, length: int, target: Target
) -> tuple[_Operand, list[jax.Array]]:
    from qdp_jax.pallas_kernels.float16_split import split_chunks

    # Each row's largest value goes near the top of float16's range.
    peaks = [jnp.maximum(jnp.abs(x.real), jnp.abs(x.imag)).max(1, keepdims=True) for x in vectors]
    scales = [scale_for(peak * 2.0**-12) for peak in peaks]

    def operand(side: int, step: jax.Array) -> jax.Array:
        return split_chunks(vectors[side], scales[side], step * group, group, length, side, target)

    return operand, scales
