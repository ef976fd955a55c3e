"""PennyLane's embedding templates as encodings. This module does not import PennyLane."""

import dataclasses
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._arithmetic.pairs import Pair
from qdp_jax._core.narrowing import Narrowing
from qdp_jax._encodings.builtin import is_finite
from qdp_jax._encodings.families.bilinear import Group
from qdp_jax._encodings.families.product import Product, Qubit, Row
from qdp_jax.compat._presets import Entangling, feature_choices, row_sums, with_parities


@dataclasses.dataclass(frozen=True)
class AngleEmbedding(Product):
    name = "angle_embedding"

    num_qubits: int | None = None
    rotation: str = "X"

    @property
    def period(self) -> int | None:
        return 2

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
    takes_angles = False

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
class IqpEmbedding(Entangling):
    name = "iqp_embedding"

    def groups(self, qubits: int) -> list[Group]:
        # The global phase takes halves, which a sum of turns cannot be divided into afterwards.
        return [(Fraction(1, 2), feature_choices(qubits, degree)) for degree in (1, 2)]

    def terms(self, qubits: int, *angles: Any) -> list[Any]:
        single, weights = angles[0], self.listed(angles[1], qubits)
        total = row_sums(single) + row_sums(weights)
        return [-total[:, None], *with_parities(single + single, weights + weights)]
