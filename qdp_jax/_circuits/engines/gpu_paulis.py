"""Packs Pauli products into the tables of the GPU's kernels, which one loop goes through."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.engines.pauli_groups import Groups
from qdp_jax._circuits.observables import Pauli
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.circuit import pauli_kernels, steps

# A launch keeps its sums for each tile until it ends, so its table has only this many entries.
_MOST_ENTRIES = 1024


class _Launches(NamedTuple):
    """Each launch's table, and for each of its entries a product's number and sign.

    Padding has a number past the last, and a sign of 0.
    """

    tables: np.ndarray
    numbers: np.ndarray
    signs: np.ndarray


def _launches(groups: Groups, states: jax.Array) -> _Launches:
    slots, width = groups.z_masks.shape
    count = -(-slots * width // _MOST_ENTRIES)
    tables = np.zeros((-(-slots // count) * count, 2 * width), np.int32)
    tables[:slots, :width] = groups.z_masks
    tables[:slots, width], tables[:slots, width + 1] = groups.flips, groups.is_odd
    numbers = np.full(len(tables) * width, len(groups.places), np.int32)
    signs = np.zeros(len(numbers), jnp.finfo(states.dtype).dtype)
    numbers[groups.places], signs[groups.places] = range(len(groups.places)), groups.signs
    tables = pauli_kernels.in_tile_order(tables, states.shape[1].bit_length() - 1, states.dtype)
    return _Launches(
        tables.reshape(count, -1, 2 * width), numbers.reshape(count, -1), signs.reshape(count, -1)
    )


def expectations(target: Target, paulis: Sequence[Pauli], states: jax.Array) -> jax.Array:
    groups = Groups.of(paulis, steps.best_width)
    launches, is_diagonal = _launches(groups, states), not groups.flips.any()
    if len(launches.tables) == 1:
        sums = pauli_kernels.pauli_sums(states, launches.tables[0], is_diagonal, target)
        return groups.expectations(sums)

    def write(values: jax.Array, each: _Launches) -> tuple[jax.Array, None]:
        sums = pauli_kernels.pauli_sums(states, each.tables, is_diagonal, target)
        return values.at[:, each.numbers].set(sums * each.signs[None], mode="drop"), None

    blank = jnp.zeros((len(states), len(paulis)), launches.signs.dtype)
    return jax.lax.scan(write, blank, launches)[0]


def pull_back(
    target: Target, paulis: Sequence[Pauli], states: jax.Array, cotangents: jax.Array
) -> jax.Array:
    groups = Groups.of(paulis, steps.best_width)
    launches, is_diagonal = _launches(groups, states), not groups.flips.any()

    def share(table: jax.Array | np.ndarray, weights: jax.Array) -> jax.Array:
        return pauli_kernels.pauli_cotangents(states, weights, table, is_diagonal, target)

    if len(launches.tables) == 1:
        return share(launches.tables[0], groups.weights(cotangents))

    def add(total: jax.Array, each: _Launches) -> tuple[jax.Array, None]:
        weights = jnp.take(cotangents, each.numbers, 1, fill_value=0) * each.signs[None]
        return total + share(each.tables, weights), None

    return jax.lax.scan(add, jnp.zeros_like(states), launches)[0]
