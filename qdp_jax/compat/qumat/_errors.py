"""The exception types that Mahout's callers catch, and the phrases that they match."""

import re

from qdp_jax._core.errors import InvalidRowError


class QdpError(RuntimeError, ValueError):
    """Mahout's engine raises RuntimeError and its builders ValueError. This is both."""


class QdpFileNotFoundError(RuntimeError, FileNotFoundError):
    pass


class QdpMemoryError(RuntimeError, MemoryError):
    pass


FAILURES = (ValueError, TypeError, OSError, MemoryError, ImportError)
_WRONG_WIDTH = re.compile(r"values? a row|values for n qubits")
_WRONG_TYPE = re.compile(r"takes real numbers|data must be numbers")


def _is_too_large(reason: str) -> bool:
    found = re.search(r"below ([\d,]+), got ([\d.e+]+)$", reason)
    return found is not None and float(found[2]) >= int(found[1].replace(",", ""))


def translated(error: Exception, method: str, width: int) -> Exception:
    """One of `FAILURES` as Mahout would raise it. `width` is that of the encoding's rows."""
    message = str(error)
    if isinstance(error, QdpError | QdpFileNotFoundError | QdpMemoryError):
        return error
    if isinstance(error, FileNotFoundError):
        return QdpFileNotFoundError(f"File not found: {message}")
    if isinstance(error, MemoryError):
        return QdpMemoryError(message)
    if isinstance(error, InvalidRowError):
        fault = "has zero or non-finite norm" if method == "amplitude" else "has no valid state"
        if method == "basis" and _is_too_large(error.reason):
            fault = "has an index that exceeds state vector size"
        message = f"Sample {error.row} {fault}: {error.reason}. Fix or drop it."
    elif _WRONG_TYPE.search(message):
        message = f"Unsupported data type: use float64 or float32 for {method} encoding. {message}"
    elif _WRONG_WIDTH.search(message) and method != "basis":
        each = ", one angle per qubit" * (method in ("angle", "phase", "iqp-z"))
        message = f"{method} encoding expects {width} values (sample_size={width}{each}). {message}"
    return QdpError(message)
