"""Other tools' angles, which may be complex or large, as those of a `Circuit`. NumPy or JAX."""

from typing import Any

import jax.numpy as jnp
import numpy as np


def real(angles: Any) -> Any:
    """The real parts, with NaN where an imaginary part is more than a rounding error."""
    if not jnp.iscomplexobj(angles):
        return angles
    xp = angles.__array_namespace__()
    is_complex = xp.abs(angles.imag) > 64 * jnp.finfo(angles.dtype).eps * (1 + xp.abs(angles.real))
    return xp.where(is_complex, np.nan, angles.real)


def reduced(angles: Any, dtype: np.dtype) -> Any:
    """Float64 angles as `dtype`, less multiples of 4π, after which every gate repeats."""
    if dtype == angles.dtype:
        return angles
    xp = angles.__array_namespace__()
    with np.errstate(invalid="ignore"):
        # The sine and cosine reduce exactly, which a remainder by a rounded 4π does not.
        return (2 * xp.arctan2(xp.sin(angles / 2), xp.cos(angles / 2))).astype(dtype)
