"""States made by layers of Hadamards and of phases that are quadratic in the index's bits."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._arithmetic.hadamard_layer import hadamard_layer
from qdp_jax._arithmetic.polynomials import Polynomial
from qdp_jax._arithmetic.turns import (
    flagged,
    narrowed,
    phasor,
    phasor_change,
    to_turns,
)
from qdp_jax._circuits.phase_layers import PhaseLayers
from qdp_jax._core.primitive import Kernel
from qdp_jax._encodings.families.base import EncodeOp, Encoding
from qdp_jax.pallas_kernels.backend.target import Target

# angle(factor, u) is factor·u, and angle(factor, u, v) is factor·u·v, in some additive unit.
Angle = Callable[..., jax.Array]
# Derivatives take θ in blocks of this many bits, whose 29 terms just fit a tile of 32.
_BLOCK_BITS = 7


@dataclasses.dataclass(frozen=True)
class Diagonal(Encoding):
    has_native = True

    order: str = "little"
    repeats: int = 1
    final_hadamard: bool = False

    @abc.abstractmethod
    def polynomial(self, x: jax.Array, angle: Angle) -> Polynomial:
        """θ, as whole multiples of `angle`s: turns give its value, and radians its derivative."""

    def is_valid(self, x: jax.Array) -> jax.Array:
        """A flag for each row, or for each term where the terms are the row's values."""
        return jnp.isfinite(x)

    @property
    def needs_64_bits(self) -> bool:
        # A phase sums hundreds of terms, whose roundings can all fall the same way.
        return True

    @property
    def steps(self) -> str:
        """What follows the first Hadamard layer: "D" for the phases, "H" for Hadamards."""
        return "H".join("D" * self.repeats) + "H" * self.final_hadamard

    def scratch_bytes(self, op: EncodeOp) -> int:
        terms = 1 + op.qubits * (op.qubits + 1) // 2
        return 32 * terms + ((op.dtype.itemsize << op.qubits) >> 4)

    def ordered(self, x: jax.Array, angle: Angle) -> Polynomial:
        """θ over the index's bits."""
        return self.in_order(self.polynomial(x, angle))

    def in_order(self, theta: Polynomial) -> Polynomial:
        return theta if self.order == "little" else theta.on(range(theta.qubits)[::-1])

    def turns(self, x: jax.Array, real: np.dtype) -> Polynomial:
        """θ in turns as wide as `real`."""
        theta = self.ordered(x, to_turns)
        return Polynomial(narrowed(theta.terms, np.dtype(f"uint{8 * real.itemsize}")), theta.qubits)

    def radians(self, x: jax.Array) -> Polynomial:
        return self.ordered(x, _in_radians)

    def xla(self, x: jax.Array, op: EncodeOp) -> jax.Array:
        x = x.astype(op.working_dtype(x))
        valid = self.is_valid(x).all(1, keepdims=True)
        phases = _phasors(self, op.real_dtype, jnp.where(valid, x, 0))
        states = phases * 2 ** (-op.qubits / 2)
        for step in self.steps[1:]:
            states = states * phases if step == "D" else hadamard_layer(states)
        return op.masked(valid, states)

    def native(self, x: jax.Array, op: EncodeOp) -> jax.Array:
        return self._layers(x.astype(op.working_dtype(x)), op).states(op.dtype, op.fill)

    def native_gradient(self, op: EncodeOp) -> Kernel:
        def gradient(x: jax.Array, cotangent: jax.Array) -> jax.Array:
            wide = x.astype(op.working_dtype(x))
            layers = self._layers(wide, op)
            _, pull_back = jax.vjp(lambda x: self.radians(x).terms, wide)
            (result,) = pull_back(layers.gradient(cotangent).astype(wide.dtype))
            return jnp.where(layers.valid.all(1, keepdims=True), result, 0).astype(x.dtype)

        return gradient

    def _layers(self, x: jax.Array, op: EncodeOp) -> PhaseLayers:
        turns = self.turns(x, op.real_dtype).terms
        return PhaseLayers(self.steps, op.qubits, turns, self.is_valid(x))

    def pallas(self, target: Target, x: jax.Array, op: EncodeOp) -> jax.Array:
        from qdp_jax.pallas_kernels.diagonal.states import diagonal_states

        turns = self.kernel_turns(x.astype(op.working_dtype(x)), op, target)
        return diagonal_states(self.steps, turns, op.fill, op.out(x), target)

    def kernel_turns(self, x: jax.Array, op: EncodeOp, target: Target) -> Polynomial:
        """θ in turns, with `flagged` terms in invalid rows."""
        turns = self.turns(x, op.real_dtype)
        return Polynomial(flagged(turns.terms, self.is_valid(x)), op.qubits)

    def backward_kernel(self, op: EncodeOp) -> Kernel | None:
        return functools.partial(self._gradient, op) if op.qubits >= _BLOCK_BITS else None

    def _gradient(
        self, op: EncodeOp, target: Target, x: jax.Array, cotangent: jax.Array
    ) -> jax.Array:
        """Runs the cotangent back through the circuit, whose steps are all symmetric matrices."""
        from qdp_jax.pallas_kernels.diagonal.moments import phase_moments
        from qdp_jax.pallas_kernels.diagonal.states import diagonal_states, evolved
        from qdp_jax.pallas_kernels.normalise.states import row_norms

        wide = x.astype(op.working_dtype(x))
        turns = self.kernel_turns(wide, op, target)
        blocks, pull_back = jax.vjp(lambda x: self.radians(x).blocks(range(_BLOCK_BITS)), wide)
        # The kernels take states of at most unit norm.
        norm = row_norms(cotangent, op.real_dtype, target)
        size = jnp.sqrt(jnp.maximum(norm.squares, 1))
        gain, steps = norm.scale / size, self.steps
        pull = jnp.zeros_like(blocks.terms)
        while steps:
            earlier = steps[: steps.rindex("D")]
            cotangent = evolved(cotangent, gain, steps[len(earlier) :][::-1], turns, target)
            before = diagonal_states(earlier, turns, 0, op.out(x), target) if earlier else None
            moments = phase_moments(cotangent, before, blocks.counts(), target)
            pull += moments if earlier else moments * 2 ** (-op.qubits / 2)
            gain, steps = jnp.ones_like(gain), earlier
        gradient = pull_back(dataclasses.replace(blocks, terms=pull))[0] * size / norm.scale
        return jnp.where(self.is_valid(wide).all(1, keepdims=True), gradient, 0).astype(x.dtype)


