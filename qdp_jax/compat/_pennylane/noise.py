"""PennyLane's channels that are mixtures of Pauli products."""

import math
from typing import Any

import pennylane as qml
from pennylane.exceptions import DeviceError

from qdp_jax._circuits import channels
from qdp_jax._circuits.gates import Gate
from qdp_jax.compat._pennylane import parameters

CHANNELS = qml.DepolarizingChannel, qml.BitFlip, qml.PhaseFlip, qml.PhaseDamping, qml.PauliError


def is_noisy(tape: Any) -> bool:
    return not set(map(type, tape.operations)).isdisjoint(CHANNELS)


def gates_of(op: Any, wires: tuple[int, ...]) -> list[Gate]:
    strength, kind = _strength(op), type(op)
    if kind is qml.PauliError:
        letters = zip(op.hyperparameters["operators"], wires, strict=True)
        errors = {" ".join(f"{letter}{wire}" for letter, wire in letters): strength}
    elif kind is qml.DepolarizingChannel:
        errors = {f"{letter}{wires[0]}": strength / 3 for letter in "XYZ"}
    elif kind is qml.PhaseDamping:
        errors = {f"Z{wires[0]}": (1 - math.sqrt(1 - strength)) / 2}
    else:
        errors = {f"{'X' if kind is qml.BitFlip else 'Z'}{wires[0]}": strength}
    return channels.pauli_channel(errors, max(wires) + 1)


def _strength(op: Any) -> float:
    value = op.data[-1]
    if not isinstance(value, parameters.CONSTANTS):
        if qml.math.is_abstract(value) or qml.math.requires_grad(value):
            raise DeviceError(
                f"The probability of {op.name} must be a constant on qdp_jax.qubit, since "
                "trajectories have no gradient in it."
            )
        value = qml.math.toarray(value)
    return channels.probability(op.name, value)
