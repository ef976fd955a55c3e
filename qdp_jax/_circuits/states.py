"""From a circuit's gates and angles to the operation that gives its states, and its operands."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits import columns, matrices
from qdp_jax._circuits.angles import default_dtype
from qdp_jax._circuits.gates import UNITARY, Gate
from qdp_jax._circuits.operations import Evolve
from qdp_jax._circuits.recipe import Recipe
from qdp_jax._circuits.schedule import Phases
from qdp_jax._core import backends, checks, devices, memory
from qdp_jax._core.row_sharding import for_each_row, varying_alike


class Options(NamedTuple):
    """`Circuit`'s checked arguments."""

    qubits: int
    order: str
    dtype: str | None
    invalid: str
    implementation: str | None


class Evolution(NamedTuple):
    """The states are `op(*operands)`, or the one operand if there is no gate to apply."""

    op: Evolve | None
    operands: list[jax.Array]

    def states(self) -> jax.Array:
        return self.operands[0] if self.op is None else self.op(*self.operands)


@dataclasses.dataclass(frozen=True)
class Contents:
    """A circuit's gates, an array for each of those that has angles, and any initial states."""

    options: Options
    gates: tuple[Gate, ...]
    angles: tuple[Any, ...]
    initial: Any
    batch: tuple[int, ...]

    @property
    def leaves(self) -> list[Any]:
        return [*self.angles] if self.initial is None else [*self.angles, self.initial]

    @property
    def is_staged(self) -> bool:
        """Whether a transformation such as `jit` or `vmap` hides some of the values."""
        return any(map(_is_staged, self.leaves))

    @property
    def is_noisy(self) -> bool:
        return any(gate.is_noisy for gate in self.gates)

    @functools.cached_property
    def dtype(self) -> np.dtype:
        return checks.state_dtype(self.options.dtype, self._precision(), False, "a circuit")

    def _precision(self) -> np.dtype:
        # Weak arrays count as float32, which any other type of angle outranks.
        typed = [
            np.zeros((), np.float32) if gate.is_weak else x
            for gate, x in zip(self._with_angles(), self.angles, strict=True)
        ]
        return default_dtype(typed if self.initial is None else [*typed, self.initial])

    def _with_angles(self) -> list[Gate]:
        return [gate for gate in self.gates if gate.angles_per_place]

    def held_constant(self) -> "Contents":
        """The same without derivatives."""

        def constant(x: Any) -> Any:
            return jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x

        return dataclasses.replace(
            self, angles=tuple(map(constant, self.angles)), initial=constant(self.initial)
        )

    def all_wires(self) -> tuple[int, ...]:
        """The wire at each bit of the index."""
        return self._by_bit(range(self.options.qubits))

    def busy_wires(self, also: Iterable[int] = ()) -> tuple[int, ...]:
        """The same without other wires that stay at |0⟩, though with one at least."""
        if self.initial is not None:
            return self.all_wires()
        touched = {wire for gate in self.gates for place in gate.places for wire in place}
        touched.update(also)
        if len(touched) > checks.MAX_QUBITS_PER_DEVICE:
            raise ValueError(
                f"A circuit's gates may touch at most {checks.MAX_QUBITS_PER_DEVICE} wires, got "
                f"{len(touched)}."
            )
        return self._by_bit(sorted(touched) or [0])

    def _by_bit(self, wires: Sequence[int]) -> tuple[int, ...]:
        return tuple(wires if self.options.order == "little" else reversed(wires))

    def states(self) -> jax.Array:
        """(*batch, 2**n) states."""
        qubits = self.options.qubits
        if self.is_noisy:
            raise ValueError(
                "A noisy circuit has no one state. Pass it to a readout such as `expectation`, "
                "with a `key` and `trajectories` or `shots`."
            )
        if qubits > checks.MAX_QUBITS_PER_DEVICE:
            raise ValueError(
                f"A state has 1 to {checks.MAX_QUBITS_PER_DEVICE} qubits, got {qubits}. A readout "
                "such as `expectation` leaves out the wires that no gate touches."
            )
        if self.gates or self.initial is None:
            needed = math.prod(self.batch) * self.dtype.itemsize << qubits
            memory.require_beside(self.leaves, needed, "The states")
        return self.evolution(self.all_wires(), Phases.ALL).states()

    def evolution(self, wires: tuple[int, ...], phases: Phases) -> Evolution:
        """For the states of these wires, by bit. `phases` says what may be left out."""
        if self.initial is not None and not self.gates:
            return Evolution(None, [jnp.asarray(self.initial, self.dtype)])
        if not devices.is_host(devices.default_device()):
            backends.import_pallas()
        first_columns, inputs = self._joined()
        recipe = Recipe(self.gates, first_columns, wires, self.initial is None, phases)
        options, has_shared_vector = self.options, inputs[1].ndim == 1
        op = Evolve(recipe, self.dtype, options.invalid, options.implementation, has_shared_vector)
        return Evolution(op, inputs)

    def _joined(self) -> tuple[tuple[int, ...], list[jax.Array]]:
        """The first column of each gate that has angles, and the fields of `Inputs`."""
        dtype, given = self.dtype, [] if self.initial is None else [self.initial]
        real = np.promote_types(self._precision(), np.finfo(dtype).dtype)
        real = jax.dtypes.canonicalize_dtype(real)
        with_angles, is_staged = self._with_angles(), self.is_staged
        angles = _with_checked_matrices(with_angles, self.angles) if is_staged else self.angles
        # Padding lets circuits share compiled code, which a jitted function has for itself.
        has_no_mesh = devices.have_no_mesh(self.leaves)
        arranged = columns.arranged(with_angles, angles, pads=has_no_mesh and not is_staged)
        if has_no_mesh and (devices.is_host(devices.default_device()) or not is_staged):
            inputs = columns.joined_in_pieces(arranged, given, self.batch, real, dtype)
        else:
            inputs = varying_alike(*columns.joined(arranged, given, real, dtype))
        return arranged.first_of_gate, inputs


@dataclasses.dataclass(frozen=True)
class JoinedContents(Contents):
    """The same for a caller who has joined the angles, which are `Inputs`' own and shared ones."""

    first_columns: tuple[int, ...]

    def _precision(self) -> np.dtype:
        return self.angles[0].dtype

    def _joined(self) -> tuple[tuple[int, ...], list[jax.Array]]:
        own, shared = self.angles
        given = [] if self.initial is None else [jnp.asarray(self.initial, self.dtype)]
        leader = max([own, shared, *given], key=np.ndim)
        own, *given = (
            x if x.ndim == leader.ndim else for_each_row(x, leader) for x in (own, *given)
        )
        return self.first_columns, varying_alike(own, shared, *given)


def _is_staged(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and x.to_concrete_value() is None


def _with_checked_matrices(gates: Sequence[Gate], angles: Sequence[Any]) -> list[Any]:
    """Those whose values were known have been checked as they were placed."""
    pairs = list(zip(gates, angles, strict=True))
    unknown = [x for gate, x in pairs if gate.name == UNITARY and _is_staged(x)]
    checked = matrices.nan_unless_unitary(unknown)
    return [checked.get(id(x), x) for x in angles]
