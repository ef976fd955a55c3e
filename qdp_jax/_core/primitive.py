"""The primitive that makes a function of rows behave like any other JAX operation.

Operands are (..., width) with the same leading axes. Batching adds a leading axis, derivatives are
further row operations, and only lowering, which knows the platform, flattens each device's share
and picks an implementation.
"""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from qdp_jax._core import backends, jax_internals
from qdp_jax.pallas_kernels.backend.target import Target

Kernel = Callable[..., jax.Array]


class RowOp(abc.ABC):
    """A hashable function from (rows, width) arrays to one such array, each row on its own."""

    implementation: str | None

    @property
    def shared(self) -> tuple[int, ...]:
        """The operands, never the first, that are not rows: every row sees the whole of them."""
        return ()

    @property
    def sums_into(self) -> int | None:
        """The shared operand whose shape the result has, if it is a sum over the rows."""
        return None

    @abc.abstractmethod
    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        """The width and type of the result."""

    @abc.abstractmethod
    def xla(self, *operands: jax.Array) -> jax.Array:
        """The plain form, which also defines the derivatives."""

    def kernel(self) -> Kernel | None:
        """The Pallas form if there is one. It takes a `Target`, then the operands."""
        return None

    def backward_kernel(self) -> Kernel | None:
        """The same for the cotangent of a sole operand, given it and the result's cotangent."""
        return None

    def for_derivatives(self) -> "RowOp":
        """The operation without shortcuts that hold only for the operands it was given."""
        return self

    def __call__(self, *operands: jax.Array) -> jax.Array:
        if jax.sharding.get_abstract_mesh().explicit_axes:
            # Host data has no mesh in its type, but would be lowered under the one that is set.
            operands = tuple(
                jax.sharding.reshard(x, P()) if jax.typeof(x).sharding.mesh.empty else x
                for x in operands
            )
        return _rowwise_p.bind(*operands, op=self)


@dataclasses.dataclass(frozen=True)
class _Derivative(RowOp):
    """The derivative of `op` in one operand, or its transpose, applied to one more operand."""

    op: RowOp
    arity: int
    position: int
    transposed: bool = False

    @property
    def implementation(self) -> str | None:  # type: ignore[override]
        return self.op.implementation

    @property
    def shared(self) -> tuple[int, ...]:
        is_shared = (
            self.op.sums_into is not None if self.transposed else self.position in self.op.shared
        )
        return (*self.op.shared, self.arity) if is_shared else self.op.shared

    @property
    def sums_into(self) -> int | None:
        if not self.transposed:
            return self.op.sums_into
        return self.position if self.position in self.op.shared else None

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        if self.transposed:
            return operands[self.position].shape[-1], operands[self.position].dtype
        return self.op.result(*operands[:-1])

    def xla(self, *operands: jax.Array) -> jax.Array:
        *primals, direction = operands

        def partial(x: jax.Array) -> jax.Array:
            return self.op.xla(*primals[: self.position], x, *primals[self.position + 1 :])

        if self.transposed:
            return jax.vjp(partial, primals[self.position])[1](direction)[0]
        return jax.jvp(partial, (primals[self.position],), (direction,))[1]

    def kernel(self) -> Kernel | None:
        return self.op.backward_kernel() if self.transposed else None


def _row_spec(sharding: NamedSharding, rank: int) -> P:
    """The sharding's spec for the leading axes, with rows left whole."""
    return P(*(*sharding.spec, *[None] * rank)[: rank - 1], None)


def _abstract_eval(*operands: Any, op: RowOp) -> Any:
    if op.sums_into is not None:
        return operands[op.sums_into].update(weak_type=False)
    width, dtype = op.result(*operands)
    first = operands[0]
    sharding = first.sharding.update(spec=_row_spec(first.sharding, first.ndim))
    return first.update((*first.shape[:-1], width), dtype, weak_type=False, sharding=sharding)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, op: RowOp) -> tuple[Any, Any]:
    terms = [
        _Derivative(op.for_derivatives(), len(primals), position)(*primals, tangent)
        for position, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero)
    ]
    return op(*primals), functools.reduce(jnp.add, terms)


