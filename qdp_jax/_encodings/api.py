"""The pure encoders. All work under jit, vmap, jvp, grad and sharding."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec, Sharding
from jax.typing import ArrayLike, DTypeLike

from qdp_jax._arithmetic.turns import integers_as_angles
from qdp_jax._core import checks
from qdp_jax._core.options import Implementation, Invalid, Order
from qdp_jax._encodings import builtin
from qdp_jax._encodings.families.base import Encoding
from qdp_jax._encodings.families.normalise import Normalise
from qdp_jax._encodings.registry import register_encoder
from qdp_jax._encodings.shared_docs import with_shared_docs
from qdp_jax._encodings.spec import EncoderSpec

OutSharding = Sharding | PartitionSpec | None


def _amplitude(num_qubits: int | None) -> Normalise:
    return Normalise(checks.optional_qubits(num_qubits))


def _basis(num_qubits: int) -> builtin.Basis:
    return builtin.Basis(num_qubits=checks.whole_number("num_qubits", num_qubits))


def _ordered(kind: Callable[..., Encoding], **options: Any) -> Callable[[Order], Encoding]:
    return lambda order: kind(checks.qubit_order(order), **options)


_angle = _ordered(builtin.AngleEncoding)
_phase = _ordered(builtin.Phase)
_iqp = _ordered(builtin.Iqp, final_hadamard=True)
_iqp_z = _ordered(builtin.IqpZ)
_product_state = _ordered(builtin.ProductState)


@register_encoder(_amplitude, named=True)
def amplitude(
    x: ArrayLike,
    num_qubits: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Encodes each row as x / ‖x‖, padded with zeros on the right.

    A row of zeros has no state. Like every encoder, it works under jit, vmap, grad and sharding.

    Args:
        x: Real or complex, (..., F). Any finite size is safe from overflow.
        num_qubits: n. By default, the least that fits F.
        {keywords}

    Returns:
        The states, (..., 2**n).

    Raises:
        {errors}

    Example:
        >>> import qdp_jax
        >>> print(qdp_jax.amplitude([3, 0, 4], dtype="float32").round(3))
        [0.6 0.  0.8 0. ]
    """
    return EncoderSpec(_amplitude(num_qubits), dtype, invalid, implementation, out_sharding)(x)


