"""The probabilities of measuring some bits, and samples from them."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.permutation import linearly_indexed
from qdp_jax._core.primitive import RowOp

# The memory that drawing one outcome takes, with its temporaries.
DRAWING_BYTES = 32


@dataclasses.dataclass(frozen=True)
class Probabilities(RowOp):
    """From states to the probability of each outcome, whose bit k is bit `bits[k]` of the index."""

    bits: tuple[int, ...]
    implementation = None

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return 1 << len(self.bits), jnp.finfo(operands[0].dtype).dtype

    def xla(self, *operands: jax.Array) -> jax.Array:
        (states,) = operands
        values, kept = states.real**2 + states.imag**2, 0
        is_measured = [bit in self.bits for bit in range(states.shape[1].bit_length() - 1)]
        for measured, run in itertools.groupby(is_measured):
            count = len(list(run))
            if measured:
                kept += count
            else:
                values = values.reshape(len(states), -1, 1 << count, 1 << kept).sum(2)
        images = [1 << sorted(self.bits).index(bit) for bit in self.bits]
        return linearly_indexed(values.reshape(len(states), -1), images)


def drawn(shots: int, key: jax.Array, probabilities: jax.Array) -> jax.Array:
    """Draws each outcome a bit at a time. A running sum would lose the small probabilities."""
    levels = [probabilities]
    while levels[-1].shape[-1] > 1:
        levels.append(levels[-1][..., ::2] + levels[-1][..., 1::2])
    total = levels.pop()
    shape = *total.shape[:-1], shots
    outcomes = jnp.zeros_like(total, jnp.int32) + jnp.zeros(shape, jnp.int32)

    for level, subkey in zip(levels[::-1], jax.random.split(key, len(levels)), strict=True):
        zero, one = (jnp.take_along_axis(level, 2 * outcomes + k, -1, mode="clip") for k in (0, 1))
        # A float near 1 has no room for a small chance, so the draw is for the rarer bit.
        is_rare = _uniform(subkey, shape, total.dtype) * (zero + one) < jnp.minimum(zero, one)
        outcomes = 2 * outcomes + jnp.where(zero < one, ~is_rare, is_rare).astype(jnp.int32)
    return jnp.where(jnp.isfinite(total) & (total > 0), outcomes, -1)


def _uniform(key: jax.Array, shape: tuple[int, ...], real: np.dtype) -> jax.Array:
    """From 64 random bits. JAX's own float32 is exactly 0 once in 2**23 draws."""
    bits = jax.random.bits(key, (2, *shape), jnp.uint32).astype(real)
    return (bits[0] + bits[1] * 2.0**-32) * 2.0**-32
