"""How host rows are narrowed to the device's type without changing the states they stand for."""

import enum

import numpy as np


class Narrowing(enum.Enum):
    CAST = enum.auto()
    # Each row is multiplied by a power of two that brings its largest part near 1.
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
            # The C library reduces exactly, which a remainder by a rounded 2π does not.
            wide = rows.astype(np.float64)
            rows = np.where(np.abs(wide) <= np.pi, wide, np.arctan2(np.sin(wide), np.cos(wide)))
        elif narrowing is Narrowing.SCALE_ROWS and rows.size:
            wide = np.ascontiguousarray(rows, np.result_type(rows.dtype, np.float64))
            parts = wide.view(wide.real.dtype)
            _, exponent = np.frexp(np.abs(parts).max(-1, keepdims=True))
            rows = np.ldexp(parts, -exponent).view(wide.dtype)
        return np.array(rows, dtype, order="C")
