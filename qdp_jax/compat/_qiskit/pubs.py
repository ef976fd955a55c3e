"""What both primitives do with their pubs: gather them by circuit, and hand back a job."""

import math
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from qiskit.primitives import BasePrimitiveJob, PrimitiveResult
from qiskit.providers import JobStatus

from qdp_jax.compat._qiskit.programs import Program, program_of

Seed = np.random.Generator | int | None


class Member(NamedTuple):
    """A pub's place in its run, and its values as (bindings, parameters)."""

    place: int
    pub: Any
    rows: np.ndarray


def by_program(pubs: Sequence[Any]) -> dict[Program, list[Member]]:
    """The pubs of equal circuits together. Whatever cannot run is refused before anything does."""
    known: dict[int, tuple[Program, tuple[str, ...]]] = {}
    groups: dict[Program, list[Member]] = {}
    for place, pub in enumerate(pubs):
        if id(pub.circuit) not in known:
            names = tuple(parameter.name for parameter in pub.circuit.parameters)
            known[id(pub.circuit)] = program_of(pub.circuit), names
        program, names = known[id(pub.circuit)]
        groups.setdefault(program, []).append(Member(place, pub, _rows(pub, names)))
    return groups


def _rows(pub: Any, names: tuple[str, ...]) -> np.ndarray:
    bindings = pub.parameter_values
    given = [name for key in bindings.data for name in key]
    if sorted(given) != sorted(names):
        raise ValueError(f"The circuit's parameters are {list(names)}, but the pub binds {given}.")
    count = math.prod(bindings.shape)
    parts = [values.reshape(count, len(key)) for key, values in bindings.data.items()]
    rows = np.concatenate([np.zeros((count, 0)), *parts], axis=1)
    column_of = {name: column for column, name in enumerate(given)}
    return rows[:, [column_of[name] for name in names]]


class FinishedJob(BasePrimitiveJob):
    """The work is done in the caller's thread, where JAX's settings such as the device hold."""

    def __init__(self, results: Sequence[Any]) -> None:
        super().__init__(str(uuid.uuid4()))
        self._result = PrimitiveResult(results, metadata={"version": 2})

    def result(self) -> PrimitiveResult:
        return self._result

    def status(self) -> JobStatus:
        return JobStatus.DONE

    def done(self) -> bool:
        return True

    def running(self) -> bool:
        return False

    def cancelled(self) -> bool:
        return False

    def in_final_state(self) -> bool:
        return True

    def cancel(self) -> bool:
        return False