def _transpose(cotangent: Any, *operands: Any, op: RowOp) -> list[Any]:
    *primals, _ = operands
    if not isinstance(op, _Derivative) or any(map(ad.is_undefined_primal, primals)):
        raise TypeError("An encoding is not linear, so it has no transpose. Use jax.vjp.")
    transposed = dataclasses.replace(op, transposed=not op.transposed)
    result = None if isinstance(cotangent, ad.Zero) else transposed(*primals, cotangent)
    return [*[None] * len(primals), result]


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, op: RowOp
) -> tuple[Any, int | None]:
    if all(dim is None for dim in dims):
        return op(*operands), None
    folds = op.sums_into is None and all(dims[k] is None for k in op.shared)
    fronted = [
        x
        if folds and k in op.shared
        else batching.bdim_at_front(x, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
        for k, (x, dim) in enumerate(zip(operands, dims, strict=True))
    ]
    return op(*fronted) if folds else _in_turn(op, fronted, axis.explicit_mesh_axis), 0


def _in_turn(op: RowOp, operands: Sequence[jax.Array], mesh_axes: Any) -> jax.Array:
    """The operation on each index of the first axis, which is split over `mesh_axes`, if any."""
    function = functools.partial(jax.lax.map, lambda each: op(*each))
    if mesh_axes:
        function = jax.shard_map(
            function,
            mesh=jax.typeof(operands[0]).sharding.mesh,
            in_specs=P(mesh_axes),
            out_specs=P(mesh_axes),
            axis_names=set(jax.tree.leaves(mesh_axes)),
        )
    return function(operands)


def _flattened(op: RowOp, target: Target | None, *operands: jax.Array) -> jax.Array:
    batch = operands[0].shape[:-1]
    if op.sums_into is None:
        width, dtype = op.result(*operands)
        shape = (*batch, width)
    else:
        shape, dtype = operands[op.sums_into].shape, operands[op.sums_into].dtype
    if 0 in batch or 0 in shape:
        return jnp.zeros(shape, dtype)
    rows = [
        x if k in op.shared else x.reshape(math.prod(batch), x.shape[-1])
        for k, x in enumerate(operands)
    ]
    kernel = op.kernel()

    def form(target: Target | None) -> jax.Array:
        return op.xla(*rows) if target is None or kernel is None else kernel(target, *rows)

    # The forms mix types on purpose, whatever the caller asks of their own code.
    with jax.numpy_dtype_promotion("standard"):
        return backends.with_fallback(form, target, op.implementation).reshape(shape)


def _by_shard(op: RowOp, local: Kernel, spec: P, count: int) -> tuple[Kernel, tuple[P, ...], P]:
    """What each device runs if rows are split by `spec`, and its operands' and result's specs."""
    specs = tuple(P() if k in op.shared else spec for k in range(count))
    if op.sums_into is None:
        return local, specs, spec
    axes = tuple(jax.tree.leaves(tuple(spec)))
    return lambda *operands: jax.lax.psum(local(*operands), axes), specs, P()


def _partitioned(op: RowOp, local: Kernel, ranks: Sequence[int]) -> Kernel:
    """XLA cannot split a custom call by itself: it would gather every row on every device."""

    def partition(mesh: Any, operands: Sequence[Any], result: Any) -> tuple[Any, ...]:
        leader = result if op.sums_into is None else operands[0]
        if not isinstance(leader.sharding, NamedSharding):
            # Without the axes' names a split can be kept, but not changed or summed over.
            whole = NamedSharding(Mesh(list(leader.sharding.device_set), "devices"), P())
            keeps_rows = (
                _divides(leader)
                and leader.sharding.shard_shape(leader.shape)[-1] == leader.shape[-1]
            )
            rows = leader.sharding if keeps_rows and op.sums_into is None else whole
            return (
                mesh,
                local,
                rows,
                tuple(whole if k in op.shared else rows for k in range(len(ranks))),
            )
        spec = _row_spec(leader.sharding, ranks[0])
        if op.sums_into is not None and not _divides(leader):
            # XLA would pad the shards, and the padding must not be summed.
            spec = P()
        function, specs, out = _by_shard(op, local, spec, len(operands))
        return (
            mesh,
            function,
            NamedSharding(mesh, out),
            tuple(NamedSharding(mesh, s) for s in specs),
        )

    batch = [f"b{axis}" for axis in range(ranks[0] - 1)]
    factors = [
        [f"s{k}_{axis}" for axis in range(rank)] if k in op.shared else [*batch, f"f{k}"]
        for k, rank in enumerate(ranks)
    ]
    out = [*batch, "n"] if op.sums_into is None else factors[op.sums_into]
    whole = [name for name in dict.fromkeys(itertools.chain(*factors, out)) if name not in batch]
    # It refuses a function that holds constants, unless they are inside a jit.
    function = custom_partitioning(lambda *operands: jax.jit(local)(*operands))
    function.def_partition(
        partition,
        sharding_rule=SdyShardingRule(
            tuple(ArrayMapping(*names) for names in factors),
            (ArrayMapping(*out),),
            need_replication_factors=tuple(whole),
        ),
    )
    return function


def _divides(array: Any) -> bool:
    try:
        array.sharding.shard_shape(array.shape)
    except ValueError:
        return False
    return True


def _over_explicit_axes(op: RowOp, out: Any, *operands: jax.Array) -> jax.Array:
    """`shard_map` brings the operation back to `_lower`, on one device's rows."""
    rows = jax.typeof(operands[0])
    mesh = rows.sharding.mesh
    function, specs, spec = _by_shard(op, op, _row_spec(rows.sharding, rows.ndim), len(operands))
    result = jax.shard_map(
        function,
        mesh=mesh,
        in_specs=specs,
        out_specs=spec,
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )(
        *(
            jax.sharding.reshard(x, NamedSharding(mesh, s))
            for x, s in zip(operands, specs, strict=True)
        )
    )
    return jax.sharding.reshard(result, NamedSharding(mesh, out.sharding.spec))


def _lower(ctx: Any, *values: Any, op: RowOp, platform: str | None) -> Any:
    (out,) = ctx.avals_out
    if ctx.avals_in[0].sharding.mesh.explicit_axes:
        function: Kernel = functools.partial(_over_explicit_axes, op, out)
        return mlir.lower_fun(function, multiple_results=False)(ctx, *values)

    target = None
    if op.kernel() is not None:
        target = backends.target(op.implementation, platform, jax_internals.lowering_device(ctx))
    function = functools.partial(_flattened, op, target)
    if jax_internals.spans_devices(ctx):
        function = _partitioned(op, function, [aval.ndim for aval in ctx.avals_in])
        ctx = jax_internals.with_concrete_mesh(ctx)
    with jax_internals.unchecked_variance():
        plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in (*ctx.avals_in, out)]
        ctx = ctx.replace(avals_in=plain[:-1], avals_out=plain[-1:])
        return mlir.lower_fun(function, multiple_results=False)(ctx, *values)


@functools.partial(jax.jit, static_argnames="op")
def _compiled(*operands: jax.Array, op: RowOp) -> jax.Array:
    return op(*operands)


def _evaluate(*operands: jax.Array, op: RowOp) -> jax.Array:
    # Each of these would run `_compiled` unjitted, and so come back here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return _compiled(*operands, op=op)


_rowwise_p = Primitive("qdp_rowwise")
_rowwise_p.def_abstract_eval(_abstract_eval)
_rowwise_p.def_impl(_evaluate)
ad.primitive_jvps[_rowwise_p] = _jvp
ad.primitive_transposes[_rowwise_p] = _transpose
batching.fancy_primitive_batchers[_rowwise_p] = _batch
jax_internals.require_devices_when_lowering(_rowwise_p)
for _platform in (None, "cuda", "rocm"):
    mlir.register_lowering(_rowwise_p, functools.partial(_lower, platform=_platform), _platform)
