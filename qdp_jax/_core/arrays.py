"""Host data as NumPy arrays of numbers. `_interop.tensors_in.as_array` sends all of it here."""

from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from qdp_jax._core import checks


class IntegerRangeError(ValueError):
    """An integer does not fit the type that it is uploaded as."""

    def __str__(self) -> str:
        return (
            f"Every integer must fit the dtype that it is uploaded as, {self.args[0]}, and one "
            "does not. Pass a wider `dtype`; 64-bit ones need jax_enable_x64."
        )


def host_array(data: Any) -> np.ndarray:
    """Lists, scalars and array-likes as a NumPy array of numbers."""
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"Rows must all have the same length: {error}") from None
    if array.dtype == object and all(isinstance(value, Real | Decimal) for value in array.flat):
        # Such as Python integers that are too large for int64.
        array = array.astype(np.float64)
    if np.ma.is_masked(data):
        raise ValueError("The data has masked values. Fill them first, with `.filled(value)`.")
    checks.numeric(array.dtype)
    return array


def require_fit(array: Any, dtype: np.dtype) -> None:
    """Raises if a cast to `dtype` would wrap an integer round."""
    if dtype.kind in "iu" and array.size and not np.can_cast(array.dtype, dtype):
        limits = np.iinfo(dtype)
        if int(array.min()) < limits.min or int(array.max()) > limits.max:
            raise IntegerRangeError(dtype)
