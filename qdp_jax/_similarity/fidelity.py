"""`fidelity_kernel`: the squared overlaps of the states of two sets of rows."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from qdp_jax._core import checks, memory
from qdp_jax._eager.job import EncodingLike, default_device, resolve
from qdp_jax._encodings.spec import EncoderSpec, as_array, host_array, with_angles_kept
from qdp_jax._similarity import forms
from qdp_jax._similarity.tiling import Fidelities
from qdp_jax._upload.transfer import require_fit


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
    function = resolve(encoding, num_qubits)
    if memory_limit is None:
        memory_limit = memory.capacity(default_device()) // 4
    limit = checks.whole_number("memory_limit", memory_limit, 1)
    data = [x] if y is None else [x, y]
    with contextlib.ExitStack() as scope:
        if not isinstance(function, EncoderSpec):
            data = [_plain_array(rows) for rows in data]
        elif function.encoding.needs_64_bits and not any(map(_holds_jax_arrays, data)):
            data = [host_array(rows) for rows in data]
            dtype = _precision(function, dtype, np.result_type(*data))
            # These encodings need host float64 whole. That takes 64-bit mode, which cannot be
            # switched on for part of a caller's trace, so the matrix is computed at once.
            scope.enter_context(jax.core.eval_context())
            scope.enter_context(jax.enable_x64(True))
            data = [as_array(rows, function.encoding) for rows in data]
        else:
            data = [as_array(rows, function.encoding) for rows in data]
        return _matrix(data, function, checks.optional_qubits(num_qubits), dtype, limit)


def _plain_array(rows: Any) -> jax.Array:
    if not _holds_jax_arrays(rows):
        rows = host_array(rows)
        # A copy, since JAX may share a NumPy array and read it later.
        rows = rows.astype(checks.native(rows.dtype))
        require_fit(rows, jax.dtypes.canonicalize_dtype(rows.dtype))
    return jnp.asarray(rows)


def _holds_jax_arrays(rows: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(rows))


def _precision(plan: EncoderSpec, dtype: Any, input_dtype: Any) -> np.dtype:
    """The complex type of the arithmetic. A real `dtype` only names the precision."""
    dtype = plan.dtype if dtype is None else dtype
    return np.result_type(checks.state_dtype(dtype, input_dtype, True, ""), np.complex64)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _matrix(
    data: list[jax.Array],
    function: EncoderSpec | Callable[..., jax.Array],
    num_qubits: int | None,
    dtype: Any,
    limit: int,
) -> jax.Array:
    x, y = _as_table(data[0], function), _as_table(data[-1], function)
    with jax.numpy_dtype_promotion("standard"):
        common = x.dtype if x.dtype == y.dtype else jnp.result_type(x, y, np.float32)
    # Built-in encodings read each side in its own type, which a common one could round.
    if checks.is_complex(common) or not isinstance(function, EncoderSpec):
        x, y = x.astype(common), y.astype(common)
    if x.shape[1] != y.shape[1]:
        raise ValueError(f"`x` and `y` must have rows of one width, got {x.shape} and {y.shape}.")
    mesh = jax.typeof(x).sharding.mesh
    if mesh.empty and (other := jax.typeof(y).sharding.mesh).explicit_axes:
        x, mesh = jax.sharding.reshard(x, NamedSharding(other, P())), other
    if mesh.explicit_axes and not isinstance(function, EncoderSpec):
        # A function's trace records the mesh, so it must be traced where it runs: on a shard.
        specs = P(jax.typeof(x).sharding.spec[0]), P()
        return jax.shard_map(
            lambda *shards: _matrix(list(shards), function, num_qubits, dtype, limit),
            mesh=mesh,
            in_specs=specs,
            out_specs=specs[0],
            axis_names=set(mesh.explicit_axes),
        )(*jax.sharding.reshard((x, y), tuple(NamedSharding(mesh, spec) for spec in specs)))
    constants: list[Any] = []
    if isinstance(function, EncoderSpec):
        function = function._replace(dtype=_precision(function, dtype, common))
        x, y = (with_angles_kept(rows, function.encoding, function.dtype) for rows in (x, y))
        form = forms.of_plan(function, x)
    else:
        form, constants = forms.of_function(function, x, dtype)
    if num_qubits is not None and form.qubits != num_qubits:
        raise ValueError(
            f"`num_qubits` is {num_qubits}, but the encoding makes {form.qubits} qubits from rows "
            f"of {x.shape[1]} values. Leave it out, or change the rows."
        )
    op = Fidelities(form, limit, len(data) == 1, len(constants))
    op.tile_rows(backward=True)
    return op(*_varying_alike(x, y, *constants))


def _as_table(rows: jax.Array, function: Any) -> jax.Array:
    if isinstance(function, EncoderSpec) and rows.ndim == 1 + function.encoding.row_axes:
        rows = function.encoding.as_rows(rows)
    if rows.ndim != 2:
        raise ValueError(
            f"`x` and `y` must be (rows, features), got {rows.shape}. For one row pass x[None]; "
            "for more axes use jax.vmap."
        )
    return rows


def _varying_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Inside `shard_map`, marks all as varying where any does, so that their gradients add up."""
    each = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*each) - axes) for axes in each]
    return [
        jax.lax.pcast(array, axes, to="varying") if axes else array
        for array, axes in zip(arrays, missing, strict=True)
    ]
