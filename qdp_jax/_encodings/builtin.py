"""Descriptions of the built-in encodings, as mappings onto the three families."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._arithmetic.pairs import Pair
from qdp_jax._arithmetic.polynomials import Polynomial
from qdp_jax._arithmetic.scaling import Norm, scale_for
from qdp_jax._core import checks
from qdp_jax._core.narrowing import Narrowing
from qdp_jax._encodings.families.base import EncodeOp
from qdp_jax._encodings.families.diagonal import Angle, Diagonal
from qdp_jax._encodings.families.product import Product, Qubit, Row
from qdp_jax.pallas_kernels.backend.target import Target


def is_finite(x: jax.Array) -> jax.Array:
    return jnp.abs(x) < jnp.inf


@dataclasses.dataclass(frozen=True)
class AngleEncoding(Product):
    name = "angle"

    def is_real(self, input_dtype: np.dtype) -> bool:
        return True

    def qubit(self, row: Row, k: Any) -> Qubit:
        x = row[k]
        return Pair(jnp.cos(x)), Pair(jnp.sin(x)), is_finite(x)


@dataclasses.dataclass(frozen=True)
class Phase(Product):
    name = "phase"

    def qubit(self, row: Row, k: Any) -> Qubit:
        x = row[k]
        size = math.sqrt(0.5)
        return Pair(jnp.full_like(x, size)), Pair(jnp.cos(x), jnp.sin(x)).scaled(size), is_finite(x)


@dataclasses.dataclass(frozen=True)
class IqpZ(Product):
    name = "iqp_z"

    def qubit(self, row: Row, k: Any) -> Qubit:
        x = row[k]
        cos, sin = 0.5 * jnp.cos(x), 0.5 * jnp.sin(x)
        return Pair(0.5 + cos, sin), Pair(0.5 - cos, -sin), is_finite(x)


@dataclasses.dataclass(frozen=True)
class Basis(Product):
    name = "basis"
    takes_angles = False
    row_axes = 0
    is_costly = False

    num_qubits: int = 1

    @property
    def narrowing(self) -> Narrowing:
        return Narrowing.CHECK_INDEX

    @property
    def needs_64_bits(self) -> bool:
        return self.num_qubits >= 32

    def qubits(self, width: int) -> int:
        if width != 1:
            raise ValueError(
                f"basis expects exactly 1 value a row, the index; got {width}. For bit strings use "
                "qdp_jax.compat.pennylane.basis_embedding."
            )
        return self.num_qubits

    def width(self, qubits: int) -> int:
        return 1

    def is_real(self, input_dtype: np.dtype) -> bool:
        return True

    def as_rows(self, x: Any) -> Any:
        return x[..., None]

    def fault(self, row: np.ndarray) -> str:
        return (
            f"a basis index must be a non-negative integer below {1 << self.num_qubits}, "
            f"got {row[0]}"
        )

    def qubit(self, row: Row, k: Any) -> Qubit:
        value = row.read(0)
        wide = checks.is_wide(value.dtype)
        bits = 64 if wide else 32
        if jnp.issubdtype(value.dtype, jnp.floating):
            value = value.astype(f"float{bits}")
            valid = (value >= 0) & (value < 2.0 ** min(self.num_qubits, bits - 1))
            valid &= value == jnp.floor(value)
            index = jnp.where(valid, value, 0).astype(f"int{bits}")
        else:
            # Negative values, and unsigned ones that wrap, keep their top bit through the shift.
            index = value.astype(f"int{bits}")
            valid = index >> min(self.num_qubits, bits - 1) == 0
        shift = jnp.minimum(k, bits - 1).astype(index.dtype)
        one = ((index >> shift) & 1).astype(row.dtype)
        return Pair(1 - one), Pair(one), valid


@dataclasses.dataclass(frozen=True)
class ProductState(Product):
    name = "product_state"
    takes_angles = False
    accepts_complex = True
    row_axes = 2

    @property
    def narrowing(self) -> Narrowing:
        return Narrowing.CAST

    def qubits(self, width: int) -> int:
        if width % 2:
            raise ValueError(f"product_state takes 2 values a qubit, got {width} in all.")
        return width // 2

    def width(self, qubits: int) -> int:
        return 2 * qubits

    def is_real(self, input_dtype: np.dtype) -> bool:
        return not checks.is_complex(input_dtype)

    def as_rows(self, x: Any) -> Any:
        if x.ndim < 2 or x.shape[-1] != 2:
            raise ValueError(f"`qubits` must have shape (..., n, 2), got {x.shape}.")
        return x.reshape(*x.shape[:-2], 2 * x.shape[-2])

    def fault(self, row: np.ndarray) -> str:
        return f"qubit {np.argmin(np.abs(row).reshape(-1, 2).max(1))} has zero norm"

    def qubit(self, row: Row, k: Any) -> Qubit:
        count = 4 if row.is_complex else 2
        parts = [row[count * k + part] for part in range(count)]
        peak = jnp.abs(parts[0])
        for part in parts[1:]:
            peak = jnp.maximum(peak, jnp.abs(part))
        scale = scale_for(peak)
        norm = Norm(scale, sum((jnp.square(part * scale) for part in parts), jnp.zeros_like(peak)))
        unit = [norm.divide(part) for part in parts]
        return Pair(*unit[: count // 2]), Pair(*unit[count // 2 :]), norm.is_valid()


@dataclasses.dataclass(frozen=True)
class Iqp(Diagonal):
    """Rows hold a, then J."""

    name = "iqp"

    def qubits(self, width: int) -> int:
        qubits = (math.isqrt(8 * width + 1) - 1) // 2
        if self.width(qubits) != width:
            raise ValueError(
                f"iqp takes n(n+1)/2 values for n qubits, got {width}. Give {self.width(qubits)} "
                f"for {qubits} qubits, or {self.width(qubits + 1)} for {qubits + 1}."
            )
        return qubits

    def width(self, qubits: int) -> int:
        return qubits * (qubits + 1) // 2

    def polynomial(self, x: jax.Array, angle: Angle) -> Polynomial:
        return Polynomial(angle(1, x), self.qubits(x.shape[1]))

    def pallas(self, target: Target, x: jax.Array, op: EncodeOp) -> jax.Array:
        from qdp_jax.pallas_kernels.diagonal.thread_states import fits_a_thread, thread_states

        if not fits_a_thread(op.qubits, op.dtype, self.steps):
            return super().pallas(target, x, op)
        columns = self.in_order(Polynomial(np.arange(x.shape[1])[None], op.qubits)).terms[0]
        radians = x.astype(op.working_dtype(x))
        return thread_states(self.steps, radians, columns, op.fill, op.out(x), target)


@dataclasses.dataclass(frozen=True)
class DiagonalState(Iqp):
    """Rows hold c, a, then J."""

    name = "diagonal_state"

    def qubits(self, width: int) -> int:
        return Iqp().qubits(width - 1)

    def width(self, qubits: int) -> int:
        return 1 + Iqp().width(qubits)
