"""Quadratic phase polynomials, θ(b) = c + Σ a_i b_i + Σ_{i<j} J_ij b_i b_j. These run in XLA."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


def pair_index(first: np.ndarray | int, second: np.ndarray | int, qubits: int) -> np.ndarray:
    """Where a pair stands in the order (0,1), (0,2), …, (1,2), …"""
    low, high = np.minimum(first, second), np.maximum(first, second)
    return low * (2 * qubits - low - 1) // 2 + high - low - 1


def take(values: jax.Array, index: np.ndarray) -> jax.Array:
    """`values[..., index]` for a constant index, as a slice where it is one."""
    if index.size == 0:
        return jnp.zeros((*values.shape[:-1], *index.shape), values.dtype)
    start = int(index.flat[0])
    if np.array_equal(index.ravel(), start + np.arange(index.size)):
        return values[..., start : start + index.size].reshape(*values.shape[:-1], *index.shape)
    return values.at[..., index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def bit_table(bits: int, dtype: np.dtype) -> jax.Array:
    """The bits of every index below 2**bits, a row each."""
    shape = (1 << bits, bits)
    index, bit = (jax.lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
    return ((index >> bit) & 1).astype(dtype)


class Polynomial(NamedTuple):
    """One polynomial a row, in turns or radians: c (rows, 1), a (rows, n), J (rows, n(n-1)/2)."""

    constant: jax.Array
    single: jax.Array
    pair: jax.Array

    @property
    def qubits(self) -> int:
        return self.single.shape[1]

    def on(self, bits: Sequence[int]) -> "Polynomial":
        """The polynomial of just these bits, in this order, with the others at 0."""
        chosen = np.array(bits, int)
        first, second = np.triu_indices(len(bits), 1)
        pairs = pair_index(chosen[first], chosen[second], self.qubits)
        return Polynomial(self.constant, take(self.single, chosen), take(self.pair, pairs))

    def values(self) -> jax.Array:
        """θ at every index, (rows, 2**n). For few bits: each index costs every term."""
        bits = bit_table(self.qubits, self.single.dtype)
        first, second = np.triu_indices(self.qubits, 1)
        monomials = jnp.concatenate([bits, take(bits, first) * take(bits, second)], 1)
        terms = jnp.concatenate([self.single, self.pair], 1)
        return self.constant + jnp.sum(terms[:, None] * monomials[None], -1, dtype=terms.dtype)

    def couplings(self, inner: Sequence[int], outer: Sequence[int]) -> jax.Array:
        """What each setting of the outer bits adds to each inner a_i: (rows, 2**outer, inner)."""
        index = pair_index(np.array(inner, int)[:, None], np.array(outer, int), self.qubits)
        bits = bit_table(len(outer), self.pair.dtype)
        return jnp.sum(take(self.pair, index)[:, None] * bits[None, :, None], -1, dtype=bits.dtype)

    def blocks(self, inner: Sequence[int]) -> "Polynomial":
        """The polynomials of the inner bits, a row for each state and setting of its other bits."""
        outer = [bit for bit in range(self.qubits) if bit not in inner]
        own = self.on(inner)
        if not outer:
            return own
        single = own.single[:, None] + self.couplings(inner, outer)
        return Polynomial(
            self.on(outer).values().reshape(-1, 1),
            single.reshape(-1, len(inner)),
            jnp.repeat(own.pair, 1 << len(outer), 0),
        )
