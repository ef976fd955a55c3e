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
from qdp_jax.pallas_kernels import tiles
from qdp_jax.pallas_kernels.hadamard import hadamard_matrix
from qdp_jax.pallas_kernels.phases import Polynomial, bit_table
from qdp_jax.pallas_kernels.turns import phasor, to_turns

# angle(factor, u) is factor·u, and angle(factor, u, v) is factor·u·v, in some additive unit.
Angle = Callable[..., jax.Array]
# Bits that one matrix product of the plain form transforms.
_HADAMARD_BITS = 5


@dataclasses.dataclass(frozen=True)
class Diagonal(Encoding):
    order: str = "little"
    repeats: int = 1
    final_hadamard: bool = False

    @abc.abstractmethod
    def polynomial(self, x: jax.Array, angle: Angle) -> Polynomial:
        """θ, as whole multiples of `angle`s: turns give its value, and radians its derivative."""

    def is_valid(self, x: jax.Array) -> jax.Array:
        return jnp.all(jnp.isfinite(x), 1, keepdims=True)

    @property
    def steps(self) -> str:
        """What follows the first Hadamard layer: "D" for the phases, "H" for Hadamards."""
        return "H".join("D" * self.repeats) + "H" * self.final_hadamard

    def scratch_bytes(self, op: States) -> int:
        terms = 1 + op.qubits * (op.qubits + 1) // 2
        return 16 * terms + ((op.dtype.itemsize << op.qubits) >> 4)

    def _ordered(self, x: jax.Array, angle: Angle) -> Polynomial:
        theta = self.polynomial(x, angle)
        return theta if self.order == "little" else theta.on(range(theta.qubits)[::-1])

    def turns(self, x: jax.Array, real: np.dtype) -> Polynomial:
        """θ over the index's bits, in turns as wide as `real`."""
        spare = 8 * (x.dtype.itemsize - real.itemsize)
        return jax.tree.map(
            lambda terms: (terms >> spare).astype(f"uint{8 * real.itemsize}"),
            self._ordered(x, _in_turns),
        )

    def radians(self, x: jax.Array) -> Polynomial:
        return self._ordered(x, _in_radians)

    def xla(self, x: jax.Array, op: States) -> jax.Array:
        x = x.astype(op.working_dtype(x))
        valid = self.is_valid(x)
        phases = _phasors(self, op.real_dtype, jnp.where(valid, x, 0))
        states = phases * 2 ** (-op.qubits / 2)
        for step in self.steps[1:]:
            states = states * phases if step == "D" else hadamard_layer(states)
        return op.masked(valid, states)

    def pallas(self, target: tiles.Target, x: jax.Array, op: States) -> jax.Array:
        from qdp_jax.pallas_kernels.diagonal import diagonal_states

        x = x.astype(op.working_dtype(x))
        gain = jnp.where(self.is_valid(x), 1, op.fill).astype(op.real_dtype)
        passes = tiles.diagonal_tiles(op.qubits, op.dtype, target)
        turns = self.turns(x, op.real_dtype)
        return diagonal_states(self.steps, turns, gain, op.out(x), passes, target)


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


def _everywhere(theta: Polynomial) -> jax.Array:
    """θ at every index, (rows, 2**n), from tables over the low and the high bits."""
    low, high = range(theta.qubits // 2), range(theta.qubits // 2, theta.qubits)
    lower = theta.on(low).values() - theta.constant
    total = theta.on(high).values()[:, :, None] + lower[:, None, :]
    couplings, bits = theta.couplings(low, high), bit_table(len(low), total.dtype)
    if jnp.issubdtype(total.dtype, jnp.floating):
        total += jnp.einsum("rhk,lk->rhl", couplings, bits, precision="highest")
    else:
        total = sum((couplings[:, :, k, None] * bits[None, None, :, k] for k in low), total)
    return total.reshape(len(total), -1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _phasors(encoding: Diagonal, real: np.dtype, x: jax.Array) -> jax.Array:
    value = phasor(_everywhere(encoding.turns(x, real)))
    return jax.lax.complex(value.re, value.imag)


@_phasors.defjvp
def _phasors_jvp(
    encoding: Diagonal, real: np.dtype, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    value = _phasors(encoding, real, *primals)
    _, change = jax.jvp(encoding.radians, primals, tangents)
    theta = _everywhere(jax.tree.map(lambda terms: terms.astype(real), change))
    return value, jax.lax.complex(-value.imag * theta, value.real * theta)


def hadamard_layer(states: jax.Array) -> jax.Array:
    """A Hadamard on every qubit of (rows, 2**n) complex states."""
    qubits = states.shape[1].bit_length() - 1
    planes = jnp.stack([states.real, states.imag])
    groups = -(-qubits // _HADAMARD_BITS)
    for group in range(groups):
        bits = (qubits + group) // groups
        matrix = hadamard_matrix(1 << bits, bits, np.dtype(np.float64)).astype(planes.dtype)
        # Each product moves the bits it transforms from the top of the index to the bottom.
        planes = planes.reshape(2 * len(states), 1 << bits, -1)
        planes = jnp.einsum("sgr,gh->srh", planes, matrix, precision="highest")
    re, im = planes.reshape(2, *states.shape) * 2 ** (-qubits / 2)
    return jax.lax.complex(re, im)
