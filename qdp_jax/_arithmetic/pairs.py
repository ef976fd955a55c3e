"""Complex arithmetic on pairs of real arrays, since Triton has no complex type."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Pair(NamedTuple):
    """A complex value. `im` is None where it is known to be zero, which saves its arithmetic."""

    re: jax.Array
    im: jax.Array | None = None

    @property
    def imag(self) -> jax.Array:
        return jnp.zeros_like(self.re) if self.im is None else self.im

    def times(self, other: "Pair") -> "Pair":
        if other.im is None:
            return self.scaled(other.re)
        if self.im is None:
            return other.scaled(self.re)
        return Pair(
            self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re
        )

    def plus(self, other: "Pair") -> "Pair":
        if self.im is None and other.im is None:
            return Pair(self.re + other.re)
        return Pair(self.re + other.re, self.imag + other.imag)

    def scaled(self, factor: Any) -> "Pair":
        return jax.tree.map(lambda part: part * factor, self)


def select(condition: jax.Array, chosen: Pair, otherwise: Pair) -> Pair:
    re = jnp.where(condition, chosen.re, otherwise.re)
    if chosen.im is None and otherwise.im is None:
        return Pair(re)
    return Pair(re, jnp.where(condition, chosen.imag, otherwise.imag))


def interleave(re: jax.Array, im: jax.Array) -> jax.Array:
    return jnp.stack([re, im], -1).reshape(*re.shape[:-1], 2 * re.shape[-1])


def interleave_all(parts: Sequence[jax.Array]) -> jax.Array:
    """`interleave` for a power-of-two number of parts."""
    while len(parts) > 1:
        half = len(parts) // 2
        parts = [*map(interleave, parts[:half], parts[half:])]
    return parts[0]


def deinterleave(values: jax.Array) -> Pair:
    pairs = values.reshape(*values.shape[:-1], values.shape[-1] // 2, 2)
    return Pair(*jnp.unstack(pairs, axis=-1))
