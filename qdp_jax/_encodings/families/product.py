"""States that are a tensor product of one 2-vector a qubit."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._arithmetic.pairs import Pair, interleave
from qdp_jax._arithmetic.polynomials import take
from qdp_jax._core import checks
from qdp_jax._core.primitive import Kernel
from qdp_jax._encodings.families.base import EncodeOp, Encoding
from qdp_jax.pallas_kernels.backend.target import Target

Qubit = tuple[Pair, Pair, jax.Array]
# From this size, float64 sines and cosines cost less in a step of their own than in every thread.
_MAP_FIRST_QUBITS = 10
# A smaller state is too small beside its factors for a backward kernel to pay.
_MIN_GRADIENT_KERNEL_QUBITS = 10


@dataclasses.dataclass(frozen=True)
class Row:
    """Reads columns of the input, inside a kernel or out. A complex value takes two."""

    read: Callable[[Any], jax.Array]
    width: int
    is_complex: bool
    dtype: np.dtype

    def __getitem__(self, column: Any) -> jax.Array:
        return self.read(column).astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class Product(Encoding):
    # Whether the mapping does real work, such as sines and cosines.
    is_costly: ClassVar[bool] = True

    order: str = "little"

    @abc.abstractmethod
    def qubit(self, row: Row, k: Any) -> Qubit:
        """Qubit k's two amplitudes, and whether they are valid. Elementwise in k.

        This runs inside the kernel, so it keeps to real arithmetic that Triton can lower.
        """

    def _mapping(self, x: jax.Array, qubits: int, real: np.dtype) -> Callable[..., Qubit]:
        def at_bit(read: Callable[[Any], jax.Array], bit: Any) -> Qubit:
            row = Row(read, x.shape[1], checks.is_complex(x.dtype), real)
            return self.qubit(row, bit if self.order == "little" else qubits - 1 - bit)

        return at_bit

    def factors(self, x: jax.Array, qubits: int, real: np.dtype) -> tuple[jax.Array, jax.Array]:
        """Each bit's amplitudes, (rows, qubits, 2), and which rows are valid, (rows, 1).

        Invalid rows hold harmless values.
        """
        mapping = self._mapping(x, qubits, real)
        values = interleave(x.real, x.imag) if checks.is_complex(x.dtype) else x
        bits = np.arange(qubits, dtype=np.int32)[None]

        def read_from(source: jax.Array) -> Callable[[Any], jax.Array]:
            return lambda column: take(source, np.broadcast_to(column, bits.shape)[0])

        valid = jnp.all(mapping(read_from(values), bits)[2], 1, keepdims=True)
        zero, one, _ = mapping(read_from(jnp.where(valid, values, jnp.ones_like(values))), bits)
        return jnp.stack([_joined(zero), _joined(one)], -1), valid

    def xla(self, x: jax.Array, op: EncodeOp) -> jax.Array:
        factors, valid = self.factors(x, op.qubits, op.working_dtype(x))
        factors = checks.at_precision(factors, op.real_dtype)
        low, high = _table(factors[:, : op.qubits // 2]), _table(factors[:, op.qubits // 2 :])
        return op.masked(valid, (high[:, :, None] * low[:, None, :]).reshape(len(x), -1))

    def scratch_bytes(self, op: EncodeOp) -> int:
        return 32 * op.qubits if checks.is_wide(op.dtype) else 0

    def pallas(self, target: Target, x: jax.Array, op: EncodeOp) -> jax.Array:
        from qdp_jax.pallas_kernels.product.states import product_states

        real = op.working_dtype(x)
        if self.is_costly and real == np.float64 and op.qubits >= _MAP_FIRST_QUBITS:
            return Factors().pallas(target, Factors.rows(*self.factors(x, op.qubits, real), op), op)
        return product_states(
            x, self._mapping(x, op.qubits, real), op.out(x), op.fill, self.is_costly, target
        )

    def backward_kernel(self, op: EncodeOp) -> Kernel | None:
        pays = op.qubits >= _MIN_GRADIENT_KERNEL_QUBITS
        return functools.partial(self._gradient, op) if pays else None

    def _gradient(
        self, op: EncodeOp, target: Target, x: jax.Array, cotangent: jax.Array
    ) -> jax.Array:
        from qdp_jax.pallas_kernels.product.gradient import product_gradient

        def parts(x: jax.Array) -> jax.Array:
            factors, _ = self.factors(x, op.qubits, op.working_dtype(x))
            z = checks.at_precision(factors, op.real_dtype)
            return jnp.stack([z.real, z.imag], -1) if checks.is_complex(z.dtype) else z[..., None]

        factors, pull_back = jax.vjp(parts, x)
        return pull_back(product_gradient(factors, cotangent, target))[0]


@dataclasses.dataclass(frozen=True)
class Factors(Product):
    """Rows hold each bit's two amplitudes, which are taken as they are. NaN marks invalid rows."""

    name = "factors"
    accepts_complex = True
    is_costly = False

    @staticmethod
    def rows(factors: jax.Array, valid: jax.Array, op: EncodeOp) -> jax.Array:
        """Packs what `Product.factors` returns."""
        rows = jnp.where(valid, factors.reshape(len(factors), 2 * factors.shape[1]), np.nan)
        return checks.at_precision(rows, op.real_dtype)

    def qubit(self, row: Row, k: Any) -> Qubit:
        parts = 2 if row.is_complex else 1
        values = [row[2 * parts * k + part] for part in range(2 * parts)]
        return Pair(*values[:parts]), Pair(*values[parts:]), values[0] == values[0]


def _joined(value: Pair) -> jax.Array:
    return value.re if value.im is None else jax.lax.complex(value.re, value.im)


def _table(factors: jax.Array) -> jax.Array:
    """The state of a few qubits. The loop keeps XLA from redoing it for every amplitude."""
    rows, count, _ = factors.shape
    index = jnp.arange(1 << count, dtype=jnp.int32)[None]

    def include(table: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        bit, qubit = step
        return table * jnp.where((index >> bit) & 1 == 1, qubit[:, 1:], qubit[:, :1]), None

    steps = jnp.arange(count, dtype=jnp.int32), factors.swapaxes(0, 1)
    return jax.lax.scan(include, jnp.ones((rows, 1 << count), factors.dtype), steps)[0]
