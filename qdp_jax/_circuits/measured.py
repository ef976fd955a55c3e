"""A readout of a circuit's states, which are made a chunk of rows at a time if they do not fit."""

import abc
import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.operations import Evolve
from qdp_jax._circuits.schedule import Phases
from qdp_jax._circuits.states import Contents
from qdp_jax._core import chunks, devices, memory
from qdp_jax._core.primitive import Kernel, RowOp
from qdp_jax._core.row_sharding import for_each_row, varying_alike

# A backward pass holds the states, their cotangents, and at times a copy.
_STATES_PER_ROW = 3
# Larger chunks are no faster.
_MOST_CHUNK_BYTES = 3 << 30


class Readout(abc.ABC):
    """A hashable function of (..., 2**n) states, and perhaps of one more array."""

    # Whether that array is one vector for all rows, unless `vmap` maps over it.
    shares_its_operand = False

    @abc.abstractmethod
    def __call__(self, states: jax.Array, *operand: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def result(self, real: np.dtype) -> tuple[int, np.dtype]:
        """The width and type of a row's result."""

    @property
    def working_values(self) -> int:
        """The real numbers that it holds for each row, beside those for the states."""
        return 0


class _Budget(NamedTuple):
    """A batch of up to `whole_rows` goes through at once, and a larger one in chunks."""

    whole_rows: int
    chunk_rows: int


@dataclasses.dataclass(frozen=True)
class _Measured(RowOp):
    """From the `arity` operands of `evolve`, or else the states, and then the readout's own."""

    evolve: Evolve | None
    arity: int
    readout: Readout
    real: np.dtype
    budget: _Budget
    has_shared_operand: bool
    implementation = None

    @property
    def shared(self) -> tuple[int, ...]:
        of_evolve = () if self.evolve is None else self.evolve.shared
        return (*of_evolve, self.arity) if self.has_shared_operand else of_evolve

    def unshared(self) -> "_Measured":
        evolve = None if self.evolve is None else self.evolve.unshared()
        return dataclasses.replace(self, evolve=evolve, has_shared_operand=False)

    @property
    def late_operand(self) -> int:
        return self.arity

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return self.readout.result(self.real)

    def composition(self, *operands: Any) -> Kernel | None:
        first = operands[0]
        shape = first.shape
        if first.sharding.mesh.explicit_axes:
            shape = first.sharding.shard_shape(shape)
        return self.at_once if math.prod(shape[:-1]) <= self.budget.whole_rows else None

    def at_once(self, *operands: jax.Array) -> jax.Array:
        states = operands[0] if self.evolve is None else self.evolve(*operands[: self.arity])
        return self.readout(states, *operands[self.arity :])

    def xla(self, *operands: jax.Array) -> jax.Array:
        rows = len(operands[0])
        if rows <= self.budget.whole_rows:
            return self.at_once(*operands)
        cut = chunks.Chunks.of(rows, self.budget.chunk_rows)

        def chunk(corner: jax.Array) -> jax.Array:
            return self.at_once(
                *(
                    x if k in self.shared else cut.taken(x, corner[0])
                    for k, x in enumerate(operands)
                )
            )

        width, dtype = self.result()
        blank = jnp.zeros((rows, width), dtype)
        return chunks.filled(blank, [(start, 0) for start in cut.starts], chunk)


def measured(
    contents: Contents,
    wires: tuple[int, ...],
    phases: Phases,
    readout: Readout,
    operand: Any,
    memory_limit: Any,
) -> jax.Array:
    """The readout of the states of `wires`. `operand` is the readout's own array, or None."""
    dtype, rows = contents.dtype, math.prod(contents.batch)
    real = np.finfo(dtype).dtype
    width, result_type = readout.result(real)
    result_bytes = rows * width * np.dtype(result_type).itemsize
    memory.require_beside(contents.leaves, result_bytes, "The results", "Ask for less at a time.")
    budget = _budget(contents, len(wires), readout, memory_limit)
    evolve, operands = contents.evolution(wires, phases)
    arity, is_shared = len(operands), operand is not None and readout.shares_its_operand
    op = _Measured(evolve, arity, readout, real, budget, is_shared)
    if operand is not None:
        operands.append(operand)
    # Under `vmap` or `jit` the batch may yet grow.
    if rows <= budget.whole_rows and not contents.is_staged:
        return op.at_once(*operands)
    if operand is not None and not is_shared:
        operands[-1] = for_each_row(operand, operands[0])
    return op(*varying_alike(*map(jnp.asarray, operands)))


def _budget(contents: Contents, qubits: int, readout: Readout, memory_limit: Any) -> _Budget:
    state_bytes = contents.dtype.itemsize << qubits
    row_bytes = (
        _STATES_PER_ROW * state_bytes + readout.working_values * contents.dtype.itemsize // 2
    )
    limit = chunks.checked_limit(memory_limit)
    if memory_limit is not None and row_bytes > limit:
        raise chunks.too_small(f"One of the {qubits}-qubit states", row_bytes, limit)
    # Chunks cost a gradient a second forward pass, so by default they wait until memory is short.
    whole = 3 * limit if memory_limit is None else limit
    if not any(isinstance(x, jax.core.Tracer) for x in contents.leaves):
        memory.require_beside(contents.leaves, state_bytes, "The states", "Use fewer qubits.")
        needed = min(math.prod(contents.batch) * row_bytes, whole)
        device = devices.sole_device(contents.leaves)
        if device is not None and (free := memory.free_if_short(needed, device)) is not None:
            whole = limit = min(limit, free // 2)
    return _Budget(max(whole // row_bytes, 1), max(min(limit, _MOST_CHUNK_BYTES) // row_bytes, 1))
