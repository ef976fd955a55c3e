"""Runs a readout's job on all rows at once, or a chunk at a time if their states do not fit."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.jobs import Job, NoisyJob, Readout
from qdp_jax._circuits.schedule import Phases
from qdp_jax._circuits.states import Contents
from qdp_jax._core import checks, chunks, devices, memory, programs
from qdp_jax._core.primitive import Kernel, RowOp
from qdp_jax._core.row_sharding import for_each_row, varying_alike

# Larger chunks are no faster.
_MOST_CHUNK_BYTES = 3 << 30
_MOST_DRAWS = (1 << 31) - 1


class Randomness(NamedTuple):
    """A readout's arguments of these names, checked. `trajectories` is None without noise."""

    key: Any
    shots: int | None
    trajectories: int | None

    @staticmethod
    def of(contents: Contents, key: Any, shots: Any, trajectories: Any) -> "Randomness":
        shots, trajectories = _count("shots", shots), _count("trajectories", trajectories)
        if key is None and (shots is not None or contents.is_noisy):
            cause = "`shots` need" if shots else "A noisy circuit needs"
            raise ValueError(f"{cause} a `key`, such as jax.random.key(0).")
        if contents.is_noisy and shots is None and trajectories is None:
            raise ValueError("A noisy circuit needs `trajectories` or `shots`, to average over.")
        if not any(gate.is_noisy and any(gate.places) for gate in contents.gates):
            return Randomness(None if shots is None else key, shots, None)
        return Randomness(key, shots, min(x for x in (shots, trajectories) if x is not None))

    @property
    def shots_at_once(self) -> int | None:
        """The most that one state gets."""
        return self.shots and -(-self.shots // (self.trajectories or 1))


def _count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if (count := checks.whole_number(name, value, 1)) > _MOST_DRAWS:
        raise MemoryError(
            f"{count:,} {name} need {4 * count:,} bytes for each row, and the limit is "
            f"{_MOST_DRAWS:,} at a time."
        )
    return count


class _Budget(NamedTuple):
    """A batch of up to `whole` bytes goes through at once, and a larger one in chunks."""

    whole: int
    chunk: int


@dataclasses.dataclass(frozen=True)
class _Measured(RowOp):
    job: Job
    whole_rows: int
    chunk_rows: int
    shared: tuple[int, ...] = ()
    implementation = None

    def unshared(self) -> "_Measured":
        return dataclasses.replace(self, shared=())

    @property
    def late_operand(self) -> int | None:
        return None if isinstance(self.job, NoisyJob) else self.job.arity

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return self.job.result()

    def composition(self, *operands: Any) -> Kernel | None:
        first = operands[0]
        shape = first.shape
        if first.sharding.mesh.explicit_axes:
            shape = first.sharding.shard_shape(shape)
        return self.job if math.prod(shape[:-1]) <= self.whole_rows else None

    def xla(self, *operands: jax.Array) -> jax.Array:
        rows = len(operands[0])
        if rows <= self.whole_rows:
            return self.job(*operands)
        cut = chunks.Chunks.of(rows, self.chunk_rows)

        def chunk(corner: jax.Array) -> jax.Array:
            pairs = enumerate(operands)
            return self.job(*(x if k in self.shared else cut.taken(x, corner[0]) for k, x in pairs))

        width, dtype = self.result()
        blank = jnp.zeros((rows, width), dtype)
        return chunks.filled(blank, [(start, 0) for start in cut.starts], chunk)


def measured(
    contents: Contents,
    wires: tuple[int, ...],
    phases: Phases,
    readout: Readout,
    randomness: Randomness,
    memory_limit: Any,
    weights: Any = None,
) -> jax.Array:
    """The readout of the states of `wires`."""
    dtype, rows = contents.dtype, math.prod(contents.batch)
    width, result_type = readout.result(np.finfo(dtype).dtype)
    result_bytes = (
        rows * (width if readout.is_mean else randomness.shots or 0) * result_type.itemsize
    )
    memory.require_beside(contents.leaves, result_bytes, "The results", "Ask for less at a time.")
    memory.require_beside(
        contents.leaves, dtype.itemsize << len(wires), "The states", "Use fewer qubits."
    )

    evolve, operands = contents.evolution(wires, phases)
    shared = () if evolve is None else evolve.shared
    fields = evolve, len(operands), readout, dtype, len(wires), randomness.key is not None
    trajectories = randomness.trajectories
    job = (
        Job(*fields)
        if trajectories is None
        else NoisyJob(*fields, trajectories, 1, randomness.shots)
    )
    budget = _budget(contents, job, rows * (trajectories or 1), memory_limit)
    if isinstance(job, NoisyJob):
        fits = rows * job.trajectories * job.row_bytes <= budget.whole
        most = job.trajectories if fits else max(budget.chunk // job.row_bytes, 1)
        job = dataclasses.replace(job, at_once=chunks.Chunks.of(job.trajectories, most).size)
    if randomness.key is not None:
        draws = programs.run(_draws, (contents.batch, randomness.shots or 0), randomness.key)
        operands.append(for_each_row(draws, operands[0]))
    if weights is not None:
        shared = (*shared, len(operands))
        operands.append(weights)

    whole_rows, chunk_rows = (max(size // job.row_bytes, 1) for size in budget)
    op = _Measured(job, whole_rows, chunk_rows, shared)
    # Under `vmap` or `jit` the batch may yet grow.
    if rows > op.whole_rows or contents.is_staged:
        return op(*varying_alike(*map(jnp.asarray, operands)))
    return programs.run(_run, (job,), *operands) if isinstance(job, NoisyJob) else job(*operands)


def _run(job: Job, *operands: jax.Array) -> jax.Array:
    return job(*operands)


def _draws(batch: tuple[int, ...], shots: int, key: jax.Array) -> jax.Array:
    words = jax.random.bits(key, (*batch, 2), np.uint32)
    return jnp.concatenate([words, jnp.full((*batch, 1), shots, np.uint32)], -1)


def _budget(contents: Contents, job: Job, rows: int, memory_limit: Any) -> _Budget:
    limit = chunks.checked_limit(memory_limit)
    if memory_limit is not None and job.row_bytes > limit:
        raise chunks.too_small(f"One of the {job.qubits}-qubit states", job.row_bytes, limit)
    # Chunks cost a gradient a second forward pass, so by default they wait until memory is short.
    whole = 3 * limit if memory_limit is None else limit
    is_concrete = not any(isinstance(x, jax.core.Tracer) for x in contents.leaves)
    device = devices.sole_device(contents.leaves) if is_concrete else None
    needed = min(rows * job.row_bytes, whole)
    if device is not None and (free := memory.free_if_short(needed, device)) is not None:
        whole = limit = min(limit, free // 2)
    return _Budget(whole, min(limit, _MOST_CHUNK_BYTES))
