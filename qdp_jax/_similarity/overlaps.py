"""|⟨a|b⟩|² for all pairs of long vectors, to float32's accuracy even on float16 matrix units."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax._arithmetic.planes import PLANES, Operand
from qdp_jax._arithmetic.scaling import scale_for
from qdp_jax.pallas_kernels.backend.target import Target

# Amplitudes summed by one matrix product. Matrix units truncate as they add, which costs a long sum
# of positive terms over 1e-4; sums this short, added up in float32, lose about 1e-5.
_CHUNK = 1024
# Small blocks take several chunks a step, until a step makes about this many partial sums.
_STEP_ENTRIES = 1 << 20

# The halves on the left and on the right. The small products come first, when adding them truncates
# nothing of note.
_GENERAL = ("high", "low", "high"), ("low", "high", "high")
# For a plane with itself. The product is right only when averaged with its transpose.
_SYMMETRIC = ("high", "high"), ("twice low", "high")

# From a step and layouts to an operand of each: (planes × group, rows, values).
_Operands = Callable[[jax.Array, Sequence[Operand]], list[jax.Array]]


def squared_overlaps(a: jax.Array, b: jax.Array, target: Target | None) -> jax.Array:
    """(A, N) and (B, N), both real or both complex, to (A, B).

    Given a target, float32 goes through the matrix units, in a way that has no derivative. Complex
    overlaps take three real products: of re, of im, and of re − im with re + im.
    """
    if not jnp.iscomplexobj(a):
        (sums,) = _sums([a, b], [(["re"], ["re"], _GENERAL)], target)
        return jnp.square(sums[0])
    planes = ["re", "im", "re - im"], ["re", "im", "re + im"]
    ((re, im, mixed),) = _sums([a, b], [(*planes, _GENERAL)], target)
    return jnp.square(re + im) + jnp.square(mixed - re + im)


def squared_own_overlaps(a: jax.Array, target: Target | None) -> jax.Array:
    """`squared_overlaps(a, a)`, exactly symmetric, from 5 products of halves in place of 9.

    The product of re − im with re + im, plus twice that of im, is the sum of the overlaps' real and
    imaginary parts. One of those is symmetric and the other antisymmetric, which tells them apart.
    """
    if not jnp.iscomplexobj(a):
        ((total,),) = _sums([a], [(["re"], ["re"], _SYMMETRIC)], target)
        return jnp.square((total + total.T) / 2)
    products = [(["re - im"], ["re + im"], _GENERAL), (["im"], ["im"], _SYMMETRIC)]
    (mixed,), (im,) = _sums([a], products, target)
    total = mixed + 2 * im
    return jnp.square((total + total.T) / 2) + jnp.square((mixed - mixed.T) / 2)


def _sums(sets: list[jax.Array], products: list[Any], target: Target | None) -> list[jax.Array]:
    """A (planes, A, B) array for each product: planes of the first set, of the last, and halves."""
    a, b, real = sets[0], sets[-1], sets[0].real.dtype
    length = min(max(1 << ceil_log2(a.shape[1]), 16), _CHUNK)
    chunks = -(-a.shape[1] // length)
    group = min(_STEP_ENTRIES // (len(a) * len(b)), chunks // 8, 2 * length // max(len(a), len(b)))
    group = 1 << max(group.bit_length() - 1, 0)
    steps = -(-chunks // group)
    if target is not None and real == jnp.float32:
        # Each row's largest value goes near the top of float16's range.
        peaks = [jnp.maximum(abs(x.real), abs(x.imag)).max(1, keepdims=True) for x in sets]
        scales = [scale_for(peak * 2.0**-12) for peak in peaks]
        sides = [_halves(*each, group, length, target) for each in zip(sets, scales, strict=True)]
    else:
        sides, scales = [_planes(x, group, length, steps) for x in sets], []
    left, right = ([Operand(tuple(p[k]), p[2][k]) for p in products] for k in range(2))

    def add(totals: list[jax.Array], step: jax.Array) -> tuple[list[jax.Array], None]:
        if len(sides) == 1:
            operands = sides[0](step, left + right)
        else:
            operands = sides[0](step, left) + sides[1](step, right)
        options: Any = {"precision": "default" if scales else "highest"}
        return [
            total + jnp.einsum("pak,pbk->pab", x, y, preferred_element_type=real, **options)
            for total, x, y in zip(totals, operands, operands[len(left) :], strict=False)
        ], None

    zeros = [jnp.zeros((len(each.planes) * group, len(a), len(b)), real) for each in left]
    totals, _ = jax.lax.scan(
        add if scales else jax.checkpoint(add), zeros, jnp.arange(steps, dtype=jnp.int32)
    )
    sums = [total.reshape(-1, group, len(a), len(b)).sum(1) for total in totals]
    return [each / scales[0][None] / scales[-1].T[None] for each in sums] if scales else sums


def _planes(vectors: jax.Array, group: int, length: int, steps: int) -> _Operands:
    padding = (0, 0), (0, steps * group * length - vectors.shape[1])
    chunks = jnp.pad(vectors, padding).reshape(len(vectors), steps, group, length)

    def operands(step: jax.Array, layouts: Sequence[Operand]) -> list[jax.Array]:
        part = jax.lax.dynamic_index_in_dim(chunks, step, 1, False).swapaxes(0, 1)
        return [
            jnp.concatenate([PLANES[name](part.real, part.imag) for name in layout.planes])
            for layout in layouts
        ]

    return operands


def _halves(
    vectors: jax.Array, scale: jax.Array, group: int, length: int, target: Target
) -> _Operands:
    from qdp_jax.pallas_kernels.float16_split import split_chunks

    return lambda step, layouts: split_chunks(
        vectors, scale, step * group, group, length, layouts, target
    )
