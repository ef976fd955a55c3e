"""Which of the two lowerings can compile for a device. This imports neither Pallas nor Triton."""

import functools
import importlib.metadata
import os
import re

import jax

from qdp_jax.pallas_kernels.backend.target import Target

# In the order of choice.
NAMES = {"own": "qdp_jax's own lowering", "jax": "JAX's lowering"}
_LEAST_TRITON = (3, 6)
# Triton's floor on NVIDIA: Ampere.
_LEAST_CAPABILITY = 80
# PyTorch's builds bring the same module under the other names.
_TRITON_PACKAGES = "triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm"


def allowed() -> list[str]:
    """Both lowerings, or the one that QDP_LOWERING names."""
    chosen = os.environ.get("QDP_LOWERING")
    if chosen and chosen not in NAMES:
        raise ValueError(f"QDP_LOWERING must be 'own' or 'jax', got {chosen!r}. Or unset it.")
    return [chosen] if chosen else [*NAMES]


def obstacle(target: Target) -> str | None:
    """Why the target's lowering cannot compile for its device, if it cannot."""
    if 0 < target.capability < _LEAST_CAPABILITY:
        return (
            f"Triton needs compute capability {_LEAST_CAPABILITY / 10}, and the "
            f"{target.device_kind} has {target.capability / 10}"
        )
    if target.lowering == "jax":
        return None if jax_has_lowering() else f"JAX {jax.__version__} has no lowering to Triton"
    version = triton_version()
    if version is None or tuple(map(int, re.findall(r"\d+", version)[:2])) < _LEAST_TRITON:
        found = "is not installed" if version is None else f"is at {version}"
        return f"the triton package {found} (pip install 'triton>=3.6')"
    if not target.architecture:
        return f"the device {target.device_kind!r} names no architecture, such as sm_90 or gfx942"
    if target.platform == "rocm" and not target.architecture.startswith("gfx9"):
        return f"jaxlib's launcher starts warps of 64 threads, and {target.architecture} has 32"
    return None


def local_devices(platform: str) -> list[jax.Device]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


@functools.cache
def triton_version() -> str | None:
    for package in _TRITON_PACKAGES:
        try:
            return importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def jax_has_lowering() -> bool:
    """JAX 0.12.2 removed it."""
    return jax.__version_info__ < (0, 12, 2)
