"""Which of PennyLane's operations run as they are, and the decomposition of the others."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import pennylane as qml
from pennylane.devices import preprocess
from pennylane.exceptions import DecompositionUndefinedError

from qdp_jax._circuits.gates import GATES
from qdp_jax.compat._pennylane import exponentials, matrices, noise, parameters

# By exact type: an operation of the user's own may share a name with one, or derive from it.
TABLE = {getattr(qml, kind.pennylane): kind for kind in GATES.values() if kind.pennylane}
_OTHER_GATES = qml.MultiRZ, qml.PauliRot, qml.CRot, qml.GlobalPhase, qml.Identity
_ALWAYS_SUPPORTED = {*TABLE, *_OTHER_GATES, *noise.CHANNELS, qml.AngleEmbedding, qml.IQPEmbedding}
# What PennyLane's graph-based decomposition may aim for.
_TARGETS = {
    kind.__name__
    for kind in (*TABLE, *_OTHER_GATES, *matrices.GIVEN, *noise.CHANNELS, qml.StatePrep)
}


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
    if kind is qml.ApproxTimeEvolution:
        weights = op.hyperparameters["hamiltonian"].pauli_rep.values()
        return not qml.math.ndim(op.data[-1]) and all(map(parameters.is_constant_scalar, weights))
    if kind is qml.AllSinglesDoubles:
        groups = op.hyperparameters["singles"] + op.hyperparameters["doubles"]
        is_inside = {wire for group in groups for wire in group} <= set(op.wires)
        return is_inside and set(op.hyperparameters["hf_state"]) <= {0, 1}
    if exponentials.is_rotation(op):
        return False
    return isinstance(op, qml.StatePrep) or matrices.is_matrix(op)


def decomposed(tape: Any) -> Any:
    """The tape with only operations that are supported."""
    if not qml.decomposition.enabled_graph():
        # PennyLane's own loop is slower, and is left to word the error.
        with contextlib.suppress(DecompositionUndefinedError, RecursionError):
            return _with_plain_decompositions(tape)
    (result,), _ = preprocess.decompose.tape_transform(
        tape,
        is_supported,
        decomposer=_decomposition,
        target_gates=_TARGETS,
        num_work_wires=0,
        name="qdp_jax.qubit",
    )
    return result


def _with_plain_decompositions(tape: Any) -> Any:
    first = tape.operations[:1]
    kept = first if first and isinstance(first[0], qml.operation.StatePrepBase) else []
    with qml.QueuingManager.stop_recording():
        listed = kept + _expanded(tape.operations[len(kept) :])
    is_same = len(listed) == len(tape.operations) and all(
        map(operator.is_, listed, tape.operations)
    )
    return tape if is_same else tape.copy(operations=listed)


def _expanded(listed: Sequence[Any]) -> list[Any]:
    results = []
    for op in listed:
        if is_supported(op):
            results.append(op)
        else:
            results += _expanded(_decomposition(op))
    return results


def _decomposition(op: Any) -> list[Any]:
    return [exponentials.as_rotation(op)] if exponentials.is_rotation(op) else op.decomposition()
