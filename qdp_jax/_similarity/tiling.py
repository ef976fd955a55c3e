"""Fills a matrix a tile at a time, so that memory stays within a budget."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._core.chunks import Chunks, filled, too_small
from qdp_jax._core.primitive import Kernel, RowOp
from qdp_jax._similarity.forms import Form, Observables
from qdp_jax.pallas_kernels.backend.target import Target


@dataclasses.dataclass(frozen=True)
class Pairwise(RowOp):
    """From rows x, all of y and the encoding's constants, to the matrix's rows."""

    form: Form
    memory_limit: int
    y_is_x: bool
    num_constants: int
    is_differentiated: bool = False

    @property
    def implementation(self) -> str | None:  # type: ignore[override]
        return self.form.implementation

    @property
    def shared(self) -> tuple[int, ...]:
        return tuple(range(1, 2 + self.num_constants))

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return operands[1].shape[0], self.form.real

    def for_derivatives(self) -> "Pairwise":
        # A derivative moves x or y alone, and may see other rows of x than y holds.
        return dataclasses.replace(self, y_is_x=False, is_differentiated=True)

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
            raise _too_small("One pair of", self.form, 2 * row + entry, self.memory_limit)
        return rows

    def _needs_no_tiles(self, rows: int) -> bool:
        size = rows * self.form.row_size(backward=False) * self.form.real.itemsize
        return self.form.is_elementwise and not self.is_differentiated and size <= self.memory_limit

    def _block(
        self, target: Target | None, x: jax.Array, y: jax.Array | None, *constants: jax.Array
    ) -> jax.Array:
        a, a_valid = self.form.features(x, *constants)
        b, b_valid = (None, a_valid) if y is None else self.form.features(y, *constants)
        if target is not None:
            marked = _marked(a, a_valid), None if b is None else _marked(b, b_valid)
            if (block := self.form.kernel_block(*marked, target)) is not None:
                return block
        return jnp.where(a_valid & b_valid.T, self.form.block(a, b, target), jnp.nan)

    def _matrix(
        self, target: Target | None, x: jax.Array, y: jax.Array, *constants: jax.Array
    ) -> jax.Array:
        if not len(y):
            return jnp.zeros((len(x), 0), self.form.real)
        # A device that holds only some of x's rows has no use for symmetry.
        symmetric = self.y_is_x and x.shape == y.shape
        most = self.tile_rows(backward=target is None)
        if (symmetric and len(x) <= most) or self._needs_no_tiles(len(x) + len(y)):
            return self._block(target, x, None if symmetric else y, *constants)
        down, across = Chunks.of(len(x), most), Chunks.of(len(y), most)
        corners = [(i, j) for i in down.starts for j in across.starts if i <= j or not symmetric]

        def tile(corner: jax.Array) -> jax.Array:
            rows, columns = down.taken(x, corner[0]), across.taken(y, corner[1])
            return self._block(target, rows, columns, *constants)

        matrix = filled(jnp.zeros((len(x), len(y)), self.form.real), corners, tile)
        # No entry is negative. A `where` takes JAX 0.10.2 minutes to compile for some CPUs.
        return jnp.maximum(matrix, matrix.T) if symmetric else matrix


@dataclasses.dataclass(frozen=True)
class Readings(RowOp):
    """From rows and the encoding's constants to expectations, which are NaN for an invalid row."""

    form: Form
    memory_limit: int
    num_constants: int
    observables: Observables | None = None

    @property
    def implementation(self) -> str | None:  # type: ignore[override]
        return self.form.implementation

    @property
    def shared(self) -> tuple[int, ...]:
        return tuple(range(1, 1 + self.num_constants))

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        count = 3 * self.form.qubits if self.observables is None else len(self.observables.sums)
        return count, self.form.real

    def tile_rows(self) -> int:
        row = self.form.row_size(backward=True)
        if (rows := self.memory_limit // self.form.real.itemsize // row) < 1:
            raise _too_small("One of the", self.form, row, self.memory_limit)
        return rows

    def xla(self, *operands: jax.Array) -> jax.Array:
        x, *constants = operands
        chunks = Chunks.of(len(x), self.tile_rows())

        def tile(corner: Any) -> jax.Array:
            features, valid = self.form.features(chunks.taken(x, corner[0]), *constants)
            return jnp.where(valid, self.form.readings(features, self.observables), jnp.nan)

        corners = [(start, 0) for start in chunks.starts]
        if len(corners) == 1:
            return tile(corners[0])
        return filled(jnp.zeros((len(x), self.result()[0]), self.form.real), corners, tile)


def _marked(features: jax.Array, valid: jax.Array) -> jax.Array:
    return jnp.where(jnp.expand_dims(valid, range(2, features.ndim)), features, jnp.nan)


def _too_small(what: str, form: Form, values: int, limit: int) -> MemoryError:
    return too_small(f"{what} {form.qubits}-qubit states", values * form.real.itemsize, limit)