@register_encoder(_angle, named=True)
def angle(
    x: ArrayLike,
    *,
    order: Order = "little",
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Encodes n angles as the product state whose qubit k is (cos x_k, sin x_k).

    There is no half angle, so this is RY(2 x_k) on each qubit.

    Args:
        x: Real angles in radians, (..., n).
        {order}
        {keywords}

    Returns:
        The states, (..., 2**n).

    Raises:
        {errors}

    Example:
        >>> import numpy as np, qdp_jax
        >>> print(abs(qdp_jax.angle([np.pi / 2, 0])).round(3))
        [0. 1. 0. 0.]
    """
    return EncoderSpec(_angle(order), dtype, invalid, implementation, out_sharding)(x)


@register_encoder(_basis, named=True)
def basis(
    index: ArrayLike,
    num_qubits: int,
    *,
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Encodes each index as the state with a 1 at that index.

    An index that is fractional or out of range has no state.

    Args:
        index: Whole numbers from 0 to 2**n - 1, of any shape (...).
        num_qubits: n.
        {keywords}

    Returns:
        The states, (..., 2**n).

    Raises:
        {errors}

    Example:
        >>> import qdp_jax
        >>> print(qdp_jax.basis([2, 0], 2, dtype="float32"))
        [[0. 0. 1. 0.]
         [1. 0. 0. 0.]]
    """
    return EncoderSpec(_basis(num_qubits), dtype, invalid, implementation, out_sharding)(index)


@register_encoder(_phase, named=True)
def phase(
    x: ArrayLike,
    *,
    order: Order = "little",
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Encodes n angles as the product state whose qubit k is (1, e^(i x_k)) / √2.

    Args:
        x: Real angles in radians, (..., n).
        {order}
        {keywords}

    Returns:
        The states, (..., 2**n).

    Raises:
        {errors}

    Example:
        >>> import numpy as np, qdp_jax
        >>> np.allclose(qdp_jax.phase([np.pi / 2, 0]), [0.5, 0.5j, 0.5, 0.5j], atol=1e-6)
        True
    """
    return EncoderSpec(_phase(order), dtype, invalid, implementation, out_sharding)(x)


@register_encoder(_iqp, named=True)
def iqp(
    x: ArrayLike,
    *,
    order: Order = "little",
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Encodes n(n+1)/2 angles as H e^(iθ) H |0⟩, where H is a Hadamard on every qubit.

    The phase of the basis state with bits b is θ(b) = Σ a_i b_i + Σ_{i<j} J_ij b_i b_j.

    Args:
        x: Real angles in radians, (..., n(n+1)/2). A row holds the n values a, then J in the order
            (0,1), (0,2), …, (1,2), ….
        {order}
        {keywords}

    Returns:
        The states, (..., 2**n).

    Raises:
        {errors}

    Example:
        >>> import numpy as np, qdp_jax
        >>> np.allclose(qdp_jax.iqp([0, 0, np.pi]), [0.5, 0.5, 0.5, -0.5], atol=1e-6)
        True
    """
    return EncoderSpec(_iqp(order), dtype, invalid, implementation, out_sharding)(x)


@register_encoder(_iqp_z, named=True)
def iqp_z(
    x: ArrayLike,
    *,
    order: Order = "little",
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Encodes n angles as the product state of (1 + e^(i x_k), 1 − e^(i x_k)) / 2.

    This is `iqp` with no pair terms.

    Args:
        x: Real angles in radians, (..., n).
        {order}
        {keywords}

    Returns:
        The states, (..., 2**n).

    Raises:
        {errors}

    Example:
        >>> import numpy as np, qdp_jax
        >>> print(abs(qdp_jax.iqp_z([0, np.pi])).round(3))
        [0. 0. 1. 0.]
    """
    return EncoderSpec(_iqp_z(order), dtype, invalid, implementation, out_sharding)(x)


@register_encoder(_product_state)
def product_state(
    qubits: ArrayLike,
    *,
    order: Order = "little",
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """The tensor product of n one-qubit states, each normalised first.

    A row with a qubit of two zeros has no state.

    Args:
        qubits: The two amplitudes of each qubit, real or complex, (..., n, 2).
        {order}
        {keywords}

    Returns:
        The states, (..., 2**n).

    Raises:
        {errors}

    Example:
        >>> import qdp_jax
        >>> print(qdp_jax.product_state([[3, 4], [1, 0]], dtype="float32").round(3))
        [0.6 0.8 0.  0. ]
    """
    return EncoderSpec(_product_state(order), dtype, invalid, implementation, out_sharding)(qubits)


@with_shared_docs
def diagonal_state(
    single: ArrayLike,
    pair: ArrayLike,
    *,
    offset: ArrayLike = 0,
    repeats: int = 1,
    final_hadamard: bool = False,
    order: Order = "little",
    dtype: DTypeLike | None = None,
    invalid: Invalid = "nan",
    implementation: Implementation = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """The state H^f (e^(iθ) H)^r |0⟩, where H is a Hadamard on every qubit.

    The phase of the basis state with bits b is θ(b) = c + Σ a_i b_i + Σ_{i<j} J_ij b_i b_j. The
    batch axes of the three arrays broadcast.

    Args:
        single: a, (..., n).
        pair: J, (..., n(n-1)/2), in the order (0,1), (0,2), …, (1,2), ….
        offset: c, (...).
        repeats: r, at least 1.
        final_hadamard: Whether f is 1 rather than 0.
        {order}
        {keywords}

    Returns:
        The states, (..., 2**n).

    Raises:
        {errors}

    Example:
        >>> import numpy as np, qdp_jax
        >>> np.allclose(qdp_jax.diagonal_state([0, 0], [np.pi]), [0.5, 0.5, 0.5, -0.5], atol=1e-6)
        True
    """
    encoding = builtin.DiagonalState(
        checks.qubit_order(order), checks.whole_number("repeats", repeats, 1), bool(final_hadamard)
    )
    terms = [EncoderSpec(encoding).as_array(x) for x in (offset, single, pair)]
    # As in JAX's own functions, a Python offset has no say in the type of the result.
    typed = terms[1:] if type(offset) in (int, float) else terms
    if dtype is None:
        dtype = np.result_type(*(checks.state_dtype(None, x.dtype, False, "") for x in typed))
    row = _terms_row(*terms)
    return EncoderSpec(encoding, dtype, invalid, implementation, out_sharding)(row)


@functools.partial(jax.jit, inline=True)
def _terms_row(offset: jax.Array, single: jax.Array, pair: jax.Array) -> jax.Array:
    qubits = single.shape[-1] if single.ndim else 0
    if not single.ndim or pair.shape[-1:] != (qubits * (qubits - 1) // 2,):
        raise ValueError(
            "`single` must have shape (..., n) and `pair` (..., n(n-1)/2), got "
            f"{single.shape} and {pair.shape}."
        )
    parts = [offset[..., None], single, pair]
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        dtype = jnp.result_type(*parts, jax.dtypes.canonicalize_dtype(float))
        # Adding zeros broadcasts the batch axes along with their sharding.
        batch = sum(jnp.zeros_like(part, dtype).sum(-1, keepdims=True) for part in parts)
        radians = [
            integers_as_angles(part, dtype, period=1)
            if jnp.issubdtype(part.dtype, jnp.integer)
            else part.astype(dtype)
            for part in parts
        ]
        return jnp.concatenate([part + batch for part in radians], -1)
