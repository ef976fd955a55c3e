"""Which sheets a program of `mirrored_pass` makes, and where they lie."""

import jax
from jax.experimental import pallas as pl

from qdp_jax.pallas_kernels.diagonal.tiles import MirroredTile


class Place:
    """A program takes settings of y that are all odd or all even, each one bit from the last.

    From its lowest bit up, an index has the bits of a step's two sheets, the outer bits, and y.
    Programs that differ only in the outer bits are the members of a team.
    """

    def __init__(self, tile: MirroredTile) -> None:
        self.tile = tile
        self.team = pl.program_id(0) >> tile.outer_bits
        self.member = pl.program_id(0) & ((1 << tile.outer_bits) - 1)
        self.state = self.team >> (tile.summed_bits - tile.step_bits)
        self.is_odd = self.team & 1
        self._start = (self.team >> 1 << tile.step_bits) & ((1 << (tile.summed_bits - 1)) - 1)

    def y(self, step: jax.Array | int) -> jax.Array:
        low = _gray(self._start + step)
        return low + ((parity(low) ^ self.is_odd) << (self.tile.summed_bits - 1))

    def block(self, step: jax.Array) -> jax.Array:
        """The first of the real values that the team makes at this step."""
        return self.y(step) * (self.tile.step_size << self.tile.outer_bits)


def parity(bits: jax.Array) -> jax.Array:
    return jax.lax.population_count(bits) & 1


def _gray(count: jax.Array) -> jax.Array:
    """The Gray code, which differs from that of `count` - 1 in the lowest bit set in `count`."""
    return count ^ count >> 1
