"""Where a call runs. On a single CPU, Python can reach the arrays' memory."""

from collections.abc import Sequence
from typing import Any

import jax


def default_device() -> Any:
    """Where host data goes if the caller names no device."""
    chosen = jax.config.jax_default_device
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def is_host(device: Any) -> bool:
    return device.platform == "cpu"


def have_no_mesh(leaves: Sequence[Any]) -> bool:
    """Whether nothing speaks of a mesh. The leaves may be tracers."""
    if not jax.sharding.get_abstract_mesh().empty:
        return False
    return all(jax.typeof(x).sharding.mesh.empty for x in leaves if isinstance(x, jax.Array))


def sole_device(arrays: Sequence[Any]) -> Any:
    """The one device on which an operation on these concrete arrays runs, or None with a mesh."""
    if not jax.sharding.get_abstract_mesh().empty:
        return None
    shardings = {x.sharding for x in arrays if isinstance(x, jax.Array) and x.committed}
    if not shardings:
        return default_device()
    first: Any = shardings.pop()
    if shardings or not isinstance(first, jax.sharding.SingleDeviceSharding):
        return None
    return next(iter(first.device_set))
