"""Computes a circuit's states: joins its angles, schedules its gates, and binds the operation."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits import columns
from qdp_jax._circuits.angles import default_dtype
from qdp_jax._circuits.gates import Gate, parts_of
from qdp_jax._circuits.operations import Evolve
from qdp_jax._circuits.schedule import Phases, Schedule, schedule
from qdp_jax._core import checks, devices, memory
from qdp_jax._core.row_sharding import varying_alike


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
        bits = range(self.qubits)
        return tuple(bits if self.order == "little" else reversed(bits))


class Contents(NamedTuple):
    """A circuit's gates, an array for each of those that has angles, and any initial states."""

    gates: tuple[Gate, ...]
    angles: tuple[Any, ...]
    initial: Any


def final_states(
    options: Options, contents: Contents, batch: tuple[int, ...], phases: Phases
) -> jax.Array:
    """(*batch, 2**n) states. `phases` says what may be left out."""
    gates, angles, initial = contents
    with_angles = [gate for gate in gates if gate.angles_per_place]
    given = [] if initial is None else [initial]
    # Integers count as float32, which any other type of angle outranks.
    typed = [
        np.zeros((), np.float32) if gate.were_integers else x
        for gate, x in zip(with_angles, angles, strict=True)
    ]
    precision = default_dtype([*typed, *given])
    dtype = checks.state_dtype(options.dtype, precision, False, "a circuit")
    if given and not gates:
        return jnp.asarray(initial, dtype)
    real = jax.dtypes.canonicalize_dtype(np.promote_types(precision, np.finfo(dtype).dtype))

    leaves = [*angles, *given]
    memory.require_beside(leaves, math.prod(batch) * dtype.itemsize << options.qubits, "The states")
    joins_on_host = devices.is_one_cpu_implied(leaves)
    # Padding lets circuits share compiled code, which a jitted function has for itself.
    is_staged = any(
        isinstance(x, jax.core.Tracer) and x.to_concrete_value() is None for x in leaves
    )
    arranged = columns.arranged(with_angles, angles, pads=joins_on_host and not is_staged)
    if joins_on_host:
        inputs = columns.joined_on_host(arranged, given, batch, real, dtype)
    else:
        inputs = varying_alike(*columns.joined(arranged, given, real, dtype))
    plan = _schedule(gates, arranged.first_of_gate, options.bits, not given, phases)
    return Evolve(plan, dtype, options.invalid, options.implementation)(*inputs)


@functools.lru_cache(32)
def _schedule(
    gates: tuple[Gate, ...],
    first_columns: Sequence[int],
    bits: tuple[int, ...],
    from_zero: bool,
    phases: Phases,
) -> Schedule:
    firsts = iter(first_columns)
    parts = (
        part
        for gate in gates
        for part in parts_of(gate, next(firsts) if gate.angles_per_place else 0)
    )
    return schedule(parts, bits, from_zero, phases)
