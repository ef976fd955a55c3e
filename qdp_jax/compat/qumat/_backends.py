"""Mahout's names for where work runs, and its probes."""

import enum
from typing import Any

from qdp_jax._interop import tensors_in
from qdp_jax.compat.qumat._errors import QdpError

# Best first.
_PLATFORMS = {"cuda": "cuda", "amd": "rocm", "cpu": "cpu"}


class Backend(enum.Enum):
    """Mahout's names for its implementations. Here the same kernels serve them all.

    Example:
        >>> import qdp_jax.compat.qumat as qumat_qdp
        >>> qumat_qdp.Backend.RUST_CUDA.value
        'rust_cuda'
    """

    RUST_CUDA = "rust_cuda"
    PYTORCH = "pytorch"
    NONE = "none"


# In Mahout this value says that the full engine is installed, not that a GPU is present.
BACKEND = Backend.RUST_CUDA
_forced: Backend | None = None


def force_backend(backend: Backend | None) -> None:
    """Sets what `get_backend` reports. As in Mahout, no engine or loader reads it.

    Args:
        backend: A `Backend`, or None to go back to the default.

    Example:
        >>> import qdp_jax.compat.qumat as qumat_qdp
        >>> qumat_qdp.force_backend(qumat_qdp.Backend.PYTORCH)
        >>> qumat_qdp.get_backend().name
        'PYTORCH'
        >>> qumat_qdp.force_backend(None)
    """
    global _forced
    _forced = backend


def get_backend() -> Backend:
    """Which of Mahout's implementations a caller should take this for.

    Returns:
        What `force_backend` set, or else `Backend.RUST_CUDA`, with or without a GPU.

    Example:
        >>> import qdp_jax.compat.qumat as qumat_qdp
        >>> qumat_qdp.get_backend().name
        'RUST_CUDA'
    """
    return _forced or BACKEND


def is_cuda_available() -> bool:
    """Looks for an NVIDIA GPU, which starts JAX.

    Returns:
        Whether JAX can use one.

    Example:
        >>> import qdp_jax.compat.qumat as qumat_qdp
        >>> backend = "cuda" if qumat_qdp.is_cuda_available() else "cpu"
        >>> qumat_qdp.QdpEngine(backend=backend).backend == backend
        True
    """
    return bool(tensors_in.devices("cuda"))


def is_triton_amd_available() -> bool:
    """Looks for an AMD GPU, which starts JAX.

    Returns:
        Whether JAX can use one.

    Example:
        >>> import qdp_jax.compat.qumat as qumat_qdp
        >>> backend = "amd" if qumat_qdp.is_triton_amd_available() else "cpu"
        >>> qumat_qdp.QdpEngine(backend=backend).backend == backend
        True
    """
    return bool(tensors_in.devices("rocm"))


def backend_named(name: str | None) -> str:
    """One of "cuda", "amd" and "cpu". None is the best that is present."""
    if name is None:
        return next((key for key in _PLATFORMS if tensors_in.devices(_PLATFORMS[key])), "cpu")
    key = str(name).strip().lower()
    key = "amd" if key == "triton_amd" else key
    if key not in _PLATFORMS:
        raise QdpError(f"Unsupported backend {name!r}. Use one of: amd, cpu, cuda.")
    return key


def device_of(backend: str, device_id: int) -> Any:
    present = tensors_in.devices(_PLATFORMS[backend])
    if not present:
        raise QdpError(
            f"The {backend} backend is unavailable: JAX finds no such device. `qdp-jax doctor` "
            "says what is missing. Leave `backend` out to use the best device present."
        )
    if not 0 <= device_id < len(present):
        raise QdpError(
            f"Invalid device_id {device_id}: the {backend} backend has {len(present)} device(s), "
            "numbered from 0."
        )
    return present[device_id]
