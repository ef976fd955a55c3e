"""PennyLane's embedding templates as states, global phase and wire order included.

Wire 0 is the highest bit. Keywords that PennyLane lacks are `qdp_jax.amplitude`'s.
"""

from collections.abc import Iterable
from typing import Literal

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
from qdp_jax.compat import _mappings

__all__ = ["amplitude_embedding", "angle_embedding", "basis_embedding", "iqp_embedding"]

# How far from 1 PennyLane lets the norm of an unnormalised state be.
_NORM_TOLERANCE = 1e-5


def _amplitude_embedding(
    num_qubits: int | None, pad_with: complex | None, normalize: bool
) -> Encoding:
    qubits = checks.optional_qubits(num_qubits)
    if pad_with is None:
        return _mappings.FullAmplitude(qubits, tolerance=None if normalize else _NORM_TOLERANCE)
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
    """`qml.AmplitudeEmbedding`: pads with `pad_with`, then normalises.

    `pad_with` implies normalising. With neither option, a row not of unit norm is invalid.
    """
    encoding = _amplitude_embedding(num_qubits, pad_with, normalize)
    return EncoderSpec(encoding, dtype, invalid, implementation, out_sharding)(x)


def _angle_embedding(num_qubits: int | None, rotation: str) -> Encoding:
    axis = checks.one_of("rotation", rotation, ("X", "Y", "Z"))
    return _mappings.AngleEmbedding("big", checks.optional_qubits(num_qubits), axis)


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
    """`qml.AngleEmbedding`: wire k is rotated by x_k, and spare trailing wires stay at |0⟩."""
    encoding = _angle_embedding(num_qubits, rotation)
    return EncoderSpec(encoding, dtype, invalid, implementation, out_sharding)(x)


def _basis_embedding(num_qubits: int, is_index: bool = False) -> Encoding:
    qubits = checks.whole_number("num_qubits", num_qubits)
    return builtin.Basis(num_qubits=qubits) if is_index else _mappings.BitString("big", qubits)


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
    """`qml.BasisEmbedding`: a scalar is an index; else the last axis is bits, highest first."""
    encoding = _basis_embedding(num_qubits, not isinstance(x, list | tuple) and np.ndim(x) == 0)
    return EncoderSpec(encoding, dtype, invalid, implementation, out_sharding)(x)


def _iqp_embedding(n_repeats: int, pattern: Iterable[Iterable[int]] | None) -> Encoding:
    return _mappings.IqpEmbedding(
        "big",
        checks.whole_number("n_repeats", n_repeats, 1),
        entanglement="full" if pattern is None else _mappings.checked_pairs("pattern", pattern),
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
    """`qml.IQPEmbedding`. `pattern` lists the pairs of wires to entangle, by default all."""
    encoding = _iqp_embedding(n_repeats, pattern)
    return EncoderSpec(encoding, dtype, invalid, implementation, out_sharding)(x)
