"""What the GPU's engine and the plain one share.

Both make a step of X products diagonal by a Hadamard transform of every qubit. So for them a
circuit is a chain of phases, with a transform between each two, and perhaps some matrices.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._arithmetic.turns import narrowed, to_turns
from qdp_jax._circuits.engines.interface import Cotangents, Inputs, Wanted
from qdp_jax._circuits.permutation import linearly_indexed
from qdp_jax._circuits.schedule import DirectGate, Schedule, Terms


class Step(NamedTuple):
    terms: Terms
    matrices: Sequence[DirectGate]


def starts_uniform(schedule: Schedule) -> bool:
    """Whether the first step is left out. From |0⟩ it is empty, and its transform is known."""
    has_early_matrix = schedule.direct_gates and schedule.direct_gates[0].step == 0
    return schedule.from_zero and schedule.steps > 1 and not has_early_matrix


def steps_of(schedule: Schedule) -> list[Step]:
    matrices: list[list[DirectGate]] = [[] for _ in range(schedule.steps)]
    for gate in schedule.direct_gates:
        matrices[gate.step].append(gate)
    steps = list(map(Step, schedule.by_step(), matrices))
    return steps[1:] if starts_uniform(schedule) else steps


def start(schedule: Schedule, inputs: Inputs, dtype: np.dtype) -> jax.Array:
    if inputs.initial is not None:
        return linearly_indexed(inputs.initial, schedule.sources)
    shape = len(inputs.own), 1 << schedule.qubits
    if starts_uniform(schedule):
        return jnp.full(shape, 2 ** (-schedule.qubits / 2), dtype)
    return zero_states(shape, dtype)


def zero_states(shape: tuple[int, int], dtype: np.dtype) -> jax.Array:
    return (jax.lax.broadcasted_iota(jnp.int32, shape, 1) == 0).astype(dtype)


def to_undo(steps: Sequence[Step], wanted: Wanted, own_columns: int) -> Sequence[Step]:
    """The steps from the first that a wanted cotangent depends on."""
    for number, (terms, matrices) in enumerate(steps):
        columns = np.array([*terms.column[terms.multiple != 0], *(x.column for x in matrices)])
        if wanted.initial or np.where(columns < own_columns, wanted.own, wanted.shared).any():
            return steps[number:]
    return []


def quarter_turns(angles: jax.Array, dtype: np.dtype) -> jax.Array:
    """A quarter of each angle, in signed turns as wide as a real part of `dtype`."""
    turns = to_turns(Fraction(1, 4), jax.lax.stop_gradient(jnp.atleast_2d(angles)))
    return narrowed(turns, np.dtype(f"int{jnp.finfo(dtype).bits}"))


def finite_rows(values: jax.Array) -> jax.Array:
    """(rows, 1) flags, or (1, 1) for a vector."""
    return jnp.isfinite(jnp.atleast_2d(values)).all(1, keepdims=True)


def counted_rows(inputs: Inputs) -> jax.Array:
    """The rows that add to a gradient, if the shared angles are finite."""
    if inputs.initial is None:
        return finite_rows(inputs.own)
    return finite_rows(inputs.own) & finite_rows(inputs.initial[:, :1])


def add_to_angles(
    total: jax.Array, first_column: int, gradients: jax.Array, columns: Any, multiples: Any
) -> jax.Array:
    """Adds the gradients in terms' phases to those in the angles from `first_column` on."""
    count = total.shape[1]
    change = gradients.astype(total.dtype) * multiples[None].astype(total.dtype) / 4
    xp: Any = np if isinstance(columns, np.ndarray) else jnp
    places = xp.where(multiples != 0, columns - first_column, -1)
    used = np.flatnonzero((places >= 0) & (places < count)) if xp is np else None
    if used is None or len(set(places[used])) < len(used):
        return total.at[:, places].add(change, mode="drop", wrap_negative_indices=False)
    # Outside a loop the terms are known, and a gather takes two launches fewer than a scatter.
    sources = np.full(count, len(places))
    sources[places[used]] = used
    return total + jnp.take(change, sources, 1, fill_value=0)


def zero_totals(inputs: Inputs, wanted: Wanted) -> dict[int, jax.Array]:
    """Two-dimensional zeros for each wanted array of angles, by the number of its first column."""
    totals = {}
    if wanted.own:
        totals[0] = jnp.zeros_like(inputs.own)
    if wanted.shared:
        totals[inputs.own.shape[1]] = jnp.zeros_like(jnp.atleast_2d(inputs.shared))
    return totals


def added_totals(
    totals: dict[int, jax.Array], of_own: jax.Array, of_shared: jax.Array
) -> dict[int, jax.Array]:
    return {
        first: total + (of_own if first == 0 else jnp.atleast_2d(of_shared))
        for first, total in totals.items()
    }


def as_cotangents(
    schedule: Schedule,
    inputs: Inputs,
    wanted: Wanted,
    fill: float,
    totals: dict[int, jax.Array],
    of_start: jax.Array,
) -> Cotangents:
    results = Cotangents(
        totals[0] if wanted.own else None,
        totals[inputs.own.shape[1]].reshape(inputs.shared.shape) if wanted.shared else None,
        linearly_indexed(of_start, schedule.destinations) if wanted.initial else None,
    )
    if fill == 0:
        return results
    is_finite = jnp.isfinite(inputs.shared)
    if inputs.shared.ndim == 1:
        return jax.tree.map(lambda x: jnp.where(is_finite.all(), x, fill), results)
    if results.shared is None:
        return results
    return results._replace(shared=jnp.where(is_finite, results.shared, fill))
