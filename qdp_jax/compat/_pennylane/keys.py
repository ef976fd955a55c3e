"""The random keys of a device's samples: new each time that a circuit runs, traced or not."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

_KEY = jax.ShapeDtypeStruct((2,), np.uint32)


def draw(random: np.random.Generator) -> np.ndarray:
    return random.integers(1 << 32, size=2, dtype=np.uint32)


def draw_in_jax(random: np.random.Generator, parameters: Sequence[Any]) -> Any:
    """A key for each run of the program that JAX may be tracing, and for each row of a `vmap`."""
    key: Any = draw(random)
    if _is_staged():
        # The callback has an effect, so that it is not moved out of a loop. It has a generator of
        # its own, so that the order in which XLA runs several does not matter.
        key = io_callback(functools.partial(draw, np.random.default_rng(key)), _KEY)
    traced = [x for x in parameters if isinstance(x, jax.core.Tracer)]
    if not traced:
        return key
    # This depends on every parameter, and so has the axes of every `vmap` over them.
    rows = jax.lax.stop_gradient(sum(jnp.real(x).sum().astype(np.float32) for x in traced))
    return jax.pure_callback(_key_for_each_row, _KEY, key, rows, vmap_method="expand_dims")


def _is_staged() -> bool:
    """Whether even constants are traced, as they are in `jit` and `scan`."""
    return isinstance(jnp.add(0, 0), jax.core.Tracer)


def _key_for_each_row(key: Any, rows: Any) -> np.ndarray:
    shape = np.broadcast_shapes(key.shape, (*rows.shape, 1))
    random = np.random.default_rng(np.asarray(key).ravel())
    return random.integers(1 << 32, size=shape, dtype=np.uint32)
