"""Carries Pauli errors to a circuit's end, so that a trajectory is a row with other angles.

An error passes a Clifford gate as another Pauli product, and any other rotation by flipping its
sign, if the two anticommute. So each is written as the product that it would be at the start. The
errors so far are then one XOR, and a rotation's sign is a parity.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.parts import (
    Axis,
    Channel,
    Cnot,
    Depolarising,
    Matrix,
    Noise,
    Part,
    Rotation,
)

# A product is an integer, with its Xs in the low word and its Zs in the high one.
_WORD = 32
# On more wires than this, depolarising noise draws the identity too, and so happens more often.
_MOST_COUNTED_WIRES = 8


class _Column(NamedTuple):
    """A new angle: `factor` times the old column `source`, or times 1 if that is -1.

    If the errors before channel `time` anticommute with `product`, it is negated. Otherwise it
    stays as it is, or if it `is_error` becomes 0.
    """

    time: int
    product: int
    source: int
    factor: float
    is_error: bool = False


class _Group(NamedTuple):
    """Channels of one sort and size. `products` is (channels, size, 2).

    For depolarising noise they generate its errors, and `limits` is (channels, 1). Otherwise they
    are the errors, and each one's limit is the sum of the probabilities up to it.
    """

    is_depolarising: bool
    times: np.ndarray
    products: np.ndarray
    limits: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Frames:
    """A noisy circuit's parts, whose own angles are the new columns and then the old ones."""

    parts: list[Part | Matrix]
    columns: list[_Column]
    groups: list[_Group]


def frames_of(parts: Iterable[Part | Matrix | Noise], wires: Sequence[int]) -> Frames:
    """The parts must have no direct rotation."""
    carrier = _Carrier(wires)
    for part in parts:
        carrier.add(part)
    carrier.apply_errors(wires, wires)
    shift = len(carrier.columns)
    shifted = [
        part._replace(first_entry=part.first_entry + shift) if isinstance(part, Matrix) else part
        for part in carrier.parts
    ]
    groups = [
        _Group(
            is_depolarising,
            np.array([time for time, _, _ in rows], np.int32),
            _words([products for _, products, _ in rows]),
            np.array([limits for _, _, limits in rows]),
        )
        for (is_depolarising, _), rows in carrier.channels.items()
    ]
    return Frames(shifted, carrier.columns, groups)


def _words(products: Any) -> np.ndarray:
    return np.array(products, "<u8")[..., None].view("<u4")


class _Carrier:
    def __init__(self, wires: Sequence[int]) -> None:
        # What X and Z on each wire would be at the start, given the Clifford gates so far.
        self._images = {
            Axis.X: {wire: 1 << bit for bit, wire in enumerate(wires)},
            Axis.Z: {wire: 1 << _WORD + bit for bit, wire in enumerate(wires)},
        }
        self._time = 0
        self.parts: list[Part | Matrix] = []
        self.columns: list[_Column] = []
        self.channels: dict[tuple[bool, int], list[tuple[int, list[int], list[float]]]] = {}

    def add(self, part: Part | Matrix | Noise) -> None:
        xs, zs = self._images[Axis.X], self._images[Axis.Z]
        if isinstance(part, Cnot):
            zs[part.target] ^= zs[part.control]
            xs[part.control] ^= xs[part.target]
            self.parts.append(part)
        elif isinstance(part, Rotation):
            self._rotate(part)
        elif isinstance(part, Matrix):
            # No error passes a matrix, so they are applied before it and taken back after it.
            flipped = (*part.wires, *(wire for wire, _ in part.controls))
            self.apply_errors(flipped, part.wires)
            self.parts.append(part)
            self.apply_errors(flipped, part.wires)
        elif isinstance(part, Depolarising):
            count, probability = len(part.wires), part.probability
            if count > _MOST_COUNTED_WIRES:
                probability /= 1 - 4.0**-count
            generators = [images[wire] for wire in part.wires for images in (xs, zs)]
            self._add_channel(True, generators, [probability])
        else:
            assert isinstance(part, Channel)
            products = [self._image_of(letters, part.wires) for letters, _ in part.errors]
            self._add_channel(False, products, np.cumsum([p for _, p in part.errors]).tolist())

    def apply_errors(self, x_wires: Sequence[int], z_wires: Sequence[int]) -> None:
        """Half turns that stand for the errors so far, up to a phase."""
        for axis, other, wires in (Axis.X, Axis.Z, x_wires), (Axis.Z, Axis.X, z_wires):
            for wire in wires if self._time else ():
                column = _Column(self._time, self._images[other][wire], -1, math.pi, is_error=True)
                self._add_column(Rotation(axis, (wire,), 0, 2), column)

    def _rotate(self, part: Rotation) -> None:
        product = _xor(self._images[part.axis][wire] for wire in part.wires)
        if part.multiple:
            self._add_column(part, _Column(self._time, product, part.angle, 1))
        elif part.constant % 2 and part.wires:
            column = _Column(self._time, product, -1, part.constant * math.pi / 2)
            self._add_column(part._replace(constant=0, multiple=1), column)
        else:
            self.parts.append(part)
            others = self._images[Axis.Z if part.axis is Axis.X else Axis.X]
            for wire in part.wires if part.constant % 4 else ():
                others[wire] ^= product

    def _add_column(self, part: Rotation, column: _Column) -> None:
        self.parts.append(part._replace(angle=len(self.columns)))
        self.columns.append(column)

    def _image_of(self, letters: str, wires: Sequence[int]) -> int:
        pairs = list(zip(letters, wires, strict=True))
        xs = _xor(self._images[Axis.X][wire] for letter, wire in pairs if letter in "XY")
        return xs ^ _xor(self._images[Axis.Z][wire] for letter, wire in pairs if letter in "YZ")

    def _add_channel(self, is_depolarising: bool, products: list[int], limits: list[float]) -> None:
        rows = self.channels.setdefault((is_depolarising, len(products)), [])
        rows.append((self._time, products, limits))
        self._time += 1


