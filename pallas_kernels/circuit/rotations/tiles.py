"""How a program's threads share a block's places."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from qdp_jax._arithmetic.hadamard import MIN_SIDE

_LANE_BITS = 5


@dataclasses.dataclass(frozen=True)
class Tile:
    """The places in order: the `low` ones, the `exchanged` ones, and those within a thread.

    The first five tell a warp's threads apart. Their masks must span the index's `low` lowest bits,
    or loads are short. The low places have no rotations, and serve only that.
    """

    low: int
    exchanged: int
    in_thread: int
    # What a stage's phases cost, in rotations with their share of a visit.
    phase_cost: float
    most_registers: int | None

    @property
    def bits(self) -> int:
        return self.low + self.exchanged + self.in_thread

    @property
    def thread_bits(self) -> int:
        return self.low + self.exchanged

    @property
    def warps(self) -> int:
        return 1 << (self.thread_bits - _LANE_BITS)

    @property
    def height(self) -> int:
        return MIN_SIDE * self.warps

    @property
    def width(self) -> int:
        return (1 << self.bits) // self.height

    @property
    def lane_places(self) -> range:
        """The exchanged places that are within a warp."""
        return range(self.low, _LANE_BITS)

    @property
    def thread_places(self) -> range:
        return range(self.thread_bits, self.bits)

    @property
    def sheet_places(self) -> list[int]:
        """The places along a sheet's columns and then its lines, as the matrix units hold them."""
        first, second, *others = self.thread_places
        warps = range(_LANE_BITS, self.thread_bits)
        return [first, 0, 1, *others, 2, 3, 4, second, *warps]

    def after_exchange(self, places: Sequence[int]) -> list[int]:
        pairs = zip(range(self.low, self.thread_bits), self.thread_places, strict=False)
        partners = dict(pairs)
        partners |= {b: a for a, b in partners.items()}
        return [partners.get(place, place) for place in places]


def tile_for(dtype: np.dtype, is_backward: bool) -> Tile:
    """The fastest on an H200. In complex64, a multiprocessor holds four programs of each."""
    if dtype == np.complex128:
        registers = None if is_backward else 168
        return Tile(low=2, exchanged=4, in_thread=4, phase_cost=3.5, most_registers=registers)
    in_thread = 4 if is_backward else 5
    return Tile(low=3, exchanged=4, in_thread=in_thread, phase_cost=1.5, most_registers=128)
