"""`fidelity_kernel`: the squared overlaps of the states of two sets of rows."""

import contextlib
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from qdp_jax._core import checks, memory, tracing
from qdp_jax._core.arrays import default_device
from qdp_jax._core.programs import compiled
from qdp_jax._core.row_counts import RowCounts, is_on_one_device, resized
from qdp_jax._core.row_sharding import varying_alike
from qdp_jax._encodings.function import CHECKED_ROWS
from qdp_jax._encodings.registry import EncodingLike, resolve
from qdp_jax._encodings.spec import EncoderSpec, Spec, with_angles_kept
from qdp_jax._interop import tensors_in
from qdp_jax._similarity import forms
from qdp_jax._similarity.tiling import Fidelities

# Spare rows cost a whole row or column of the matrix each.
_LARGEST_ROUNDED = 512


def fidelity_kernel(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    encoding: EncodingLike = "amplitude",
    num_qubits: int | None = None,
    dtype: DTypeLike | None = None,
    memory_limit: int | None = None,
) -> jax.Array:
    """The matrix |⟨ψ(x_a)|ψ(y_b)⟩|², under jit, grad and sharding alike.

    Amplitude and product encodings use closed forms and build no state, so they have no limit on
    qubits. Others build their states a tile at a time. An invalid row makes its row or column NaN.

    Args:
        x: (A, F) rows. The result's rows are sharded as these are.
        y: (B, F) rows, or None for `x` again, which saves up to half the work.
        encoding: As for `encode`. A function may close over values that are being differentiated.
        num_qubits: As for `encode`.
        dtype: The states' type, which sets the precision of the real result.
        memory_limit: Bytes of working memory on each device, in the backward pass too, beside the
            inputs and a few copies of the result. By default a quarter of the device's memory.

    Returns:
        (A, B), float32 or float64.
    """
    spec = resolve(encoding, num_qubits)
    if memory_limit is None:
        memory_limit = memory.capacity(default_device()) // 4
    options = _Options(
        checks.optional_qubits(num_qubits),
        None if dtype is None else np.dtype(dtype),
        checks.whole_number("memory_limit", memory_limit, 1),
    )
    given = [x] if y is None else [x, y]
    data = [tensors_in.as_array(rows) for rows in given]
    _check_shapes(data, spec)
    on_host = all(isinstance(rows, np.ndarray) for rows in data)
    with contextlib.ExitStack() as scope:
        if on_host and spec.encoding is not None and spec.encoding.needs_64_bits:
            options = options._replace(dtype=_precision(spec, dtype, np.result_type(*data)))
            # These encodings need host float64 whole. That takes 64-bit mode, which cannot be
            # switched on for part of a caller's trace, so the matrix is computed at once.
            scope.enter_context(jax.core.eval_context())
            scope.enter_context(jax.enable_x64(True))
        borrowed = map(tensors_in.is_tensor, given)
        return _launch(list(map(spec.owned, data, borrowed)), spec, options)


class _Options(NamedTuple):
    num_qubits: int | None
    dtype: np.dtype | None
    memory_limit: int


def _check_shapes(data: list[Any], spec: Spec) -> None:
    for rows in data:
        if rows.ndim not in (2, 1 + spec.row_axes):
            raise ValueError(
                f"`x` and `y` must be (rows, features), got {rows.shape}. For one row pass "
                "x[None]; for more axes use jax.vmap."
            )
    x, y = data[0], data[-1]
    if math.prod(x.shape[1:]) != math.prod(y.shape[1:]):
        raise ValueError(f"`x` and `y` must have rows of one width, got {x.shape} and {y.shape}.")


def _precision(spec: Spec, dtype: Any, input_dtype: Any) -> np.dtype:
    """The complex type of the arithmetic. A real `dtype` only names the precision."""
    dtype = spec.dtype if dtype is None else dtype
    return np.result_type(checks.state_dtype(dtype, input_dtype, True, ""), np.complex64)


