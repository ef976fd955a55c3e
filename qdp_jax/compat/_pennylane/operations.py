"""Which of PennyLane's operations run as they are, and the decomposition of the others."""

from typing import Any

import pennylane as qml
from pennylane.devices import preprocess

from qdp_jax._circuits.gates import GATES
from qdp_jax.compat._pennylane import exponentials, matrices

# By exact type: an operation of the user's own may share a name with one, or derive from it.
TABLE = {getattr(qml, kind.pennylane): kind for kind in GATES.values() if kind.pennylane}
_OTHER_GATES = qml.MultiRZ, qml.PauliRot, qml.CRot, qml.GlobalPhase, qml.Identity
_ALWAYS_SUPPORTED = {*TABLE, *_OTHER_GATES, qml.AngleEmbedding, qml.IQPEmbedding}
# What PennyLane's graph-based decomposition may aim for.
_TARGETS = {kind.__name__ for kind in (*TABLE, *_OTHER_GATES, *matrices.GIVEN, qml.StatePrep)}


def is_supported(op: Any) -> bool:
    """Whether the operation runs as it is. PennyLane decomposes the others."""
    kind = type(op)
    if kind in _ALWAYS_SUPPORTED:
        return True
    if kind in (qml.StronglyEntanglingLayers, qml.BasicEntanglerLayers):
        (gate,) = (value for name, value in op.hyperparameters.items() if name != "ranges")
        if kind is qml.BasicEntanglerLayers:
            return gate in (qml.RX, qml.RY, qml.RZ)
        return gate in (qml.CNOT, qml.CY, qml.CZ)
    if exponentials.is_rotation(op):
        return False
    return isinstance(op, qml.StatePrep) or matrices.is_matrix(op)


def decomposed(tape: Any) -> Any:
    """The tape with only operations that are supported."""
    (result,), _ = preprocess.decompose.tape_transform(
        tape,
        is_supported,
        decomposer=_decomposition,
        target_gates=_TARGETS,
        num_work_wires=0,
        name="qdp_jax.qubit",
    )
    return result


def _decomposition(op: Any) -> list[Any]:
    with qml.QueuingManager.stop_recording():
        return (
            [exponentials.as_rotation(op)] if exponentials.is_rotation(op) else op.decomposition()
        )
