"""Tells the host which state is the first invalid one, by a store to its memory."""

from typing import Any

import jax
import jax.numpy as jnp

from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import load, positions, store
from qdp_jax.pallas_kernels.backend.target import Target

# One program searches up to this many states, in the time that another launch would take.
MAX_SEARCHED = 2048


def with_invalid_flag(
    states: jax.Array, flag: jax.Array, known: jax.Array | None, target: Target
) -> jax.Array:
    """The same states, in place. Once they are finished, `flag[0, 0]` is overwritten.

    It gets `known`, or else the first row that begins with NaN, or -1. To XLA the flag is only
    read, so no array but one made for this may be passed.
    """
    operands = [states, flag] if known is None else [states, flag, known.reshape(1, 1)]
    return launch(
        search if known is None else _pass_on,
        operands,
        [jax.ShapeDtypeStruct(states.shape, states.dtype)],
        name="invalid_flag",
        programs=1,
        warps=4,
        target=target,
        aliases={0: 0},
    )[0]


def search(states_ref: Any, flag_ref: Any, *_: Any) -> None:
    count = states_ref.shape[0]
    rows = positions(max(1 << ceil_log2(count), 32), 0)
    first_values = load(states_ref, rows, 0, rows < count)
    first = jnp.min(jnp.where(first_values == first_values, jnp.int32(count), rows), keepdims=True)
    store(flag_ref, 0, 0, jnp.where(first == count, jnp.int32(-1), first))


def _pass_on(_states: Any, flag_ref: Any, known_ref: Any, _out: Any) -> None:
    store(flag_ref, 0, 0, load(known_ref, 0, 0))