def _xor(values: Iterable[int]) -> int:
    return functools.reduce(operator.xor, values, 0)


def angles_of(frames: Frames, old: jax.Array, keys: jax.Array) -> jax.Array:
    """The new columns, (rows, trajectories, C), from (rows, A) angles and a key for each."""
    times, products, sources, factors, is_error = map(np.array, zip(*frames.columns, strict=True))
    so_far = _errors_so_far(frames.groups, keys.ravel())
    # X anticommutes with Z, so the words change places.
    probes = _words(products)[:, ::-1]
    overlaps = (so_far[k][times] & probes[:, k, None] for k in (0, 1))
    flips = (jnp.bitwise_count(operator.xor(*overlaps)) % 2 == 1).T.reshape(*keys.shape, -1)
    values = jnp.where((sources >= 0)[None], old[:, np.maximum(sources, 0)], 1)
    values = (values * factors[None].astype(old.dtype))[:, None]
    return jnp.where(flips, -values, jnp.where(is_error[None, None], 0, values))


def _errors_so_far(groups: Sequence[_Group], keys: jax.Array) -> list[jax.Array]:
    """The two words of the errors before each time, (channels + 1, keys)."""
    order = np.argsort([-1, *(time for group in groups for time in group.times)])
    nothing = jnp.zeros((1, len(keys)), np.uint32)
    words = zip([nothing] * 2, *(_drawn(group, keys) for group in groups), strict=True)
    # Without the barriers XLA would draw the same errors again for each of their uses.
    errors = jax.lax.optimization_barrier([jnp.concatenate(x) for x in words])
    sums = [jax.lax.associative_scan(jnp.bitwise_xor, x[order]) for x in errors]
    return jax.lax.optimization_barrier(sums)


def _drawn(group: _Group, keys: jax.Array) -> list[jax.Array]:
    """The two words of each channel's error, (channels, keys)."""

    def random_words(numbers: np.ndarray) -> Sequence[jax.Array]:
        folded = jax.vmap(jax.vmap(jax.random.fold_in, (0, None)), (None, 0))(keys, numbers)
        return jnp.unstack(jax.random.key_data(folded), axis=-1)

    chance, code = random_words(2 * group.times)
    # 31 bits, so that a probability of 1 has a limit too.
    limits = np.minimum(np.rint(group.limits * 2**31), 2**31).astype(np.uint32)
    is_below = [chance >> 1 < limit[:, None] for limit in limits.T]
    size = group.products.shape[1]
    if not group.is_depolarising:
        chosen = [is_below[0], *(is_below[k] & ~is_below[k - 1] for k in range(1, size))]
    else:
        if size <= 2 * _MOST_COUNTED_WIRES:
            code = 1 + code % np.uint32((1 << size) - 1)
        codes = [code] if size <= _WORD else [code, random_words(2 * group.times + 1)[0]]
        chosen = [is_below[0] & (codes[k // _WORD] >> k % _WORD & 1 == 1) for k in range(size)]
    return [
        functools.reduce(
            jnp.bitwise_xor,
            (jnp.where(flags, words[:, k, None], 0) for k, flags in enumerate(chosen)),
        )
        for words in np.moveaxis(group.products, -1, 0)
    ]
