"""From the angles of a circuit's gates to the two arrays that its schedule reads."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.angles import as_real
from qdp_jax._circuits.gates import Gate
from qdp_jax._circuits.joining import join
from qdp_jax._core import programs
from qdp_jax._core.row_sharding import for_each_row

MAX_ANGLES = 1 << 23
# Padded arrays have at least these many columns, so that most small circuits share their shapes.
_LEAST_OWN, _LEAST_SHARED = 16, 256


class Columns(NamedTuple):
    """Each array of angles just once, and where its angles are once all are joined.

    Attributes:
        own: The arrays with batch axes. Their columns come first.
        own_ranks: How many axes of each of those are not batch axes.
        shared: The other arrays.
        own_width: The columns that `own` is joined into. With no such array there is still one,
            which no gate reads and which stands for the batch.
        shared_width: The same for `shared`.
        first_of_gate: The first column of each gate that has angles.
        factors: What each column is to be multiplied by, or None if that is 1 for all.
    """

    own: list[Any]
    own_ranks: tuple[int, ...]
    shared: list[Any]
    own_width: int
    shared_width: int
    first_of_gate: tuple[int, ...]
    factors: np.ndarray | None


class _Key(NamedTuple):
    """Gates with the same key read the same columns."""

    array: int
    rank: int
    divisor: int


def arranged(gates: Sequence[Gate], angles: Sequence[Any], pads: bool) -> Columns:
    """`gates` are those with angles. If it `pads`, the widths are rounded up to a few sizes."""
    own: dict[Any, Any] = {}
    shared: dict[Any, Any] = {}
    on_host: dict[Any, Any] = {}
    keys, sizes = [], {}
    for number, (gate, x) in enumerate(zip(gates, angles, strict=True)):
        is_host = not isinstance(x, jax.Array)
        key = _Key(number if is_host else id(x), len(gate.angle_shape), gate.divisor)
        if gate.batch_rank:
            own[key] = x
        elif is_host:
            on_host[key] = as_real(np.dtype(float), x)
        else:
            shared[key] = x
        keys.append(key)
        sizes[key] = gate.angle_count
    own_width = max(sum(sizes[key] for key in own), 1)
    shared_width = max(sum(sizes[key] for key in (*shared, *on_host)), 1)
    if (count := own_width + shared_width) > MAX_ANGLES:
        raise ValueError(f"A circuit has at most {MAX_ANGLES:,} angles a row, got {count:,}.")
    if pads and count <= MAX_ANGLES // 4:
        own_width, shared_width = padded_widths(own_width if own else 0, shared_width)
    starts = {}
    for first, group in (0, own), (own_width, shared | on_host):
        for key in group:
            starts[key], first = first, first + sizes[key]
    arrays = list(shared.values())
    if on_host:
        arrays.append(np.concatenate([np.ravel(x) for x in on_host.values()]))
    own_ranks, firsts = tuple(key.rank for key in own), tuple(starts[key] for key in keys)
    factors = None
    if divided := [key for key in starts if key.divisor > 1]:
        factors = np.ones(own_width + shared_width, np.float32)
        for key in divided:
            factors[starts[key] : starts[key] + sizes[key]] = 1 / key.divisor
    return Columns(list(own.values()), own_ranks, arrays, own_width, shared_width, firsts, factors)


def padded_widths(own: int, shared: int) -> tuple[int, int]:
    return _padded(own, _LEAST_OWN) if own else 1, _padded(shared, _LEAST_SHARED)


def _padded(count: int, least: int) -> int:
    return max(1 << (count - 1).bit_length(), least)


def joined_in_pieces(
    columns: Columns,
    initial: Sequence[Any],
    batch: tuple[int, ...],
    real: np.dtype,
    dtype: np.dtype,
) -> list[jax.Array]:
    """The fields of `Inputs`, without a mesh. What it compiles serves other circuits."""

    def converted(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return as_real(real, x)
        return x if x.dtype == real else programs.run(as_real, (real,), x)

    def for_batch(x: Any, rank: int) -> Any:
        shape = batch + x.shape[x.ndim - rank :]
        if x.shape == shape:
            return x
        return (jnp if isinstance(x, jax.Array) else np).broadcast_to(x, shape)

    pairs = zip(columns.own, columns.own_ranks, strict=True)
    own = [for_batch(converted(x), rank) for x, rank in pairs] or [np.zeros(batch, real)]
    shared = [converted(x) for x in columns.shared] or [np.zeros((), real)]
    angles = join(own, len(batch), columns.own_width), join(shared, 0, columns.shared_width)
    return [*_scaled(columns, *angles), *(for_batch(jnp.asarray(x, dtype), 1) for x in initial)]


def joined(
    columns: Columns, initial: Sequence[Any], real: np.dtype, dtype: np.dtype
) -> list[jax.Array]:
    """The same on any devices, from columns that are not padded, by one compiled program."""
    static = columns.own_ranks, real, dtype
    own, shared, *states = programs.run(_joined, static, columns.own, columns.shared, list(initial))
    return [*_scaled(columns, own, shared), *states]


def _scaled(columns: Columns, own: jax.Array, shared: jax.Array) -> list[jax.Array]:
    if columns.factors is None:
        return [own, shared]
    of_own, of_shared = np.split(columns.factors.astype(own.dtype), [columns.own_width])
    return [own * np.expand_dims(of_own, tuple(range(own.ndim - 1))), shared * of_shared]


def _joined(
    own_ranks: Sequence[int],
    real: np.dtype,
    dtype: np.dtype,
    own: Sequence[jax.Array],
    shared: Sequence[jax.Array],
    initial: Sequence[jax.Array],
) -> list[jax.Array]:
    flat = []
    for x, rank in zip(own, own_ranks, strict=True):
        x = as_real(real, x)
        batch, rest = x.shape[: x.ndim - rank], x.shape[x.ndim - rank :]
        flat.append(x.reshape(*batch, math.prod(rest)))
    # Zeros with the joint batch axes, and with the sharding that those have.
    zeros = [jnp.zeros_like(x, real, (*x.shape[:-1], 1)) for x in flat if not x.shape[-1]]
    zeros += [jnp.zeros_like(x[..., :1], real) for x in (*flat, *initial) if x.shape[-1]]
    zeros = zeros or [jnp.zeros(1, real)]
    rank = max(x.ndim for x in zeros)
    rows = functools.reduce(jnp.add, [jnp.expand_dims(x, range(rank - x.ndim)) for x in zeros])
    own_parts = [for_each_row(x, rows) for x in flat if x.shape[-1]]
    shared_parts = [as_real(real, x).ravel() for x in shared if x.size]
    return [
        jnp.concatenate(own_parts or [rows], -1),
        jnp.concatenate(shared_parts or [jnp.zeros(1, real)]),
        *(for_each_row(x.astype(dtype), rows) for x in initial),
    ]
