"""What a readout does with a batch of rows: it makes their states and reads them.

A job's operands are those of `Evolve`, or else the states. Then come the draws, if it is random,
and last any weights.
"""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits import error_frames
from qdp_jax._circuits.operations import Evolve
from qdp_jax._circuits.recipe import Recipe
from qdp_jax._core.primitive import RowOp
from qdp_jax._core.row_sharding import for_each_row, varying_alike

# A backward pass holds the states, their cotangents, and at times a copy.
_STATES_PER_ROW = 3
# A trajectory's new angles, their cotangents, and the random words that decide them.
_VALUES_PER_ANGLE = 12


class Extras(NamedTuple):
    """What a readout takes beside the states.

    Attributes:
        draws: (..., 3) uint32s: the two words of each row's key, and how many shots it gets.
        weights: One vector for all rows, unless `vmap` maps over it.
    """

    draws: Any = None
    weights: Any = None


def keys_of(draws: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(draws[..., :2], impl="threefry2x32")


class Readout(abc.ABC):
    """A hashable function of (..., 2**n) states. `shots` is the most that a row gets, or None."""

    shots: int | None
    # Whether trajectories' results are averaged. Otherwise they are outcomes, to be put in a row.
    is_mean = True

    @abc.abstractmethod
    def __call__(self, states: jax.Array, extras: Extras) -> jax.Array: ...

    @abc.abstractmethod
    def result(self, real: np.dtype) -> tuple[int, np.dtype]:
        """The width and type of a row's result."""

    @property
    @abc.abstractmethod
    def working_values(self) -> int:
        """The real numbers that it holds for each row, beside those for the states."""


@dataclasses.dataclass(frozen=True)
class Job:
    """`arity` counts the operands before the extras."""

    evolve: Evolve | None
    arity: int
    readout: Readout
    dtype: np.dtype
    qubits: int
    has_draws: bool

    def result(self) -> tuple[int, np.dtype]:
        return self.readout.result(np.finfo(self.dtype).dtype)

    @property
    def row_bytes(self) -> int:
        values = _STATES_PER_ROW * (2 << self.qubits) + self.readout.working_values
        return values * self.dtype.itemsize // 2

    def __call__(self, *operands: jax.Array) -> jax.Array:
        return self.readout(self._states(*operands[: self.arity]), self._extras(operands))

    def _extras(self, operands: tuple[jax.Array, ...]) -> Extras:
        rest = operands[self.arity :]
        return Extras(*rest) if self.has_draws else Extras(None, *rest)

    def _states(self, *inputs: jax.Array) -> jax.Array:
        if self.evolve is None:
            return inputs[0]
        return (self.evolve if inputs[1].ndim == 1 else self.evolve.unshared())(*inputs)


@dataclasses.dataclass(frozen=True)
class NoisyJob(Job):
    """Each row has `trajectories`, which share its `shots`, and go `at_once` at a time."""

    trajectories: int
    at_once: int
    shots: int | None

    def result(self) -> tuple[int, np.dtype]:
        width, dtype = super().result()
        return (width if self.readout.is_mean else self.shots or 0), dtype

    @property
    def row_bytes(self) -> int:
        assert self.evolve is not None
        angles = _VALUES_PER_ANGLE * len(self.evolve.recipe.frames.columns)
        return self.at_once * (super().row_bytes + angles * self.dtype.itemsize // 2)

    def __call__(self, *operands: jax.Array) -> jax.Array:
        firsts = np.arange(0, self.trajectories, self.at_once, dtype=np.uint32)
        if not self.readout.is_mean:
            rounds = jax.lax.map(lambda first: self._round(operands, first), firsts)
            # Shot s belongs to trajectory s mod T.
            by_shot = jnp.moveaxis(rounds, (0, -2), (-2, -1))
            by_shot = jax.lax.collapse(by_shot, -2)[..., : self.trajectories]
            return jax.lax.collapse(by_shot, -2)[..., : self.shots]
        if len(firsts) == 1:
            return self._round(operands, firsts[0])

        def add(total: jax.Array, first: Any) -> tuple[jax.Array, None]:
            return total + jax.checkpoint(self._round)(operands, first), None

        width, dtype = self.result()
        zeros = for_each_row(jnp.zeros(width, dtype), operands[self.arity])
        return jax.lax.scan(add, zeros, firsts)[0]

    def _round(self, operands: tuple[jax.Array, ...], first: Any) -> jax.Array:
        """The share of the mean, or else the outcomes, of the trajectories from `first` on."""
        assert self.evolve is not None
        (own, shared, *initial), extras = operands[: self.arity], self._extras(operands)
        batch, count = own.shape[:-1], self.at_once
        numbers = first + jnp.arange(count, dtype=np.uint32)
        # Trajectories past the last get no share.
        total = self.trajectories if self.shots is None else self.shots
        shares = (total - numbers + (self.trajectories - 1)) // self.trajectories
        shares = jnp.where(numbers < self.trajectories, shares, 0)
        draws = _DrawsOfTrajectories(count)(*varying_alike(extras.draws, numbers, shares))
        angles = _NoisyAngles(self.evolve.recipe, count, shared.ndim == 1)(own, shared, draws)
        angles = angles.reshape(*batch, count, angles.shape[-1] // count)

        def for_each(x: Any) -> Any:
            return x if x is None or x.ndim == 1 else for_each_row(x[..., None, :], angles)

        initial = [for_each_row(x[..., None, :], angles) for x in initial]
        states = self._states(angles, for_each(shared), *initial)
        values = self.readout(
            states, Extras(draws.reshape(*batch, count, 3), for_each(extras.weights))
        )
        if not self.readout.is_mean:
            return values
        weights = shares.astype(values.dtype)[:, None] / total
        return (values * jnp.expand_dims(weights, range(len(batch)))).sum(-2)


@dataclasses.dataclass(frozen=True)
class _DrawsOfTrajectories(RowOp):
    """From rows' draws, and each trajectory's number and shots, to its draws."""

    count: int
    implementation = None
    shared = 1, 2

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return 3 * self.count, np.dtype(np.uint32)

    def xla(self, *operands: jax.Array) -> jax.Array:
        draws, numbers, shots = operands
        keys = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)), (0, None))(keys_of(draws), numbers)
        shots = jnp.broadcast_to(shots[:, None], (*keys.shape, 1))
        return jnp.concatenate([jax.random.key_data(keys), shots], -1).reshape(len(draws), -1)


