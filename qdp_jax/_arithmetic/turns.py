"""Angles as unsigned fractions of a turn, whose sums wrap exactly and so lose no accuracy."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._arithmetic.pairs import Pair

# Enough to reduce the largest float64 to a 64-bit fraction, with a 53-bit remainder.
_PI_BITS = 1400
# From exponents to their entries in the two parts of a `table`.
LookUp = Callable[[jax.Array], Sequence[jax.Array]]


@functools.cache
def exact_pi() -> Fraction:
    """π to `_PI_BITS` bits, by Machin's formula."""

    def arctan_of_inverse(n: int) -> int:
        terms = range(_PI_BITS // 4)
        return sum((-1) ** k * ((1 << _PI_BITS) // ((2 * k + 1) * n ** (2 * k + 1))) for k in terms)

    return Fraction(16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239), 1 << _PI_BITS)


@functools.lru_cache(256)
def table(dtype: np.dtype, factor: Fraction) -> tuple[np.ndarray, np.ndarray]:
    """For each exponent, the turns in `factor` units of the last place: fixed point, remainder."""
    info = jnp.finfo(dtype)
    lowest = 1 - info.maxexp - info.nmant + info.bits
    fixed = math.floor(factor / (2 * exact_pi()) * (1 << _PI_BITS))
    windows = [fixed >> (_PI_BITS - lowest - exponent - 64) for exponent in range(2 * info.maxexp)]
    whole = np.array([(w >> 64) % (1 << info.bits) for w in windows], f"uint{info.bits}")
    return whole, np.array([w % (1 << 64) / (1 << 64) for w in windows], dtype)


def to_turns(factor: Fraction | float, *values: jax.Array) -> jax.Array:
    """`factor` times one or two values, in turns. Runs in XLA."""
    tables = [*map(jnp.asarray, table(values[0].dtype, Fraction(factor)))]
    return of_product(
        values,
        lambda exponent: [
            column.at[exponent].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for column in tables
        ],
    )


def of_product(values: Sequence[jax.Array], look_up: LookUp) -> jax.Array:
    """The same in a kernel or out. It errs in the last few bits, for any finite product."""
    if len(values) == 2:
        # Products of halves are exact, where one rounded product would cost 1e-6 radians.
        first, second = map(_halves, values)
        parts = (of_product([u * v], look_up) for u in first for v in second)
        return functools.reduce(jnp.add, parts)
    (radians,), info = values, jnp.finfo(values[0].dtype)
    bits = jax.lax.bitcast_convert_type(radians, f"uint{info.bits}")
    whole, part = look_up(((bits >> info.nmant) & (2 * info.maxexp - 1)).astype(jnp.int32))
    mantissa = (bits & ((1 << info.nmant) - 1)) | (1 << info.nmant)
    turns = mantissa * whole + (mantissa.astype(part.dtype) * part + 0.5).astype(bits.dtype)
    return jnp.where(radians < 0, -turns, turns)


def integers_as_angles(integers: jax.Array, real: np.dtype, period: int) -> jax.Array:
    """Radians as floats. An integer that is too long for one loses its periods of so many turns.

    It needs no table, so it runs under any sharding.
    """
    floats, bits = integers.astype(real), 8 * integers.dtype.itemsize
    if integers.dtype.itemsize < real.itemsize:
        return floats
    # In fixed point, as a fraction of a period, whole periods wrap around to nothing.
    unsigned, signed = np.dtype(f"uint{bits}"), np.dtype(f"int{bits}")
    fraction = jnp.zeros_like(integers, unsigned)
    for shift in range(0, bits, 16):
        digits = integers >> shift if shift + 16 == bits else (integers >> shift) & 0xFFFF
        whole, rest = divmod((1 << (shift + bits)) / (2 * period * exact_pi()), 1)
        fraction += digits.astype(unsigned) * unsigned.type(whole % (1 << bits))
        fraction += (digits.astype(real) * float(rest)).astype(signed).astype(unsigned)
    reduced = fraction.astype(signed).astype(real) * (2 * period * math.pi / 2**bits)
    return jnp.where(abs(floats) < 2.0 ** (jnp.finfo(real).nmant + 1), floats, reduced)


def _halves(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    info = jnp.finfo(x.dtype)
    bits = jax.lax.bitcast_convert_type(x, f"int{info.bits}")
    high = jax.lax.bitcast_convert_type(bits & -(1 << (info.nmant // 2 + 1)), x.dtype)
    return high, x - high


def narrowed(turns: jax.Array, dtype: np.dtype) -> jax.Array:
    return (turns >> 8 * (turns.dtype.itemsize - dtype.itemsize)).astype(dtype)


def flagged(turns: jax.Array, valid: jax.Array) -> jax.Array:
    """Sets the last bit, worth 2e-9 radians, just where not `valid`. That saves an operand."""
    return jnp.where(valid, turns >> 1 << 1, 1)


def phasor(turns: jax.Array) -> Pair:
    """e^(2πi turns), as floats of the same width, by Taylor series on the nearest half turn."""
    bits = 8 * turns.dtype.itemsize
    real, signed = jnp.dtype(f"float{bits}"), jnp.dtype(f"int{bits}")
    # Doubling drops the half turns, and leaves a signed angle within a quarter turn.
    doubled = jax.lax.bitcast_convert_type(turns + turns, signed)
    angle = doubled.astype(real) * (math.pi / 2**bits)
    square = angle * angle
    sign = (jax.lax.bitcast_convert_type(turns, signed) ^ doubled) & jnp.iinfo(signed).min

    def series(first_power: int) -> jax.Array:
        powers = range(first_power, 13 if bits == 32 else 21, 2)
        terms = [(-1) ** k / math.factorial(power) for k, power in enumerate(powers)]
        return functools.reduce(lambda total, term: total * square + term, reversed(terms))  # type: ignore[arg-type, return-value]

    def with_sign(value: jax.Array) -> jax.Array:
        flipped = jax.lax.bitcast_convert_type(value, signed) ^ sign
        return jax.lax.bitcast_convert_type(flipped, real)

    return Pair(with_sign(series(0)), with_sign(series(1) * angle))


def phasor_change(value: jax.Array, radians: jax.Array) -> jax.Array:
    """The tangent of a complex `value` e^(iθ), given that of θ. Runs in XLA."""
    return jax.lax.complex(-value.imag * radians, value.real * radians)
