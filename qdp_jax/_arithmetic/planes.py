"""The real operands that stand for complex vectors in a matrix product."""

from typing import NamedTuple

PLANES = {
    "re": lambda re, im: re,
    "im": lambda re, im: im,
    "re + im": lambda re, im: re + im,
    "re - im": lambda re, im: re - im,
}


class Operand(NamedTuple):
    """An operand: each of `planes` and, where it is split into float16, its `halves` side by side.

    A half is "high", and else "low" or "twice low". A real vector has only the plane "re".
    """

    planes: tuple[str, ...]
    halves: tuple[str, ...]