def _common_dtype(x: Any, y: Any) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(x, y, *[] if x.dtype == y.dtype else [np.float32])


def _launch(data: list[Any], spec: Spec, options: _Options) -> jax.Array:
    """Runs `_matrix`, compiled for as few functions and shapes as will serve."""
    traced, constants, counts = spec, [], [rows.shape[0] for rows in data]
    row = jax.ShapeDtypeStruct((1, math.prod(data[0].shape[1:])), _common_dtype(data[0], data[-1]))
    if not any(jax.typeof(rows).sharding.mesh.explicit_axes for rows in data):
        differentiable = any(isinstance(rows, jax.core.Tracer) for rows in data)
        traced, closed_over = spec.traced(row, differentiable)
        anchor = next((rows for rows in data if isinstance(rows, jax.Array)), None)
        constants = tracing.beside(anchor, closed_over)
    if all(map(is_on_one_device, data)):
        sides = _row_counts(traced.encoding or traced, row.shape, len(data))
        data = [resized(x, side.choose(len(x))) for x, side in zip(data, sides, strict=True)]
    shapes = tuple(rows.shape for rows in data)
    matrix = compiled(_matrix, shapes, traced, options)(data, constants)
    if spec.is_opaque and is_on_one_device(matrix) and counts[0]:
        first = resized(data[0], CHECKED_ROWS).astype(row.dtype)
        spec.check_states(compiled(_one_by_one, first.shape, traced)(first, *constants))
    return resized(matrix, counts[0], counts[-1])


@functools.lru_cache(256)
def _row_counts(_encoding: Any, _row_shape: Any, sides: int) -> list[RowCounts]:
    return [RowCounts(_LARGEST_ROUNDED) for _ in range(sides)]


def _one_by_one(spec: Spec, rows: jax.Array, *constants: Any) -> jax.Array:
    return jax.vmap(lambda row: spec.of_rows(row[None], *constants)[0])(rows)


def _matrix(
    spec: Spec, options: _Options, data: list[jax.Array], constants: list[Any]
) -> jax.Array:
    num_qubits, dtype, limit = options
    x, y = (spec.as_rows(a) if a.ndim == 1 + spec.row_axes else a for a in (data[0], data[-1]))
    common = _common_dtype(x, y)
    # Built-in encodings read each side in its own type, which a common one could round.
    if checks.is_complex(common) or spec.is_opaque:
        x, y = x.astype(common), y.astype(common)
    mesh = jax.typeof(x).sharding.mesh
    if mesh.empty and (other := jax.typeof(y).sharding.mesh).explicit_axes:
        x, mesh = jax.sharding.reshard(x, NamedSharding(other, P())), other
    if mesh.explicit_axes and spec.is_opaque:
        # A function's trace records the mesh, so it must be traced where it runs: on a shard.
        specs = P(jax.typeof(x).sharding.spec[0]), P()
        return jax.shard_map(
            lambda *shards: _matrix(spec, options, list(shards), constants),
            mesh=mesh,
            in_specs=specs,
            out_specs=specs[0],
            axis_names=set(mesh.explicit_axes),
        )(*jax.sharding.reshard((x, y), tuple(NamedSharding(mesh, each) for each in specs)))
    if spec.encoding is None:
        form, constants = forms.of_function(lambda row: spec.of_rows(row, *constants), x, dtype)
    else:
        precision = _precision(spec, dtype, common)
        x, y = (with_angles_kept(rows, spec.encoding, precision) for rows in (x, y))
        form = forms.of_encoding(
            EncoderSpec(spec.encoding, precision, "nan", spec.implementation), x
        )
    if num_qubits is not None and form.qubits != num_qubits:
        raise ValueError(
            f"`num_qubits` is {num_qubits}, but the encoding makes {form.qubits} qubits from rows "
            f"of {x.shape[1]} values. Leave it out, or change the rows."
        )
    op = Fidelities(form, limit, len(data) == 1, len(constants))
    op.tile_rows(backward=True)
    return op(*varying_alike(x, y, *constants))
