"""Which of PennyLane's operations run as a matrix, and that matrix."""

from typing import Any

import jax
import numpy as np
import pennylane as qml

from qdp_jax.compat._pennylane import frameworks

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


def is_matrix(op: Any) -> bool:
    if isinstance(op, (*GIVEN, qml.Projector)) or is_controlled_matrix(op):
        return True
    return op.has_matrix and (_is_fixed_root(op) or not op.has_decomposition)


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
    return _is_fixed_root(op.base) or not op.has_decomposition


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


def matrix(op: Any) -> Any:
    """(..., 2**k, 2**k), in the framework of the operation's parameters."""
    if not _has_autograd_exponential(op):
        return op.matrix() if op.has_matrix else np.asarray(op.sparse_matrix().toarray())
    # PennyLane's own matrix comes from eigenvectors, and may not even be unitary.
    if isinstance(op, qml.ops.Exp):
        factor = qml.math.reshape(op.coeff, (*qml.math.shape(op.coeff), 1, 1))
        return frameworks.run(_exponential, [factor * matrix(op.base)], "autograd", True)[0]
    if isinstance(op, qml.ops.Adjoint):
        return qml.math.conj(qml.math.swapaxes(matrix(op.base), -1, -2))
    raise qml.exceptions.DeviceError(
        f"{op.name} of an exponential is not supported with qdp_jax.qubit and qml.numpy "
        "parameters. Use JAX or PyTorch."
    )


def _has_autograd_exponential(op: Any) -> bool:
    if isinstance(op, qml.ops.Exp):
        return qml.math.get_interface(*op.data) == "autograd"
    if isinstance(op, qml.ops.CompositeOp):
        return any(map(_has_autograd_exponential, op.operands))
    return isinstance(op, qml.ops.SymbolicOp) and _has_autograd_exponential(op.base)


def _exponential(exponent: jax.Array) -> list[jax.Array]:
    with jax.numpy_rank_promotion("allow"):
        return [jax.scipy.linalg.expm(exponent.astype(np.complex128), max_squarings=64)]
