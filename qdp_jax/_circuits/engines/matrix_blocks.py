"""Matrix gates in blocks of one size, for the GPU's engine and the plain one.

A block multiplies groups of amplitudes by one matrix, the Kronecker product of gates on separate
wires and of the identity. The gate's controls choose the groups, and a line is one amplitude of each.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.engines.interface import Inputs
from qdp_jax._circuits.schedule import DirectGate
from qdp_jax._core import checks

# The smallest matrix that a GPU's matrix units take has this many bits.
LEAST_BITS = 4


class Places(NamedTuple):
    """Line l of group g is at `offset`, XOR the images of the set bits of l and of g.

    Only the first `lines` lines and `groups` groups exist.
    """

    offset: Any
    lines: Any
    groups: Any
    line_images: Any
    group_images: Any


class Entries(NamedTuple):
    """The matrix is the product of `LEAST_BITS` factors, entry by entry, or 0 where not `kept`.

    Attributes:
        columns: (factors, side, side), where each real part is among the angles, or -1 for a 1.
        signs: (factors, 1, 1), for the imaginary parts.
        kept: (side, side).
    """

    columns: Any
    signs: Any
    kept: Any


class Block(NamedTuple):
    places: Places
    entries: Entries

    @property
    def bits(self) -> int:
        return self.places.line_images.shape[-1]

    def has_own_entries(self, inputs: Inputs) -> bool:
        columns = self.entries.columns
        return inputs.shared.ndim > 1 or ((columns >= 0) & (columns < inputs.own.shape[1])).any()


def blocks_of(gates: Sequence[DirectGate], qubits: int, least_bits: int) -> list[Block]:
    together: list[list[DirectGate]] = []
    for gate in gates:
        if together and _may_join(together[-1], gate):
            together[-1].append(gate)
        else:
            together.append([gate])
    blocks = []
    for each in together:
        bits = max(sum(len(gate.flips) for gate in each), least_bits)
        blocks.append(Block(_places(each, qubits, bits), _entries(each, bits)))
    return blocks


def stacked(blocks: Sequence[Block]) -> Block:
    return jax.tree.map(lambda *fields: np.stack(fields), *blocks)


def _may_join(gates: Sequence[DirectGate], gate: DirectGate) -> bool:
    joined = [*gates, gate]
    if (
        any(each.controls for each in joined)
        or sum(len(each.flips) for each in joined) > LEAST_BITS
    ):
        return False
    return not any(
        _is_odd(flip & read)
        for other in gates
        for first, second in ((gate, other), (other, gate))
        for flip in first.flips
        for read in second.reads
    )


def _is_odd(mask: int) -> bool:
    return mask.bit_count() % 2 == 1


def _places(gates: Sequence[DirectGate], qubits: int, bits: int) -> Places:
    """Solves for the indices at which the gates' bits are 0 and their controls are met."""
    conditions = [(read, False) for gate in gates for read in gate.reads]
    conditions += [
        (mask, gates[0].values >> k & 1 == 1) for k, mask in enumerate(gates[0].controls)
    ]
    free, offset = [1 << bit for bit in range(qubits)], 0
    for mask, value in conditions:
        # Giving up the highest leaves neighbouring groups close in memory.
        pivot = next(image for image in reversed(free) if _is_odd(image & mask))
        free = [x ^ pivot if _is_odd(x & mask) else x for x in free if x != pivot]
        if _is_odd(offset & mask) != value:
            offset ^= pivot
    flips = [flip for gate in gates for flip in gate.flips]
    lines, groups = flips + free[: bits - len(flips)], free[bits - len(flips) :]
    return Places(
        offset=np.int32(offset),
        lines=np.int32(1 << len(lines)),
        groups=np.int32(1 << len(groups)),
        line_images=_padded(lines, bits),
        group_images=_padded(groups, checks.MAX_QUBITS_PER_DEVICE),
    )


def _padded(images: list[int], count: int) -> np.ndarray:
    return np.array(images + [0] * (count - len(images)), np.int32)


def _entries(gates: Sequence[DirectGate], bits: int) -> Entries:
    index, shift = np.arange(1 << bits), 0
    columns = np.full((LEAST_BITS, 1 << bits, 1 << bits), -1, np.int32)
    signs = np.ones((LEAST_BITS, 1, 1), np.int8)
    for number, gate in enumerate(gates):
        side = 1 << len(gate.flips)
        own_index = (index >> shift) % side
        columns[number] = gate.column + 2 * (side * own_index[:, None] + own_index)
        if gate.inverted:
            columns[number], signs[number] = columns[number].T.copy(), -1
        shift += len(gate.flips)
    return Entries(columns, signs, index[:, None] >> shift == index >> shift)


def matrices_of(
    entries: Entries, own: jax.Array, shared: jax.Array, differ_by_row: bool, dtype: np.dtype
) -> jax.Array:
    """(rows or 1, ..., side, side). One with an entry that is not finite becomes the identity."""

    def look_up(columns: Any) -> jax.Array:
        is_own = columns < own.shape[1]
        values = _taken(jnp.atleast_2d(shared), columns - own.shape[1], ~is_own)
        if differ_by_row:
            values += _taken(own, columns, is_own & (entries.columns >= 0))
        return values.astype(jnp.finfo(dtype).dtype)

    parts = look_up(entries.columns), look_up(entries.columns + 1) * entries.signs[None]
    is_finite = jnp.isfinite(parts[0] + parts[1]).all((-3, -2, -1), keepdims=True)
    is_given = (entries.columns >= 0)[None] & is_finite
    first, *others = jnp.unstack(jnp.where(is_given, jax.lax.complex(*parts), 1), axis=-3)
    for factor in others:
        first *= factor
    identity = np.eye(first.shape[-1], dtype=bool).reshape(
        (1,) * (first.ndim - 2) + first.shape[-2:]
    )
    return jnp.where(jnp.where(is_finite[..., 0], entries.kept[None], identity), first, 0)


def _taken(values: jax.Array, columns: Any, is_wanted: Any) -> jax.Array:
    places = jnp.where(is_wanted, columns, values.shape[1])
    return jnp.take(values, places, 1, mode="fill", fill_value=0)
