"""Lets PennyLane and its device be traced by every supported JAX. Nothing else changes JAX."""

from typing import Any

import jax


def restore() -> None:
    """Adds what is missing from this version of JAX. No program that ran without it is affected."""
    if "is_concrete" not in vars(jax.core):
        # PennyLane 0.45 calls this on every tracer. JAX 0.11 removed it, and 0.10 warns at each
        # look-up, even by `hasattr`.
        setattr(jax.core, "is_concrete", _is_concrete)  # noqa: B010
    if jax.__version_info__ < (0, 12):
        from jax._src import callback, effects

        # PennyLane runs shots inside a `custom_jvp`, and a callback draws their keys. Later
        # versions of JAX allow that themselves.
        effects.custom_derivatives_allowed_effects.add_type(callback.IOEffect)


def _is_concrete(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) or value.to_concrete_value() is not None
