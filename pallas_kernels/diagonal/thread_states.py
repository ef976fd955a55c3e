"""Diagonal circuits on states so small that a thread holds one whole.

Their angles take up to a third of the memory that the states do, so this kernel reads them as they
are, with no pass before it.
"""

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from qdp_jax._arithmetic import turns
from qdp_jax._arithmetic.hadamard import butterflies
from qdp_jax._arithmetic.pairs import Pair, interleave_all
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import below, load, positions, store
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.diagonal.sheet_phases import Terms, phasor

# One warp, so that its states reach their stores without a barrier.
_ROWS = 32


def fits_a_thread(qubits: int, dtype: np.dtype, steps: str) -> bool:
    """Whether a thread's registers hold a state, of a circuit short enough to compile quickly."""
    return dtype.itemsize << qubits <= 256 and len(steps) <= 4


def thread_states(
    steps: str,
    radians: jax.Array,
    columns: Sequence[int],
    fill: float,
    out: jax.ShapeDtypeStruct,
    target: Target,
) -> jax.Array:
    """As `diagonal_states`, for the polynomial whose terms are these columns of `radians`."""
    rows, size = out.shape
    qubits, unsigned = size.bit_length() - 1, jnp.dtype(f"uint{jnp.finfo(out.dtype).bits}")

    def kernel(x_ref: Any, whole_ref: Any, part_ref: Any, out_ref: Any) -> None:
        lines = pl.program_id(0) * _ROWS + positions(_ROWS, 0)
        exists = below(lines, rows, _ROWS)

        def look_up(exponent: jax.Array) -> list[jax.Array]:
            return [load(ref, 0, exponent) for ref in (whole_ref, part_ref)]

        # A row is read a value at a time, and the states must not push the rest out of the cache.
        angles = [load(x_ref, lines, k, exists, eviction_policy="evict_last") for k in columns]
        terms = [turns.narrowed(turns.of_product([a], look_up), unsigned) for a in angles]
        phases = [phasor(theta, target) for theta in Terms(terms, qubits).on_sheets({}, qubits)]
        state = phases
        for step in steps[1:]:
            if step == "D":
                state = [*map(Pair.times, state, phases)]
            else:
                state = [*map(Pair, *(butterflies([*part]) for part in zip(*state, strict=True)))]
        valid = functools.reduce(jnp.logical_and, [jnp.abs(a) < jnp.inf for a in angles])
        gain = jnp.full(valid.shape, size ** -((1 + steps.count("H")) / 2), out_ref.dtype)
        gain = jnp.where(valid, gain, fill)
        values = interleave_all([part * gain for z in state for part in (z.re, z.imag)])
        store(out_ref, lines, positions(2 * size, 1), values, exists, eviction_policy="evict_first")

    tables = [jnp.asarray(part)[None] for part in turns.table(radians.dtype, Fraction(1))]
    return launch(
        kernel,
        [radians, *tables],
        [out],
        name="thread_states",
        programs=pl.cdiv(rows, _ROWS),
        warps=1,
        target=target,
    )[0]
