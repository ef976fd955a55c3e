"""Quadratic phase polynomials, θ(b) = c + Σ a_i b_i + Σ_{i<j} J_ij b_i b_j. These run in XLA."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def pair_index(first: np.ndarray | int, second: np.ndarray | int, qubits: int) -> np.ndarray:
    """Where a pair stands in the order (0,1), (0,2), …, (1,2), …"""
    low, high = np.minimum(first, second), np.maximum(first, second)
    return low * (2 * qubits - low - 1) // 2 + high - low - 1


def take(values: Any, index: np.ndarray) -> Any:
    """`values[..., index]` for a constant index, as a slice where it is one."""
    if isinstance(values, np.ndarray):
        return values[..., index]
    if index.size == 0:
        return jnp.zeros((*values.shape[:-1], *index.shape), values.dtype)
    start = int(index.flat[0])
    if np.array_equal(index.ravel(), start + np.arange(index.size)):
        return values[..., start : start + index.size].reshape(*values.shape[:-1], *index.shape)
    return values.at[..., index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Polynomial:
    """One polynomial a row, in turns or radians. A row holds c unless it is 0, then a, then J."""

    terms: Any
    qubits: int = dataclasses.field(metadata={"static": True})

    @property
    def _start(self) -> int:
        return self.terms.shape[1] - self.qubits * (self.qubits + 1) // 2

    def _pairs(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return self._start + self.qubits + pair_index(first, second, self.qubits)

    def on(self, bits: Sequence[int], constant: bool = True) -> "Polynomial":
        """The polynomial of just these bits, in this order, with the others at 0."""
        chosen = np.array(bits, int)
        pairs = self._pairs(*(chosen[member] for member in np.triu_indices(len(bits), 1)))
        columns = np.concatenate([np.arange(self._start * constant), self._start + chosen, pairs])
        return Polynomial(take(self.terms, columns), len(bits))

    def values(self) -> jax.Array:
        """θ at every index, (rows, 2**n). For few bits: each index costs every term."""
        return _sum_where_set(self.terms, self._masks(), self.qubits)

    def counts(self) -> np.ndarray:
        """Whether each term counts at each index: (terms, 2**n), of 0 and 1."""
        masks = self._masks()[:, None]
        return np.arange(1 << self.qubits) & masks == masks

    def _masks(self) -> np.ndarray:
        """For each term, the bits that an index must have for it to count."""
        first, second = np.triu_indices(self.qubits, 1)
        singles, pairs = 1 << np.arange(self.qubits), (1 << first) | (1 << second)
        return np.concatenate([np.zeros(self._start, int), singles, pairs])

    def couplings(self, inner: Sequence[int], outer: Sequence[int]) -> jax.Array:
        """What each setting of the outer bits adds to each inner a_i: (rows, 2**outer, inner)."""
        pairs = take(self.terms, self._pairs(np.array(inner, int)[:, None], np.array(outer, int)))
        return _sum_where_set(pairs, 1 << np.arange(len(outer)), len(outer))

    def blocks(self, inner: Sequence[int]) -> "Polynomial":
        """The polynomials of the inner bits, a row for each state and setting of its other bits."""
        outer = [bit for bit in range(self.qubits) if bit not in inner]
        if not outer:
            return self.on(inner)
        own = self.on(inner, constant=False).terms[:, None]
        changes = [self.on(outer).values()[..., None], self.couplings(inner, outer)]
        padding = (0, 0), (0, 0), (0, own.shape[2] - len(inner))
        terms = jnp.pad(own, ((0, 0), (0, 0), (1, 0))) + jnp.pad(
            jnp.concatenate(changes, 2), padding
        )
        return Polynomial(terms.reshape(-1, terms.shape[2]), len(inner))


def _sum_where_set(terms: jax.Array, masks: np.ndarray, bits: int) -> jax.Array:
    """For each index below 2**bits, as a new second axis, the sum of the terms that it sets."""
    spare = (1,) * (terms.ndim - 2)
    index = jnp.arange(1 << bits, dtype=jnp.int32).reshape(1, -1, *spare, 1)
    masks = masks.astype(np.int32).reshape(1, 1, *spare, len(masks))
    return jnp.sum(jnp.where(index & masks == masks, terms[:, None], 0), -1, dtype=terms.dtype)
