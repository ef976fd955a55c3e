"""Qiskit's Z and ZZ feature maps, which run on the encoders' own kernels."""

import dataclasses
import math
from fractions import Fraction
from typing import Any

import jax.numpy as jnp

from qdp_jax._arithmetic.pairs import Pair
from qdp_jax._arithmetic.polynomials import take
from qdp_jax._arithmetic.turns import exact_pi
from qdp_jax._encodings.builtin import is_finite
from qdp_jax._encodings.families.bilinear import Group
from qdp_jax._encodings.families.product import Product, Qubit, Row
from qdp_jax.compat._presets import Entangling, feature_choices, with_parities


@dataclasses.dataclass(frozen=True)
class ZFeatureMap(Product):
    name = "z_feature_map"

    reps: int = 2
    alpha: float = 2.0

    @property
    def period(self) -> int | None:
        return 1 if self.alpha % 1 == 0 else None

    @property
    def needs_64_bits(self) -> bool:
        # Each repeat doubles a feature's rounding again.
        return True

    def qubit(self, row: Row, k: Any) -> Qubit:
        x = row[k]
        half = x if self.alpha == 2 else x * (self.alpha / 2)
        root = Pair(jnp.cos(half), jnp.sin(half))
        gate, size = root.times(root), math.sqrt(0.5)
        zero, one = Pair(jnp.full_like(x, size)), gate.scaled(size)
        for _ in range(self.reps - 1):
            plus, minus = zero.plus(one), zero.plus(one.scaled(-1))
            zero, one = plus.scaled(size), minus.scaled(size).times(gate)
        return zero, one, is_finite(half)


@dataclasses.dataclass(frozen=True)
class ZzFeatureMap(Entangling):
    name = "zz_feature_map"

    alpha: float = 2.0

    def groups(self, qubits: int) -> list[Group]:
        # α(π − x_i)(π − x_j) is multiplied out, since π − x would be rounded.
        alpha, pi = Fraction(self.alpha), exact_pi()
        factors = [(alpha * pi * pi, 0), (alpha * pi, 1), (alpha, 1), (alpha, 2)]
        return [(factor, feature_choices(qubits, degree)) for factor, degree in factors]

    def terms(self, qubits: int, *angles: Any) -> list[Any]:
        constant, times_pi, single, products = angles
        first, second = (take(times_pi, index) for index in feature_choices(qubits, 2).T)
        return with_parities(single, self.listed(constant - first - second + products, qubits))
