"""`qml.snapshots`, with each snapshot on all of the circuit's wires, as on `default.qubit`."""

from collections.abc import Sequence
from typing import Any

import pennylane as qml


@qml.transform
def record(tape: Any, recorded: dict[Any, Any]) -> Any:
    """Runs the circuit up to each snapshot as well, and puts those results in `recorded`."""
    gates: list[Any] = []
    tapes, tags = [], []
    for op in tape.operations:
        if not isinstance(op, qml.Snapshot):
            gates.append(op)
            continue
        measurement, shots = op.hyperparameters["measurement"], op.hyperparameters["shots"]
        shots = tape.shots if shots == "workflow" else shots
        tapes.append(tape.copy(operations=list(gates), measurements=[measurement], shots=shots))
        tags.append(op.tag)

    def store(results: Sequence[Any]) -> Any:
        for tag, result in zip(tags, results[:-1], strict=True):
            if tags.count(tag) > 1:
                recorded.setdefault(tag, []).append(result)
            else:
                recorded[tag] = result
        return results[-1]

    return [*tapes, tape.copy(operations=gates)], store
