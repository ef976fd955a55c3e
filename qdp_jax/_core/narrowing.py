"""How host rows are narrowed to the device's type without changing the states they stand for.

This is the NumPy form, for small inputs and for when the handler cannot run. ffi/upload/source.cc
does the same while it stages.
"""

import enum

import numpy as np

# Scaling changes no digit that matters in a row whose largest part lies between these.
_LEAST_PEAK, _GREATEST_PEAK = 2.0**-60, 2.0**60


class Narrowing(enum.Enum):
    CAST = enum.auto()
    # A row of very large or very small values is multiplied by a power of two, to be near 1.
    SCALE_ROWS = enum.auto()
    # Angles are reduced to [-π, π] first.
    REDUCE_ANGLES = enum.auto()
    # Anything but a whole number from 0 to 2**31 - 1 becomes -1.
    CHECK_INDEX = enum.auto()


def narrow(rows: np.ndarray, narrowing: Narrowing, dtype: np.dtype) -> np.ndarray:
    """A new C-ordered array of `dtype`. Rows with no valid state stay so."""
    with np.errstate(all="ignore"):
        if narrowing is Narrowing.CHECK_INDEX:
            wide = rows.astype(np.float64)
            rows = np.where((wide >= 0) & (wide < 2**31) & (wide == np.floor(wide)), wide, -1)
        elif narrowing is Narrowing.REDUCE_ANGLES:
            rows = rows.astype(np.result_type(rows.dtype, np.float64))
            far = np.abs(rows) > np.pi
            # The C library reduces exactly, which a remainder by a rounded 2π does not.
            rows[far] = np.arctan2(np.sin(rows[far]), np.cos(rows[far]))
        elif narrowing is Narrowing.SCALE_ROWS:
            rows = scaled(rows)
        return np.array(rows, dtype, order="C")


def scaled(rows: np.ndarray) -> np.ndarray:
    """Rows that survive a plain cast to 32 bits: the same array, unless some had to be scaled."""
    if rows.size == 0 or rows.dtype.kind not in "fc":
        return rows
    parts = (rows.real, rows.imag) if rows.dtype.kind == "c" else (rows,)
    ends = [end(-1, keepdims=True) for part in parts for end in (part.min, part.max)]
    peak = np.abs(ends).max(0).astype(np.result_type(parts[0].dtype, np.float64))
    exponent = np.where((peak < _LEAST_PEAK) | (peak > _GREATEST_PEAK), np.frexp(peak)[1], 0)
    if not exponent.any():
        return rows
    wide = np.ascontiguousarray(rows, np.result_type(rows.dtype, np.float64))
    return np.ldexp(wide.view(wide.real.dtype), -exponent).view(wide.dtype)
