"""What a kernel's body uses beside `jax.numpy`: indices, loads, stores and hints."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from qdp_jax._arithmetic.pairs import Pair
from qdp_jax.pallas_kernels.backend import primitives

Index = jax.Array | int


def positions(size: int, axis: int) -> jax.Array:
    """0 to `size` - 1 along one axis of a 2-D tile."""
    if size == 1 and axis == 0:
        # Scalars have no layout, and Triton takes long to settle those of many tiny tiles.
        return jnp.int32(0)
    return jax.lax.broadcasted_iota(jnp.int32, (size, 1) if axis == 0 else (1, size), axis)


def below(index: jax.Array, limit: int, block: int) -> jax.Array | None:
    """The mask `index < limit`, or None when blocks of this size never cross the limit."""
    return index < limit if limit % block else None


def load(
    ref: Any, rows: Index, columns: Index, mask: jax.Array | None = None, **hints: Any
) -> jax.Array:
    """`ref[rows, columns]`, broadcast, with zeros where the mask is false."""
    rows, columns, mask = _broadcast(rows, columns, mask)
    return primitives.masked_load(ref, (rows, columns), mask, **hints)


def store(
    ref: Any,
    rows: Index,
    columns: Index,
    values: jax.Array,
    mask: jax.Array | None = None,
    **hints: Any,
) -> None:
    rows, columns, mask = _broadcast(rows, columns, mask, values.shape)
    primitives.masked_store(ref, (rows, columns), values.astype(ref.dtype), mask, **hints)


def prefetch(ref: Any, rows: Index, columns: Index, mask: jax.Array) -> None:
    """Has NVIDIA's L2 cache fetch these places, and does not wait. See `Target.can_use_l2`."""
    result = primitives.prefetch_p.bind(ref, *_broadcast(rows, columns, mask))
    # No program makes this store, but without it JAX would drop the operation as unused.
    store(ref, 0, 0, result, primitives.never())


def zeros_laid_out_for(ref: Any, rows: Index, columns: Index) -> jax.Array:
    """Zeros that Triton spreads over threads as it does a store to `ref[rows, columns]`.

    Triton takes layouts from loads. A tile computed from scratch gets a default one, and reaches
    each store through shared memory; one that starts from this load, which reads nothing, does not.
    """
    return load(ref, rows, columns, primitives.never())


def both(first: jax.Array | None, second: jax.Array | None) -> jax.Array | None:
    if first is None or second is None:
        return second if first is None else first
    return first & second


def only_if(flag: jax.Array, function: Callable[[jax.Array, Any], Any], operand: Any) -> Any:
    """A loop that runs once or not at all. Across an `if`, Triton keeps values in several layouts.

    `function` first takes the loop's counter, which is zero. Triton may move a load out of the
    loop, and so make it every time, unless its index has that counter added.

    An outer loop must not carry `flag`: Triton 3.6 takes a value that only bounds a loop for
    unused, and keeps the first.
    """
    return jax.lax.fori_loop(jnp.int32(0), jnp.minimum(flag, 1), function, operand)


def max_contiguous(index: jax.Array, runs: Sequence[int]) -> jax.Array:
    """The same index, with a hint that sets how many neighbours on each axis a thread holds."""
    return primitives.max_contiguous_p.bind(index, runs=tuple(runs))


def ptx(instruction: str, value: jax.Array) -> jax.Array:
    """Applies one of NVIDIA's instructions, such as "sin.approx.ftz.f32", to float32 values."""
    return primitives.ptx_p.bind(value, instruction=instruction)


def ptx_phasor(radians: jax.Array) -> Pair:
    """NVIDIA's own cosine and sine of float32 values. Within ±π they err by under 5e-7."""
    return Pair(ptx("cos.approx.ftz.f32", radians), ptx("sin.approx.ftz.f32", radians))


def _broadcast(rows: Any, columns: Any, mask: Any, shape: Any = ()) -> tuple[Any, Any, Any]:
    shape = jnp.broadcast_shapes(jnp.shape(rows), jnp.shape(columns), shape)
    rows, columns = (jnp.broadcast_to(jnp.int32(index), shape) for index in (rows, columns))
    return rows, columns, None if mask is None else jnp.broadcast_to(mask, shape)
