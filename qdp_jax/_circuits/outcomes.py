"""The probabilities of measuring some bits, and samples from them."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.jobs import Extras, Readout, keys_of
from qdp_jax._circuits.permutation import linearly_indexed
from qdp_jax._core import chunks
from qdp_jax._core.primitive import RowOp
from qdp_jax._core.row_sharding import for_each_row, varying_alike

# This many outcomes are drawn at a time. Each takes about 40 bytes meanwhile.
_MOST_DRAWS = 1 << 19


@dataclasses.dataclass(frozen=True)
class _Probabilities(RowOp):
    """From states to the probability of each outcome, whose bit k is bit `bits[k]` of the index."""

    bits: tuple[int, ...]
    implementation = None

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return 1 << len(self.bits), jnp.finfo(operands[0].dtype).dtype

    def xla(self, *operands: jax.Array) -> jax.Array:
        (states,) = operands
        values, kept = states.real**2 + states.imag**2, 0
        is_measured = [bit in self.bits for bit in range(states.shape[1].bit_length() - 1)]
        for measured, run in itertools.groupby(is_measured):
            count = len(list(run))
            if measured:
                kept += count
            else:
                values = values.reshape(len(states), -1, 1 << count, 1 << kept).sum(2)
        images = [1 << sorted(self.bits).index(bit) for bit in self.bits]
        return linearly_indexed(values.reshape(len(states), -1), images)


@dataclasses.dataclass(frozen=True)
class Marginals(Readout):
    """Bit k of an outcome is bit `bits[k]` of the index, or 0 where that is None.

    Each is then flipped with the probability `flip`.
    """

    bits: tuple[int | None, ...]
    flip: float = 0.0
    shots: int | None = None

    def result(self, real: np.dtype) -> tuple[int, np.dtype]:
        return 1 << len(self.bits), real

    @property
    def working_values(self) -> int:
        return (2 << len(self.bits)) + (self.shots or 0)

    def __call__(self, states: jax.Array, extras: Extras) -> jax.Array:
        values = _Probabilities(_present(self.bits))(states)
        if None in self.bits:
            values = _WithIdleBits(self.bits)(values)
        if self.flip:
            values = _Flipped(self.flip)(values)
        if self.shots is None:
            return values
        exact = jax.lax.stop_gradient(values)
        return estimated(values, _Frequencies(self.shots)(*with_draws(exact, extras.draws)))


@jax.custom_jvp
def estimated(exact: jax.Array, estimate: jax.Array) -> jax.Array:
    """The estimate, with the derivatives of the exact value."""
    return estimate


estimated.defjvp(lambda primals, tangents: (estimated(*primals), tangents[0]))


def with_draws(rows: jax.Array, draws: jax.Array) -> list[jax.Array]:
    return varying_alike(rows, for_each_row(draws, rows))


@dataclasses.dataclass(frozen=True)
class _Flipped(RowOp):
    flip: float
    implementation = None

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return operands[0].shape[-1], operands[0].dtype

    def xla(self, *operands: jax.Array) -> jax.Array:
        (values,) = operands
        for place in range(values.shape[1].bit_length() - 1):
            pairs = values.reshape(len(values), -1, 2, 1 << place)
            mixed = (1 - self.flip) * pairs + self.flip * pairs[:, :, ::-1]
            values = mixed.reshape(values.shape)
        return values


@dataclasses.dataclass(frozen=True)
class _Frequencies(RowOp):
    """From probabilities and draws to the share of the row's shots that gave each outcome."""

    shots: int
    implementation = None

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return operands[0].shape[-1], operands[0].dtype

    def xla(self, *operands: jax.Array) -> jax.Array:
        probabilities, draws = operands
        rows, size = probabilities.shape
        outcomes = Draws(tuple(range(size.bit_length() - 1)), self.shots).xla(*operands)
        counts = jnp.zeros((rows, size), np.int32)
        counts = counts.at[jnp.arange(rows)[:, None], outcomes].add(is_counted(draws, self.shots))
        return per_shot(counts, draws, probabilities)


def is_counted(draws: jax.Array, shots: int) -> jax.Array:
    """(rows, shots) ones for the shots that each row gets, and then zeros."""
    return (jnp.arange(shots, dtype=np.uint32)[None] < draws[:, 2:]).astype(np.int32)


def per_shot(counts: jax.Array, draws: jax.Array, probabilities: jax.Array) -> jax.Array:
    """An invalid row, whose probabilities are all NaN or all 0, keeps that value."""
    total = probabilities.sum(1, keepdims=True)
    means = counts.astype(total.dtype) / jnp.maximum(draws[:, 2:], 1).astype(total.dtype)
    return jnp.where(jnp.isfinite(total) & (total > 0), means, 0 * total)


