"""Checks the angles that a gate is given, and keeps every digit of them that matters."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._arithmetic.pairs import interleave
from qdp_jax._arithmetic.turns import integers_as_angles
from qdp_jax._core import checks
from qdp_jax._core.narrowing import Narrowing, narrow
from qdp_jax._interop.tensors_in import as_array

# Every gate repeats after this many radians.
_PERIOD = 4 * math.pi


class Angles(NamedTuple):
    """`values` is a JAX array, a NumPy array of floats of its own, or a Python float."""

    values: Any
    is_weak: bool = False


def as_angles(angles: Any, name: str) -> Angles:
    if type(angles) is float and abs(angles) <= _PERIOD / 2:
        return Angles(angles)
    array = as_array(angles)
    if checks.is_complex(array.dtype):
        raise TypeError(f"{name} takes real angles, got {array.dtype}. Pass the real part.")
    if isinstance(array, jax.Array):
        checks.numeric(array.dtype)
        return Angles(array)
    are_integers = array.dtype.kind in "biu"
    if not are_integers and not checks.is_wide(array.dtype):
        return Angles(array.astype(np.float32))
    if are_integers:
        # A float64 holds each of the two parts exactly.
        low = array % (1 << 32) if checks.is_wide(array.dtype) else array
        high = array - low if checks.is_wide(array.dtype) else np.zeros_like(array)
        reduced = _reduced(_reduced(high) + _reduced(low))
    else:
        reduced = _reduced(array)
    if type(angles) in (int, float):
        return Angles(reduced.item())
    return Angles(reduced.reshape(array.shape), are_integers)


def _reduced(array: np.ndarray) -> np.ndarray:
    """Within half a period of 0, so that a large angle keeps its phase if it is narrowed later."""
    return 2 * narrow(np.atleast_1d(array / 2), Narrowing.REDUCE_ANGLES, np.dtype(np.float64))


def as_real(real: np.dtype, angles: Any) -> Any:
    """A matrix's last axis doubles, with each real part before its imaginary part."""
    if not isinstance(angles, jax.Array):
        if np.iscomplexobj(angles):
            return np.ascontiguousarray(angles, np.result_type(real, 1j)).view(real)
        return np.asarray(angles, real)
    if jnp.iscomplexobj(angles):
        return interleave(angles.real, angles.imag).astype(real)
    if jnp.issubdtype(angles.dtype, jnp.integer):
        return integers_as_angles(angles, real, period=2)
    return angles.astype(real)


def default_dtype(leaves: Sequence[Any]) -> np.dtype:
    """The type that decides a circuit's precision. Python's numbers count only if all are such."""
    typed = [x for x in leaves if not isinstance(x, float) and not getattr(x, "weak_type", False)]
    dtypes = {getattr(x, "dtype", np.dtype(float)) for x in typed or leaves}
    is_wide = any(checks.is_wide(t) and jnp.issubdtype(t, jnp.inexact) for t in dtypes)
    return np.dtype(np.float64 if is_wide else np.float32)
