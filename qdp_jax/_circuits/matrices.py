"""Checks the matrices that `Circuit.unitary` is given.

A gradient undoes each gate by its conjugate transpose, so it would be wrong for any other matrix.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._core import checks
from qdp_jax._interop.tensors_in import as_array

MAX_WIRES = 5
# For the entries of U U† - 1. A GPU multiplies 32-bit matrices with 10 bits, unless told otherwise.
_TOLERANCE, _WIDE_TOLERANCE = 2e-3, 2e-5


def as_matrix(matrix: Any, wire_count: int) -> Any:
    """Complex (..., 2**k, 2**k) matrices. Host data is copied, so its owner may change it."""
    if not 1 <= wire_count <= MAX_WIRES:
        raise ValueError(
            f"unitary takes 1 to {MAX_WIRES} wires and any controls, got {wire_count}."
        )
    array, side = as_array(matrix), 1 << wire_count
    checks.numeric(array.dtype)
    if array.shape[-2:] != (side, side):
        raise ValueError(
            f"For these wires a matrix must be (..., {side}, {side}), got shape {array.shape}."
        )
    is_wide = checks.is_wide(array.dtype) and jnp.issubdtype(array.dtype, jnp.inexact)
    dtype = np.complex128 if is_wide else np.complex64
    if array.dtype != dtype or not isinstance(array, jax.Array):
        array = array.astype(dtype)
    require_unitary(array)
    return array


def is_known_to_fail(matrices: Any) -> bool:
    """Whether one of them is not unitary. One with a NaN only makes an invalid row."""
    known = matrices.to_concrete_value() if isinstance(matrices, jax.core.Tracer) else matrices
    if known is None or not getattr(known, "is_fully_addressable", True):
        return False
    values = np.asarray(known)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(values @ values.conj().mT - np.eye(values.shape[-1]))
    is_unitary = (errors <= _tolerance(values.dtype)).all((-2, -1))
    return bool((np.isfinite(values).all((-2, -1)) & ~is_unitary).any())


def require_unitary(matrices: Any) -> None:
    if is_known_to_fail(matrices):
        raise ValueError(
            "The matrix is not unitary: U U† differs from the identity by more than "
            f"{_tolerance(matrices.dtype)}. To train one, make it from free parameters, as with "
            "jax.scipy.linalg.expm(1j * hermitian)."
        )


def _tolerance(dtype: Any) -> float:
    return _WIDE_TOLERANCE if checks.is_wide(dtype) else _TOLERANCE


def nan_unless_unitary(matrices: Sequence[jax.Array]) -> dict[int, jax.Array]:
    """The same check where nothing can raise. The results are by each array's `id`."""
    by_type: dict[Any, dict[int, jax.Array]] = {}
    for x in matrices:
        by_type.setdefault(jax.typeof(x), {})[id(x)] = x
    results: dict[int, jax.Array] = {}
    for group in by_type.values():
        results.update(zip(group, _marked(list(group.values())), strict=True))
    return results


def _marked(matrices: list[jax.Array]) -> Sequence[jax.Array]:
    stacked = jnp.stack(matrices)
    values = jax.lax.stop_gradient(stacked)
    products = (values[..., :, None, :] * values[..., None, :, :].conj()).sum(-1)
    identity = np.eye(values.shape[-1], dtype=values.dtype)
    errors = jnp.abs(products - np.expand_dims(identity, tuple(range(values.ndim - 2))))
    is_unitary = (errors <= _tolerance(values.dtype)).all((-2, -1), keepdims=True)
    # Unlike a `where`, a sum lets the gradient be NaN too.
    return jnp.unstack(stacked + jnp.where(is_unitary, 0, np.nan).astype(values.dtype))
