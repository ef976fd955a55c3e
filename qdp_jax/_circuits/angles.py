"""From the angles that gates were given to the two arrays that a schedule reads."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.gates import Gate
from qdp_jax._core import checks
from qdp_jax._core.narrowing import Narrowing, narrow
from qdp_jax._core.row_sharding import for_each_row
from qdp_jax._interop.tensors_in import as_array


def as_angles(angles: Any, name: str) -> Any:
    """Real angles as a JAX array, a NumPy array of their own, or a Python float."""
    if type(angles) is float and abs(angles) <= 2 * math.pi:
        return angles
    array = as_array(angles)
    if checks.is_complex(array.dtype):
        raise TypeError(f"{name} takes real angles, got {array.dtype}. Pass the real part.")
    if isinstance(array, jax.Array):
        checks.numeric(array.dtype)
        return array
    if array.dtype.kind == "f" and not checks.is_wide(array.dtype):
        return array.astype(np.float32)
    # Gates repeat after 4π. Reducing first keeps a large angle's phase if it is narrowed later.
    dtype = np.float64 if array.dtype.kind == "f" or type(angles) is int else np.float32
    reduced = 2 * narrow(np.atleast_1d(array / 2), Narrowing.REDUCE_ANGLES, np.dtype(dtype))
    return reduced.item() if type(angles) in (int, float) else reduced.reshape(array.shape)


def default_dtype(leaves: Sequence[Any]) -> np.dtype:
    """The type that decides a circuit's precision. Python's numbers count only if all are such."""
    typed = [x for x in leaves if not isinstance(x, float) and not getattr(x, "weak_type", False)]
    dtypes = [np.result_type(getattr(x, "dtype", float)) for x in typed or leaves]
    is_wide = any(checks.is_wide(t) and jnp.issubdtype(t, jnp.inexact) for t in dtypes)
    return np.dtype(np.float64 if is_wide else np.float32)


class Columns(NamedTuple):
    """Where the gates' angles are. The rows' own come first, and each array is there just once.

    `own_ranks` counts the axes of each own array that are not batch axes.
    """

    own_ranks: tuple[int, ...]
    first_of_gate: tuple[int, ...]


def arranged(gates: Sequence[Gate], angles: Sequence[Any]) -> tuple[list[Any], list[Any], Columns]:
    """The arrays with batch axes, those without, and their columns once they are joined."""
    own: dict[Any, Any] = {}
    shared: dict[Any, Any] = {}
    on_host: dict[Any, Any] = {}
    keys, sizes = [], {}
    for number, (gate, x) in enumerate(zip(gates, angles, strict=True)):
        is_host = not isinstance(x, jax.Array)
        key = number if is_host else id(x), len(gate.angle_shape)
        (own if gate.batch_rank else on_host if is_host else shared)[key] = x
        keys.append(key)
        sizes[key] = math.prod(gate.angle_shape)
    # With no angles of their own, rows get one that no gate reads, to stand for the batch.
    first, starts = int(not own), {}
    for key in (*own, *shared, *on_host):
        starts[key], first = first, first + sizes[key]
    joined = [np.concatenate([*map(np.ravel, on_host.values())])] if on_host else []
    columns = Columns(tuple(rank for _, rank in own), tuple(starts[key] for key in keys))
    return [*own.values()], [*shared.values(), *joined], columns


def operands(
    own: Sequence[jax.Array],
    shared: Sequence[jax.Array],
    initial: Sequence[jax.Array],
    own_ranks: Sequence[int],
    real: np.dtype,
) -> list[jax.Array]:
    """Own angles, (..., R), shared angles, (S,), and any initial states, with one batch shape."""
    flat = [
        x.reshape(*x.shape[: x.ndim - rank], math.prod(x.shape[x.ndim - rank :])).astype(real)
        for x, rank in zip(own, own_ranks, strict=True)
    ]
    rank = max((x.ndim for x in (*flat, *initial)), default=1)
    zeros = [jnp.zeros_like(x[..., :1], real) for x in (*flat, *initial)]
    rows = functools.reduce(
        jnp.add, [x[(None,) * (rank - x.ndim)] for x in zeros or [jnp.zeros(1, real)]]
    )
    return [
        jnp.concatenate([for_each_row(x, rows) for x in flat] or [rows], -1),
        jnp.concatenate([x.ravel().astype(real) for x in shared] or [jnp.zeros(1, real)]),
        *(for_each_row(x, rows) for x in initial),
    ]