@dataclasses.dataclass(frozen=True)
class _WithIdleBits(RowOp):
    bits: tuple[int | None, ...]
    implementation = None

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return 1 << len(self.bits), operands[0].dtype

    def xla(self, *operands: jax.Array) -> jax.Array:
        (values,) = operands
        for place, bit in enumerate(self.bits):
            if bit is None:
                runs = values.reshape(len(values), -1, 1 << place)
                # An invalid row stays all NaN.
                values = jnp.concatenate([runs, 0 * runs], 2).reshape(len(values), -1)
        return values


@dataclasses.dataclass(frozen=True)
class Samples(Readout):
    """Outcomes as for `Marginals`."""

    bits: tuple[int | None, ...]
    flip: float
    shots: int
    is_mean = False

    def result(self, real: np.dtype) -> tuple[int, np.dtype]:
        return self.shots, np.dtype(np.int32)

    @property
    def working_values(self) -> int:
        return self.shots

    def __call__(self, states: jax.Array, extras: Extras) -> jax.Array:
        values = _Probabilities(_present(self.bits))(states)
        return Draws(self.bits, self.shots, self.flip)(*with_draws(values, extras.draws))


@dataclasses.dataclass(frozen=True)
class Draws(RowOp):
    """From the probabilities of the `bits` that are not None, and draws, to outcomes.

    An outcome depends on its row's key and its own number, however the work is cut.
    """

    bits: tuple[int | None, ...]
    shots: int
    flip: float = 0.0
    implementation = None

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return self.shots, np.dtype(np.int32)

    def xla(self, *operands: jax.Array) -> jax.Array:
        probabilities, draws = operands
        levels = [probabilities]
        while levels[-1].shape[1] > 1:
            levels.append(levels[-1][:, ::2] + levels[-1][:, 1::2])
        keys = keys_of(draws)
        cut = chunks.Chunks.of(self.shots, max(_MOST_DRAWS // len(draws), 1))

        def chunk(corner: Any) -> jax.Array:
            return self._drawn(levels, keys, corner[1] + jnp.arange(cut.size, dtype=np.int32))

        corners = [(0, start) for start in cut.starts]
        if len(corners) == 1:
            return chunk(corners[0])
        return chunks.filled(jnp.zeros((len(draws), self.shots), np.int32), corners, chunk)

    def _drawn(self, levels: list[jax.Array], keys: jax.Array, shots: jax.Array) -> jax.Array:
        """Draws each outcome a bit at a time. A running sum would lose the small probabilities."""
        *finer, total = levels
        places = [place for place, bit in enumerate(self.bits) if bit is not None]
        index = outcomes = jnp.zeros((len(keys), len(shots)), np.int32)
        for place, level in zip(reversed(places), reversed(finer), strict=True):
            zero, one = (jnp.take_along_axis(level, 2 * index + k, 1, mode="clip") for k in (0, 1))
            words = _random_words(keys, place, shots)
            below, above = (_uniform(x, total.dtype) * (zero + one) for x in (words, ~words))
            # The two tests agree, but a float near 1 has no room for a small chance.
            bit = jnp.where(zero < one, below >= zero, above < one).astype(np.int32)
            index, outcomes = 2 * index + bit, outcomes | bit << place
        for place in range(len(self.bits)) if self.flip else ():
            uniform = _uniform(_random_words(keys, len(self.bits) + place, shots), total.dtype)
            outcomes ^= (uniform <= self.flip).astype(np.int32) << place
        return jnp.where(jnp.isfinite(total) & (total > 0), outcomes, -1)


def _present(bits: tuple[int | None, ...]) -> tuple[int, ...]:
    return tuple(bit for bit in bits if bit is not None)


def _random_words(keys: jax.Array, place: int, shots: jax.Array) -> jax.Array:
    """(rows, shots, 2) random uint32s."""

    def of_row(key: jax.Array) -> jax.Array:
        for_place = jax.random.fold_in(key, place)
        return jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(for_place, shots))

    return jax.vmap(of_row)(keys)


def _uniform(words: jax.Array, real: np.dtype) -> jax.Array:
    """From 64 random bits. JAX's own float32 is exactly 0 once in 2**23 draws."""
    high, low = jnp.unstack(words.astype(real), axis=-1)
    return (high + low * 2.0**-32) * 2.0**-32
