"""The package's one public exception."""

from typing import Any


class InvalidRowError(ValueError):
    """A row has no state, such as a zero row under `amplitude` or one that holds a NaN.

    Args:
        row: Kept as `.row`. The row's index: an integer, a tuple if there are several batch axes,
            or for a file a text such as "7 of train.csv".
        reason: Kept as `.reason`. What is wrong with the row.

    Example:
        >>> import qdp_jax
        >>> try:
        ...     qdp_jax.encode([[3, 4], [0, 0]])
        ... except qdp_jax.InvalidRowError as error:
        ...     print(error.row, error.reason)
        1 its norm is zero
    """

    def __init__(self, row: Any, reason: str) -> None:
        super().__init__(row, reason)
        self.row, self.reason = row, reason

    def __str__(self) -> str:
        return (
            f"Row {self.row} has no valid state: {self.reason}. Fix or drop the row, or pass "
            "invalid='nan' or invalid='zero'."
        )
