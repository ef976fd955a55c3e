"""What the PennyLane and Qiskit presets have in common."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from qdp_jax._arithmetic.polynomials import pair_index, take
from qdp_jax._core import checks
from qdp_jax._encodings.families.bilinear import Bilinear
from qdp_jax._encodings.families.normalise import Normalise

Pairs = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class FullAmplitude(Normalise):
    """Amplitudes that must fill the state."""

    def qubits(self, width: int) -> int:
        qubits = super().qubits(width)
        if 1 <= qubits <= 64 and width != 1 << qubits:
            raise ValueError(
                f"Without padding, a row must hold exactly 2**n values: {1 << qubits} for {qubits} "
                f"qubits; got {width}. Pad it, or use qdp_jax.amplitude, which does."
            )
        return qubits


@dataclasses.dataclass(frozen=True)
class Entangling(Bilinear):
    """Phases on the parity of pairs of qubits, by products of their features."""

    entanglement: str | Pairs = "full"

    def qubits(self, width: int) -> int:
        if not isinstance(self.entanglement, str):
            for pair in self.entanglement:
                if max(pair) >= width:
                    raise ValueError(f"Pairs must name qubits below {width}, got {list(pair)}.")
        return width

    def pairs(self, qubits: int) -> Pairs:
        if not isinstance(self.entanglement, str):
            return self.entanglement
        if self.entanglement == "full":
            return tuple(itertools.combinations(range(qubits), 2))
        ring = ((0, qubits - 1),) if self.entanglement == "circular" and qubits > 2 else ()
        return *((i, i + 1) for i in range(qubits - 1)), *ring

    def listed(self, weights: Any, qubits: int) -> Any:
        """Each possible pair's weight, times how often the pair is listed."""
        counts = collections.Counter(self.pairs(qubits))
        pairs = itertools.combinations(range(qubits), 2)
        return weights * np.array([[counts[pair] for pair in pairs]], weights.dtype)


def feature_choices(qubits: int, degree: int) -> np.ndarray:
    """Every choice of `degree` features, a line each."""
    choices = list(itertools.combinations(range(qubits), degree))
    return np.array(choices, int).reshape(len(choices), degree)


def row_sums(values: Any) -> Any:
    return values.sum(-1, dtype=values.dtype)


def with_parities(single: Any, weights: Any) -> list[Any]:
    """Writes Σ single_i b_i + Σ w_ij (b_i xor b_j) as Σ a_i b_i + Σ J_ij b_i b_j; gives a and J."""
    qubits = single.shape[1]
    own, step = np.arange(qubits)[:, None], np.arange(1, qubits)
    partners = take(weights, pair_index(own, (own + step) % qubits, qubits))
    return [single + row_sums(partners), -(weights + weights)]


def checked_pairs(name: str, pairs: Iterable[Iterable[int]]) -> Pairs:
    if isinstance(pairs, Iterator):
        # Held in a partial, it would be empty from the second call on.
        raise TypeError(f"`{name}` must be a list of pairs, got an iterator. Wrap it in list().")
    if not isinstance(pairs, Iterable) or isinstance(pairs, Mapping):
        raise TypeError(f"`{name}` must list pairs of qubits, such as [(0, 1)]; got {pairs!r}.")
    checked = []
    for pair in pairs:
        members = list(pair) if isinstance(pair, Iterable) else [pair]
        if len(members) != 2 or members[0] == members[1]:
            raise ValueError(f"`{name}` must list pairs of two different qubits, got {pair!r}.")
        first, second = sorted(checks.whole_number(name, member, 0) for member in members)
        checked.append((first, second))
    return tuple(checked)
