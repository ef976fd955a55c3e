"""The operations that kernels need beyond JAX's public ones.

Loads, stores and atomic sums wrap plain `ref[index]`, which gives them JAX's rules for refs with no
private module. The interpreter runs them as they are written here. The lowering prints only the
wrapper, with the index as its address.

Pallas is imported only as a kernel is traced. If a later JAX has moved it, the package can then
still be imported, and falls back to plain XLA.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir


def _primitive(name: str, interpreted: Callable[..., jax.Array]) -> Primitive:
    """A primitive whose result has its first operand's type. The interpreter ignores hints."""
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda first, *_, **__: first)
    rule = mlir.lower_fun(interpreted, multiple_results=False)
    mlir.register_lowering(primitive, lambda ctx, *operands, **_: rule(ctx, *operands))
    return primitive


def _loaded(stored: jax.Array, mask: Any = None, other: Any = None) -> jax.Array:
    return stored if mask is None else jnp.where(mask, stored, other)


def _stored(old: jax.Array, new: jax.Array, mask: Any = None) -> jax.Array:
    return new if mask is None else jnp.where(mask, new, old)


_load_p = _primitive("qdp_load", _loaded)
_store_p = _primitive("qdp_store", _stored)
_atomic_add_p = _primitive("qdp_atomic_add", jnp.add)
max_contiguous_p = _primitive("qdp_max_contiguous", lambda index: index)

# These two are NVIDIA's instructions, which the interpreter never gets.
prefetch_p = Primitive("qdp_prefetch")
prefetch_p.def_abstract_eval(lambda ref, rows, columns, mask: rows)

ptx_p = Primitive("qdp_ptx")
ptx_p.def_abstract_eval(lambda value, *, instruction: value)


def masked_load(
    ref: Any,
    index: tuple[jax.Array, jax.Array],
    mask: jax.Array | None,
    eviction_policy: str | None = None,
    volatile: bool = False,
) -> jax.Array:
    """`ref[index]`, with zeros where the mask is false."""
    masking = () if mask is None else (mask, jnp.zeros(mask.shape, ref.dtype))
    return _load_p.bind(ref[index], *masking, eviction_policy=eviction_policy, volatile=volatile)


def masked_store(
    ref: Any,
    index: tuple[jax.Array, jax.Array],
    values: jax.Array,
    mask: jax.Array | None,
    eviction_policy: str | None = None,
) -> None:
    masking = () if mask is None else (mask,)
    ref[index] = _store_p.bind(ref[index], values, *masking, eviction_policy=eviction_policy)


def atomic_add(ref: Any, row: jax.Array, amount: int, ordering: str) -> jax.Array:
    """Adds to `ref[row, 0]` once for the whole program, and returns the sum.

    The program's earlier stores come before a "release", and its later loads after an "acquire".
    """
    index = row, jnp.int32(0)
    total = _atomic_add_p.bind(ref[index], jnp.int32(amount), ordering=ordering)
    ref[index] = total
    return total


def never() -> jax.Array:
    """False, which the compiler cannot know."""
    from jax.experimental import pallas as pl

    return pl.program_id(0) < 0
