"""Qiskit's circuits in and out, its primitives and networks, and its feature maps as states.

Qubit 0 is the lowest bit. The feature maps do not need Qiskit. `Estimator` and `Sampler` import it
when they are first named, and `EstimatorQNN` and `SamplerQNN` import Qiskit Machine Learning.
"""

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from qdp_jax._encodings.api import Implementation, Invalid, OutSharding
from qdp_jax._encodings.registry import register_encoder
from qdp_jax._encodings.spec import EncoderSpec
from qdp_jax.compat import _presets
from qdp_jax.compat._qiskit import pauli_map
from qdp_jax.compat._qiskit.circuits import from_circuit, to_circuit

__all__ = [
    "from_circuit",
    "pauli_feature_map",
    "raw_feature_vector",
    "to_circuit",
    "z_feature_map",
    "zz_feature_map",
]
# These subclass Qiskit's classes. They are not in `__all__`, so that `import *` works without it.
_MODULE_OF_CLASS = {
    "Estimator": "estimator",
    "Sampler": "sampler",
    "EstimatorQNN": "networks",
    "SamplerQNN": "networks",
}

Layout = str | Iterable[Iterable[int]] | Mapping[int, Iterable[Iterable[int]]]
Entanglement = Layout | Callable[[int], Layout]
DataMap = Callable[[list[Any]], Any] | None


@register_encoder(pauli_map.describe)
def pauli_feature_map(
    x: ArrayLike,
    *,
    reps: int = 2,
    entanglement: Entanglement = "full",
    alpha: float = 2.0,
    paulis: Sequence[str] | None = None,
    data_map_func: DataMap = None,
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """The state of `qiskit.circuit.library.pauli_feature_map`.

    Each repeat is a Hadamard on every qubit, and then exp(i α φ (1 − P) / 2) for each Pauli P on
    each block of qubits, where φ is a function of the block's features.

    Args:
        x: Real features, (..., n).
        reps: The number of repeats, at least 1.
        entanglement: The blocks. One of "full", "linear", "reverse_linear", "pairwise", "circular"
            and "sca"; a dict from a Pauli's length to its blocks; a list of pairs, which also
            stands for every single qubit; or a function from a repeat's number to any of these.
        alpha: α.
        paulis: Strings of I, X, Y and Z, whose last letter is on a block's first qubit. By default
            "Z" and "ZZ".
        data_map_func: φ. As in Qiskit, it gets a list of symbols, and may use arithmetic and
            NumPy's functions on them. By default x for one feature, and Π (π − x_k) for more.
        {keywords}

    Returns:
        The states, (..., 2**n).

    Raises:
        ValueError: If an option is out of range, or names a qubit that the rows do not make.

    Example:
        >>> from qdp_jax.compat.qiskit import pauli_feature_map
        >>> state = pauli_feature_map([0.3, 0.0], reps=1, paulis=["Y"])
        >>> print(f"{abs(state[0]) ** 2:.4f}")
        0.1088
    """
    encoding = pauli_map.describe(reps, entanglement, alpha, paulis, data_map_func)
    return EncoderSpec(encoding, dtype, invalid, implementation, out_sharding)(x)


@register_encoder(functools.partial(pauli_map.describe, paulis=["Z"]))
def z_feature_map(
    x: ArrayLike,
    *,
    reps: int = 2,
    entanglement: Entanglement = "full",
    alpha: float = 2.0,
    data_map_func: DataMap = None,
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """The state of `qiskit.circuit.library.z_feature_map`: qubit k is (P(α x_k) H)^reps |0⟩.

    Args:
        x: Real features, (..., n).
        reps: As for `pauli_feature_map`, like `entanglement`, `alpha` and `data_map_func`.
        {keywords}

    Returns:
        The states, (..., 2**n).

    Raises:
        ValueError: If an option is out of range, or names a qubit that the rows do not make.

    Example:
        >>> from qdp_jax.compat.qiskit import z_feature_map
        >>> print(f"{abs(z_feature_map([0.3])[0]) ** 2:.4f}")
        0.9127
    """
    encoding = pauli_map.describe(reps, entanglement, alpha, ["Z"], data_map_func)
    return EncoderSpec(encoding, dtype, invalid, implementation, out_sharding)(x)


@register_encoder(functools.partial(pauli_map.describe, paulis=None))
def zz_feature_map(
    x: ArrayLike,
    *,
    reps: int = 2,
    entanglement: Entanglement = "full",
    alpha: float = 2.0,
    data_map_func: DataMap = None,
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """The state of `qiskit.circuit.library.zz_feature_map`: the Pauli map of Z and ZZ.

    Args:
        x: Real features, (..., n).
        reps: As for `pauli_feature_map`, like `entanglement`, `alpha` and `data_map_func`.
        {keywords}

    Returns:
        The states, (..., 2**n).

    Raises:
        ValueError: If an option is out of range, or names a qubit that the rows do not make.

    Example:
        >>> from qdp_jax.compat.qiskit import zz_feature_map
        >>> zz_feature_map([[0.1, 0.2, 0.3]], entanglement="linear").shape
        (1, 8)
    """
    encoding = pauli_map.describe(reps, entanglement, alpha, None, data_map_func)
    return EncoderSpec(encoding, dtype, invalid, implementation, out_sharding)(x)


@register_encoder(_presets.FullAmplitude)
def raw_feature_vector(
    x: ArrayLike,
    *,
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """The state of Qiskit Machine Learning's `raw_feature_vector`: each row over its norm.

    Args:
        x: Real or complex, (..., 2**n).
        {keywords}

    Returns:
        The states, (..., 2**n).

    Raises:
        {errors}

    Example:
        >>> from qdp_jax.compat.qiskit import raw_feature_vector
        >>> print(raw_feature_vector([1, 1, 1, -1]).real.round(3))
        [ 0.5  0.5  0.5 -0.5]
    """
    return EncoderSpec(_presets.FullAmplitude(), dtype, invalid, implementation, out_sharding)(x)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF_CLASS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"qdp_jax.compat._qiskit.{_MODULE_OF_CLASS[name]}")
    return getattr(module, name)
