"""`qml.exp` and `qml.evolve`, alone or under modifiers, whose own gates and matrices may be wrong.

PennyLane's decomposition drops the imaginary part of a traced angle, and fails for powers, batches
and PyTorch. Under Autograd its matrix comes from eigenvectors, and may not even be unitary.
"""

from typing import Any

import jax
import numpy as np
import pennylane as qml

from qdp_jax.compat._pennylane import frameworks, parameters

_MODIFIERS = qml.ops.Adjoint, qml.ops.Pow, qml.ops.Controlled


def inside(op: Any) -> Any:
    """The exponential under any adjoints, powers and controls, or None."""
    while isinstance(op, _MODIFIERS):
        op = op.base
    return op if isinstance(op, qml.ops.Exp) else None


def is_rotation(op: Any) -> bool:
    """Whether it is a modified rotation about a Pauli product, by an angle that may be real."""
    exponential = inside(op)
    if exponential is None or not op.wires or len(exponential.base.pauli_rep or ()) != 1:
        return False
    return not parameters.complex_values(_angle(exponential)).size


def as_rotation(op: Any) -> Any:
    """The same with a `PauliRot` in place of the exponential."""
    if isinstance(op, qml.ops.Exp):
        (word,) = op.base.pauli_rep
        return qml.PauliRot(_angle(op), "".join(word[wire] for wire in op.wires), op.wires)
    base = as_rotation(op.base)
    if isinstance(op, qml.ops.Adjoint):
        return qml.adjoint(base)
    if isinstance(op, qml.ops.Pow):
        return qml.pow(base, op.z)
    return qml.ctrl(base, op.control_wires, op.control_values)


def _angle(exponential: Any) -> Any:
    (weight,) = exponential.base.pauli_rep.values()
    return 2j * exponential.coeff * weight


def is_trained_by_autograd(op: Any) -> bool:
    """Whether there is an exponential anywhere in it that Autograd differentiates."""
    if isinstance(op, qml.ops.Exp):
        return any(
            qml.math.get_interface(x) == "autograd" and qml.math.requires_grad(x) for x in op.data
        )
    if isinstance(op, qml.ops.CompositeOp):
        return any(map(is_trained_by_autograd, op.operands))
    return isinstance(op, qml.ops.SymbolicOp) and is_trained_by_autograd(op.base)


def autograd_matrix(op: Any) -> Any:
    return frameworks.run(_expm, [_exponent(op)], "autograd", is_wide=True)[0]


def _exponent(op: Any) -> Any:
    if isinstance(op, qml.ops.Exp) and not is_trained_by_autograd(op.base):
        return qml.math.reshape(op.coeff, (*qml.math.shape(op.coeff), 1, 1)) * op.base.matrix()
    if isinstance(op, qml.ops.Adjoint):
        return qml.math.conj(qml.math.swapaxes(_exponent(op.base), -1, -2))
    if isinstance(op, qml.ops.Pow):
        return op.z * _exponent(op.base)
    raise qml.exceptions.DeviceError(
        f"{op.name} of an exponential is not supported with qdp_jax.qubit and qml.numpy "
        "parameters. Use JAX or PyTorch."
    )


def _expm(exponent: jax.Array) -> list[jax.Array]:
    with jax.numpy_rank_promotion("allow"):
        return [jax.scipy.linalg.expm(exponent.astype(np.complex128), max_squarings=64)]
