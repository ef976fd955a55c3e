"""Qiskit's feature maps as states, global phase and qubit order included.

Qubit 0 is the lowest bit. Keywords that Qiskit lacks are `qdp_jax.amplitude`'s.
"""

import math
from collections.abc import Iterable

import jax
from jax.typing import ArrayLike, DTypeLike

from qdp_jax._core import checks
from qdp_jax._encodings.api import Implementation, Invalid, OutSharding
from qdp_jax._encodings.families.base import Encoding
from qdp_jax._encodings.registry import register_encoder
from qdp_jax._encodings.spec import EncoderSpec
from qdp_jax.compat import _mappings

__all__ = ["raw_feature_vector", "z_feature_map", "zz_feature_map"]

# The gates commute, so layouts that differ only in their order make the same state.
_LAYOUTS = {
    "full": "full",
    "linear": "linear",
    "reverse_linear": "linear",
    "pairwise": "linear",
    "circular": "circular",
    "sca": "circular",
}


def _z_feature_map(reps: int) -> Encoding:
    return _mappings.ZFeatureMap(reps=checks.whole_number("reps", reps, 1))


@register_encoder(_z_feature_map)
def z_feature_map(
    x: ArrayLike,
    *,
    reps: int = 2,
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """`qiskit.circuit.library.z_feature_map`: qubit k is (P(2 x_k) H)^reps |0⟩."""
    encoding = _z_feature_map(reps)
    return EncoderSpec(encoding, dtype, invalid, implementation, out_sharding)(x)


def _zz_feature_map(
    reps: int, entanglement: str | Iterable[Iterable[int]], alpha: float
) -> Encoding:
    if not math.isfinite(alpha):
        raise ValueError(f"`alpha` must be finite, got {alpha}.")
    return _mappings.ZzFeatureMap(
        repeats=checks.whole_number("reps", reps, 1),
        entanglement=(
            _LAYOUTS[checks.one_of("entanglement", entanglement, tuple(_LAYOUTS))]
            if isinstance(entanglement, str)
            else _mappings.checked_pairs("entanglement", entanglement)
        ),
        alpha=float(alpha),
    )


@register_encoder(_zz_feature_map)
def zz_feature_map(
    x: ArrayLike,
    *,
    reps: int = 2,
    entanglement: str | Iterable[Iterable[int]] = "full",
    alpha: float = 2.0,
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """`qiskit.circuit.library.zz_feature_map`. `entanglement` is a layout's name, or pairs."""
    encoding = _zz_feature_map(reps, entanglement, alpha)
    return EncoderSpec(encoding, dtype, invalid, implementation, out_sharding)(x)


@register_encoder(_mappings.FullAmplitude)
def raw_feature_vector(
    x: ArrayLike,
    *,
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Qiskit Machine Learning's `raw_feature_vector`: 2**n real or complex values, normalised."""
    return EncoderSpec(_mappings.FullAmplitude(), dtype, invalid, implementation, out_sharding)(x)
