"""All that decides a circuit's schedule, which is made once the engine is known."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from qdp_jax._circuits.error_frames import Frames, frames_of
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
    def has_errors(self) -> bool:
        """Whether noise acts on the state. The schedule then reads the angles of `frames`."""
        return any(gate.is_noisy and any(gate.places) for gate in self.gates)

    @property
    def frames(self) -> Frames:
        return _frames(self)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.gates, self.first_columns, self.wires, self.from_zero, self.phases))

    def __hash__(self) -> int:
        return self._hash


def _parts(recipe: Recipe, rotates_directly: bool) -> Iterator[Any]:
    firsts = iter(recipe.first_columns)
    for gate in recipe.gates:
        yield from parts_of(gate, next(firsts) if gate.angles_per_place else 0, rotates_directly)


@functools.lru_cache(32)
def _frames(recipe: Recipe) -> Frames:
    return frames_of(_parts(recipe, False), recipe.wires)


@functools.lru_cache(128)
def _schedule(recipe: Recipe, rotates_directly: bool) -> Schedule:
    parts = _frames(recipe).parts if recipe.has_errors else _parts(recipe, rotates_directly)
    return schedule(parts, recipe.wires, recipe.from_zero, recipe.phases)
