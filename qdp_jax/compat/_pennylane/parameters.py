"""Operations' parameters, of any framework and type, in forms that are safe to compute with."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import pennylane as qml

from qdp_jax.compat._translation import angles

# Decompositions negate and multiply parameters, which wraps or rounds in these types.
_WIDER = {
    **dict.fromkeys(("bool", "int8", "int16", "uint8", "uint16"), "int32"),
    **dict.fromkeys(("uint32", "uint64"), "float64"),
    **dict.fromkeys(("float16", "bfloat16"), "float32"),
}
_SEQUENCES = list, tuple
# Values that no framework is differentiating.
CONSTANTS = int, float, complex, np.ndarray, np.generic


def leaves(values: Sequence[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, _SEQUENCES):
            found += leaves(value)
        else:
            found.append(value)
    return found


def tensor(value: Any) -> Any:
    """Nested lists as one array. Anything else stays as it is."""
    if isinstance(value, _SEQUENCES):
        return qml.math.stack([tensor(item) for item in value])
    return value


def is_constant_scalar(value: Any) -> bool:
    return isinstance(value, CONSTANTS) and not getattr(value, "ndim", 0)


def dtype_name(value: Any) -> str:
    """The name of an array's type, and "" for a Python number."""
    dtype = getattr(value, "dtype", "")
    return dtype.type.__name__ if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def widened(tape: Any) -> Any:
    """Gives short and unsigned parameters a type in which arithmetic is right."""
    by_type = {getattr(leaf, "dtype", None): leaf for leaf in leaves(tape.data)}
    if any(dtype_name(leaf) in _WIDER for leaf in by_type.values()):
        tape = tape.copy(
            operations=[_with_wide_parameters(op) for op in tape.operations],
            measurements=[_with_wide_parameters(m) for m in tape.measurements],
        )
    return tape


def _with_wide_parameters(item: Any) -> Any:
    # `bind_new_parameters` fails for some operations, such as the evolution of a sum.
    values, structure = qml.pytrees.flatten(item)
    if not any(dtype_name(value) in _WIDER for value in values):
        return item
    with qml.QueuingManager.stop_recording():
        return qml.pytrees.unflatten([_widened(value) for value in values], structure)


def _widened(value: Any) -> Any:
    if (wider := _WIDER.get(dtype_name(value))) is None:
        return value
    if isinstance(value, jax.Array):
        return value.astype(jax.dtypes.canonicalize_dtype(wider))
    return qml.math.cast(value, wider)


def known_value(value: Any) -> np.ndarray | None:
    """The value in NumPy, or None if it is not known while JAX traces."""
    return None if qml.math.is_abstract(value) else np.asarray(qml.math.toarray(value))


def has_complex_type(value: Any) -> bool:
    return isinstance(value, complex) or "complex" in dtype_name(value)


def complex_values(values: Any) -> np.ndarray:
    """Those of the values that are known to have an imaginary part."""
    if not has_complex_type(values) or (known := known_value(values)) is None:
        return np.zeros(0)
    return known[np.isnan(angles.real(known)) & ~np.isnan(known)]


def as_angles(values: Any, real: np.dtype) -> Any:
    """Refuses complex angles, and rounds NumPy's to `real` without losing the phase of large ones.

    A complex angle whose value is not known yet makes the state NaN.
    """
    if (found := complex_values(values)).size:
        raise qml.exceptions.DeviceError(
            f"A gate's angle must be real on qdp_jax.qubit, got {found[0]}."
        )
    if isinstance(values, np.ndarray):
        return angles.reduced(np.asarray(values).real.astype(np.float64), real)
    return values