def _in_radians(factor: Fraction | float, *values: jax.Array) -> jax.Array:
    return functools.reduce(jnp.multiply, values) * float(factor)


def _turns_everywhere(theta: Polynomial) -> jax.Array:
    """θ at every index, (rows, 2**n), from tables over the low and the high bits."""
    low, high = range(theta.qubits // 2), range(theta.qubits // 2, theta.qubits)
    total = theta.on(high).values()[:, :, None] + theta.on(low, constant=False).values()[:, None]
    couplings, index = theta.couplings(low, high), jnp.arange(1 << len(low), dtype=total.dtype)
    for k in low:
        total += couplings[:, :, k, None] * ((index >> k) & 1)[None, None]
    return total.reshape(len(total), -1)


def _radians_everywhere(theta: Polynomial, real: np.dtype) -> jax.Array:
    """The same for floats, as one matrix product, whose transpose reads a cotangent just once."""
    low = theta.blocks(range(min(theta.qubits, _BLOCK_BITS)))
    values = jnp.matmul(low.terms.astype(real), low.counts().astype(real), precision="highest")
    return values.reshape(len(theta.terms), -1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _phasors(encoding: Diagonal, real: np.dtype, x: jax.Array) -> jax.Array:
    value = phasor(_turns_everywhere(encoding.turns(x, real)))
    return jax.lax.complex(value.re, value.imag)


@_phasors.defjvp
def _phasors_jvp(
    encoding: Diagonal, real: np.dtype, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    value = _phasors(encoding, real, *primals)
    _, change = jax.jvp(encoding.radians, primals, tangents)
    return value, phasor_change(value, _radians_everywhere(change, real))
