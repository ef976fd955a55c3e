"""PennyLane's embedding templates as states, global phase and wire order included.

Wire 0 is the highest bit. Keywords that PennyLane lacks are `qdp_jax.amplitude`'s.
"""

from collections.abc import Iterable
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from qdp_jax._core import checks
from qdp_jax._encodings import builtin
from qdp_jax._encodings.api import Implementation, Invalid, OutSharding
from qdp_jax._encodings.families.base import Encoding
from qdp_jax._encodings.families.normalise import Normalise
from qdp_jax._encodings.registry import register_encoder
from qdp_jax._encodings.spec import EncoderSpec
from qdp_jax.compat import _presets
from qdp_jax.compat._pennylane import embeddings

__all__ = ["amplitude_embedding", "angle_embedding", "basis_embedding", "iqp_embedding"]

# How far from 1 PennyLane lets the norm of an unnormalised state be.
_NORM_TOLERANCE = 1e-5


def _amplitude_embedding(
    num_qubits: int | None, pad_with: complex | None, normalize: bool
) -> Encoding:
    qubits = checks.optional_qubits(num_qubits)
    if pad_with is None:
        return _presets.FullAmplitude(qubits, tolerance=None if normalize else _NORM_TOLERANCE)
    pad = complex(pad_with)
    if not np.isfinite(pad):
        raise ValueError(f"`pad_with` must be finite, got {pad_with}.")
    return Normalise(qubits, pad if pad.imag else pad.real)


@register_encoder(_amplitude_embedding)
def amplitude_embedding(
    x: ArrayLike,
    num_qubits: int | None = None,
    *,
    pad_with: complex | None = None,
    normalize: bool = False,
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """The state of `qml.AmplitudeEmbedding`: the row itself, padded and normalised on request.

    Args:
        x: Real or complex, (..., 2**n), or shorter with `pad_with`.
        num_qubits: n. By default, the least that fits a row.
        pad_with: The value that fills a short row on the right. It implies `normalize`.
        normalize: Whether to divide each row by its norm. If not, a row that is not of unit norm
            is invalid.
        {keywords}

    Returns:
        The states, (..., 2**n), in which wire 0 is the highest bit.

    Raises:
        {errors}

    Example:
        >>> from qdp_jax.compat.pennylane import amplitude_embedding
        >>> print(amplitude_embedding([1, 1, 1], pad_with=1).real.round(3))
        [0.5 0.5 0.5 0.5]
    """
    encoding = _amplitude_embedding(num_qubits, pad_with, normalize)
    return EncoderSpec(encoding, dtype, invalid, implementation, out_sharding)(x)


def _angle_embedding(num_qubits: int | None, rotation: str) -> Encoding:
    axis = checks.one_of("rotation", rotation, ("X", "Y", "Z"))
    return embeddings.AngleEmbedding("big", checks.optional_qubits(num_qubits), axis)


@register_encoder(_angle_embedding)
def angle_embedding(
    x: ArrayLike,
    num_qubits: int | None = None,
    *,
    rotation: Literal["X", "Y", "Z"] = "X",
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """The state of `qml.AngleEmbedding`, in which wire k is rotated by x_k.

    The rotations have half angles, unlike those of `qdp_jax.angle`.

    Args:
        x: Real angles in radians, (..., F).
        num_qubits: n, by default F. The wires after the first F stay at |0⟩.
        rotation: The axis: "X", "Y" or "Z".
        {keywords}

    Returns:
        The states, (..., 2**n), in which wire 0 is the highest bit.

    Raises:
        {errors}

    Example:
        >>> from qdp_jax.compat.pennylane import angle_embedding
        >>> print(abs(angle_embedding([np.pi], num_qubits=2, rotation="Y")).round(3))
        [0. 0. 1. 0.]
    """
    encoding = _angle_embedding(num_qubits, rotation)
    return EncoderSpec(encoding, dtype, invalid, implementation, out_sharding)(x)


def _basis_embedding(num_qubits: int, is_index: bool = False) -> Encoding:
    qubits = checks.whole_number("num_qubits", num_qubits)
    return builtin.Basis(num_qubits=qubits) if is_index else embeddings.BitString("big", qubits)


@register_encoder(_basis_embedding)
def basis_embedding(
    x: ArrayLike,
    num_qubits: int,
    *,
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """The state of `qml.BasisEmbedding`: one basis state for each string of bits.

    Args:
        x: Bits, (..., n), with wire 0 first. Or one scalar, which is the state's index. As an
            `encoding`, it always takes bits.
        num_qubits: n.
        {keywords}

    Returns:
        The states, (..., 2**n), in which wire 0 is the highest bit.

    Raises:
        {errors}

    Example:
        >>> from qdp_jax.compat.pennylane import basis_embedding
        >>> print(abs(basis_embedding([1, 0], num_qubits=2)))
        [0. 0. 1. 0.]
    """
    encoding = _basis_embedding(num_qubits, not isinstance(x, list | tuple) and np.ndim(x) == 0)
    return EncoderSpec(encoding, dtype, invalid, implementation, out_sharding)(x)


def _iqp_embedding(n_repeats: int, pattern: Iterable[Iterable[int]] | None) -> Encoding:
    return embeddings.IqpEmbedding(
        "big",
        checks.whole_number("n_repeats", n_repeats, 1),
        entanglement="full" if pattern is None else _presets.checked_pairs("pattern", pattern),
    )


@register_encoder(_iqp_embedding)
def iqp_embedding(
    x: ArrayLike,
    *,
    n_repeats: int = 1,
    pattern: Iterable[Iterable[int]] | None = None,
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """The state of `qml.IQPEmbedding`.

    Each repeat is a Hadamard and RZ(x_k) on each wire k, then RZZ(x_j x_k) on each pair of wires.

    Args:
        x: Real features, (..., n).
        n_repeats: How often the circuit is repeated.
        pattern: The pairs of wires to entangle, by default all.
        {keywords}

    Returns:
        The states, (..., 2**n), in which wire 0 is the highest bit.

    Raises:
        {errors}

    Example:
        >>> from qdp_jax.compat.pennylane import iqp_embedding
        >>> iqp_embedding(np.ones((5, 3)), n_repeats=2, pattern=[(0, 1), (1, 2)]).shape
        (5, 8)
    """
    encoding = _iqp_embedding(n_repeats, pattern)
    return EncoderSpec(encoding, dtype, invalid, implementation, out_sharding)(x)


def __getattr__(name: str) -> Any:
    # The device needs PennyLane, and the presets do not.
    if name != "QubitDevice":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from qdp_jax.compat._pennylane.device import QubitDevice

    return QubitDevice
