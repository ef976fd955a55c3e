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
from qdp_jax._encodings.spec import EncoderSpec, register_encoder
from qdp_jax.compat import _mappings

__all__ = ["amplitude_embedding", "angle_embedding", "basis_embedding", "iqp_embedding"]

# How far from 1 PennyLane lets the norm of an unnormalised state be.
_NORM_TOLERANCE = 1e-5


@register_encoder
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
    qubits = checks.optional_qubits(num_qubits)
    encoding: Encoding
    if pad_with is None:
        encoding = _mappings.FullAmplitude(qubits, tolerance=None if normalize else _NORM_TOLERANCE)
    else:
        pad = complex(pad_with)
        if not np.isfinite(pad):
            raise ValueError(f"`pad_with` must be finite, got {pad_with}.")
        encoding = Normalise(qubits, pad if pad.imag else pad.real)
    return EncoderSpec(encoding, dtype, invalid, implementation, out_sharding)(x)


@register_encoder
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
    axis = checks.one_of("rotation", rotation, ("X", "Y", "Z"))
    encoding = _mappings.AngleEmbedding("big", checks.optional_qubits(num_qubits), axis)
    return EncoderSpec(encoding, dtype, invalid, implementation, out_sharding)(x)


@register_encoder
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
    qubits = checks.whole_number("num_qubits", num_qubits)
    is_index = not isinstance(x, list | tuple) and np.ndim(x) == 0
    encoding = builtin.Basis(num_qubits=qubits) if is_index else _mappings.BitString("big", qubits)
    return EncoderSpec(encoding, dtype, invalid, implementation, out_sharding)(x)


@register_encoder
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
    encoding = _mappings.IqpEmbedding(
        "big",
        checks.whole_number("n_repeats", n_repeats, 1),
        entanglement="full" if pattern is None else _mappings.checked_pairs("pattern", pattern),
    )
    return EncoderSpec(encoding, dtype, invalid, implementation, out_sharding)(x)
