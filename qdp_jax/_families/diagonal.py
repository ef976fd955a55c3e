"""States made by layers of Hadamards and of phases that are quadratic in the index's bits."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._families.base import Encoding, States
from qdp_jax._rowwise import Kernel
from qdp_jax.pallas_kernels import tiles
from qdp_jax.pallas_kernels.hadamard import hadamard_signs
from qdp_jax.pallas_kernels.phases import Polynomial
from qdp_jax.pallas_kernels.turns import phasor, to_turns

# angle(factor, u) is factor·u, and angle(factor, u, v) is factor·u·v, in some additive unit.
Angle = Callable[..., jax.Array]
# Bits that one matrix product of the plain form transforms.
_HADAMARD_BITS = 5
# Derivatives take θ in blocks of this many bits, whose 29 terms just fit a tile of 32.
_BLOCK_BITS = 7


@dataclasses.dataclass(frozen=True)
class Diagonal(Encoding):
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

    def scratch_bytes(self, op: States) -> int:
        terms = 1 + op.qubits * (op.qubits + 1) // 2
        return 32 * terms + ((op.dtype.itemsize << op.qubits) >> 4)

    def ordered(self, x: jax.Array, angle: Angle) -> Polynomial:
        """θ over the index's bits."""
        theta = self.polynomial(x, angle)
        return theta if self.order == "little" else theta.on(range(theta.qubits)[::-1])

    def turns(self, x: jax.Array, real: np.dtype) -> Polynomial:
        """θ in turns as wide as `real`."""
        spare = 8 * (x.dtype.itemsize - real.itemsize)
        return jax.tree.map(
            lambda terms: (terms >> spare).astype(f"uint{8 * real.itemsize}"),
            self.ordered(x, _in_turns),
        )

    def radians(self, x: jax.Array) -> Polynomial:
        return self.ordered(x, _in_radians)

    def xla(self, x: jax.Array, op: States) -> jax.Array:
        x = x.astype(op.working_dtype(x))
        valid = self.is_valid(x).all(1, keepdims=True)
        phases = _phasors(self, op.real_dtype, jnp.where(valid, x, 0))
        states = phases * 2 ** (-op.qubits / 2)
        for step in self.steps[1:]:
            states = states * phases if step == "D" else hadamard_layer(states)
        return op.masked(valid, states)

    def pallas(self, target: tiles.Target, x: jax.Array, op: States) -> jax.Array:
        return self._kernel_states(self.steps, x.astype(op.working_dtype(x)), op, target)

    def _kernel_turns(self, x: jax.Array, op: States, passes: int) -> Polynomial:
        turns = self.turns(x, op.real_dtype)
        # Left alone, XLA would compile the whole mapping again into each of its uses.
        return turns if passes == 1 else jax.lax.optimization_barrier(turns)

    def _kernel_states(
        self, steps: str, x: jax.Array, op: States, target: tiles.Target
    ) -> jax.Array:
        from qdp_jax.pallas_kernels.diagonal import diagonal_states

        passes = tiles.diagonal_tiles(op.qubits, op.dtype)
        turns = self._kernel_turns(x, op, len(passes))
        return diagonal_states(steps, turns, self.is_valid(x), op.fill, op.out(x), passes, target)

    def backward_kernel(self, op: States) -> Kernel | None:
        return functools.partial(self._gradient, op) if op.qubits >= _BLOCK_BITS else None

    def _gradient(
        self, op: States, target: tiles.Target, x: jax.Array, cotangent: jax.Array
    ) -> jax.Array:
        """Runs the cotangent back through the circuit, whose steps are all symmetric matrices."""
        from qdp_jax.pallas_kernels.diagonal import evolved
        from qdp_jax.pallas_kernels.moments import phase_moments
        from qdp_jax.pallas_kernels.normalise import row_norms

        wide = x.astype(op.working_dtype(x))
        passes = tiles.diagonal_tiles(op.qubits, op.dtype)
        turns = self._kernel_turns(wide, op, len(passes))
        blocks, pull_back = jax.vjp(lambda x: self.radians(x).blocks(range(_BLOCK_BITS)), wide)
        # The kernels take states of at most unit norm.
        norm = row_norms(cotangent, op.real_dtype, target)
        size = jnp.sqrt(jnp.maximum(norm.squares, 1))
        gain, steps = norm.scale / size, self.steps
        pull = jnp.zeros_like(blocks.terms)
        while steps:
            earlier = steps[: steps.rindex("D")]
            cotangent = evolved(cotangent, gain, steps[len(earlier) :][::-1], turns, passes, target)
            before = self._kernel_states(earlier, wide, op, target) if earlier else None
            moments = phase_moments(cotangent, before, blocks.counts(), target)
            pull += moments if earlier else moments * 2 ** (-op.qubits / 2)
            gain, steps = jnp.ones_like(gain), earlier
        gradient = pull_back(dataclasses.replace(blocks, terms=pull))[0] * size / norm.scale
        return jnp.where(self.is_valid(wide).all(1, keepdims=True), gradient, 0).astype(x.dtype)


def _in_radians(factor: Fraction | float, *values: jax.Array) -> jax.Array:
    return functools.reduce(jnp.multiply, values) * float(factor)


def _in_turns(factor: Fraction | float, *values: jax.Array) -> jax.Array:
    if len(values) == 1:
        return to_turns(values[0], Fraction(factor))
    # Products of halves are exact, where one rounded product would cost 1e-6 radians.
    first, second = map(_halves, values)
    return functools.reduce(jnp.add, (_in_turns(factor, u * v) for u in first for v in second))


def _halves(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    info = jnp.finfo(x.dtype)
    bits = jax.lax.bitcast_convert_type(x, f"int{info.bits}")
    high = jax.lax.bitcast_convert_type(bits & -(1 << (info.nmant // 2 + 1)), x.dtype)
    return high, x - high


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
    theta = _radians_everywhere(change, real)
    return value, jax.lax.complex(-value.imag * theta, value.real * theta)


def hadamard_layer(states: jax.Array) -> jax.Array:
    """A Hadamard on every qubit of (rows, 2**n) complex states."""
    qubits = states.shape[1].bit_length() - 1
    planes = jnp.stack([states.real, states.imag])
    groups = -(-qubits // _HADAMARD_BITS)
    for group in range(groups):
        bits = (qubits + group) // groups
        matrix = hadamard_signs(bits).astype(planes.dtype)
        # Each product moves the bits it transforms from the top of the index to the bottom.
        planes = planes.reshape(2 * len(states), 1 << bits, -1)
        planes = jnp.einsum("sgr,gh->srh", planes, matrix, precision="highest")
    re, im = planes.reshape(2, *states.shape) * 2 ** (-qubits / 2)
    return jax.lax.complex(re, im)
