"""Chooses between the Pallas kernels and the plain-XLA forms, for the platform being compiled."""

import functools
import importlib
import warnings
from typing import Any

import jax

from qdp_jax.pallas_kernels.backend.target import INTERPRETER, Target

IMPLEMENTATIONS = (None, "pallas", "xla", "interpret")
# Triton's floor on NVIDIA: Ampere.
_LEAST_COMPUTE_CAPABILITY = 8.0


def target(implementation: str | None, platform: str | None, device: Any) -> Target | None:
    """The kernels' target, or None for the XLA form. `platform` is "cuda", "rocm" or None."""
    if implementation == "xla":
        return None
    if implementation == "interpret":
        if reason := _missing_triton():
            raise ValueError(f"implementation='interpret' cannot run here: {reason}.")
        return INTERPRETER
    if getattr(device, "platform", None) != "gpu":
        device = jax.sharding.get_abstract_mesh().abstract_device
    reason = _obstacle(platform, device)
    if reason is None:
        return Target(str(platform), getattr(device, "device_kind", ""))
    if implementation == "pallas":
        raise ValueError(
            f"implementation='pallas' cannot run here: {reason}. Leave `implementation` out, or "
            "pass 'interpret' to test the kernels without a GPU."
        )
    if platform is not None:
        _warn_once(reason)
    return None


def _obstacle(platform: str | None, device: Any) -> str | None:
    if platform is None:
        return "the kernels need an NVIDIA or AMD GPU"
    if reason := _missing_triton():
        return reason
    capability = getattr(device, "compute_capability", None) if platform == "cuda" else None
    if capability is not None and float(capability) < _LEAST_COMPUTE_CAPABILITY:
        return (
            f"Triton needs compute capability {_LEAST_COMPUTE_CAPABILITY}, and the "
            f"{device.device_kind} has {capability}"
        )
    return None


def _missing_triton() -> str | None:
    try:
        importlib.import_module("jax.experimental.pallas.triton")
    except ImportError as error:
        return f"JAX {jax.__version__} has no Pallas-Triton ({error}), as 0.10.2 to 0.12.1 do"
    return None


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"qdp_jax is using its slower plain-XLA forms on this GPU: {reason}. Pass "
        "implementation='xla' to silence this.",
        RuntimeWarning,
        stacklevel=1,
    )
