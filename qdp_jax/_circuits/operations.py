"""The operations that hand a schedule, or Pauli products, to an engine."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.engines.interface import Engine, Inputs, Wanted
from qdp_jax._circuits.engines.native import NativeEngine
from qdp_jax._circuits.engines.plain import PlainEngine
from qdp_jax._circuits.observables import Pauli
from qdp_jax._circuits.recipe import Recipe
from qdp_jax._core.primitive import Kernel, RowOp
from qdp_jax.pallas_kernels.backend.target import Target


class _EngineOp(RowOp):
    """An operation that every engine has, forward and backward."""

    @abc.abstractmethod
    def forward(self, engine: Engine, *operands: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def backward(self, engine: Engine, positions: Sequence[int], *operands: jax.Array) -> Any: ...

    def xla(self, *operands: jax.Array) -> jax.Array:
        return self.forward(PlainEngine(), *operands)

    def kernel(self) -> Kernel:
        return lambda target, *operands: self.forward(_engine_for(target), *operands)

    def pull_back(self) -> Kernel:
        return lambda target, *arguments: self.backward(_engine_for(target), *arguments)

    def native(self) -> Kernel:
        return functools.partial(self.forward, NativeEngine())

    def native_pull_back(self) -> Kernel:
        return functools.partial(self.backward, NativeEngine())

    @property
    def compiles_itself(self) -> bool:
        return True


def _engine_for(target: Target | None) -> Engine:
    if target is None:
        return PlainEngine()
    # Pallas is slow to import, and a CPU does without it.
    from qdp_jax._circuits.engines.gpu import GpuEngine

    return GpuEngine(target)


@dataclasses.dataclass(frozen=True)
class Evolve(_EngineOp):
    """From the fields of `Inputs` to the final states."""

    recipe: Recipe
    dtype: np.dtype
    invalid: str
    implementation: str | None
    has_shared_vector: bool = True

    @property
    def shared(self) -> tuple[int, ...]:
        return (Inputs._fields.index("shared"),) if self.has_shared_vector else ()

    def unshared(self) -> "Evolve":
        return dataclasses.replace(self, has_shared_vector=False)

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return 1 << len(self.recipe.wires), self.dtype

    @property
    def _fill(self) -> float:
        return 0 if self.invalid == "zero" else np.nan

    def forward(self, engine: Engine, *operands: jax.Array) -> jax.Array:
        schedule = self.recipe.schedule(engine.rotates_directly)
        return engine.states(schedule, Inputs(*operands), self.dtype, self._fill)

    def backward(self, engine: Engine, positions: Sequence[int], *operands: jax.Array) -> list[Any]:
        *given, states, cotangents = operands
        inputs = Inputs(*given)
        wanted = Wanted(*(k in positions for k in range(len(Wanted._fields))))
        schedule = self.recipe.schedule(engine.rotates_directly)
        results = engine.pull_back(schedule, inputs, wanted, self._fill, states, cotangents)
        return [results[k] for k in positions]


@dataclasses.dataclass(frozen=True)
class Expectations(_EngineOp):
    """From complex states to ⟨ψ|P|ψ⟩ for each of `paulis`."""

    paulis: tuple[Pauli, ...]
    implementation: str | None

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return len(self.paulis), jnp.finfo(operands[0].dtype).dtype

    def forward(self, engine: Engine, *operands: jax.Array) -> jax.Array:
        return engine.expectations(self.paulis, *operands)

    def backward(
        self, engine: Engine, positions: Sequence[int], *operands: jax.Array
    ) -> list[jax.Array]:
        states, _values, cotangents = operands
        return [engine.pull_back_expectations(self.paulis, states, cotangents)]
