"""The terms of a phase polynomial that is made of a row's features and their products.

XLA takes several passes over memory for this, which at few qubits outweigh making the states.
"""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from qdp_jax._arithmetic import turns
from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax._arithmetic.pairs import interleave_all
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import below, both, load, positions, store
from qdp_jax.pallas_kernels.backend.target import Target

# An angle is a factor times the features in some columns: none, one or two of them.
Angles = Sequence[tuple[Fraction, tuple[int, ...]]]
_WARPS = 4


def bilinear_terms(
    x: jax.Array,
    angles: Angles,
    multiples: np.ndarray,
    is_valid: Callable[[jax.Array], jax.Array],
    dtype: np.dtype,
    target: Target,
) -> jax.Array:
    """Each row's `angles` @ `multiples`, as turns of `dtype`, `flagged` if the row is invalid."""
    (rows, width), count, height = x.shape, multiples.shape[1], 32 * _WARPS
    factors = list(dict.fromkeys(factor for factor, _ in angles))
    whole, part = map(np.stack, zip(*(turns.table(x.dtype, f) for f in factors), strict=True))
    # A line for each angle: its factor, its first and last column, and its multiples.
    sources = [(factors.index(f), *(columns or (0,)) * 2)[:3] for f, columns in angles]
    degrees = [len(columns) for _, columns in angles]
    assert degrees == sorted(degrees)

    def kernel(x_ref: Any, recipe_ref: Any, whole_ref: Any, part_ref: Any, out_ref: Any) -> None:
        lines = pl.program_id(0) * height + positions(height, 0)
        exists = below(lines, rows, height)

        def add(degree: int, number: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            factor, *columns = (load(recipe_ref, number, k) for k in range(1 + degree))
            values = [load(x_ref, lines, column, exists) for column in columns]
            angle = turns.of_product(
                values or [jnp.ones((height, 1), x.dtype)],
                lambda exponent: [load(ref, factor, exponent) for ref in (whole_ref, part_ref)],
            )
            return [
                total + angle * load(recipe_ref, number, 3 + k).astype(angle.dtype)
                for k, total in enumerate(totals)
            ]

        totals = [jnp.zeros((height, 1), whole.dtype)] * count
        for degree in sorted(set(degrees)):
            first = jnp.int32(degrees.index(degree))
            step = functools.partial(add, degree)
            totals = jax.lax.fori_loop(first, first + degrees.count(degree), step, totals)
        checks = [is_valid(load(x_ref, lines, k, exists)) for k in range(width)]
        valid = functools.reduce(jnp.logical_and, checks)
        terms = [turns.flagged(turns.narrowed(total, dtype), valid) for total in totals]
        terms += terms[-1:] * ((1 << ceil_log2(count)) - count)
        columns = positions(len(terms), 1)
        store(out_ref, lines, columns, interleave_all(terms), both(exists, columns < count))

    tables = np.hstack([sources, multiples]).astype(np.int32), whole, part
    return launch(
        kernel,
        [x, *map(jnp.asarray, tables)],
        [jax.ShapeDtypeStruct((rows, count), dtype)],
        name="bilinear_terms",
        programs=pl.cdiv(rows, height),
        warps=_WARPS,
        target=target,
    )[0]
