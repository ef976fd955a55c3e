"""From a kernel function's arguments to one compiled call, whichever kernel it is."""

import abc
import contextlib
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from qdp_jax._core import checks, memory, tracing
from qdp_jax._core.chunks import checked_limit
from qdp_jax._core.devices import default_device
from qdp_jax._core.errors import InvalidRowError
from qdp_jax._core.programs import compiled
from qdp_jax._core.row_counts import RowCounts, is_on_one_device, resized
from qdp_jax._core.row_sharding import varying_alike
from qdp_jax._encodings.function import CHECKED_ROWS
from qdp_jax._encodings.registry import EncodingLike, resolve
from qdp_jax._encodings.row_mixing import one_by_one, refuse_mixing
from qdp_jax._encodings.spec import EncoderSpec, Spec, with_angles_kept
from qdp_jax._interop import tensors_in
from qdp_jax._similarity import forms
from qdp_jax._similarity.forms import Form

# Spare rows cost a whole row or column of the matrix each.
_LARGEST_ROUNDED = 512


class Quantity(abc.ABC):
    """What is computed from the states of `x`, and of `y`. Subclasses are frozen dataclasses."""

    # Whether the result has a column for each row of y.
    is_pairwise: ClassVar[bool] = True

    @abc.abstractmethod
    def form(self, spec: EncoderSpec, x: jax.Array) -> Form:
        """How an encoder or preset is best computed."""

    @abc.abstractmethod
    def matrix(
        self, form: Form, limit: int, y_is_x: bool, x: jax.Array, y: jax.Array, *constants: Any
    ) -> jax.Array:
        """The result within `limit` bytes, with NaN where a row is invalid."""

    def finished(self, matrix: jax.Array, spec: Spec, y_is_x: bool, *parameters: Any) -> jax.Array:
        """What is left to do on the whole matrix, however it is sharded."""
        return matrix


class _Options(NamedTuple):
    quantity: Quantity
    num_qubits: int | None
    dtype: np.dtype | None
    memory_limit: int
    finds_invalid: bool
    # Where it runs at once, or None if it is traced or sharded.
    device: jax.Device | None


@memory.raises_memory_error
def compute(
    quantity: Quantity,
    x: Any,
    y: Any,
    *parameters: Any,
    encoding: EncodingLike,
    num_qubits: int | None,
    dtype: Any,
    invalid: str,
    memory_limit: int | None,
) -> jax.Array:
    """The arguments are `fidelity_kernel`'s, and concrete `parameters` for `quantity.finished`."""
    spec = resolve(encoding, num_qubits)
    checks.one_of("invalid", invalid, ("nan", "raise"))
    given = [x] if y is None or y is x else [x, y]
    data = tensors_in.as_aligned_arrays(*given, vector_is_row=False)
    _check_shapes(data, spec)
    on_host = [isinstance(rows, np.ndarray) for rows in data]
    options = _Options(
        quantity,
        checks.optional_qubits(num_qubits),
        None if dtype is None else np.dtype(dtype),
        checked_limit(memory_limit),
        # Looking waits for the device, which rows that are already there are spared.
        invalid == "raise" or any(on_host),
        _device(data),
    )
    if quantity.is_pairwise:
        _require_memory(data, spec, dtype)
    with contextlib.ExitStack() as scope:
        if all(on_host) and spec.encoding is not None and spec.encoding.needs_64_bits:
            options = options._replace(dtype=_precision(spec, dtype, np.result_type(*data)))
            # These encodings need host float64 whole. That takes 64-bit mode, which cannot be
            # switched on for part of a caller's trace, so the matrix is computed at once.
            scope.enter_context(jax.core.eval_context())
            scope.enter_context(jax.enable_x64(True))
        owned = list(map(spec.owned, data, map(tensors_in.is_tensor, given)))
        matrix, first_invalid = _launch(owned, spec, options, parameters)
        if isinstance(matrix, jax.core.Tracer):
            if invalid == "raise":
                raise TypeError(
                    'invalid="raise" needs concrete values, got traced ones. Under jit and grad '
                    'use invalid="nan".'
                )
        elif first_invalid is not None:
            first_invalid = jax.device_get(first_invalid)
            if len(data) == 2 and first_invalid == [0, 0]:
                # If all of y is invalid, every row of x looks so too.
                first_invalid[0] = _launch(owned[:1], spec, options, parameters)[1][0]
            _report(first_invalid, data, spec, invalid)
    return matrix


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


def _device(data: list[Any]) -> jax.Device | None:
    if not all(map(is_on_one_device, data)):
        return None
    return next((x.device for x in data if isinstance(x, jax.Array)), default_device())


