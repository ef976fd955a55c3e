"""What every engine does. The arguments have been checked, and the batch is not empty."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from qdp_jax._circuits.observables import Pauli
from qdp_jax._circuits.schedule import Schedule


class Inputs(NamedTuple):
    """What a schedule reads.

    Attributes:
        own: Each row's own angles, (rows, R). The entries of matrices count as angles.
        shared: The other angles, (S,). If `vmap` maps over them they are (rows, S).
        initial: The initial states, (rows, 2**n), unless the schedule starts from |0⟩.
    """

    own: jax.Array
    shared: jax.Array
    initial: jax.Array | None = None


class Wanted(NamedTuple):
    """Which of the inputs a cotangent is asked for."""

    own: bool
    shared: bool
    initial: bool


class Cotangents(NamedTuple):
    """A cotangent for each wanted input, with its shape and type. The others are None."""

    own: jax.Array | None
    shared: jax.Array | None
    initial: jax.Array | None


class Engine(abc.ABC):
    # Whether its schedules have rotations among their direct gates, or only matrices.
    rotates_directly = False

    @abc.abstractmethod
    def states(self, schedule: Schedule, inputs: Inputs, dtype: np.dtype, fill: float) -> jax.Array:
        """The final states. A row with an angle that is not finite is all `fill`, 0 or NaN."""

    @abc.abstractmethod
    def pull_back(
        self,
        schedule: Schedule,
        inputs: Inputs,
        wanted: Wanted,
        fill: float,
        states: jax.Array,
        cotangents: jax.Array,
    ) -> Cotangents:
        """Undoes each step on the final states and their cotangents, and stores nothing for each.

        A row adds nothing if one of its angles is not finite, or if its initial state is NaN.
        But if `fill` is NaN, such an angle that all rows share makes every cotangent NaN, like the
        loss. If `vmap` maps over the shared angles they may be a row's data, which a loss can
        leave out, so then only that angle's own cotangent is NaN.
        """

    @abc.abstractmethod
    def expectations(self, paulis: Sequence[Pauli], states: jax.Array) -> jax.Array:
        """⟨ψ|P|ψ⟩ for each state and product, (rows, len(paulis))."""

    @abc.abstractmethod
    def pull_back_expectations(
        self, paulis: Sequence[Pauli], states: jax.Array, cotangents: jax.Array
    ) -> jax.Array:
        """The cotangent of the states, given that of their expectations."""
