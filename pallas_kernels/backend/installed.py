"""What this machine has of what the kernels need. This imports neither Pallas nor Triton."""

import functools
import importlib.metadata
import re

import jax

from qdp_jax.pallas_kernels.backend.target import Target

_LEAST_TRITON = (3, 6)
# Triton's floor on NVIDIA: Ampere.
_LEAST_CAPABILITY = 80
# PyTorch's builds bring the same module under the other names.
_TRITON_PACKAGES = "triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm"


def obstacle(target: Target) -> str | None:
    """Why kernels cannot be compiled for the target, if they cannot."""
    if 0 < target.capability < _LEAST_CAPABILITY:
        return (
            f"Triton needs compute capability {_LEAST_CAPABILITY / 10}, and the "
            f"{target.device_kind} has {target.capability / 10}"
        )
    if not has_triton(_LEAST_TRITON):
        version = triton_version()
        found = "is not installed" if version is None else f"is at {version}"
        return f"the triton package {found} (pip install 'triton>=3.6')"
    if not target.architecture:
        return f"the device {target.device_kind!r} names no architecture, such as sm_90 or gfx942"
    return None


def local_devices(platform: str) -> list[jax.Device]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def has_triton(least: tuple[int, int]) -> bool:
    return tuple(map(int, re.findall(r"\d+", triton_version() or "")[:2])) >= least


@functools.cache
def triton_version() -> str | None:
    for package in _TRITON_PACKAGES:
        try:
            return importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None
