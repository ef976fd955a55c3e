"""Puts an encoder's result where `out_sharding` asks."""

import math
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from qdp_jax._core.programs import compiled_copy
from qdp_jax._encodings.families.base import EncodeOp
from qdp_jax._encodings.split import split_states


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


def concrete(out_sharding: Any) -> Any:
    """`out_sharding` with real devices, for use outside jit."""
    sharding = resolved(out_sharding)
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, jax.sharding.AbstractMesh):
        return NamedSharding(jax.sharding.get_mesh(), sharding.spec)
    return sharding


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


def for_flat_rows(device: Any, rank: int) -> Any:
    """A placement for states of this rank, as one for the same states flattened to two axes."""
    if not isinstance(device, NamedSharding) or rank == 2:
        return device
    batch = tuple(jax.tree.leaves(device.spec[: rank - 1]))
    return device.update(spec=P(batch or None, state_axes(device, rank) or None))


def unflattened(states: jax.Array, shape: tuple[int, ...], device: Any) -> jax.Array:
    if not isinstance(device, NamedSharding):
        return compiled_copy(_reshaped, states.shape, shape)(states)
    explicit = device if device.mesh.explicit_axes else None
    return jax.device_put(jax.lax.reshape(states, shape, out_sharding=explicit), device)


def _reshaped(shape: tuple[int, ...], states: jax.Array) -> jax.Array:
    return states.reshape(shape)


def placed(op: EncodeOp, rows: jax.Array, sharding: Any) -> jax.Array:
    if pieces(sharding, rows.ndim) > 1:
        return split_states(op, rows, sharding, state_axes(sharding, rows.ndim))
    if not isinstance(sharding, NamedSharding):
        return jax.lax.with_sharding_constraint(op(rows), sharding)
    # Moving the rows costs less than moving their states.
    move = jax.sharding.reshard if sharding.mesh.explicit_axes else jax.lax.with_sharding_constraint
    return move(op(move(rows, sharding)), sharding)
