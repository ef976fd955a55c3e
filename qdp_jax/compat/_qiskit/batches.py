"""Runs a program on (rows, parameters) float64 NumPy values, in complex128, in few batch shapes."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from qdp_jax._circuits import readout
from qdp_jax._circuits.circuit import Circuit
from qdp_jax._core.programs import compiled
from qdp_jax.compat._qiskit.programs import Program

# The numbers that one call holds in its states, or in its results.
_MOST_VALUES = 1 << 24
# Spare rows of this many amplitudes in all cost less than compiling for another shape.
_FREE_AMPLITUDES = 1 << 14

Terms = Sequence[tuple[str, float]]


@dataclasses.dataclass(frozen=True)
class Products:
    """Reads the expectations of Pauli products."""

    products: tuple[str, ...]

    @property
    def width(self) -> int:
        return len(self.products)

    def __call__(self, circuit: Circuit) -> jax.Array:
        return readout.expectation(circuit, self.products)


@dataclasses.dataclass(frozen=True)
class Probabilities:
    """Reads the probability of each outcome, whose bit k is on `wires[k]`."""

    wires: tuple[int, ...]

    @property
    def width(self) -> int:
        return 1 << len(self.wires)

    def __call__(self, circuit: Circuit) -> jax.Array:
        if not self.wires:
            return readout.expectation(circuit, ["I"])
        return readout.probabilities(circuit, self.wires)


Reading = Products | Probabilities


def as_products(observables: Sequence[Terms]) -> tuple[Products, scipy.sparse.csr_array]:
    """The observables' distinct products, and their weights as (observables, products)."""
    numbers: dict[str, int] = {}
    columns = [numbers.setdefault(text, len(numbers)) for terms in observables for text, _ in terms]
    weights = [weight for terms in observables for _, weight in terms]
    starts = np.cumsum([0, *map(len, observables)])
    matrix = scipy.sparse.csr_array((weights, columns, starts), (len(observables), len(numbers)))
    return Products(tuple(numbers)), matrix


def read(
    program: Program, rows: np.ndarray, reading: Callable[[Circuit], jax.Array], width: int
) -> Iterator[np.ndarray]:
    """The `width` results of each row, a chunk of rows at a time."""
    for chunk, count in _chunks(program, rows, width):
        with jax.enable_x64(True):
            values = np.asarray(reading(_bound(program, chunk)))
        yield values[:count]


def outputs(program: Program, rows: np.ndarray, reading: Reading, weights: Any) -> np.ndarray:
    """(rows, K) sums of the readings, under sparse (K, width) weights."""
    parts = [(weights @ values.T).T for values in read(program, rows, reading, reading.width)]
    return np.concatenate([np.zeros((0, weights.shape[0])), *parts])


def jacobians(
    program: Program, rows: np.ndarray, reading: Reading, weights: Any, first: int
) -> np.ndarray:
    """The derivatives of `outputs` by the parameters from `first` on: (rows, K, parameters)."""
    entries = weights.tocoo()
    live = np.unique(entries.row)
    result = np.zeros((len(rows), weights.shape[0], rows.shape[1] - first))
    start = 0
    for chunk, count in _chunks(program, rows, max(reading.width, len(live) * rows.shape[1])):
        with jax.enable_x64(True):
            call = compiled(_jacobians, (chunk.shape, len(live), entries.nnz), program, reading)
            found = np.asarray(call(chunk, live, entries.row, entries.col, entries.data))
        result[start : start + count, live] = found[:, :count, first:].swapaxes(0, 1)
        start += count
    return result


def _jacobians(
    program: Program,
    reading: Reading,
    rows: jax.Array,
    wanted: jax.Array,
    output_numbers: jax.Array,
    columns: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    """One adjoint pass for each output. Each row has all the parameters, so the rows stay apart."""
    values, pull_back = jax.vjp(lambda rows: reading(_bound(program, rows)), rows)

    def gradients(output: jax.Array) -> jax.Array:
        own = jnp.where(output_numbers == output, weights, 0)
        cotangent = jnp.zeros(reading.width, values.dtype).at[columns].add(own)
        return pull_back(jnp.broadcast_to(cotangent, values.shape))[0]

    # The engines give an invalid row the gradient 0, which would pass for a result.
    is_valid = jnp.isfinite(values).all(axis=1)
    return jnp.where(is_valid[None, :, None], jax.lax.map(gradients, wanted), np.nan)


def _bound(program: Program, rows: Any) -> Circuit:
    return program.gates.bound(rows, np.dtype(np.float64), dtype=np.complex128)


def _chunks(program: Program, rows: np.ndarray, width: int) -> Iterator[tuple[np.ndarray, int]]:
    """Runs of rows, each padded with its last one, and how many are the run's own."""
    amplitudes = 1 << len(program.busy)
    most = max(_MOST_VALUES >> (max(amplitudes, width) - 1).bit_length(), 1)
    for start in range(0, len(rows), most):
        chunk = rows[start : start + most]
        count = len(chunk)
        size = 1 << (count - 1).bit_length()
        if (size - count) * amplitudes > _FREE_AMPLITUDES:
            step = max(size // 16, 1)
            size = -(-count // step) * step
        yield chunk[np.minimum(np.arange(size), count - 1)], count
