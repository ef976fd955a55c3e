"""Reads Pauli products such as "X0 Y2", and weighted sums of them."""

import contextlib
import re
import reprlib
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_FACTOR = re.compile(r"([IXYZ])([0-9]{1,9})|I")


class Pauli(NamedTuple):
    """A product of Pauli operators, as the bits on which it has X or Y, and Z or Y."""

    x_mask: int
    z_mask: int


def factors(text: Any, qubits: int) -> dict[int, str]:
    """The letter on each wire that a product acts on."""
    if not isinstance(text, str):
        raise ValueError(f"A Pauli product is a string such as 'Z0 X1', got {reprlib.repr(text)}.")
    letters: dict[int, str] = {}
    for word in text.split():
        match = _FACTOR.fullmatch(word)
        if match is None:
            raise ValueError(
                "A Pauli product is X, Y, Z or I with a wire's number, with spaces between the "
                f"factors, as in 'Z0 X1'; got {word[:40]!r} in {text[:80]!r}."
            )
        if match[2] is None:
            continue
        wire = int(match[2])
        if wire >= qubits:
            raise ValueError(f"Wires run from 0 to {qubits - 1}, got {wire} in {text[:80]!r}.")
        if wire in letters:
            raise ValueError(f"A Pauli product names each wire once, got {text[:80]!r}.")
        letters[wire] = match[1]
    return {wire: letter for wire, letter in letters.items() if letter != "I"}


def pauli(text: Any, bits: tuple[int, ...]) -> Pauli:
    """The product, with wire k at bit `bits[k]`."""
    letters = factors(text, len(bits)).items()
    return Pauli(
        sum(1 << bits[wire] for wire, letter in letters if letter != "Z"),
        sum(1 << bits[wire] for wire, letter in letters if letter != "X"),
    )


def weighted_terms(observable: Any, bits: tuple[int, ...]) -> list[tuple[Pauli, Any]]:
    """An observable's products, each with its weight: a float, or a JAX scalar."""
    if isinstance(observable, str):
        return [(pauli(observable, bits), 1.0)]
    if not isinstance(observable, Mapping):
        raise ValueError(
            "An observable is a string such as 'Z0 X1', or a dict of such strings to weights; "
            f"got {reprlib.repr(observable)}."
        )
    return [(pauli(text, bits), _weight(text, value)) for text, value in observable.items()]


def _weight(text: str, value: Any) -> Any:
    if isinstance(value, jax.Array):
        if not value.shape and _is_real(value.dtype):
            return value
    else:
        # Whatever NumPy cannot take, such as a tensor that requires grad, is no number either.
        with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
            array = np.asarray(float(value) if isinstance(value, int | Fraction) else value)
            if not array.shape and _is_real(array.dtype) and np.isfinite(array):
                return float(array)
    raise ValueError(
        f"The weight of {text[:80]!r} must be a real number and finite, got {reprlib.repr(value)}."
    )


def _is_real(dtype: Any) -> bool:
    is_number = jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)
    return dtype == np.bool_ or (is_number and dtype.kind != "m")
