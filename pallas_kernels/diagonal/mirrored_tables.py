"""The parts of θ that `mirrored_pass` reads, in turns. These run in XLA.

An index has column bits c, row bits r and summed bits s. Up to terms in r alone and in s alone,
which are added to the other parts, the couplings of r with s are

    a(r, s) = Σ J_ij / 4 · (2 r_i - 1) (2 s_j - 1).

This changes its sign when all of r is flipped, and when all of s is. So

    θ = own(r, c) + weight(s, c) + a(r, s).

The tables could be made in the kernel, but Triton would then take twice as long to compile it.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._arithmetic.polynomials import Polynomial
from qdp_jax.pallas_kernels import fragments
from qdp_jax.pallas_kernels.diagonal.tiles import MirroredTile


def mirrored_tables(turns: Polynomial, tile: MirroredTile, has_last: bool) -> dict[str, jax.Array]:
    """Each table has a row a state, and in it a run of entries for each setting of some bits.

    Returns:
        slopes: For each s, what each row bit adds to a(r, s) if it is set, and takes away if not.
        weights: For each s, weight(s, 0), and then what each column bit adds.
        rows, columns: For each r, own(r, 0) and what each column bit adds to it; and own(0, c).
        last: If `has_last`, for each s, θ - own at r = c = 0, and what each bit of c and r adds.
    """
    axes = fragments.index_bits(tile.height, tile.width, tile.warps)
    columns = [axes.index((1, k)) for k in range(tile.column_bits)]
    # The last row bit tells a program's two sheets apart.
    rows = [*(axes.index((0, k)) for k in range(tile.row_bits)), len(axes)]
    summed = range(len(axes) + 1, turns.qubits)

    def couplings(of: Polynomial, inner: Sequence[int], outer: Sequence[int]) -> jax.Array:
        # XLA would compile a copy of these sums into each of their users.
        return jax.lax.optimization_barrier(of.couplings(inner, outer))

    def runs(bits: Sequence[int], others: Sequence[int], change: jax.Array | int) -> jax.Array:
        first = turns.on(bits, constant=False).values() + change
        return jnp.concatenate([first[..., None], couplings(turns, others, bits)], 2)

    quarters = couplings(Polynomial(turns.terms >> 2, turns.qubits), rows, summed)
    slopes, shifts = quarters - quarters[:, ::-1], 2 * quarters[:, -1:]
    is_set = np.arange(1 << len(rows))[None, :, None] >> np.arange(len(rows)) & 1 == 1
    tables = {
        "slopes": slopes,
        "weights": runs(summed, columns, slopes.sum(2, dtype=slopes.dtype)),
        "rows": runs(rows, columns, jnp.where(is_set, shifts, 0).sum(2, dtype=slopes.dtype)),
        "columns": turns.on(columns).values(),
    }
    if has_last:
        in_own = jnp.pad(shifts, ((0, 0), (0, 0), (1 + len(columns), 0)))
        tables["last"] = runs(summed, [*columns, *rows], 0) - in_own
    return {name: table.reshape(len(table), -1) for name, table in tables.items()}
