"""Checks of Mahout's arguments, in its words."""

import numbers
import os
from typing import Any

import numpy as np

from qdp_jax._core.checks import MAX_QUBITS_PER_DEVICE
from qdp_jax._encodings import registry
from qdp_jax.compat.qumat._errors import QdpError

_METHODS = tuple(name.replace("_", "-") for name in registry.NAMED)
_PRECISIONS: dict[str, Any] = {
    **dict.fromkeys(("f32", "float32", "float"), np.dtype(np.float32)),
    **dict.fromkeys(("f64", "float64", "double"), np.dtype(np.float64)),
}


def integer(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, int | numbers.Integral) or value < least:
        rule = "a positive integer (at least 1)" if least else "a non-negative integer"
        raise QdpError(f"{name} must be {rule}, got {value!r}.")
    return int(value)


def qubits(value: Any) -> int:
    if integer("num_qubits", value) > MAX_QUBITS_PER_DEVICE:
        raise QdpError(f"num_qubits must be at most {MAX_QUBITS_PER_DEVICE}, got {value}.")
    return int(value)


def seed(value: Any) -> int:
    if value is not None and not isinstance(value, numbers.Integral):
        raise QdpError(f"seed must be None or an integer, got {value!r}.")
    if not 0 <= int(value or 0) < 2**64:
        raise QdpError(f"seed must be in range [0, {2**64 - 1}], got {value}.")
    return int(value or 0)


def method(name: Any) -> str:
    if not name or not isinstance(name, str):
        raise QdpError(f"encoding_method must be a non-empty string, got {name!r}.")
    if (key := name.lower().replace("_", "-")) not in _METHODS:
        raise QdpError(f"Unknown encoding: {name}. Choose from {', '.join(_METHODS)}.")
    return key


def precision(name: Any, what: str = "precision") -> np.dtype:
    if (dtype := _PRECISIONS.get(str(name).strip().lower())) is None:
        raise QdpError(f"Unsupported {what} {name!r}. Use 'float32' or 'float64'.")
    return dtype


def choice(name: str, value: Any, *choices: str) -> str:
    if value not in choices:
        raise QdpError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}.")
    return value


def nulls(policy: Any) -> str:
    return "fill_zero" if policy is None else choice("null_handling", policy, "fill_zero", "reject")


def path(value: Any) -> str:
    if not value or not isinstance(value, str | os.PathLike):
        raise QdpError(f"path must be a non-empty string or Path, got {value!r}.")
    text = os.fsdecode(value)
    if "://" in text and ("?" in text or "#" in text):
        raise QdpError("Remote URL query/fragment is not supported. Use scheme://bucket/key.")
    return text


def row_width(method: str, num_qubits: int) -> int:
    return registry.resolve_name(method, num_qubits).encoding.width(num_qubits)
