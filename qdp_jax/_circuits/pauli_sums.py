"""The expectations of weighted sums of Pauli products."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.jobs import Extras, Readout
from qdp_jax._circuits.operations import Expectations
from qdp_jax._circuits.outcomes import estimated, with_draws
from qdp_jax._circuits.pauli_shots import PauliEstimates
from qdp_jax._core import programs

Columns = tuple[tuple[int, ...], ...]


@dataclasses.dataclass(frozen=True)
class PauliSums(Readout):
    """`columns` numbers each observable's products, and the weights are theirs, in a row.

    Without `columns`, the observables are the products themselves. Each measured bit is flipped
    with the probability `flip`, which is 0 without `shots`.
    """

    products: Expectations
    columns: Columns | None
    flip: float = 0.0
    shots: int | None = None

    def result(self, real: np.dtype) -> tuple[int, np.dtype]:
        return len(self.products.paulis if self.columns is None else self.columns), real

    @property
    def working_values(self) -> int:
        terms = len(self.products.paulis) + sum(map(len, self.columns or ()))
        return 2 * (terms + (self.shots or 0))

    def __call__(self, states: jax.Array, extras: Extras) -> jax.Array:
        values = self.products(states)
        if self.shots is not None:
            paulis, engine = self.products.paulis, self.products.implementation
            op = PauliEstimates(paulis, self.shots, self.flip, engine)
            sizes = np.array([(x | z).bit_count() for x, z in paulis])
            kept = np.expand_dims((1 - 2 * self.flip) ** sizes, tuple(range(values.ndim - 1)))
            estimates = op(*with_draws(jax.lax.stop_gradient(states), extras.draws))
            values = estimated(values * kept.astype(values.dtype), estimates)
        if self.columns is None:
            return values
        return programs.run(_weighted_sums, (self.columns,), values, extras.weights)


def _weighted_sums(
    columns: Sequence[Sequence[int]], values: jax.Array, weights: jax.Array
) -> jax.Array:
    values = _taken(values, np.array([column for each in columns for column in each], np.int32))
    weights = jnp.expand_dims(weights, range(values.ndim - weights.ndim))
    # An invalid row must stay out of the weights' gradient, where 0 × NaN would spoil it.
    is_nan = jnp.isnan(values)
    terms = jnp.where(is_nan, values, jnp.where(is_nan, 0, values) * weights)
    lengths = np.array([len(each) for each in columns], int)
    return terms if (lengths == 1).all() else _sums_of_runs(terms, lengths)


def _sums_of_runs(terms: jax.Array, lengths: np.ndarray) -> jax.Array:
    """Sums consecutive runs of the last axis. Runs of one length are summed together.

    A product with a matrix of zeros and ones would carry one run's NaN into all the others.
    """
    starts, sums = np.cumsum(lengths) - lengths, []
    for length in np.unique(lengths):
        places = starts[lengths == length, None] + np.arange(length)
        sums.append(_taken(terms, places.ravel()).reshape(*terms.shape[:-1], *places.shape).sum(-1))
    return _taken(jnp.concatenate(sums, -1), np.argsort(np.argsort(lengths, kind="stable")))


def _taken(values: jax.Array, columns: np.ndarray) -> jax.Array:
    if np.array_equal(columns, range(values.shape[-1])):
        return values
    sharding = jax.typeof(values).sharding
    return values.at[..., columns].get(
        out_sharding=sharding if sharding.mesh.explicit_axes else None
    )
