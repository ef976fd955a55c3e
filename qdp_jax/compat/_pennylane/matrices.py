"""Which of PennyLane's operations run as a matrix, and that matrix."""

from typing import Any

import numpy as np
import pennylane as qml

from qdp_jax._circuits.gates import GATES
from qdp_jax._interop import tensors_in
from qdp_jax.compat._pennylane import exponentials, parameters

# Decomposing these goes through angles that are inexact, and have no derivative in places.
GIVEN = qml.QubitUnitary, qml.SpecialUnitary, qml.DiagonalQubitUnitary
# By name, since versions of PennyLane differ in which they have.
_CONTROLLED = {
    "Controlled",
    "ControlledOp",
    "ControlledOp2",
    "ControlledQubitUnitary",
    "MultiControlledX",
}
_PLAIN_GATES = {getattr(qml, kind.pennylane) for kind in GATES.values() if kind.pennylane}


def is_matrix(op: Any) -> bool:
    if isinstance(op, (*GIVEN, qml.Projector)) or is_controlled_matrix(op):
        return True
    return op.has_matrix and _lacks_right_gates(op)


def is_controlled_matrix(op: Any) -> bool:
    """Whether it is a controlled gate whose decomposition would be long, or inexact."""
    kind = type(op)
    if kind.__name__ not in _CONTROLLED or not kind.__module__.startswith("pennylane."):
        return False
    if not op.base.has_matrix:
        return isinstance(op.base, GIVEN)
    most = 1 if len(op.control_wires) == 1 else 2
    if isinstance(op.base, GIVEN) or 1 <= len(op.base.wires) <= most:
        return True
    return _lacks_right_gates(op)


def _lacks_right_gates(op: Any) -> bool:
    return exponentials.inside(op) is not None or _is_fixed_root(op) or not op.has_decomposition


def _is_fixed_root(op: Any) -> bool:
    """Whether it holds a fractional power that `default.qubit` takes by its principal value.

    The decomposition multiplies the angle instead, which for a large angle is another root.
    `default.qubit` uses that one only where the angle is trained.
    """
    if not isinstance(op, qml.ops.SymbolicOp):
        return False
    if isinstance(op, qml.ops.Pow):
        if any(map(qml.math.requires_grad, (op.z, *op.data))):
            return False
        if np.any(np.real(qml.math.toarray(op.z)) % 1):
            return True
    return _is_fixed_root(op.base)


def has_real_generator(op: Any) -> bool:
    return not parameters.has_complex_type(parameters.tensor(op.data[0]))


def is_unitary(op: Any, values: Any, real: np.dtype) -> bool:
    """Whether the operation's matrix is, to rounding. Under `jit` its class has to say so."""
    if isinstance(op, qml.Projector):
        return False
    if tensors_in.is_torch(values):
        from qdp_jax._interop import torch_batching

        if torch_batching.is_transforming():
            # Its values cannot be read.
            return False
    if (known := parameters.known_value(values)) is None:
        return isinstance(op, (*GIVEN, qml.ops.Evolution)) or type(op) in _PLAIN_GATES
    errors = known @ known.conj().mT - np.eye(known.shape[-1])
    return bool(np.all(np.abs(errors) <= 100 * np.finfo(real).eps))


def matrix(op: Any) -> Any:
    """(..., 2**k, 2**k), in the framework of the operation's parameters."""
    if exponentials.is_trained_by_autograd(op):
        return exponentials.autograd_matrix(op)
    return op.matrix() if op.has_matrix else np.asarray(op.sparse_matrix().toarray())
