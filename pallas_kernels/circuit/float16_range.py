"""Keeps a program's float32 sheets in float16's range, and puts their norms back afterwards."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax._arithmetic.pairs import Pair
from qdp_jax._arithmetic.scaling import scale_for
from qdp_jax._arithmetic.signs import Signs
from qdp_jax.pallas_kernels.circuit.sheet import MAX_PRODUCT, Sheet


class Unscaled:
    """The states, or states and their cotangents, for a program that splits no value."""

    def __init__(self, values: Sequence[Pair]) -> None:
        self.values = tuple(values)

    def collected(self, signs: Signs, products: jax.Array) -> jax.Array:
        """`signs.collect` of products of a state and its cotangent, at their true size."""
        return signs.collect(products)

    def restoring_factor(self, number: int, values: Pair) -> jax.Array:
        """The factor that gives the states (0) or their cotangents (1) their true size."""
        return jnp.ones((), values.re.dtype)


class Scaled(Unscaled):
    """The same at norms under 2**15, which no transform can take out of float16's range.

    The smallest values that matter then still keep their low bits.
    """

    def __init__(self, sheet: Sheet, values: Sequence[Pair]) -> None:
        self._sheet = sheet
        largest = 2.0 ** ((27 - ceil_log2(sheet.tile.values_per_state)) // 2)
        scales = [sheet.scale(jnp.maximum(abs(x.re), abs(x.imag)), largest) for x in values]
        self._inverses = [scale.inverse for scale in scales]
        self.values = tuple(x.scaled(s.factor) for x, s in zip(values, scales, strict=True))
        self._squares = [self._squares_of(x) for x in self.values]
        # No product of a state and its cotangent is larger than that of their norms.
        self._gain = MAX_PRODUCT * scale_for(jnp.sqrt(self._squares[0] * self._squares[-1]))

    def _squares_of(self, values: Pair) -> jax.Array:
        squares = values.re * values.re + values.imag * values.imag
        return jnp.maximum(self._sheet.reduce(jnp.sum, squares), 1)

    def collected(self, signs: Signs, products: jax.Array) -> jax.Array:
        sums = signs.collect(products * self._gain) * scale_for(self._gain)
        return sums * self._inverses[0] * self._inverses[1]

    def restoring_factor(self, number: int, values: Pair) -> jax.Array:
        if self._sheet.tile.transforms_in_threads:
            return self._inverses[number]
        # The matrix units truncate as they add. This makes up for it to first order, which an
        # approximate division cannot bias.
        before, after = self._squares[number], self._squares_of(values)
        return (1 + (before - after) / (2 * after)) * self._inverses[number]
