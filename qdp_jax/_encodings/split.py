"""States that are each spread over several devices, along their amplitudes.

A device holds the piece whose top bits are its number. Every piece is made by the ordinary row
operations under `shard_map`, so derivatives follow by themselves.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax._arithmetic.hadamard import butterflies
from qdp_jax._arithmetic.hadamard_layer import hadamard_layer
from qdp_jax._arithmetic.polynomials import Polynomial
from qdp_jax._arithmetic.scaling import Norm
from qdp_jax._core import checks
from qdp_jax._core.primitive import Kernel, RowOp
from qdp_jax._encodings.families.base import EncodeOp
from qdp_jax._encodings.families.diagonal import Angle, Diagonal
from qdp_jax._encodings.families.normalise import Normalise, norm_of
from qdp_jax._encodings.families.product import Factors, Product
from qdp_jax.pallas_kernels.backend.target import Target


def split_states(
    op: EncodeOp, rows: jax.Array, sharding: NamedSharding, axes: tuple[str, ...]
) -> jax.Array:
    mesh, encoding = sharding.mesh, op.encoding
    if not isinstance(encoding, Normalise | Product | Diagonal):
        raise ValueError(f"States of {encoding.name} cannot be split. Shard the batch instead.")
    devices = math.prod(mesh.shape[axis] for axis in axes)
    bits = ceil_log2(devices)
    exchanges = isinstance(encoding, Diagonal) and "H" in encoding.steps
    least = 2 * bits if exchanges else bits + 1
    if devices != 1 << bits or op.qubits < least:
        raise ValueError(
            f"A state splits over a power of two of devices, and {encoding.name} over {1 << bits} "
            f"needs at least {least} qubits; got {op.qubits} qubits on {devices} devices. "
            "Shard the batch instead."
        )
    piece: Any = _diagonal_piece
    if isinstance(encoding, Normalise | Product):
        piece = _normalised_piece if isinstance(encoding, Normalise) else _product_piece
    is_whole = not isinstance(encoding, Normalise) or rows.shape[-1] != 1 << op.qubits
    spec = P(*sharding.spec[:-1], None) if is_whole else sharding.spec

    def local(x: jax.Array) -> jax.Array:
        flat = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        if is_whole:
            flat = jax.lax.pcast(flat, axes, to="varying")
        with jax.numpy_dtype_promotion("standard"):
            states = piece(encoding, op, flat, _Place(axes, bits, is_whole))
        return states.reshape(*x.shape[:-1], states.shape[-1])

    if mesh.explicit_axes:
        rows = jax.sharding.reshard(rows, NamedSharding(mesh, spec))
    return jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=sharding.spec)(rows)


@dataclasses.dataclass(frozen=True)
class _Place:
    axes: tuple[str, ...]
    bits: int
    # Whether this device has whole input rows, or only its piece of them.
    has_whole_rows: bool

    @property
    def number(self) -> jax.Array:
        return jax.lax.axis_index(self.axes)


def _product_piece(encoding: Product, op: EncodeOp, x: jax.Array, place: _Place) -> jax.Array:
    """The state of the low qubits, times one amplitude of the others. Needs no communication."""
    low = op.qubits - place.bits
    factors, valid = encoding.factors(x, op.qubits, op.working_dtype(x))
    first = factors[:, 0]
    for bit in range(place.bits):
        qubit = factors[:, low + bit]
        first *= jnp.where((place.number >> bit) & 1 == 1, qubit[:, 1:], qubit[:, :1])
    factors = jnp.concatenate([first[:, None], factors[:, 1:low]], 1)
    return dataclasses.replace(op, encoding=Factors(), qubits=low)(Factors.rows(factors, valid, op))


@dataclasses.dataclass(frozen=True)
class _Norms(RowOp):
    """Each row's `Norm`, as two columns."""

    real: np.dtype
    implementation: str | None

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return 2, self.real

    def xla(self, *operands: jax.Array) -> jax.Array:
        x = checks.at_precision(operands[0], self.real)
        finite = jnp.isfinite(x).all(1, keepdims=True)
        norm = norm_of(jnp.where(finite, x, 0))
        return jnp.hstack([norm.scale, jnp.where(finite, norm.squares, jnp.inf)])

    def kernel(self) -> Kernel:
        def norms(target: Target, x: jax.Array) -> jax.Array:
            from qdp_jax.pallas_kernels.normalise.states import row_norms

            return jnp.hstack(row_norms(x, self.real, target)[:2])

        return norms


