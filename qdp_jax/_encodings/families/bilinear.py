"""Diagonal states whose terms are whole multiples of features and of products of two."""

import abc
import dataclasses
import itertools
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._arithmetic.polynomials import Polynomial, take
from qdp_jax._core.narrowing import Narrowing
from qdp_jax._encodings.families.base import EncodeOp
from qdp_jax._encodings.families.diagonal import Angle, Diagonal
from qdp_jax.pallas_kernels.backend.target import Target

# A factor, and for each of its angles the columns whose features it multiplies.
Group = tuple[Fraction, np.ndarray]
# Up to here a kernel multiplies the features. Beside larger states, XLA's cost for it is small.
_MAX_TERMS_KERNEL_QUBITS = 10


@dataclasses.dataclass(frozen=True)
class Bilinear(Diagonal):
    @abc.abstractmethod
    def groups(self, qubits: int) -> list[Group]:
        """The angles: constants first, then those of one feature, then those of two."""

    @abc.abstractmethod
    def terms(self, qubits: int, *angles: Any) -> list[Any]:
        """The terms in runs, as whole multiples of each group's (rows, angles), in NumPy or JAX."""

    @property
    def period(self) -> int | None:
        return None

    @property
    def narrowing(self) -> Narrowing:
        # The phases are not periodic in one feature, and a rounded product is not accurate enough.
        return Narrowing.CAST

    def is_valid(self, x: jax.Array) -> jax.Array:
        return _has_products(x).all(1, keepdims=True)

    def _matrix(self, qubits: int) -> np.ndarray:
        """(angles, terms)."""
        *ends, count = itertools.accumulate(len(columns) for _, columns in self.groups(qubits))
        return np.hstack(self.terms(qubits, *np.split(np.eye(count, dtype=np.int32), ends, 1)))

    def polynomial(self, x: jax.Array, angle: Angle) -> Polynomial:
        ones, qubits = [jnp.ones((1, 1), x.dtype)], x.shape[1]
        angles = [
            angle(factor, *([take(x, index) for index in columns.T] or ones))
            for factor, columns in self.groups(qubits)
        ]
        return Polynomial(jnp.hstack(self.terms(qubits, *angles)), qubits)

    def kernel_turns(self, x: jax.Array, op: EncodeOp, target: Target) -> Polynomial:
        from qdp_jax.pallas_kernels.diagonal.bilinear_terms import bilinear_terms

        if op.qubits > _MAX_TERMS_KERNEL_QUBITS:
            return super().kernel_turns(x, op, target)
        matrix = self.in_order(Polynomial(self._matrix(op.qubits), op.qubits)).terms
        angles = [(f, (*map(int, c),)) for f, columns in self.groups(op.qubits) for c in columns]
        dtype = np.dtype(f"uint{8 * op.real_dtype.itemsize}")
        return Polynomial(
            bilinear_terms(x, angles, matrix, _has_products, dtype, target), op.qubits
        )


def _has_products(x: jax.Array) -> jax.Array:
    return x * x < jnp.inf
