"""Refuses a user's function that mixes rows, where it would not be given all of them at once."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._core import checks
from qdp_jax._core.programs import compiled
from qdp_jax._encodings.spec import Spec

# Enough for a function that works in bfloat16.
_TOLERANCE = 0.05


def one_by_one(spec: Spec, rows: jax.Array, *constants: Any) -> jax.Array:
    return jax.vmap(lambda row: spec.of_rows(row[None], *constants)[0])(rows)


def refuse_mixing(spec: Spec, rows: Any) -> None:
    """Tries the function on these few rows, together and each alone."""
    if spec.ignores_spare_rows(rows.shape[-1], rows.dtype, 2, len(rows)):
        return  # Its trace shows that it keeps rows apart, which saves compiling it again.
    together, constants = spec.traced(rows)
    alone, own_constants = spec.traced(rows[:1])
    change = compiled(_largest_change, rows.shape, together, alone)(rows, constants, own_constants)
    if change > _TOLERANCE:
        raise ValueError(
            "`encoding` must treat each row by itself, but it gives a row another state alone than "
            "among others. Work out any mean, maximum or random numbers over the rows beforehand."
        )


def _largest_change(
    together: Spec, alone: Spec, rows: jax.Array, constants: Any, own_constants: Any
) -> jax.Array:
    """The greatest distance between a row's two states, in units of their norms."""
    real = np.dtype(np.float32)
    a = checks.at_precision(one_by_one(alone, rows, *own_constants), real)
    b = checks.at_precision(together.of_rows(rows, *constants), real)
    change = jnp.linalg.norm(a - b, axis=1) / jnp.linalg.norm(b, axis=1)
    # An invalid row is reported as such.
    return jnp.where(jnp.isfinite(change), change, 0).max()
