"""Classical data to quantum state vectors in JAX."""

from qdp_jax._encode import encode
from qdp_jax._encoders import (
    amplitude,
    angle,
    basis,
    diagonal_state,
    iqp,
    iqp_z,
    phase,
    product_state,
)
from qdp_jax._job import estimate_memory
from qdp_jax._readers import read

__all__ = [
    "amplitude",
    "angle",
    "basis",
    "diagonal_state",
    "encode",
    "estimate_memory",
    "iqp",
    "iqp_z",
    "phase",
    "product_state",
    "read",
]
