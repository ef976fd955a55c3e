"""Computes a circuit's states: one compiled program for each arrangement of gates."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits import angles
from qdp_jax._circuits.evolve import Evolve
from qdp_jax._circuits.gates import Gate, parts_of
from qdp_jax._circuits.schedule import Phases, Schedule, schedule
from qdp_jax._core import checks, programs
from qdp_jax._core.row_sharding import varying_alike
from qdp_jax.pallas_kernels.circuit.steps import MAX_ANGLES


class Options(NamedTuple):
    """`Circuit`'s checked arguments."""

    qubits: int
    order: str
    dtype: str | None
    invalid: str
    implementation: str | None

    @property
    def bits(self) -> tuple[int, ...]:
        """The bit of the index that each wire is."""
        return tuple(range(self.qubits))[:: 1 if self.order == "little" else -1]


def final_states(
    options: Options, gates: tuple[Gate, ...], values: Sequence[Any], initial: Any, phases: Phases
) -> jax.Array:
    """`values` has the angles of each gate that takes some. `phases` says what may be left out."""
    given = [] if initial is None else [initial]
    precision = angles.default_dtype([*values, *given])
    dtype = checks.state_dtype(options.dtype, precision, False, "a circuit")
    if given and not gates:
        return jnp.asarray(initial, dtype)
    own, shared, columns = angles.arranged([gate for gate in gates if gate.has_angles], values)
    real = jax.dtypes.canonicalize_dtype(np.promote_types(precision, np.finfo(dtype).dtype))
    program = _Program(options, gates, columns, phases, dtype, real)
    return programs.run(_evolved, (program,), own, shared, given)


class _Program(NamedTuple):
    options: Options
    gates: tuple[Gate, ...]
    columns: angles.Columns
    phases: Phases
    dtype: np.dtype
    angle_dtype: np.dtype


def _evolved(
    program: _Program, own: list[jax.Array], shared: list[jax.Array], initial: list[jax.Array]
) -> jax.Array:
    options, gates, columns, phases, dtype, real = program
    initial = [x.astype(dtype) for x in initial]
    operands = angles.operands(own, shared, initial, columns.own_ranks, real)
    if (count := operands[0].shape[-1] + len(operands[1])) > MAX_ANGLES:
        raise ValueError(f"A circuit has at most {MAX_ANGLES:,} angles a row, got {count:,}.")
    plan = _schedule(gates, columns.first_of_gate, options.bits, not initial, phases)
    return Evolve(plan, dtype, options.invalid, options.implementation)(*varying_alike(*operands))


@functools.lru_cache(32)
def _schedule(
    gates: tuple[Gate, ...],
    first_columns: tuple[int, ...],
    bits: tuple[int, ...],
    from_zero: bool,
    phases: Phases,
) -> Schedule:
    columns = iter(first_columns)
    parts = (
        part for gate in gates for part in parts_of(gate, next(columns) if gate.has_angles else 0)
    )
    return schedule(parts, bits, from_zero, phases)
