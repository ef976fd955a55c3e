"""The primitive that makes a function of rows behave like any other JAX operation.

Operands are (..., width) with the same leading axes. Batching adds a leading axis, derivatives are
further row operations, and only lowering, which knows the platform, flattens each device's share
and picks an implementation.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from qdp_jax import _dispatch, _jax_internals
from qdp_jax.pallas_kernels.tiles import Target

Kernel = Callable[..., jax.Array]


class RowOp(abc.ABC):
    """A hashable function from (rows, width) arrays to one such array, each row on its own."""

    implementation: str | None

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

    def __call__(self, *operands: jax.Array) -> jax.Array:
        return _rowwise_p.bind(*operands, op=self)


@dataclasses.dataclass(frozen=True)
class _Derivative(RowOp):
    """The derivative of `op` in one operand, or its transpose, applied to one more operand."""

    op: RowOp
    position: int
    transposed: bool = False

    @property
    def implementation(self) -> str | None:  # type: ignore[override]
        return self.op.implementation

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


def _batch_spec(sharding: NamedSharding, rank: int) -> P:
    """The sharding's spec for the leading axes, with rows left whole."""
    return P(*(*sharding.spec, *[None] * rank)[: rank - 1], None)


def _abstract_eval(*operands: Any, op: RowOp) -> Any:
    width, dtype = op.result(*operands)
    first = operands[0]
    sharding = first.sharding.update(spec=_batch_spec(first.sharding, first.ndim))
    return first.update((*first.shape[:-1], width), dtype, weak_type=False, sharding=sharding)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, op: RowOp) -> tuple[Any, Any]:
    terms = [
        _Derivative(op, position)(*primals, tangent)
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
    return op(
        *(
            batching.bdim_at_front(x, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
            for x, dim in zip(operands, dims, strict=True)
        )
    ), 0


def _flattened(op: RowOp, target: Target | None, *operands: jax.Array) -> jax.Array:
    batch = operands[0].shape[:-1]
    width, dtype = op.result(*operands)
    if 0 in batch:
        return jnp.zeros((*batch, width), dtype)
    rows = [x.reshape(math.prod(batch), x.shape[-1]) for x in operands]
    kernel = op.kernel()
    # The forms mix types on purpose, whatever the caller asks of their own code.
    with jax.numpy_dtype_promotion("standard"):
        result = op.xla(*rows) if target is None or kernel is None else kernel(target, *rows)
    return result.reshape(*batch, width)


def _partitioned(local: Kernel, count: int) -> Kernel:
    """XLA cannot split a custom call by itself: it would gather every row on every device."""

    def partition(mesh: Any, operands: Sequence[Any], result: Any) -> tuple[Any, ...]:
        sharding = NamedSharding(mesh, _batch_spec(result.sharding, len(result.shape)))
        return mesh, local, sharding, (sharding,) * count

    widths = [f"f{k}" for k in range(count)]
    function = custom_partitioning(lambda *operands: local(*operands))
    function.def_partition(
        partition,
        sharding_rule=", ".join(f"... {width}" for width in widths) + " -> ... n",
        need_replication_factors=(*widths, "n"),
    )
    return function


def _lower(ctx: Any, *values: Any, op: RowOp, platform: str | None) -> Any:
    (out,) = ctx.avals_out
    mesh, spec = out.sharding.mesh, out.sharding.spec
    if mesh.explicit_axes:

        def by_shard(*operands: jax.Array) -> jax.Array:
            axes = set(mesh.explicit_axes)
            shards = (jax.sharding.reshard(x, out.sharding) for x in operands)
            return jax.shard_map(op, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=axes)(
                *shards
            )

        return mlir.lower_fun(by_shard, multiple_results=False)(ctx, *values)

    target = None
    if op.kernel() is not None:
        target = _dispatch.target(op.implementation, platform, _jax_internals.lowering_device(ctx))
    function: Kernel = functools.partial(_flattened, op, target)
    if _jax_internals.spans_devices(ctx):
        function = _partitioned(function, len(values))
    with _jax_internals.unchecked_variance():
        plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in (*ctx.avals_in, out)]
        ctx = ctx.replace(avals_in=plain[:-1], avals_out=plain[-1:])
        return mlir.lower_fun(function, multiple_results=False)(ctx, *values)


@functools.partial(jax.jit, static_argnames="op")
def _compiled(*operands: jax.Array, op: RowOp) -> jax.Array:
    return op(*operands)


def _evaluate(*operands: jax.Array, op: RowOp) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(*operands, op=op)


_rowwise_p = Primitive("qdp_rowwise")
_rowwise_p.def_abstract_eval(_abstract_eval)
_rowwise_p.def_impl(_evaluate)
ad.primitive_jvps[_rowwise_p] = _jvp
ad.primitive_transposes[_rowwise_p] = _transpose
batching.fancy_primitive_batchers[_rowwise_p] = _batch
_jax_internals.require_devices_when_lowering(_rowwise_p)
for _platform in (None, "cuda", "rocm"):
    mlir.register_lowering(_rowwise_p, functools.partial(_lower, platform=_platform), _platform)
