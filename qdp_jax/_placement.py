"""Puts an encoder's result where `out_sharding` asks."""

import math
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from qdp_jax._families.base import States


def resolved(out_sharding: Any) -> Sharding | None:
    if isinstance(out_sharding, P):
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty:
            raise ValueError(
                f"A PartitionSpec needs a mesh, and none is set; got out_sharding={out_sharding}. "
                "Call jax.set_mesh, or pass a NamedSharding."
            )
        return NamedSharding(mesh, out_sharding)
    if not isinstance(out_sharding, Sharding | None):
        raise TypeError(
            f"`out_sharding` must be a Sharding or PartitionSpec, got {out_sharding!r}."
        )
    return out_sharding


def state_axes(sharding: Sharding | None, rank: int) -> tuple[str, ...]:
    """The mesh axes that split the last axis of a result of this rank."""
    if not isinstance(sharding, NamedSharding) or len(sharding.spec) < rank:
        return ()
    if len(sharding.spec) > rank:
        raise ValueError(f"The states have {rank} axes, but their sharding is {sharding.spec}.")
    axes = sharding.spec[rank - 1]
    return () if axes is None else (axes,) if isinstance(axes, str) else tuple(axes)


def pieces(sharding: Any, rank: int) -> int:
    """How many devices each state is spread over."""
    return math.prod(sharding.mesh.shape[axis] for axis in state_axes(sharding, rank))


def constrained(x: jax.Array, sharding: Sharding) -> jax.Array:
    if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes:
        return jax.sharding.reshard(x, sharding)
    return jax.lax.with_sharding_constraint(x, sharding)


def placed(op: States, rows: jax.Array, sharding: Sharding) -> jax.Array:
    return constrained(op(rows), sharding)