def _normalised_piece(encoding: Normalise, op: EncodeOp, x: jax.Array, place: _Place) -> jax.Array:
    """One all-reduce, of two numbers a row and device, gives every device the norm."""
    real, size = op.working_dtype(x), 1 << op.qubits - place.bits
    if place.has_whole_rows:
        if encoding.pad:
            x = x.astype(jnp.result_type(x, real, encoding.pad))
        pad, count = jnp.asarray(encoding.pad).astype(x.dtype), -(-x.shape[1] // size)
        x = jnp.pad(x, ((0, 0), (0, count * size - x.shape[1])), constant_values=pad)
        own = jax.lax.dynamic_index_in_dim(x.reshape(len(x), count, size), place.number, 1, False)
        x = jnp.where(place.number < count, own, pad)
    is_own = jnp.arange(1 << place.bits)[None, None] == place.number
    partials = jax.lax.psum(
        jnp.where(is_own, _Norms(real, op.implementation)(x)[..., None], 0), place.axes
    )
    norm = Norm(jax.lax.stop_gradient(partials[:, 0]), partials[:, 1]).merged()
    valid = norm.is_valid(encoding.tolerance)
    x = checks.at_precision(x, real)
    if encoding.tolerance is None:
        x = norm._replace(squares=jnp.where(valid, norm.squares, 1)).divide(x)
    return op.masked(valid, x)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Piece(Diagonal):
    """One device's phases. A row is that of `whole`, followed by the device's number.

    When `swapped`, the device's bits and the top bits of its piece have changed places.
    """

    name = "piece"

    whole: Diagonal
    bits: int
    swapped: bool

    def is_valid(self, x: jax.Array) -> jax.Array:
        return self.whole.is_valid(x[:, :-1]).all(1, keepdims=True)

    def polynomial(self, x: jax.Array, angle: Angle) -> Polynomial:
        theta = self.whole.ordered(x[:, :-1], angle)
        low = theta.qubits - self.bits
        if self.swapped:
            middle = low - self.bits
            theta = theta.on([*range(middle), *range(low, theta.qubits), *range(middle, low)])
        terms = theta.blocks(range(low)).terms.reshape(len(x), 1 << self.bits, -1)
        is_own = jnp.arange(1 << self.bits)[None, :, None] == x[:, -1, None, None]
        return Polynomial(jnp.where(is_own, terms, 0).sum(1, dtype=terms.dtype), low)


@dataclasses.dataclass(frozen=True)
class _Hadamard(RowOp):
    """A Hadamard on every qubit of states whose norm is at most 1."""

    implementation: str | None

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return operands[0].shape[-1], operands[0].dtype

    def xla(self, *operands: jax.Array) -> jax.Array:
        return hadamard_layer(operands[0])

    def kernel(self) -> Kernel:
        def transform(target: Target, states: jax.Array) -> jax.Array:
            from qdp_jax.pallas_kernels.diagonal.states import evolved

            gain = jnp.ones((len(states), 1), states.real.dtype)
            return evolved(states, gain, "H", None, target)

        return transform


def _diagonal_piece(encoding: Diagonal, op: EncodeOp, x: jax.Array, place: _Place) -> jax.Array:
    """One device's piece, with an all-to-all for each Hadamard layer but the first.

    A layer transforms the piece's own bits, swaps its top ones with the bits that number the
    device, and transforms those. Phases can be made before or after a swap, so the circuit starts
    swapped if that leaves it unswapped at the end.
    """
    low, devices = op.qubits - place.bits, 1 << place.bits
    x = x.astype(op.working_dtype(x))
    numbered = jnp.hstack([x, jnp.full_like(x[:, :1], place.number)])

    def phases(swapped: bool, final_hadamard: bool = False) -> jax.Array:
        piece = _Piece(
            whole=encoding, bits=place.bits, swapped=swapped, final_hadamard=final_hadamard
        )
        return dataclasses.replace(op, encoding=piece, qubits=low, invalid="zero")(numbered)

    swapped = encoding.steps.count("H") % 2 == 1
    states = phases(swapped, "H" in encoding.steps)
    gain = devices**-0.5
    for number, step in enumerate(encoding.steps[1:]):
        if step == "D":
            states, gain = states * phases(swapped), gain * 2 ** (low / 2)
            continue
        if number:
            states, gain = _Hadamard(op.implementation)(states * gain), 1.0
        blocks = states.reshape(len(x), devices, 1 << low - place.bits)
        blocks = jax.lax.all_to_all(blocks, place.axes, 1, 1, tiled=True)
        states = jnp.concatenate(butterflies(list(jnp.unstack(blocks, axis=1))), 1)
        swapped, gain = not swapped, gain * devices**-0.5
    return op.masked(encoding.is_valid(x).all(1, keepdims=True), states * gain)