def _require_memory(data: list[Any], spec: Spec, dtype: Any) -> None:
    if any(isinstance(rows, jax.core.Tracer) for rows in data):
        return
    x, y = data[0], data[-1]
    size = jnp.finfo(_precision(spec, dtype, x.dtype)).dtype.itemsize
    if (device := _device(data)) is not None:
        # A symmetric matrix is mirrored into a second one.
        copies = 2 if len(data) == 1 else 1
        devices, needed = [device], len(x) * len(y) * size * copies
    else:
        sharding = next(rows.sharding for rows in data if not is_on_one_device(rows))
        devices, needed = (
            sharding.addressable_devices,
            len(x) * len(y) * size // sharding.num_devices,
        )
    for device in devices:
        if (free := memory.free_if_short(needed, device)) is not None:
            raise MemoryError(
                f"A {len(x):,} by {len(y):,} matrix needs {needed:,} bytes on {device}, and "
                f"{free:,} are free. Compute it in strips of `x` against all of `y`, as "
                "`qdp-jax kernel` does."
            )


def _report(first_invalid: Sequence[Any], data: list[Any], spec: Spec, invalid: str) -> None:
    for name, rows, row in zip("xy", data, map(int, first_invalid), strict=False):
        if row < len(rows):
            reason = spec.fault(np.ravel(jax.device_get(rows[row])))
            if invalid == "raise":
                raise InvalidRowError(row, reason if name == "x" else f"in `y`, {reason}")
            warnings.warn(
                f"Row {row} of `{name}` has no valid state, so its entries are NaN: {reason}.",
                RuntimeWarning,
                stacklevel=5,
            )
            return


def _precision(spec: Spec, dtype: Any, input_dtype: Any) -> np.dtype:
    """The complex type of the arithmetic. A real `dtype` only names the precision."""
    dtype = spec.dtype if dtype is None else dtype
    return np.result_type(checks.state_dtype(dtype, input_dtype, True, ""), np.complex64)


def _common_dtype(x: Any, y: Any) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(x, y, *[] if x.dtype == y.dtype else [np.float32])


def _launch(
    data: list[Any], spec: Spec, options: _Options, parameters: Sequence[Any]
) -> tuple[jax.Array, Any]:
    """Runs `_result`, compiled for as few functions and shapes as will serve."""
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
    matrix, first_invalid = compiled(_result, shapes, traced, options)(data, constants, parameters)
    if spec.is_opaque and is_on_one_device(matrix) and counts[0]:
        longest = data[counts.index(max(counts))]
        first = resized(longest, CHECKED_ROWS).astype(row.dtype)
        states = compiled(one_by_one, first.shape, traced)(first, *constants)
        refuse_mixing(spec, first)
        spec.check_states(states)
    columns = counts[-1] if options.quantity.is_pairwise else matrix.shape[1]
    return resized(matrix, counts[0], columns), first_invalid


@functools.lru_cache(256)
def _row_counts(_encoding: Any, _row_shape: Any, sides: int) -> list[RowCounts]:
    return [RowCounts(_LARGEST_ROUNDED) for _ in range(sides)]


def _result(
    spec: Spec, options: _Options, data: list[jax.Array], constants: list[Any], parameters: Any
) -> tuple[jax.Array, Any]:
    """The matrix and, if asked for, the first invalid row of x and of y, or else their lengths."""
    matrix = _matrix(spec, options, data, constants)
    matrix = options.quantity.finished(matrix, spec, len(data) == 1, *parameters)
    if not options.finds_invalid or not matrix.size:
        return matrix, None
    is_nan = jnp.isnan(matrix)
    return matrix, [jnp.where(x.any(), x.argmax(), len(x)) for x in (is_nan.all(1), is_nan.all(0))]


def _matrix(
    spec: Spec, options: _Options, data: list[jax.Array], constants: list[Any]
) -> jax.Array:
    quantity, num_qubits, dtype = options.quantity, options.num_qubits, options.dtype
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
        form = quantity.form(EncoderSpec(spec.encoding, precision, "nan", spec.implementation), x)
    if num_qubits is not None and form.qubits != num_qubits:
        raise ValueError(
            f"`num_qubits` is {num_qubits}, but the encoding makes {form.qubits} qubits from rows "
            f"of {x.shape[1]} values. Leave it out, or change the rows."
        )
    limit = options.memory_limit
    if options.device is not None:
        # Tiles are sized once, as this is compiled. The result needs room beside them.
        columns = len(y) if quantity.is_pairwise else 1
        result_bytes = len(x) * columns * form.real.itemsize
        if (free := memory.free_if_short(limit + result_bytes, options.device)) is not None:
            limit = max(1, min(limit, (free - result_bytes) // 2))
    return quantity.matrix(form, limit, len(data) == 1, *varying_alike(x, y, *constants))
