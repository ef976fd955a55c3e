"""Fills a fidelity matrix a tile at a time, so that memory stays within a budget."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._core.primitive import Kernel, RowOp
from qdp_jax._similarity.forms import Form
from qdp_jax.pallas_kernels.backend.target import Target

# Symmetry is worth smaller tiles only down to the size that still fills the matrix units.
_LEAST_HALF = 1024


@dataclasses.dataclass(frozen=True)
class Fidelities(RowOp):
    """From rows x, all of y and the encoding's constants, to the matrix's rows."""

    form: Form
    memory_limit: int
    y_is_x: bool
    num_constants: int

    @property
    def implementation(self) -> str | None:  # type: ignore[override]
        return self.form.implementation

    @property
    def shared(self) -> tuple[int, ...]:
        return tuple(range(1, 2 + self.num_constants))

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return operands[1].shape[0], self.form.real

    def for_derivatives(self) -> "Fidelities":
        # A derivative moves x or y alone, and may see other rows of x than y holds.
        return dataclasses.replace(self, y_is_x=False)

    def xla(self, *operands: jax.Array) -> jax.Array:
        return self._matrix(None, *operands)

    def kernel(self) -> Kernel:
        return self._matrix

    def tile_rows(self, backward: bool) -> int:
        """The largest t for which 2t rows and t² entries fit."""
        row, entry = self.form.row_size(backward), self.form.entry_size(backward)
        budget = self.memory_limit // self.form.real.itemsize
        rows = (math.isqrt(row * row + entry * budget) - row) // entry
        if rows < 1:
            raise MemoryError(
                f"One pair of {self.form.qubits}-qubit states needs "
                f"{(2 * row + entry) * self.form.real.itemsize:,} bytes, and `memory_limit` is "
                f"{self.memory_limit:,}. Raise it."
            )
        return rows

    def _matrix(
        self, target: Target | None, x: jax.Array, y: jax.Array, *constants: jax.Array
    ) -> jax.Array:
        if not len(y):
            return jnp.zeros((len(x), 0), self.form.real)
        # A device that holds only some of x's rows has no use for symmetry.
        symmetric = self.y_is_x and x.shape == y.shape
        most = self.tile_rows(backward=target is None)
        if symmetric:
            most = min(most, max(-(-len(x) // 2), _LEAST_HALF))
        (height, tops), (width, lefts) = _cut(len(x), most), _cut(len(y), most)
        corners = [(i, j) for i in tops for j in lefts if i <= j or not symmetric]

        def tile(corner: jax.Array) -> jax.Array:
            a, a_valid = self.form.features(
                jax.lax.dynamic_slice_in_dim(x, corner[0], height), *constants
            )
            b, b_valid = self.form.features(
                jax.lax.dynamic_slice_in_dim(y, corner[1], width), *constants
            )
            return jnp.where(a_valid & b_valid.T, self.form.block(a, b, target), jnp.nan)

        if target is None:
            tile = jax.checkpoint(tile)

        def write(matrix: jax.Array, corner: jax.Array) -> tuple[jax.Array, None]:
            return jax.lax.dynamic_update_slice(matrix, tile(corner), tuple(corner)), None

        blank = jnp.zeros((len(x), len(y)), self.form.real)
        matrix, _ = jax.lax.scan(write, blank, jnp.array(corners, np.int32))
        # As one `where`, this takes JAX 0.10.2 minutes to compile for some CPUs.
        return jnp.triu(matrix) + jnp.triu(matrix, 1).T if symmetric else matrix


def _cut(rows: int, most: int) -> tuple[int, list[int]]:
    """Equal tiles that cover the rows, and where they start. The last may overlap its neighbour."""
    size = -(-rows // -(-rows // most))
    if size < rows and (aligned := size + -size % 8) <= min(most, rows):
        size = aligned
    return size, [*range(0, rows - size, size), rows - size]
