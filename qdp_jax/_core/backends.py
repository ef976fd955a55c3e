"""Chooses the Pallas kernels, the CPU engine or plain XLA, for the device being compiled for."""

import contextlib
import functools
import importlib
import re
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from qdp_jax._core import cpu_engine
from qdp_jax.pallas_kernels.backend import installed
from qdp_jax.pallas_kernels.backend.target import INTERPRETER, Target, TooLargeError

IMPLEMENTATIONS = (None, "pallas", "native", "xla", "interpret")
T = TypeVar("T")

# The kinds of device whose fallback the user has been told of.
_warned_of: set[str] = set()


def target(implementation: str | None, platform: str | None, device: Any) -> Target | None:
    """The kernels' target, or None for the XLA form. `platform` is "cuda", "rocm" or None."""
    if implementation in ("xla", "native"):
        return None
    if implementation == "interpret":
        return INTERPRETER
    reason = _obstacle(platform, device)
    if reason is None:
        return _gpu(str(platform), device)
    if implementation == "pallas":
        raise ValueError(
            f"implementation='pallas' cannot run here: {reason}. Leave `implementation` out, or "
            "pass 'interpret' to test the kernels without a GPU."
        )
    if platform is not None:
        _warn_once(reason)
    return None


def uses_cpu_engine(implementation: str | None, is_cpu: bool) -> bool:
    """Whether an operation that has a native form takes it."""
    if implementation not in (None, "native"):
        return False
    reason = (
        cpu_engine.obstacle() if is_cpu else "it is for programs that this process runs on a CPU"
    )
    if reason is None:
        return True
    if implementation == "native":
        raise ValueError(f"implementation='native' cannot run here: {reason}.")
    if is_cpu:
        _warn_once(reason, "CPU")
    return False


def device_target(device: jax.Device, implementation: str | None = None) -> Target | None:
    """The same for a local device."""
    return target(implementation, _platform(device), device)


def device_obstacle(device: jax.Device) -> str | None:
    """Why kernels cannot run on a local device, if they cannot."""
    return _obstacle(_platform(device), device)


@functools.cache
def import_pallas() -> None:
    """Its import adds settings to the key of JAX's caches, so all compiled earlier is lost."""
    with contextlib.suppress(ImportError):
        importlib.import_module("jax.experimental.pallas.fuser")


def with_fallback(
    function: Callable[[Target | None], T], chosen: Target | None, implementation: str | None
) -> T:
    """Traces `function(chosen)`. If a kernel cannot be compiled, it takes plain XLA, and warns.

    The kernels lean on JAX and Triton in ways that a later release of either may break. Their
    errors are raised only where the caller asked for an implementation.
    """
    if chosen is None or implementation is not None:
        return function(chosen)
    try:
        return function(chosen)
    except TooLargeError:
        raise
    except Exception as error:
        # If the caller is at fault, the plain form raises too, and so nothing is warned of.
        cause = f"{type(error).__name__}: {str(error).strip().rstrip('.')[-300:]}"
    result = function(None)
    _warn_once(
        f"a kernel failed to compile with JAX {jax.__version__} and Triton "
        f"{installed.triton_version()} ({cause})"
    )
    return result


def _platform(device: jax.Device) -> str | None:
    if device.platform != "gpu":
        return None
    return "cuda" if device in installed.local_devices("cuda") else "rocm"


def _obstacle(platform: str | None, device: Any) -> str | None:
    if platform is None:
        return "the kernels need an NVIDIA or AMD GPU"
    return installed.obstacle(_gpu(platform, device))


def _gpu(platform: str, device: Any) -> Target:
    """The GPU's target. An abstract device names its architecture, or a local one lends it."""
    if getattr(device, "platform", None) != "gpu" or not hasattr(device, "compute_capability"):
        kind = getattr(jax.sharding.get_abstract_mesh().abstract_device, "device_kind", "cpu")
        if named := re.search(r"\b(sm_\d+|gfx\w+)", kind):
            return Target(platform, kind, named[0])
        local = installed.local_devices(platform)
        device = next((each for each in local if kind in (each.device_kind, "cpu")), None)
        if device is None:
            return Target(platform, "" if kind == "cpu" else kind)
    capability = device.compute_capability
    name = capability.split(":")[0] if platform == "rocm" else f"sm_{capability.replace('.', '')}"
    return Target(platform, device.device_kind, name)


def _warn_once(reason: str, device: str = "GPU") -> None:
    if device in _warned_of:
        return
    _warned_of.add(device)
    warnings.warn(
        f"qdp_jax is using its slower plain-XLA forms on this {device}: {reason}. "
        "Pass implementation='xla' to silence this.",
        RuntimeWarning,
        stacklevel=1,
    )
