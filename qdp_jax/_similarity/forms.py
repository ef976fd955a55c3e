"""What stands for a row's state, for each family: how two of them combine, and how one is read."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax._circuits.circuit import Circuit
from qdp_jax._circuits.readout import bloch_vectors, expectation
from qdp_jax._core import checks
from qdp_jax._core.backends import IMPLEMENTATIONS
from qdp_jax._encodings.families.base import EncodeOp, Encoding
from qdp_jax._encodings.families.diagonal import Diagonal
from qdp_jax._encodings.families.normalise import Normalise
from qdp_jax._encodings.families.product import Product
from qdp_jax._encodings.spec import EncoderSpec
from qdp_jax._similarity.one_layer import one_layer_vectors
from qdp_jax._similarity.overlaps import squared_overlaps, squared_own_overlaps
from qdp_jax.pallas_kernels.backend.target import Target

# Qubits whose factors XLA multiplies in one pass over a block.
_GROUP = 16
# What is further from 1 than this is no rounding error: the encoding has not made a state.
ROUNDING = 1e-3
# The widest rows for which one kernel beats a library's matrix product and a pass over its result:
# for two sets, and for a set with itself, of which the kernel computes half.
_KERNEL_WIDTHS = {"float32": (128, 256), "float64": (128, 4096)}


class Observables(NamedTuple):
    """Sums of weighted Pauli strings, and the `order` that their wires are in."""

    sums: tuple[tuple[tuple[str, float], ...], ...]
    order: str


@jax.custom_jvp
def corrected(value: jax.Array, exact: jax.Array) -> jax.Array:
    """`exact`, with the derivatives of `value`, which differs from it only by rounding."""
    return exact


corrected.defjvp(lambda primals, tangents: (corrected(*primals), tangents[0]))


@dataclasses.dataclass(frozen=True)
class Form(abc.ABC):
    """Sizes count real values, and bound what XLA holds at once, temporaries included."""

    # Whether `block` needs no memory for each entry but the result's, unless it is differentiated.
    is_elementwise: ClassVar[bool] = False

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

    def block(self, a: jax.Array, b: jax.Array | None, target: Target | None) -> jax.Array:
        """The entries for two sets of features. For `a` alone, they are exactly symmetric."""
        block = squared_own_overlaps(a, target) if b is None else squared_overlaps(a, b, target)
        return corrected(block, _at_most_one(block))

    def kernel_block(self, a: jax.Array, b: jax.Array | None, target: Target) -> jax.Array | None:
        """The same by one kernel, if there is one. A row of NaN makes its entries NaN."""
        return None

    def readings(self, features: jax.Array, observables: Observables | None) -> jax.Array:
        """The expectations of features that are states; by default X0, Y0, Z0, X1, …."""
        order = "little" if observables is None else observables.order
        options: Any = {"order": order, "implementation": self.implementation}
        circuit = Circuit(self.qubits, initial=features, **options)
        if observables is None:
            return bloch_vectors(circuit).reshape(len(features), -1)
        return expectation(circuit, [*map(dict, observables.sums)])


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

    def kernel_block(self, a: jax.Array, b: jax.Array | None, target: Target) -> jax.Array | None:
        from qdp_jax.pallas_kernels.pairwise import unit_products

        if checks.is_complex(a.dtype) or self.width > _KERNEL_WIDTHS[a.dtype.name][b is None]:
            return None
        return unit_products(lambda overlap: _at_most_one(overlap * overlap), a, b, target)


@dataclasses.dataclass(frozen=True)
class _BlochVectors(Form):
    """A product state's fidelity is Π (1 − |r − s|² / 4), over its qubits' Bloch vectors.

    Unlike (1 + r·s) / 2, that form loses nothing near 1, however many qubits there are.
    """

    is_elementwise = True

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

    def block(self, a: jax.Array, b: jax.Array | None, target: Target | None) -> jax.Array:
        total = _over_qubits(_times_fidelity, 1, a, b)
        return corrected(total, _at_least_zero(total))

    def kernel_block(self, a: jax.Array, b: jax.Array | None, target: Target) -> jax.Array | None:
        from qdp_jax.pallas_kernels.pairwise import folded_distances

        return folded_distances(_times_fidelity, 1, _at_least_zero, a, b, target)

    def readings(self, features: jax.Array, observables: Observables | None) -> jax.Array:
        x, z, *y = jnp.unstack(2 * features, axis=2)
        return jnp.stack([x, *(y or [jnp.zeros_like(x)]), z], 2).reshape(len(x), -1)


@dataclasses.dataclass(frozen=True)
class Distances(Form):
    """The squared distances between rows of Bloch coordinates, which are NaN if invalid.

    They are summed from differences, since |r|² + |s|² − 2 r·s would lose the small ones.
    """

    is_elementwise = True

    def features(self, rows: jax.Array, *constants: jax.Array) -> tuple[jax.Array, jax.Array]:
        valid = jnp.isfinite(rows).all(1, keepdims=True)
        return jnp.where(valid, rows, 0).reshape(len(rows), -1, 3), valid

    row_size, entry_size = _BlochVectors.row_size, _BlochVectors.entry_size  # type: ignore[assignment]

    def block(self, a: jax.Array, b: jax.Array | None, target: Target | None) -> jax.Array:
        return _over_qubits(jnp.add, 0, a, b)

    def kernel_block(self, a: jax.Array, b: jax.Array | None, target: Target) -> jax.Array | None:
        from qdp_jax.pallas_kernels.pairwise import folded_distances

        return folded_distances(jnp.add, 0, lambda total: total, a, b, target)


def _times_fidelity(total: jax.Array, distance: jax.Array) -> jax.Array:
    return total - total * distance


def _at_least_zero(entries: jax.Array) -> jax.Array:
    return jnp.where(entries < 0, 0, entries)


def _at_most_one(entries: jax.Array) -> jax.Array:
    return jnp.where((entries > 1) & (entries < 1 + ROUNDING), 1, entries)


def _over_qubits(combine: Any, start: float, a: jax.Array, b: jax.Array | None) -> jax.Array:
    """Folds each qubit's squared distances, between (rows, qubits, axes) vectors, into a total."""
    qubits = a.shape[1]
    size = min(qubits, _GROUP)

    def grouped(vectors: jax.Array) -> jax.Array:
        padded = jnp.pad(vectors, ((0, 0), (0, -qubits % size), (0, 0)))
        return padded.transpose(1, 2, 0).reshape(-1, size, vectors.shape[2], len(vectors))

    @jax.checkpoint
    def include(total: jax.Array, group: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        for r, s in zip(*group, strict=True):
            distance = sum(jnp.square(u[:, None] - v[None]) for u, v in zip(r, s, strict=True))
            total = combine(total, distance)
        return total, None

    left = grouped(a)
    # Or XLA may compute the vectors again for each entry, and round the two sides differently.
    left, right = jax.lax.optimization_barrier((left, left if b is None else grouped(b)))
    first = jnp.full((left.shape[-1], right.shape[-1]), start, a.dtype)
    return jax.lax.scan(include, first, (left, right))[0]


@dataclasses.dataclass(frozen=True)
class _OneLayer(Form):
    """The Bloch vectors of one layer of phases. They give no fidelity."""

    encoding: Diagonal

    def features(self, rows: jax.Array, *constants: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = rows.astype(_working(self, rows))
        valid = self.encoding.is_valid(rows).all(1, keepdims=True)
        return one_layer_vectors(self.encoding, self.real, jnp.where(valid, rows, 0)), valid

    def row_size(self, backward: bool) -> int:
        return 64 * self.qubits**2

    def readings(self, features: jax.Array, observables: Observables | None) -> jax.Array:
        return features.reshape(len(features), -1)


@dataclasses.dataclass(frozen=True)
class _States(Form):
    encoding: Encoding

    def features(self, rows: jax.Array, *constants: jax.Array) -> tuple[jax.Array, jax.Array]:
        dtype = np.result_type(self.real, np.complex64)
        states = EncodeOp(self.encoding, self.qubits, dtype, "nan", self.implementation)(rows)
        valid = jnp.isfinite(states[:, :1])
        return jnp.where(valid, states, 0), valid

    def row_size(self, backward: bool) -> int:
        return (24 if backward else 12) << self.qubits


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


def _common(spec: EncoderSpec, x: jax.Array, builds_states: bool) -> tuple[int, np.dtype, Any]:
    qubits = spec.qubits(x.shape[1], x.dtype)
    if builds_states or qubits < 1:
        checks.qubit_count(qubits)
    implementation = checks.one_of("implementation", spec.implementation, IMPLEMENTATIONS)
    return qubits, jnp.finfo(spec.dtype).dtype, implementation


def for_overlaps(spec: EncoderSpec, x: jax.Array) -> Form:
    encoding = spec.encoding
    if isinstance(encoding, Normalise):
        common = _common(spec, x, builds_states=encoding.pad != 0)
        return _UnitRows(*common, encoding, 1 << common[0] if encoding.pad != 0 else x.shape[1])
    if isinstance(encoding, Diagonal):
        # Both states would end in the same Hadamard layer, which cancels in their overlap.
        spec = spec.replace(encoding=dataclasses.replace(encoding, final_hadamard=False))
    return for_bloch_vectors(spec, x) if isinstance(encoding, Product) else of_states(spec, x)


def for_bloch_vectors(spec: EncoderSpec, x: jax.Array) -> Form:
    if isinstance(encoding := spec.encoding, Product):
        return _BlochVectors(*_common(spec, x, builds_states=False), encoding)
    if isinstance(encoding, Diagonal) and encoding.repeats == 1:
        return _OneLayer(*_common(spec, x, builds_states=False), encoding)
    return of_states(spec, x)


def of_states(spec: EncoderSpec, x: jax.Array) -> Form:
    common = _common(spec, x, builds_states=True)
    if isinstance(spec.encoding, Diagonal):
        return _DiagonalStates(*common, spec.encoding)
    return _States(*common, spec.encoding)


def of_function(
    function: Callable[..., jax.Array], x: jax.Array, dtype: Any
) -> tuple[Form, list[Any]]:
    traced = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((1, x.shape[1]), x.dtype))
    out = traced.out_avals[0]
    real = jnp.finfo(checks.state_dtype(dtype, out.dtype, True, "")).dtype
    form = _FunctionStates(ceil_log2(out.shape[1]), real, None, traced.jaxpr)
    return form, [jnp.asarray(constant) for constant in traced.consts]
