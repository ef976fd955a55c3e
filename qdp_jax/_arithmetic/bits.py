"""Whole-number arithmetic on sizes."""


def ceil_log2(value: int) -> int:
    return (value - 1).bit_length()