@dataclasses.dataclass(frozen=True)
class _NoisyAngles(RowOp):
    """From own and shared angles, and `count` draws a row, to as many sets of own angles."""

    recipe: Recipe
    count: int
    has_shared_vector: bool
    implementation = None

    @property
    def shared(self) -> tuple[int, ...]:
        return (1,) if self.has_shared_vector else ()

    def unshared(self) -> "_NoisyAngles":
        return dataclasses.replace(self, has_shared_vector=False)

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        own = operands[0]
        return self.count * (len(self.recipe.frames.columns) + own.shape[-1]), own.dtype

    def xla(self, *operands: jax.Array) -> jax.Array:
        own, shared, draws = operands
        old = jnp.concatenate([own, jnp.broadcast_to(shared, (len(own), shared.shape[-1]))], 1)
        # A readout folds in small numbers.
        for_errors = jax.vmap(jax.vmap(lambda key: jax.random.fold_in(key, (1 << 31) - 1)))
        keys = for_errors(keys_of(draws.reshape(len(own), self.count, 3)))
        new = error_frames.angles_of(self.recipe.frames, old, keys)
        kept = jnp.broadcast_to(own[:, None], (*keys.shape, own.shape[1]))
        return jnp.concatenate([new, kept], 2).reshape(len(own), -1)
