"""A phase polynomial's values and phasors on the sheets that a program holds."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from qdp_jax._arithmetic import turns
from qdp_jax._arithmetic.pairs import Pair
from qdp_jax._arithmetic.polynomials import pair_index
from qdp_jax.pallas_kernels.backend.ops import positions, ptx_phasor
from qdp_jax.pallas_kernels.backend.target import Target

# Bits of the index, and their values on a sheet.
Bits = Mapping[int, jax.Array]


@dataclasses.dataclass(frozen=True)
class Terms:
    """A polynomial of `count` bits, in turns: c if there is one, then a, then J."""

    values: Sequence[jax.Array]
    count: int

    @property
    def _start(self) -> int:
        return len(self.values) - self.count * (self.count + 1) // 2

    @property
    def is_flagged(self) -> jax.Array:
        """Whether any term has its last bit set."""
        return functools.reduce(jnp.bitwise_or, self.values) & 1 == 1

    def coupling(self, first: int, second: int) -> jax.Array:
        return self.values[self._start + self.count + int(pair_index(first, second, self.count))]

    def couplings(self, bit: int, others: Bits) -> list[jax.Array]:
        return [value * self.coupling(bit, other) for other, value in others.items()]

    def slope(self, bit: int, others: Bits) -> jax.Array:
        """What setting `bit` adds to θ."""
        return sum(self.couplings(bit, others), self.values[self._start + bit])

    def on_sheets(self, bits: Bits, sheet_bits: int) -> list[jax.Array]:
        """θ on a sheet for each setting of the `sheet_bits` bits that follow `bits`."""
        theta = self.values[0] if self._start else jnp.zeros_like(self.values[0])
        seen: dict[int, jax.Array] = {}
        for bit, value in bits.items():
            theta += value * self.slope(bit, seen)
            seen[bit] = value
        thetas = [theta]
        for bit in range(len(bits), len(bits) + sheet_bits):
            slopes = [self.slope(bit, seen)]
            for other in range(len(bits), bit):
                slopes += [value + self.coupling(bit, other) for value in slopes]
            thetas += [value + step for value, step in zip(thetas, slopes, strict=True)]
        return thetas


def index_bits(
    axes: Sequence[tuple[int, int]], shape: tuple[int, int], contracted: int, dtype: Any
) -> Bits:
    """The bits that `axes` places on a sheet, for one whose `contracted` axis a dot will sum over.

    Those that vary within a thread come last: they are constants in its code, and cheapest so.
    """

    def varies_in_thread(bit: int) -> tuple[bool, bool]:
        axis, position = axes[bit]
        return (position not in (1, 2) if axis == contracted else position == 3), position > 2

    index = [positions(size, axis) for axis, size in enumerate(shape)]
    return {
        bit: ((index[axes[bit][0]] >> axes[bit][1]) & 1).astype(dtype)
        for bit in sorted(range(len(axes)), key=varies_in_thread)
    }


def phasor(theta: jax.Array, target: Target) -> Pair:
    if target.platform != "cuda" or theta.dtype != jnp.uint32:
        return turns.phasor(theta)
    # These instructions cost a fifth of the portable series.
    angle = jax.lax.bitcast_convert_type(theta, jnp.int32).astype(jnp.float32) * (math.pi / 2**31)
    return ptx_phasor(angle)
