"""The operation that gives the expectations of Pauli products in states."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits import plain_steps
from qdp_jax._circuits.observables import Pauli
from qdp_jax._core.primitive import Kernel, RowOp
from qdp_jax.pallas_kernels.backend.target import Target
from qdp_jax.pallas_kernels.circuit.signs import Signs
from qdp_jax.pallas_kernels.circuit.steps import best_width

# A pass keeps a slot's sums for each tile until it ends, so it takes only this many products.
PAULIS_PER_PASS = 256


class _Layout(NamedTuple):
    """The table that `pauli_kernels` describes, and each product's place and sign in its sums."""

    table: np.ndarray
    places: np.ndarray
    signs: np.ndarray


@dataclasses.dataclass(frozen=True)
class Expectations(RowOp):
    """From complex states to ⟨ψ|P|ψ⟩ for each of `paulis`."""

    paulis: tuple[Pauli, ...]
    implementation: str | None

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return len(self.paulis), jnp.finfo(operands[0].dtype).dtype

    def xla(self, *operands: jax.Array) -> jax.Array:
        return self._values(None, *operands)

    def kernel(self) -> Kernel:
        return self._values

    def pull_back(self) -> Kernel:
        return self._cotangents

    def _layout(self) -> _Layout:
        """Products that flip the same bits, with as many Ys up to pairs, share a slot."""
        counts = [(x_mask & z_mask).bit_count() for x_mask, z_mask in self.paulis]
        groups: dict[tuple[int, int], list[int]] = {}
        for number, (pauli, count) in enumerate(zip(self.paulis, counts, strict=True)):
            groups.setdefault((pauli.x_mask, count % 2), []).append(number)
        width = best_width([*map(len, groups.values())])
        lines: list[np.ndarray] = []
        places = np.zeros(len(counts), np.int32)
        for key, group in groups.items():
            for first in range(0, len(group), width):
                members, line = group[first : first + width], np.zeros(2 * width, np.int32)
                line[: len(members)] = [self.paulis[number].z_mask for number in members]
                line[width : width + 2] = key
                places[members] = len(lines) * width + np.arange(len(members))
                lines.append(line)
        return _Layout(np.stack(lines), places, np.where(np.array(counts) % 4 < 2, 1, -1))

    def _values(self, target: Target | None, states: jax.Array) -> jax.Array:
        table, places, signs = self._layout()
        if target is None:
            sums = _plain_sums(states, table)
        else:
            from qdp_jax.pallas_kernels.circuit.pauli_kernels import pauli_sums

            sums = pauli_sums(states, table, target)
        return sums[:, places] * signs[None].astype(sums.dtype)

    def _cotangents(
        self, target: Target | None, _: Sequence[int], *operands: jax.Array
    ) -> list[jax.Array]:
        states, _values, cotangents = operands
        table, places, signs = self._layout()
        # A gather fuses with the loss's own arithmetic, where a scatter would not.
        sources, factors = np.zeros((2, table.size // 2), np.int32)
        sources[places], factors[places] = range(len(places)), signs
        weights = cotangents[:, sources] * factors[None].astype(cotangents.dtype)
        if target is None:
            return [_plain_cotangents(states, weights, table)]
        from qdp_jax.pallas_kernels.circuit.pauli_kernels import pauli_cotangents

        return [pauli_cotangents(states, weights, table, target)]


def _slot(states: jax.Array, table: np.ndarray, line: jax.Array) -> tuple[Signs, jax.Array]:
    """One line's signs, and its u."""
    width, size = len(line) // 2, states.shape[1]
    signs = plain_steps.signs_for(line[:width], size.bit_length() - 1, states.real.dtype)
    if not table[:, width:].any():
        return signs, states.conj()
    index = jnp.arange(size, dtype=jnp.int32) ^ line[width]
    partners = states.at[:, index].get(mode="promise_in_bounds", unique_indices=True).conj()
    return signs, jnp.where(line[width + 1] == 1, 1j * partners, partners)


def _plain_sums(states: jax.Array, table: np.ndarray) -> jax.Array:
    def one_slot(line: jax.Array) -> jax.Array:
        signs, partners = _slot(states, table, line)
        return plain_steps.collected(signs, (partners * states).real)

    return jax.lax.map(one_slot, table).swapaxes(0, 1).reshape(len(states), -1)


def _plain_cotangents(states: jax.Array, weights: jax.Array, table: np.ndarray) -> jax.Array:
    def one_slot(total: jax.Array, each: Any) -> tuple[jax.Array, None]:
        signs, partners = _slot(states, table, each[0])
        return total + partners * plain_steps.spread(signs, 2 * each[1]), None

    by_slot = weights.reshape(len(states), len(table), -1).swapaxes(0, 1)
    return jax.lax.scan(one_slot, jnp.zeros_like(states), [table, by_slot])[0]


def expectations(
    paulis: tuple[Pauli, ...], implementation: str | None, states: jax.Array
) -> jax.Array:
    """(..., len(paulis)) values, for products that are sorted so that like ones share a pass."""
    passes = [paulis[k : k + PAULIS_PER_PASS] for k in range(0, len(paulis), PAULIS_PER_PASS)]
    return jnp.concatenate([Expectations(each, implementation)(states) for each in passes], -1)
