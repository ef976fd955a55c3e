"""Cuts a stream of row blocks anew, so that what is compiled does not depend on their sizes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Part(NamedTuple):
    """Consecutive rows, as views of the blocks that hold them."""

    rows: range
    blocks: list[np.ndarray]

    def row(self, number: int) -> np.ndarray:
        offset = self.rows.index(number)
        for block in self.blocks:
            if offset < len(block):
                break
            offset -= len(block)
        return block[offset]


class RowStream:
    """`count` rows of `width` values, in blocks that are fetched only when they are needed."""

    def __init__(self, blocks: Iterable[np.ndarray], count: int, width: int) -> None:
        self.count, self._width = count, width
        self._blocks = iter(blocks)
        self._block, self._start = np.empty((0, width), bool), 0

    def cut(self, rows: range) -> Part:
        """These rows, which lie after any that were cut before."""
        views = []
        while True:
            view = self._block[max(0, rows.start - self._start) : max(0, rows.stop - self._start)]
            if len(view):
                views.append(view)
            end = self._start + len(self._block)
            if end >= rows.stop:
                break
            self._block, self._start = self._next(end), end
        if rows.stop == self.count and (end > self.count or any(map(len, self._blocks))):
            raise self._miscounted("more")
        return Part(rows, views or [self._block[:0]])

    def _next(self, seen: int) -> np.ndarray:
        block = next(self._blocks, None)
        if block is None:
            raise self._miscounted(seen)
        if block.shape[1:] != (self._width,):
            raise ValueError(
                f"Rows must all have {self._width} values, got shape {block.shape} at row {seen}."
            )
        return block

    def _miscounted(self, found: int | str) -> ValueError:
        return ValueError(
            f"The data declared {self.count} rows, got {found}. Do not change it while it is read."
        )
