"""The primitive that makes a function of rows behave like any other JAX operation.

Operands are (..., width) with the same leading axes. Batching adds a leading axis, derivatives are
further row operations, and only lowering, which knows the platform, flattens each device's share
and picks an implementation.
"""

import abc
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec as P

from qdp_jax._core import backends, devices, jax_internals, memory, programs, row_sharding
from qdp_jax.pallas_kernels.backend import ahead
from qdp_jax.pallas_kernels.backend.target import Target

Kernel = Callable[..., Any]


class RowOp(abc.ABC):
    """A hashable function from (rows, width) arrays to one such array, each row on its own."""

    implementation: str | None

    @property
    def shared(self) -> tuple[int, ...]:
        """The operands, never the first, that are not rows: every row sees the whole of them."""
        return ()

    @property
    def sums_into(self) -> tuple[int | None, ...]:
        """For each result: None if it has rows, or else the shared operand whose shape it has.

        A result without rows is a sum over them. Only derivatives have those, or several results.
        """
        return (None,)

    @abc.abstractmethod
    def result(self, *operands: Any) -> Any:
        """The width and type of the result."""

    @abc.abstractmethod
    def xla(self, *operands: jax.Array) -> Any:
        """The plain form, which also defines the derivatives."""

    def kernel(self) -> Kernel | None:
        """The Pallas form if there is one. It takes a `Target`, then the operands."""
        return None

    def backward_kernel(self) -> Kernel | None:
        """A kernel for a sole operand's cotangent, given the operand and the result's cotangent."""
        return None

    def pull_back(self) -> Kernel | None:
        """The operation's own backward pass, if it has a better one than `xla` would give.

        It takes a `Target` or None for plain XLA, the positions of the operands whose cotangents it
        must return, the operands, the result and the result's cotangent.
        """
        return None

    def native(self) -> Kernel | None:
        """The form for the CPU engine, if there is one. It takes the operands."""
        return None

    def native_pull_back(self) -> Kernel | None:
        """Its backward pass: as `pull_back`, without the target, or the result if there is none."""
        return None

    @property
    def compiles_itself(self) -> bool:
        """Whether the kernels and native forms keep their own compiled code.

        Outside `jit` they are then called as they are, and the operation is no part of a key. The
        native forms must take any batch axes.
        """
        return False

    def composition(self, *operands: Any) -> Kernel | None:
        """Other operations that stand in for this one on operands of these types, if any do."""
        return None

    @property
    def late_operand(self) -> int | None:
        """An operand that only the last operation of the `composition` takes."""
        return None

    def for_derivatives(self) -> "RowOp":
        """The operation without shortcuts that hold only for the operands it was given."""
        return self

    def unshared(self) -> "RowOp | None":
        """The operation, if there is one, that takes its shared vectors as one for each row."""
        return None

    def __call__(self, *operands: jax.Array) -> Any:
        if jax.sharding.get_abstract_mesh().explicit_axes:
            # Host data has no mesh in its type, but would be lowered under the one that is set.
            operands = tuple(
                jax.sharding.reshard(x, P()) if jax.typeof(x).sharding.mesh.empty else x
                for x in operands
            )
        results = _rowwise_p.bind(*operands, op=self)
        return results if isinstance(self, _Derivative) else results[0]


