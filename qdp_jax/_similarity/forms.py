"""What stands for a row's state in a fidelity, for each family, and how two of them combine."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from qdp_jax._core import checks
from qdp_jax._core.backends import IMPLEMENTATIONS
from qdp_jax._encodings.families.base import EncodeOp
from qdp_jax._encodings.families.diagonal import Diagonal
from qdp_jax._encodings.families.normalise import Normalise
from qdp_jax._encodings.families.product import Product
from qdp_jax._encodings.spec import EncoderSpec
from qdp_jax._similarity.overlaps import squared_overlaps
from qdp_jax.pallas_kernels.arithmetic.bits import ceil_log2
from qdp_jax.pallas_kernels.backend.target import Target

# Qubits whose factors XLA multiplies in one pass over a block.
_GROUP = 16


@dataclasses.dataclass(frozen=True)
class Form(abc.ABC):
    """Sizes count real values, and bound what XLA holds at once, temporaries included."""

    qubits: int
    real: np.dtype
    implementation: str | None

    @abc.abstractmethod
    def features(self, rows: jax.Array, *constants: jax.Array) -> tuple[jax.Array, jax.Array]:
        """An array with an entry a row, harmless for invalid ones, and (rows, 1) validity."""

    @abc.abstractmethod
    def row_size(self, backward: bool) -> int: ...

    def entry_size(self, backward: bool) -> int:
        return 16

    def block(self, a: jax.Array, b: jax.Array, target: Target | None) -> jax.Array:
        return squared_overlaps(a, b, target)


@dataclasses.dataclass(frozen=True)
class _UnitRows(Form):
    encoding: Normalise
    width: int

    def features(self, rows: jax.Array, *constants: jax.Array) -> tuple[jax.Array, jax.Array]:
        real = _working(self, rows)
        unit, valid = self.encoding.unit_rows(self.encoding.padded(rows, self.qubits, real), real)
        return checks.at_precision(unit, self.real), valid

    def row_size(self, backward: bool) -> int:
        return 16 * self.width


@dataclasses.dataclass(frozen=True)
class _BlochVectors(Form):
    """A product state's fidelity is Π (1 − |r − s|² / 4), over its qubits' Bloch vectors.

    Unlike (1 + r·s) / 2, that form loses nothing near 1, however many qubits there are.
    """

    encoding: Product

    def features(self, rows: jax.Array, *constants: jax.Array) -> tuple[jax.Array, jax.Array]:
        factors, valid = self.encoding.factors(rows, self.qubits, _working(self, rows))
        zero, one = factors[..., 0], factors[..., 1]
        coherence = zero.conj() * one
        halves = [coherence.real, (zero.conj() * zero - one.conj() * one).real / 2]
        if checks.is_complex(factors.dtype):
            halves.append(coherence.imag)
        return jnp.stack(halves, -1).astype(self.real), valid

    def row_size(self, backward: bool) -> int:
        return 64 * self.qubits

    def entry_size(self, backward: bool) -> int:
        return 6 * _GROUP + self.qubits // _GROUP if backward else 8

    def block(self, a: jax.Array, b: jax.Array, target: Target | None) -> jax.Array:
        size = min(self.qubits, _GROUP)

        def grouped(vectors: jax.Array) -> jax.Array:
            padded = jnp.pad(vectors, ((0, 0), (0, -self.qubits % size), (0, 0)))
            return padded.transpose(1, 2, 0).reshape(-1, size, vectors.shape[2], len(vectors))

        @jax.checkpoint
        def include(total: jax.Array, group: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            for r, s in zip(*group, strict=True):
                distance = sum(jnp.square(u[:, None] - v[None]) for u, v in zip(r, s, strict=True))
                total *= 1 - distance
            return total, None

        ones = jnp.ones((len(a), len(b)), self.real)
        total, _ = jax.lax.scan(include, ones, (grouped(a), grouped(b)))
        # Rounding can leave it just below 0, where a plain maximum would spoil second derivatives.
        return total - jax.lax.stop_gradient(jnp.minimum(total, 0))


@dataclasses.dataclass(frozen=True)
class _DiagonalStates(Form):
    encoding: Diagonal

    def features(self, rows: jax.Array, *constants: jax.Array) -> tuple[jax.Array, jax.Array]:
        dtype = np.result_type(self.real, np.complex64)
        op = EncodeOp(self.encoding, self.qubits, dtype, "zero", self.implementation)
        valid = self.encoding.is_valid(rows.astype(_working(self, rows)))
        return op(rows), valid.all(1, keepdims=True)

    def row_size(self, backward: bool) -> int:
        return (12 + 4 * len(self.encoding.steps) if backward else 5) << self.qubits


@dataclasses.dataclass(frozen=True)
class _FunctionStates(Form):
    """Any function, traced for one row. What it closes over comes in as constants."""

    jaxpr: Jaxpr

    def features(self, rows: jax.Array, *constants: jax.Array) -> tuple[jax.Array, jax.Array]:
        function = jaxpr_as_fun(ClosedJaxpr(self.jaxpr, constants))
        states = jax.vmap(lambda row: function(row[None])[0][0])(rows)
        valid = jnp.isfinite(states).all(1, keepdims=True)
        return checks.at_precision(jnp.where(valid, states, 0), self.real), valid

    def row_size(self, backward: bool) -> int:
        return (24 if backward else 12) << self.qubits


def _working(form: Form, rows: jax.Array) -> np.dtype:
    return np.dtype(np.float64) if checks.is_wide(rows.dtype) else form.real


def of_encoding(spec: EncoderSpec, x: jax.Array) -> Form:
    encoding, qubits = spec.encoding, spec.qubits(x.shape[1], x.dtype)
    is_padded = isinstance(encoding, Normalise) and encoding.pad != 0
    if isinstance(encoding, Diagonal) or is_padded or qubits < 1:
        checks.qubit_count(qubits)
    implementation = checks.one_of("implementation", spec.implementation, IMPLEMENTATIONS)
    common = qubits, jnp.finfo(spec.dtype).dtype, implementation
    if isinstance(encoding, Normalise):
        return _UnitRows(*common, encoding, 1 << qubits if is_padded else x.shape[1])
    if isinstance(encoding, Product):
        return _BlochVectors(*common, encoding)
    assert isinstance(encoding, Diagonal)
    # Both states would end in the same Hadamard layer, which cancels in their overlap.
    return _DiagonalStates(*common, dataclasses.replace(encoding, final_hadamard=False))


def of_function(
    function: Callable[..., jax.Array], x: jax.Array, dtype: Any
) -> tuple[Form, list[Any]]:
    traced = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((1, x.shape[1]), x.dtype))
    out = traced.out_avals[0]
    real = jnp.finfo(checks.state_dtype(dtype, out.dtype, True, "")).dtype
    form = _FunctionStates(ceil_log2(out.shape[1]), real, None, traced.jaxpr)
    return form, [jnp.asarray(constant) for constant in traced.consts]
