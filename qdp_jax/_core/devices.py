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


def is_one_cpu_implied(leaves: Sequence[Any]) -> bool:
    """Whether the default is a CPU, and nothing speaks of a mesh. The leaves may be tracers."""
    if default_device().platform != "cpu" or not jax.sharding.get_abstract_mesh().empty:
        return False
    return all(jax.typeof(x).sharding.mesh.empty for x in leaves if isinstance(x, jax.Array))


def are_on_one_cpu(arrays: Sequence[Any]) -> bool:
    """Whether an operation on these concrete arrays runs on one CPU device, with no mesh."""
    if not jax.sharding.get_abstract_mesh().empty:
        return False
    shardings = {x.sharding for x in arrays if isinstance(x, jax.Array) and x.committed}
    if not shardings:
        return default_device().platform == "cpu"
    first: Any = shardings.pop()
    if shardings or not isinstance(first, jax.sharding.SingleDeviceSharding):
        return False
    device: Any = next(iter(first.device_set))
    return device.platform == "cpu"
