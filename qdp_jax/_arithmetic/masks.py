"""Masks of an index's bits, as vectors that XOR adds."""

import functools
from collections.abc import Iterable

import numpy as np


def combinations(masks: Iterable[int]) -> np.ndarray:
    """Entry k is the XOR of the masks at the set bits of k."""
    entries = np.zeros(1, np.int32)
    for mask in masks:
        entries = np.concatenate([entries, entries ^ mask])
    return entries


class Span:
    """All that XORs of some masks give. The masks of `basis` give the same, and are independent."""

    def __init__(self, masks: Iterable[int] = ()) -> None:
        self.basis: list[int] = []
        for mask in masks:
            self.add(mask)

    def __contains__(self, mask: int) -> bool:
        return self._rest(mask) == 0

    def add(self, mask: int) -> None:
        if rest := self._rest(mask):
            self.basis.append(rest)

    def _rest(self, mask: int) -> int:
        return functools.reduce(lambda x, other: min(x, x ^ other), self.basis, mask)
