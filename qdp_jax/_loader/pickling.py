"""Devices in a pickled loader. JAX's own cannot be pickled, so they go by platform and number."""

import io
import pickle
from typing import Any

import jax


def dump_placement(device: Any) -> bytes:
    """A device, a sharding or None."""
    _Pickler(stream := io.BytesIO()).dump(device)
    return stream.getvalue()


def load_placement(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        return (value.platform, value.id) if isinstance(value, jax.Device) else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, saved: Any) -> jax.Device:
        platform, number = saved
        for device in jax.devices(platform):
            if device.id == number:
                return device
        raise ValueError(f"The loader was saved for {platform} {number}, which is not here.")
