"""Pauli products in groups that one sweep over a state serves, for the GPU and for plain XLA."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from qdp_jax._circuits.observables import Pauli


class Groups(NamedTuple):
    """The products of a group flip the same bits, and have as many Ys up to pairs.

    With u(b) = conj ψ(b ^ flips), times i if `is_odd`, an entry of `z_masks` stands for
    Σ sign(b) Re(u(b) ψ(b)), and its cotangent in ψ is 2 sign(b) u(b).

    Attributes:
        z_masks: (groups, width), padded with zeros.
        flips: (groups,).
        is_odd: (groups,).
        places: Where each product is in the flattened `z_masks`.
        signs: What turns each product's entry into its expectation, 1 or -1.
    """

    z_masks: np.ndarray
    flips: np.ndarray
    is_odd: np.ndarray
    places: np.ndarray
    signs: np.ndarray

    @staticmethod
    def of(paulis: Sequence[Pauli], width_for: Callable[[list[int]], int]) -> "Groups":
        """`width_for` chooses the width, given how many products there are of each sort."""
        y_counts = np.array([(pauli.x_mask & pauli.z_mask).bit_count() for pauli in paulis])
        sorts: dict[tuple[int, int], list[int]] = {}
        for number, pauli in enumerate(paulis):
            sorts.setdefault((pauli.x_mask, int(y_counts[number]) % 2), []).append(number)
        width = width_for([len(members) for members in sorts.values()])
        keys, members = [], []
        for key, numbers in sorts.items():
            for first in range(0, len(numbers), width):
                keys.append(key)
                members.append(numbers[first : first + width])
        z_masks = np.zeros((len(keys), width), np.int32)
        places = np.zeros(len(paulis), np.int32)
        for group, numbers in enumerate(members):
            z_masks[group, : len(numbers)] = [paulis[number].z_mask for number in numbers]
            places[numbers] = group * width + np.arange(len(numbers))
        flips, is_odd = np.array(keys, np.int32).T
        return Groups(z_masks, flips, is_odd, places, np.where(y_counts % 4 < 2, 1, -1))

    def expectations(self, sums: jax.Array) -> jax.Array:
        """From (rows, groups × width) to (rows, products)."""
        return sums[:, self.places] * self.signs[None].astype(sums.dtype)

    def weights(self, cotangents: jax.Array) -> jax.Array:
        """The transpose of that, as a gather, which fuses with the loss's own arithmetic."""
        sources, factors = np.zeros((2, self.z_masks.size), np.int32)
        sources[self.places] = range(len(self.places))
        factors[self.places] = self.signs
        return cotangents[:, sources] * factors[None].astype(cotangents.dtype)
