"""Reads Pauli products such as "X0 Y2", and weighted sums of them."""

import contextlib
import functools
import importlib
import math
import re
import reprlib
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_FACTOR = re.compile(r"([IXYZ])([0-9]{1,9})|I")
# Each module has `pauli_terms`, and is imported only when one of its library's operators is passed.
_READERS = {
    "qiskit": "qdp_jax.compat._qiskit.observables",
    "pennylane": "qdp_jax.compat._pennylane.observables",
}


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


@functools.lru_cache(1 << 14)
def pauli(text: Any, qubits: int, wires: tuple[int, ...]) -> Pauli | None:
    """The product, with `wires[k]` at bit k, and the other wires at |0⟩.

    None stands for a product that flips one of those others, and so has the expectation 0.
    """
    x_mask = z_mask = 0
    for wire, letter in factors(text, qubits).items():
        if wire not in wires:
            if letter != "Z":
                return None
            continue
        if letter != "Z":
            x_mask |= 1 << wires.index(wire)
        if letter != "X":
            z_mask |= 1 << wires.index(wire)
    return Pauli(x_mask, z_mask)


def is_one(observables: Any) -> bool:
    """Whether this is no list of observables, although it may be iterable."""
    if isinstance(observables, str | Mapping) or not isinstance(observables, Iterable):
        return True
    return _library_of(observables) is not None


def _library_of(observable: Any) -> str | None:
    packages = (kind.__module__.partition(".")[0] for kind in type(observable).__mro__)
    return next((package for package in packages if package in _READERS), None)


def weighted_terms(observable: Any) -> list[tuple[str, Any]]:
    """An observable's products, each with its weight: a float, or a JAX scalar."""
    if isinstance(observable, str):
        return [(observable, 1.0)]
    if library := _library_of(observable):
        terms = importlib.import_module(_READERS[library]).pauli_terms(observable)
    elif isinstance(observable, Mapping):
        terms = observable.items()
    else:
        raise ValueError(
            "An observable is a string such as 'Z0 X1', a dict of such strings to weights, or a "
            f"sum of Pauli products from Qiskit or PennyLane; got {reprlib.repr(observable)}."
        )
    return [(text, _weight(text, value)) for text, value in terms]


def _weight(text: Any, value: Any) -> Any:
    if type(value) is float and math.isfinite(value):
        return value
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
        f"The weight of {str(text)[:80]!r} must be a real number and finite, got "
        f"{reprlib.repr(value)}."
    )


def _is_real(dtype: Any) -> bool:
    is_number = jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)
    return dtype == np.bool_ or (is_number and dtype.kind != "m")
