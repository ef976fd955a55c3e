"""Descriptions of the PennyLane and Qiskit presets, as mappings onto the three families."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax import _checks
from qdp_jax._builtin import is_finite
from qdp_jax._families.diagonal import Angle, Diagonal
from qdp_jax._families.normalise import Normalise
from qdp_jax._families.product import Product, Qubit, Row
from qdp_jax._narrowing import Narrowing
from qdp_jax.pallas_kernels.pairs import Pair
from qdp_jax.pallas_kernels.phases import Polynomial, pair_index, take
from qdp_jax.pallas_kernels.turns import exact_pi

Pairs = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class FullAmplitude(Normalise):
    """Amplitudes that must fill the state."""

    def qubits(self, width: int) -> int:
        qubits = super().qubits(width)
        if 1 <= qubits <= 64 and width != 1 << qubits:
            raise ValueError(
                f"Without padding, a row must hold exactly 2**n values: {1 << qubits} for {qubits} "
                f"qubits; got {width}. Pad it, or use qdp_jax.amplitude, which does."
            )
        return qubits


@dataclasses.dataclass(frozen=True)
class AngleEmbedding(Product):
    name = "angle_embedding"

    num_qubits: int | None = None
    rotation: str = "X"

    @property
    def narrowing(self) -> Narrowing:
        # Half angles have period 4π, so reducing by 2π would flip signs.
        return Narrowing.CAST

    def qubits(self, width: int) -> int:
        if self.num_qubits is not None and 1 <= self.num_qubits < width:
            raise ValueError(
                f"angle_embedding takes at most one angle per qubit, got {width} for "
                f"{self.num_qubits}. Pass num_qubits={width} or more."
            )
        return width if self.num_qubits is None else self.num_qubits

    def is_real(self, input_dtype: np.dtype) -> bool:
        return self.rotation == "Y"

    def qubit(self, row: Row, k: Any) -> Qubit:
        last = np.minimum if isinstance(k, int | np.ndarray) else jnp.minimum
        x = jnp.where(k < row.width, row[last(k, row.width - 1)], 0)
        cos, sin, zero = jnp.cos(x * 0.5), jnp.sin(x * 0.5), jnp.zeros_like(x)
        amplitudes = {
            "X": (Pair(cos), Pair(zero, -sin)),
            "Y": (Pair(cos), Pair(sin)),
            "Z": (Pair(cos, -sin), Pair(zero)),
        }
        return *amplitudes[self.rotation], is_finite(x)


@dataclasses.dataclass(frozen=True)
class BitString(Product):
    name = "basis_embedding"

    num_qubits: int = 1

    @property
    def narrowing(self) -> Narrowing:
        return Narrowing.CHECK_INDEX

    def qubits(self, width: int) -> int:
        if self.num_qubits >= 1 and width != self.num_qubits:
            raise ValueError(
                f"basis_embedding takes a scalar index or exactly {self.num_qubits} bits, got "
                f"{width} values. For a batch of indices use qdp_jax.basis."
            )
        return self.num_qubits

    def is_real(self, input_dtype: np.dtype) -> bool:
        return True

    def fault(self, row: np.ndarray) -> str:
        return f"bits must be 0 or 1, got {row[(row != 0) & (row != 1)][0]}"

    def qubit(self, row: Row, k: Any) -> Qubit:
        bit = jax.lax.stop_gradient(row[k])
        return Pair(1 - bit), Pair(bit), (bit == 0) | (bit == 1)


@dataclasses.dataclass(frozen=True)
class ZFeatureMap(Product):
    name = "z_feature_map"

    reps: int = 2

    @property
    def needs_64_bits(self) -> bool:
        # Each repeat doubles a feature's rounding again.
        return True

    def qubit(self, row: Row, k: Any) -> Qubit:
        x = row[k]
        root = Pair(jnp.cos(x), jnp.sin(x))
        gate, size = root.times(root), math.sqrt(0.5)
        zero, one = Pair(jnp.full_like(x, size)), gate.scaled(size)
        for _ in range(self.reps - 1):
            plus, minus = zero.plus(one), zero.plus(one.scaled(-1))
            zero, one = plus.scaled(size), minus.scaled(size).times(gate)
        return zero, one, is_finite(x)


@dataclasses.dataclass(frozen=True)
class _Entangling(Diagonal):
    """Phases on the parity of pairs of qubits, by products of their features."""

    entanglement: str | Pairs = "full"

    @property
    def narrowing(self) -> Narrowing:
        # The phases are not periodic in one feature, and a rounded product is not accurate enough.
        return Narrowing.CAST

    def qubits(self, width: int) -> int:
        if not isinstance(self.entanglement, str):
            for pair in self.entanglement:
                if max(pair) >= width:
                    raise ValueError(f"Pairs must name qubits below {width}, got {list(pair)}.")
        return width

    def is_valid(self, x: jax.Array) -> jax.Array:
        return jnp.isfinite(x * x).all(1, keepdims=True)

    def pairs(self, qubits: int) -> Pairs:
        if not isinstance(self.entanglement, str):
            return self.entanglement
        if self.entanglement == "full":
            return tuple(itertools.combinations(range(qubits), 2))
        ring = ((0, qubits - 1),) if self.entanglement == "circular" and qubits > 2 else ()
        return *((i, i + 1) for i in range(qubits - 1)), *ring

    def parity_terms(self, weights: jax.Array, qubits: int) -> tuple[jax.Array, jax.Array]:
        """a and J of Σ w_ij (b_i xor b_j), from a weight for every possible pair."""
        weights = weights * self.counts(qubits, weights.dtype)
        own, step = np.arange(qubits)[:, None], np.arange(1, qubits)
        partners = take(weights, pair_index(own, (own + step) % qubits, qubits))
        return partners.sum(-1, dtype=weights.dtype), -(weights + weights)

    def counts(self, qubits: int, dtype: Any) -> np.ndarray:
        """How often each possible pair is listed, (1, n(n-1)/2)."""
        listed = collections.Counter(self.pairs(qubits))
        return np.array([[listed[ij] for ij in itertools.combinations(range(qubits), 2)]], dtype)


def _by_pair(values: jax.Array) -> list[jax.Array]:
    """The first and the second member of every possible pair."""
    return [take(values, index) for index in np.triu_indices(values.shape[1], 1)]


@dataclasses.dataclass(frozen=True)
class IqpEmbedding(_Entangling):
    name = "iqp_embedding"

    def polynomial(self, x: jax.Array, angle: Angle) -> Polynomial:
        # The global phase takes halves, which a sum of turns cannot be divided into afterwards.
        half_single, half_weights = angle(0.5, x), angle(0.5, *_by_pair(x))
        listed = half_weights * self.counts(x.shape[1], half_weights.dtype)
        total = jnp.concatenate([half_single, listed], 1).sum(1, keepdims=True, dtype=listed.dtype)
        single, pair = self.parity_terms(half_weights + half_weights, x.shape[1])
        return Polynomial(
            jnp.hstack([-total, half_single + half_single + single, pair]), x.shape[1]
        )


@dataclasses.dataclass(frozen=True)
class ZzFeatureMap(_Entangling):
    name = "zz_feature_map"

    alpha: float = 2.0

    def polynomial(self, x: jax.Array, angle: Angle) -> Polynomial:
        # α(π − x_i)(π − x_j) is multiplied out, since π − x would be rounded.
        alpha, pi = Fraction(self.alpha), exact_pi()
        first, second = _by_pair(angle(alpha * pi, x))
        constant = angle(alpha * pi * pi, jnp.ones((1, 1), x.dtype))
        weights = constant - first - second + angle(alpha, *_by_pair(x))
        single, pair = self.parity_terms(weights, x.shape[1])
        return Polynomial(jnp.hstack([angle(alpha, x) + single, pair]), x.shape[1])


def checked_pairs(name: str, pairs: Iterable[Iterable[int]]) -> Pairs:
    if isinstance(pairs, Iterator):
        # Held in a partial, it would be empty from the second call on.
        raise TypeError(f"`{name}` must be a list of pairs, got an iterator. Wrap it in list().")
    checked = []
    for pair in pairs:
        members = list(pair) if isinstance(pair, Iterable) else [pair]
        if len(members) != 2 or members[0] == members[1]:
            raise ValueError(f"`{name}` must list pairs of two different qubits, got {pair!r}.")
        first, second = sorted(_checks.whole_number(name, member, 0) for member in members)
        checked.append((first, second))
    return tuple(checked)