@dataclasses.dataclass(frozen=True)
class _Derivative(RowOp):
    """The derivative of `op` in some of its operands, or its transpose. Its results are a list.

    It takes the `arity` operands of `op`, then its result if it has a `pull_back`, and then a
    tangent for each of `positions` or, if transposed, a cotangent for each result.
    """

    op: RowOp
    arity: int
    positions: tuple[int, ...]
    transposed: bool = False

    @property
    def implementation(self) -> str | None:  # type: ignore[override]
        return self.op.implementation

    @property
    def first_direction(self) -> int:
        return self.arity + (self.op.pull_back() is not None)

    @property
    def _tangent_sums(self) -> tuple[int | None, ...]:
        return tuple(k if k in self.op.shared else None for k in self.positions)

    @property
    def shared(self) -> tuple[int, ...]:
        sums = self.op.sums_into if self.transposed else self._tangent_sums
        directions = (k for k, into in enumerate(sums, self.first_direction) if into is not None)
        return *self.op.shared, *directions

    @property
    def sums_into(self) -> tuple[int | None, ...]:
        return self._tangent_sums if self.transposed else self.op.sums_into

    def result(self, *operands: Any) -> list[tuple[int, np.dtype]]:
        if self.transposed:
            # A shared operand may be a scalar, and then its width is not used.
            return [((0, *operands[k].shape)[-1], operands[k].dtype) for k in self.positions]
        return _listed(self.op, self.op.result(*operands[: self.arity]))

    def xla(self, *operands: jax.Array) -> list[jax.Array]:
        if self.transposed and (pull_back := self.op.pull_back()):
            return pull_back(None, self.positions, *operands)
        primals, directions = operands[: self.arity], list(operands[self.first_direction :])
        moved = [primals[k] for k in self.positions]

        def partial(values: Sequence[jax.Array]) -> list[jax.Array]:
            given = dict(enumerate(primals)) | dict(zip(self.positions, values, strict=True))
            return _listed(self.op, self.op.xla(*given.values()))

        if self.transposed:
            return jax.vjp(partial, moved)[1](directions)[0]
        return jax.jvp(partial, (moved,), (directions,))[1]

    def kernel(self) -> Kernel | None:
        if not self.transposed:
            return None
        if pull_back := self.op.pull_back():
            return lambda target, *operands: pull_back(target, self.positions, *operands)
        kernel = self.op.backward_kernel()
        return None if kernel is None else lambda *arguments: [kernel(*arguments)]

    def native(self) -> Kernel | None:
        pull_back = self.op.native_pull_back() if self.transposed else None
        return None if pull_back is None else functools.partial(pull_back, self.positions)

    @property
    def compiles_itself(self) -> bool:
        return self.op.compiles_itself

    def unshared(self) -> RowOp | None:
        op = self.op.unshared()
        return None if op is None else dataclasses.replace(self, op=op)


# The operations whose backward pass has been traced but not lowered, with its `positions`.
_to_pull_back = weakref.WeakKeyDictionary[RowOp, tuple[int, ...]]()


def _listed(op: RowOp, results: Any) -> list[Any]:
    return list(results) if isinstance(op, _Derivative) else [results]


def _apply(op: RowOp, *operands: jax.Array) -> list[jax.Array]:
    return _listed(op, op(*operands))


def _abstract_eval(*operands: Any, op: RowOp) -> list[Any]:
    first = operands[0]
    sharding = first.sharding.update(spec=row_sharding.row_spec(first.sharding, first.ndim))
    return [
        first.update((*first.shape[:-1], width), dtype, weak_type=False, sharding=sharding)
        if into is None
        else operands[into].update(weak_type=False)
        for (width, dtype), into in zip(
            _listed(op, op.result(*operands)), op.sums_into, strict=True
        )
    ]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, op: RowOp) -> tuple[Any, Any]:
    moved = {k: tangent for k, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}
    if composition := op.composition(*map(jax.typeof, primals)):

        def of_moved(*values: jax.Array) -> list[jax.Array]:
            given = dict(enumerate(primals)) | dict(zip(moved, values, strict=True))
            return [composition(*given.values())]

        return jax.jvp(of_moved, [primals[k] for k in moved], list(moved.values()))
    derivative = _Derivative(op.for_derivatives(), len(primals), tuple(moved))
    results = _apply(op, *primals)
    kept = results if op.pull_back() else []
    return results, derivative(*primals, *kept, *moved.values())


