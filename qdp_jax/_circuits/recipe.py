"""All that decides a circuit's schedule, which is made once the engine is known."""

import dataclasses
import functools

from qdp_jax._circuits.gates import Gate, parts_of
from qdp_jax._circuits.schedule import Phases, Schedule, schedule


@dataclasses.dataclass(frozen=True)
class Recipe:
    """`first_columns` is for the gates that have angles, and `wires[k]` is bit k of the index."""

    gates: tuple[Gate, ...]
    first_columns: tuple[int, ...]
    wires: tuple[int, ...]
    from_zero: bool
    phases: Phases

    def schedule(self, rotates_directly: bool) -> Schedule:
        return _schedule(self, rotates_directly)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.gates, self.first_columns, self.wires, self.from_zero, self.phases))

    def __hash__(self) -> int:
        return self._hash


@functools.lru_cache(128)
def _schedule(recipe: Recipe, rotates_directly: bool) -> Schedule:
    firsts = iter(recipe.first_columns)
    parts = (
        part
        for gate in recipe.gates
        for part in parts_of(gate, next(firsts) if gate.angles_per_place else 0, rotates_directly)
    )
    return schedule(parts, recipe.wires, recipe.from_zero, recipe.phases)
