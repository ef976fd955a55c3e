"""Quantum machine learning in JAX: encoders, circuits, readout and kernel matrices."""

from qdp_jax import _released
from qdp_jax._circuits.circuit import Circuit
from qdp_jax._circuits.readout import bloch_vectors, expectation, probabilities, sample
from qdp_jax._core.errors import InvalidRowError
from qdp_jax._eager.api import encode, estimate_memory
from qdp_jax._encodings.api import (
    amplitude,
    angle,
    basis,
    diagonal_state,
    iqp,
    iqp_z,
    phase,
    product_state,
)
from qdp_jax._interop.tensors_out import to_torch
from qdp_jax._loader import Loader
from qdp_jax._readers import TextFormat, read
from qdp_jax._similarity.fidelity import fidelity_kernel
from qdp_jax._similarity.projected import projected_kernel
from qdp_jax._upload.arrays import upload
from qdp_jax._upload.host_array import HostArray
from qdp_jax._upload.stats import UploadStats, upload_stats

__version__ = "0.2.0"

__all__ = [
    "Circuit",
    "HostArray",
    "InvalidRowError",
    "Loader",
    "TextFormat",
    "UploadStats",
    "amplitude",
    "angle",
    "basis",
    "bloch_vectors",
    "diagonal_state",
    "encode",
    "estimate_memory",
    "expectation",
    "fidelity_kernel",
    "iqp",
    "iqp_z",
    "phase",
    "probabilities",
    "product_state",
    "projected_kernel",
    "read",
    "sample",
    "to_torch",
    "upload",
    "upload_stats",
]

_released.publish(globals())
_released.add_old_modules(globals())
