"""What measurements with and without shots have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

import pennylane as qml
from pennylane.measurements import (
    ShadowExpvalMP,
)

Numbers = Mapping[Any, int]


def renumbered(measurement: Any, numbers: Numbers) -> Any:
    mapped = measurement.map_wires(numbers)
    if isinstance(mapped, ShadowExpvalMP):
        # Its `map_wires` leaves its observables on their old wires.
        is_one = isinstance(mapped.H, qml.operation.Operator)
        mapped.H = (
            mapped.H.map_wires(numbers) if is_one else [h.map_wires(numbers) for h in mapped.H]
        )
    return mapped


def unsupported_with_noise(measurement: Any) -> Exception:
    return qml.exceptions.DeviceError(
        f"{measurement} is not supported with noise on qdp_jax.qubit, which then measures only "
        "wires and sums of Pauli products. Use default.mixed."
    )


def by_qubit(states: Any) -> Any:
    qubits = states.shape[-1].bit_length() - 1
    return qml.math.reshape(states, (*states.shape[:-1], *(2,) * qubits))


def one_or_all(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)
