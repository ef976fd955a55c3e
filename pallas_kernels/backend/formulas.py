"""Primitives that not every Triton or GPU has, written with those that all have."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def rounded(x: jax.Array, *, rounding_method: Any) -> jax.Array:
    below = jnp.floor(jnp.abs(x))
    excess = jnp.abs(x) - below
    if rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        is_odd = jnp.floor(below * 0.5) * 2 != below
        goes_up = (excess > 0.5) | ((excess == 0.5) & is_odd)
    else:
        goes_up = excess >= 0.5
    size = below + goes_up.astype(x.dtype)
    return jnp.where(x < 0, -size, size)


def population_count(x: jax.Array) -> jax.Array:
    """LLVM knows this sequence, and makes one instruction of it."""
    unsigned = np.dtype(f"uint{8 * x.dtype.itemsize}")
    ones = np.iinfo(unsigned).max
    pairs, fours, eights, each_byte = (unsigned.type(ones // n) for n in (3, 5, 17, 255))
    bits = jax.lax.bitcast_convert_type(x, unsigned)
    bits -= (bits >> 1) & pairs
    bits = (bits & fours) + ((bits >> 2) & fours)
    bits = (bits + (bits >> 4)) & eights
    return ((bits * each_byte) >> 8 * (unsigned.itemsize - 1)).astype(x.dtype)


def integer_pow(x: jax.Array, *, y: int) -> jax.Array:
    if y < 0:
        return 1 / integer_pow(x, y=-y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    half = integer_pow(x, y=y // 2)
    return half * half * x if y % 2 else half * half


def sign(x: jax.Array) -> jax.Array:
    one = jnp.ones_like(x)
    return jnp.where(x > 0, one, jnp.where(x < 0, -one, x))


def small_dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """Triton would take a sum over the middle axis for a dot, and round its operands to TF32."""
    return jnp.sum(left[:, None] * right.T[None], 2)


FORMULAS: dict[str, Any] = {
    "clamp": lambda least, x, most: jnp.minimum(jnp.maximum(x, least), most),
    "integer_pow": integer_pow,
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "population_count": population_count,
    "round": rounded,
    "sign": sign,
    "square": lambda x: x * x,
}
