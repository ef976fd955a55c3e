"""Takes rows a chunk at a time, so that memory stays within a limit, in a backward pass too."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from qdp_jax._core import checks, memory
from qdp_jax._core.devices import default_device


def checked_limit(memory_limit: Any) -> int:
    """The `memory_limit` that users pass, in bytes."""
    if memory_limit is None:
        return memory.capacity(default_device()) // 4
    return checks.whole_number("memory_limit", memory_limit, 1)


def too_small(what: str, needed: int, limit: int) -> MemoryError:
    return MemoryError(
        f"{what} needs {needed:,} bytes, and `memory_limit`, or else the free memory, allows "
        f"{limit:,}. Raise it, or use fewer qubits."
    )


class Chunks(NamedTuple):
    """Equal chunks that cover some rows. The last may overlap its neighbour."""

    size: int
    starts: list[int]

    @staticmethod
    def of(rows: int, most: int) -> "Chunks":
        size = -(-rows // -(-rows // most))
        if size < rows and (aligned := size + -size % 8) <= min(most, rows):
            size = aligned
        return Chunks(size, [*range(0, rows - size, size), rows - size])

    def taken(self, x: jax.Array, start: Any) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(x, start, self.size)


def filled(blank: jax.Array, corners: Any, block: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """A matrix with `block(corner)` at each corner. A backward pass makes each block again."""

    def write(matrix: jax.Array, corner: Any) -> tuple[jax.Array, None]:
        values = jax.checkpoint(block)(corner)
        return jax.lax.dynamic_update_slice(matrix, values, tuple(corner)), None

    return jax.lax.scan(write, blank, np.array(corners, np.int32))[0]
