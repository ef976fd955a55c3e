"""A stage's Z products on a sheet: their phasors, and the sums for their gradients.

Phases of 64 bits are summed digit by digit. Float16 dots do that exactly, and sooner than one in
float64, whose results also lie in other threads from one version of Triton to the next.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._arithmetic import turns
from qdp_jax._arithmetic.pairs import Pair
from qdp_jax._arithmetic.signs import Signs
from qdp_jax.pallas_kernels.backend.ops import ptx_phasor
from qdp_jax.pallas_kernels.circuit.sheet import MAX_PRODUCT, scale_of

# Float16 holds whole numbers of 12 bits with their sign. The lowest 4 bits of a turn are dropped.
_DIGIT_BITS = 12
_SHIFTS = range(4, 64, _DIGIT_BITS)
# Adding this puts a whole number in a float32's last bits, sooner than a conversion would.
_LARGE, _LARGE_BITS = 1.5 * 2**23, 0x4B400000


def parts_of(phases: jax.Array) -> jax.Array:
    """(lines, terms) signed turns as `phasors` takes them, part after part. This runs in XLA."""
    if phases.dtype == jnp.int32:
        return phases
    half, shifts = 1 << (_DIGIT_BITS - 1), np.array(_SHIFTS, np.uint64)
    raised = phases.astype(jnp.uint64) + np.sum(np.uint64(half) << shifts)
    digits = (raised[:, None] >> shifts[None, :, None] & (2 * half - 1)).astype(jnp.int32) - half
    # See `signs._within_half_a_turn` for why a dot gives halves.
    return digits.reshape(len(phases), -1).astype(jnp.float16) * 0.5


def phasors(signs: Signs, parts: Sequence[jax.Array], has_ptx: bool, keeps_norm: bool) -> Pair:
    """exp(i Σ phase × sign), for float16 signs."""
    if len(parts) == 1:
        fast_phasor = _unit_phasor if keeps_norm else ptx_phasor
        return signs.phasors(parts[0], fast_phasor if has_ptx else None)
    total = jnp.int64(0)
    for digit, shift in zip(parts, _SHIFTS, strict=True):
        bits = jax.lax.bitcast_convert_type(2 * signs.spread(digit) + _LARGE, jnp.int32)
        total += (bits - _LARGE_BITS).astype(jnp.int64) << shift
    return turns.phasor(jax.lax.bitcast_convert_type(total, jnp.uint64))


def overlaps(signs: Signs, state: Pair, cotangent: Pair) -> jax.Array:
    """Im Σ cotangent × sign × state for each term, (1, terms)."""
    products = state.times(cotangent).imag
    scale = scale_of(abs(products).reshape(-1).max(), MAX_PRODUCT)
    return signs.collect(products * scale.factor) * scale.inverse


def _unit_phasor(radians: jax.Array) -> Pair:
    """The GPU's own is a little short, and over many stages the states would shrink."""
    phasor = ptx_phasor(radians)
    shortfall = (1 - phasor.re * phasor.re - phasor.imag * phasor.imag) * 0.5
    return phasor.plus(phasor.scaled(shortfall))
