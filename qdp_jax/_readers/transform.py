"""The caller's `transform`, with checks on what it returns."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from qdp_jax._readers.arrays import holds_numbers
from qdp_jax._readers.reader import BLOCK_BYTES, Block

Transform: TypeAlias = Callable[[np.ndarray], Any] | None


class RowTransform:
    """A function from (rows, F) to (rows, G). Its result for the first row sets G and the type.

    A block comes with the name of its file, and the number that the file's first row has.
    """

    def __init__(self, function: Transform, first: Block, name: str) -> None:
        if not callable(function):
            raise TypeError(
                "`transform` must be a function of a block of rows, such as a fitted scaler's "
                f"`transform`, got {type(function).__name__}."
            )
        self._function = function
        result = self._call(first, name, 0)
        self.width, self.dtype = result.shape[1], result.dtype.newbyteorder("=")

    def blocks(self, block: Block, name: str, offset: int) -> Iterator[Block]:
        step = max(1, BLOCK_BYTES // (self.width * self.dtype.itemsize))
        for start in range(0, len(block.rows), step):
            piece = block.take(slice(start, start + step))
            result = self._call(piece, name, offset)
            if result.shape[1] != self.width or not np.can_cast(result.dtype, self.dtype):
                raise ValueError(
                    f"{_place(piece, name, offset)} gave rows of {result.shape[1]} {result.dtype}, "
                    f"but {self.width} {self.dtype} for the first row. It must treat all alike."
                )
            yield piece._replace(features=result.astype(self.dtype, copy=False))

    def _call(self, block: Block, name: str, offset: int) -> np.ndarray:
        try:
            # A copy, since the function may work in place, and these rows may be the caller's own.
            result = self._function(block.features.copy())
            result = np.asarray(result.toarray() if hasattr(result, "toarray") else result)
        except Exception as error:
            place = _place(block, name, offset)
            raise ValueError(f"{place} raised {type(error).__name__}: {error}") from error
        is_table = result.ndim == 2 and result.size and holds_numbers(result.dtype)
        if not is_table or len(result) != len(block.rows):
            raise ValueError(
                f"{_place(block, name, offset)} must give numbers of the shape ({len(block.rows)}, "
                f"features), got {result.dtype} of the shape {result.shape}."
            )
        return result


def _place(block: Block, name: str, offset: int) -> str:
    return f"{name}: `transform` of rows {block.rows[0] - offset} to {block.rows[-1] - offset}"
