"""Matrix gates in blocks of one size, for the GPU's engine and the plain one.

A block multiplies groups of amplitudes by one matrix, the product of a few gates. A gate's controls
choose the groups, and a line is one amplitude of each.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.engines.interface import Inputs
from qdp_jax._circuits.engines.matrix_fusion import bits_of, fused
from qdp_jax._circuits.schedule import DirectGate
from qdp_jax._core import checks

# The smallest matrix that a GPU's matrix units take has this many bits.
LEAST_BITS = 4
_ZERO, _ONE = -2, -1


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
    """The matrix is a product of factors, the first of which acts first.

    Attributes:
        columns: (factors, side, side), where each real part is among the angles, or else `_ZERO`
            or `_ONE`.
        signs: (factors, 1, 1), for the imaginary parts.
    """

    columns: Any
    signs: Any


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
    blocks = []
    for each in fused(gates, least_bits):
        bits = bits_of(each)
        count = max(len(bits), least_bits)
        blocks.append(Block(_places(each[0], bits, qubits, count), _entries(each, bits, count)))
    return blocks


def stacked(blocks: Sequence[Block], factors: int | None = None) -> Block:
    """Identities pad each to this many factors, or to as many as the longest has."""
    factors = factors or max(len(block.entries.signs) for block in blocks)

    def padded(block: Block) -> Block:
        columns, signs = block.entries
        identity = np.where(np.eye(columns.shape[1]), _ONE, _ZERO).astype(np.int32)
        missing = factors - len(signs)
        columns = np.concatenate([columns, np.broadcast_to(identity, (missing, *identity.shape))])
        return Block(block.places, Entries(columns, np.pad(signs, [(0, missing), (0, 0), (0, 0)])))

    return jax.tree.map(lambda *fields: np.stack(fields), *map(padded, blocks))


def _is_odd(mask: int) -> bool:
    return mask.bit_count() % 2 == 1


def _places(first: DirectGate, bits: Sequence[tuple[int, int]], qubits: int, count: int) -> Places:
    """Solves for the indices at which these bits are 0, and the first gate's controls are met."""
    conditions = [(read, False) for _, read in bits]
    conditions += [(mask, first.values >> k & 1 == 1) for k, mask in enumerate(first.controls)]
    free, offset = [1 << bit for bit in range(qubits)], 0
    for mask, value in conditions:
        # Giving up the highest leaves neighbouring groups close in memory.
        pivot = next(image for image in reversed(free) if _is_odd(image & mask))
        free = [x ^ pivot if _is_odd(x & mask) else x for x in free if x != pivot]
        if _is_odd(offset & mask) != value:
            offset ^= pivot
    flips = [flip for flip, _ in bits]
    lines, groups = flips + free[: count - len(flips)], free[count - len(flips) :]
    return Places(
        offset=np.int32(offset),
        lines=np.int32(1 << len(lines)),
        groups=np.int32(1 << len(groups)),
        line_images=_padded(lines, count),
        group_images=_padded(groups, checks.MAX_QUBITS_PER_DEVICE),
    )


def _padded(images: list[int], count: int) -> np.ndarray:
    return np.array(images + [0] * (count - len(images)), np.int32)


def _entries(gates: Sequence[DirectGate], bits: Sequence[tuple[int, int]], count: int) -> Entries:
    index, factors = np.arange(1 << count), []
    for gate in gates:
        places = [bits.index(bit) for bit in bits_of([gate])]
        own = sum((index >> place & 1) << k for k, place in enumerate(places))
        rest = index & ~sum(1 << place for place in places)
        columns = gate.column + 2 * np.add.outer(own << len(places), own)
        columns = np.where(rest[:, None] == rest, columns, _ZERO)
        factors.append(columns.T if gate.inverted else columns)
    signs = np.array([-1 if gate.inverted else 1 for gate in gates], np.int8)
    return Entries(np.array(factors, np.int32), signs[:, None, None])


def matrices_of(
    entries: Entries, own: jax.Array, shared: jax.Array, differ_by_row: bool, dtype: np.dtype
) -> jax.Array:
    """(rows or 1, ..., side, side). A gate with an entry that is not finite is left out."""

    def look_up(columns: Any) -> jax.Array:
        is_own = columns < own.shape[1]
        values = _taken(jnp.atleast_2d(shared), columns - own.shape[1], ~is_own)
        if differ_by_row:
            values += _taken(own, columns, is_own & (entries.columns >= 0))
        return values.astype(jnp.finfo(dtype).dtype)

    parts = look_up(entries.columns), look_up(entries.columns + 1) * entries.signs[None]
    factors = jnp.where((entries.columns == _ONE)[None], 1, jax.lax.complex(*parts))
    identity = np.expand_dims(
        np.eye(factors.shape[-1], dtype=dtype), tuple(range(factors.ndim - 2))
    )
    factors = jnp.where(jnp.isfinite(factors).all((-2, -1), keepdims=True), factors, identity)
    while (count := factors.shape[-3]) > 1:
        earlier, later = factors[..., : count - 1 : 2, :, :], factors[..., 1::2, :, :]
        products = (later[..., None] * earlier[..., None, :, :]).sum(-2)
        factors = jnp.concatenate([products, factors[..., count - count % 2 :, :, :]], -3)
    return factors.squeeze(-3)


def _taken(values: jax.Array, columns: Any, is_wanted: Any) -> jax.Array:
    places = jnp.where(is_wanted, columns, values.shape[1])
    return jnp.take(values, places, 1, mode="fill", fill_value=0)
