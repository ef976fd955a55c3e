"""Sums of squares that neither overflow nor underflow."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


def scale_for(peak: jax.Array) -> jax.Array:
    """The power of two that brings `peak` near 1. It is always a finite, normal number."""
    info = jnp.finfo(peak.dtype)
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(peak), f"int{info.bits}")
    top = 2 * info.maxexp - 2
    # `jnp.clip` would be a call. jaxlib 0.10.2 aborts on a reduction that has a call in its body,
    # if the reduction has several results and XLA finds that none of them is used.
    exponent = jnp.minimum(jnp.maximum((bits >> info.nmant) & (top + 1), 1), top - 1)
    return jax.lax.bitcast_convert_type((top - exponent) << info.nmant, peak.dtype)


def _total(values: jax.Array) -> jax.Array:
    return jnp.sum(values, -1, keepdims=True)


class Norm(NamedTuple):
    """A norm, as sqrt(squares) / scale. Arrays keep the reduced axis, with length 1.

    `overlap`, where present, is the scaled values' dot product with another vector.
    """

    scale: jax.Array
    squares: jax.Array
    overlap: Any = None

    @staticmethod
    def of(values: jax.Array, other: jax.Array | None = None) -> "Norm":
        """The norm along the last axis of real values."""
        scale = scale_for(jnp.max(jnp.abs(values), -1, keepdims=True))
        scaled = values * scale
        overlap = None if other is None else _total(scaled * other)
        return Norm(scale, _total(scaled * scaled), overlap)

    def rescaled(self, scale: jax.Array) -> "Norm":
        """The same norm at a scale that is no larger."""
        ratio = scale * scale_for(self.scale)
        overlap = None if self.overlap is None else self.overlap * ratio
        return Norm(scale, self.squares * ratio * ratio, overlap)

    def merged(self) -> "Norm":
        """The norm of a whole, from those of its parts along the last axis."""
        scale, *sums = self.rescaled(jnp.min(self.scale, -1, keepdims=True))
        return Norm(scale, *jax.tree.map(_total, sums))

    def is_valid(self, tolerance: float | None = None) -> jax.Array:
        """Whether the norm is finite and not zero, or else within `tolerance` of 1."""
        if tolerance is None:
            return (self.squares > 0) & (self.squares < jnp.inf)
        return jnp.abs(jnp.sqrt(self.squares) - self.scale) <= tolerance * self.scale

    def divide(self, values: jax.Array) -> jax.Array:
        # Two steps, since the product of the factors can leave the type's range.
        return (values * self.scale) * jax.lax.rsqrt(self.squares)
