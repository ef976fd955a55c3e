"""|⟨a|b⟩|² for all pairs of long vectors, to float32's accuracy even on float16 matrix units."""

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax.pallas_kernels.scaling import scale_for

# Amplitudes summed by one matrix product. Matrix units truncate as they add, which costs a long sum
# of positive terms 1e-4; sums this short, added up in float32, lose under 1e-5.
_CHUNK = 2048
# Small blocks take several chunks a step, until a step makes about this many partial sums.
_STEP_ENTRIES = 1 << 20


def squared_overlaps(a: jax.Array, b: jax.Array, matrix_units: bool) -> jax.Array:
    """(A, N) and (B, N), both real or both complex, to (A, B).

    With `matrix_units`, float32 values are split into float16 halves; that has no derivative.
    """
    halves = matrix_units and a.real.dtype == jnp.float32
    chunks = -(-a.shape[1] // _CHUNK)
    length = -(-a.shape[1] // chunks)
    group = max(min(_STEP_ENTRIES // (len(a) * len(b)), chunks // 8, length // len(a)), 1)
    group = 1 << (group.bit_length() - 1)
    padding = (0, 0), (0, -a.shape[1] % (group * length))
    vectors = [jnp.pad(x, padding).reshape(len(x), -1, group, length) for x in (a, b)]
    # Each row's largest value goes near the top of float16's range.
    scales = [scale_for(_peak(x) * 2.0**-12) for x in (a, b)]

    def operand(side: int, step: jax.Array) -> jax.Array:
        """(planes × group, rows, length). Broadcasts, unlike concatenations, fuse into one pass."""
        part = jax.lax.dynamic_index_in_dim(vectors[side], step, 1, False).swapaxes(0, 1)[None]
        values = part.real
        if jnp.iscomplexobj(part):
            # Three real products make a complex one: of re, of im, and of re ∓ im.
            weights = np.array([[1, 0, 1], [0, 1, 1 if side else -1]], values.dtype)
            values = (
                weights[0].reshape(3, 1, 1, 1) * values + weights[1].reshape(3, 1, 1, 1) * part.imag
            )
        values = values.reshape(-1, *values.shape[2:])
        if not halves:
            return values
        values = (values * scales[side][None])[:, :, None]
        high = jax.lax.reduce_precision(values, exponent_bits=5, mantissa_bits=10)
        # high·low, low·high, then high·high: adding the small ones first truncates nothing of note.
        is_low = (np.arange(3) == 1 - side).reshape(1, 1, 3, 1)
        return (
            jnp.where(is_low, values - high, high).astype("float16").reshape(*values.shape[:2], -1)
        )

    @jax.checkpoint
    def products(step: jax.Array) -> jax.Array:
        return jnp.einsum(
            "pak,pbk->pab",
            operand(0, step),
            operand(1, step),
            precision="default" if halves else "highest",
            preferred_element_type=a.real.dtype,
        )

    zeros = jnp.zeros(((3 if jnp.iscomplexobj(a) else 1) * group, len(a), len(b)), a.real.dtype)
    steps = jnp.arange(vectors[0].shape[1], dtype=jnp.int32)
    sums, _ = jax.lax.scan(lambda total, step: (total + products(step), None), zeros, steps)
    sums = sums.reshape(-1, group, len(a), len(b)).sum(1)
    if halves:
        sums = sums / scales[0][None] / scales[1].T[None]
    if len(sums) == 1:
        return jnp.square(sums[0])
    return jnp.square(sums[0] + sums[1]) + jnp.square(sums[2] - sums[0] + sums[1])


def _peak(x: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.abs(x.real), jnp.abs(x.imag)).max(1, keepdims=True)