def _transpose(cotangents: Sequence[Any], *operands: Any, op: RowOp) -> list[Any]:
    primals = operands[: op.first_direction] if isinstance(op, _Derivative) else operands
    if not isinstance(op, _Derivative) or any(map(ad.is_undefined_primal, primals)):
        raise TypeError("An encoding is not linear, so it has no transpose. Use jax.vjp.")
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(operands)
    transposed = dataclasses.replace(op, transposed=not op.transposed)
    if transposed.kernel():
        _to_pull_back[op.op] = op.positions
    results = [None] * len(primals) + transposed(*primals, *map(ad.instantiate_zeros, cotangents))
    return [
        result if ad.is_undefined_primal(x) else None
        for x, result in zip(operands, results, strict=True)
    ]


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, op: RowOp
) -> tuple[list[Any], list[int | None]]:
    count = len(op.sums_into)
    if all(dim is None for dim in dims):
        return _apply(op, *operands), [None] * count
    is_late = all(dim is None or k == op.late_operand for k, dim in enumerate(dims))
    if is_late and (composition := op.composition(*map(jax.typeof, operands))):
        # The earlier operations then run just once.
        return [jax.vmap(composition, tuple(dims))(*operands)], [0]
    folds = not any(op.sums_into) and all(dims[k] is None for k in op.shared)
    fronted = [
        x
        if folds and k in op.shared
        else batching.bdim_at_front(x, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
        for k, (x, dim) in enumerate(zip(operands, dims, strict=True))
    ]
    if folds:
        return _apply(op, *fronted), [0] * count
    if (unshared := op.unshared()) is not None:
        return _as_rows(op, unshared, fronted), [0] * count
    return _in_turn(op, fronted, axis.explicit_mesh_axis), [0] * count


def _as_rows(op: RowOp, unshared: RowOp, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """The operation on each index of the first axis at once, by copying what its rows share."""
    inner = tuple(range(1, operands[0].ndim - 1))
    rows = [
        row_sharding.for_each_row(jnp.expand_dims(x, inner), operands[0]) if k in op.shared else x
        for k, x in enumerate(operands)
    ]
    results = zip(_apply(unshared, *rows), op.sums_into, strict=True)
    return [result if into is None else result.sum(inner) for result, into in results]


def _in_turn(op: RowOp, operands: Sequence[jax.Array], mesh_axes: Any) -> list[jax.Array]:
    """The operation on each index of the first axis, which is split over `mesh_axes`, if any."""
    function = functools.partial(jax.lax.map, lambda each: _apply(op, *each))
    if mesh_axes:
        function = jax.shard_map(
            function,
            mesh=jax.typeof(operands[0]).sharding.mesh,
            in_specs=P(mesh_axes),
            out_specs=P(mesh_axes),
            axis_names=set(jax.tree.leaves(mesh_axes)),
        )
    return function(operands)


def _flattened(op: RowOp, form: Kernel, *operands: jax.Array) -> list[jax.Array]:
    batch = operands[0].shape[:-1]
    types = [
        ((*batch, width) if into is None else operands[into].shape, dtype)
        for (width, dtype), into in zip(
            _listed(op, op.result(*operands)), op.sums_into, strict=True
        )
    ]
    if 0 in batch or all(0 in shape for shape, _ in types):
        return [jnp.zeros(shape, dtype) for shape, dtype in types]
    rows = [
        x if k in op.shared else x.reshape(math.prod(batch), x.shape[-1])
        for k, x in enumerate(operands)
    ]
    # The forms mix types on purpose, whatever the caller asks of their own code.
    with jax.numpy_dtype_promotion("standard"):
        results = _listed(op, form(*rows))
    return [result.reshape(shape) for result, (shape, _) in zip(results, types, strict=True)]


def _form(ctx: Any, op: RowOp, platform: str | None) -> Kernel:
    """The implementation to lower, as a function of rows."""
    native, kernel = op.native(), op.kernel()
    # An exported program may be run where the handlers are missing.
    is_cpu = platform == "cpu" and not jax_internals.is_for_export(ctx)
    if native is not None and backends.uses_cpu_engine(op.implementation, is_cpu):
        return native
    if kernel is None:
        return op.xla
    gpu = None if platform == "cpu" else platform
    chosen = backends.target(op.implementation, gpu, jax_internals.lowering_device(ctx))

    def form(*rows: jax.Array) -> Any:
        def on(target: Target | None) -> Any:
            if target is None:
                return op.xla(*rows)
            with ahead.if_compiling(_tracing_backward(op, target, rows)):
                return kernel(target, *rows)

        return backends.with_fallback(on, chosen, op.implementation)

    return form


def _tracing_backward(op: RowOp, target: Target, rows: Sequence[jax.Array]) -> Kernel | None:
    """If the operation's backward pass will be lowered too, a call that compiles its kernels."""
    positions = _to_pull_back.pop(op.op if isinstance(op, _Derivative) else op, None)
    if positions is None or isinstance(op, _Derivative):
        return None
    derivative = _Derivative(op, len(rows), positions, transposed=True)
    width, dtype = op.result(*rows)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in rows]
    result = jax.ShapeDtypeStruct((len(rows[0]), width), dtype)
    results = [result, result] if op.pull_back() else [result]
    kernel, has_x64 = derivative.kernel(), jax.config.jax_enable_x64
    assert kernel is not None

    def trace() -> None:
        with jax.enable_x64(has_x64), jax.numpy_dtype_promotion("standard"):
            jax.eval_shape(functools.partial(kernel, target), *types, *results)

    return trace


def _lower(ctx: Any, *values: Any, op: RowOp, platform: str | None) -> Any:
    if composition := op.composition(*ctx.avals_in):
        return mlir.lower_fun(composition, multiple_results=False)(ctx, *values)
    roles = row_sharding.Roles(op.shared, op.sums_into)
    if ctx.avals_in[0].sharding.mesh.explicit_axes:
        # `shard_map` brings the operation back here, on one device's rows.
        function: Kernel = functools.partial(
            row_sharding.over_explicit_axes, roles, functools.partial(_apply, op), ctx.avals_out
        )
        return mlir.lower_fun(function)(ctx, *values)

    function = functools.partial(_flattened, op, _form(ctx, op, platform))
    if jax_internals.spans_devices(ctx):
        function = row_sharding.partitioned(roles, function, [aval.ndim for aval in ctx.avals_in])
        ctx = jax_internals.with_concrete_mesh(ctx)
    with jax_internals.unchecked_variance():
        avals_in, avals_out = (
            [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
            for avals in (ctx.avals_in, ctx.avals_out)
        )
        ctx = ctx.replace(avals_in=avals_in, avals_out=avals_out)
        return mlir.lower_fun(function)(ctx, *values)


def _evaluate(*operands: jax.Array, op: RowOp) -> list[jax.Array]:
    if composition := op.composition(*map(jax.typeof, operands)):
        return [composition(*operands)]
    rows = math.prod(operands[0].shape[:-1])
    results = zip(_listed(op, op.result(*operands)), op.sums_into, strict=True)
    row_bytes = sum(width * np.dtype(t).itemsize for (width, t), into in results if into is None)
    memory.require_beside(operands, rows * row_bytes, "The results")
    # Left on, each of these settings would run the program unjitted, and so come back here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        device = devices.sole_device(operands) if op.compiles_itself else None
        if device is None:
            return programs.run(_apply, (op,), *operands)
        return _run_directly(op, device, operands)


def _run_directly(op: RowOp, device: Any, operands: Sequence[jax.Array]) -> list[jax.Array]:
    native, kernel = op.native(), op.kernel()
    if native and backends.uses_cpu_engine(op.implementation, devices.is_host(device)):
        with jax.numpy_dtype_promotion("standard"):
            return _listed(op, native(*operands))

    def on(target: Target | None) -> list[jax.Array]:
        if target is None or kernel is None:
            return programs.run(_apply, (op,), *operands)
        with jax.default_device(device):
            return _flattened(op, functools.partial(kernel, target), *map(jnp.asarray, operands))

    chosen = backends.device_target(device, op.implementation) if kernel else None
    return backends.with_fallback(on, chosen, op.implementation)


_rowwise_p = Primitive("qdp_rowwise")
_rowwise_p.multiple_results = True
_rowwise_p.def_abstract_eval(_abstract_eval)
_rowwise_p.def_impl(_evaluate)
ad.primitive_jvps[_rowwise_p] = _jvp
ad.primitive_transposes[_rowwise_p] = _transpose
batching.fancy_primitive_batchers[_rowwise_p] = _batch
jax_internals.require_devices_when_lowering(_rowwise_p)
for _platform in (None, "cpu", "cuda", "rocm"):
    mlir.register_lowering(_rowwise_p, functools.partial(_lower, platform=_platform), _platform)
