"""The probabilities of measuring some bits, and samples from them."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.measured import Readout
from qdp_jax._circuits.permutation import linearly_indexed
from qdp_jax._core import chunks, programs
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
    """Bit k of an outcome is bit `bits[k]` of the index, or always 0 where that is None."""

    bits: tuple[int | None, ...]

    def result(self, real: np.dtype) -> tuple[int, np.dtype]:
        return 1 << len(self.bits), real

    @property
    def working_values(self) -> int:
        return 1 << len(self.bits)

    def __call__(self, states: jax.Array, *operand: jax.Array) -> jax.Array:
        values = _Probabilities(_present(self.bits))(states)
        return _WithIdleBits(self.bits)(values) if None in self.bits else values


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
    """Outcomes as for `Marginals`. The operand has the two words of a key for each row."""

    bits: tuple[int | None, ...]
    shots: int

    def result(self, real: np.dtype) -> tuple[int, np.dtype]:
        return self.shots, np.dtype(np.int32)

    @property
    def working_values(self) -> int:
        return self.shots

    def __call__(self, states: jax.Array, *operand: jax.Array) -> jax.Array:
        values = _Probabilities(_present(self.bits))(states)
        return _Draws(self.bits, self.shots)(*varying_alike(values, for_each_row(*operand, values)))


def row_keys(key: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """The operand of `Samples`."""
    return programs.run(_row_keys, (batch,), key)


def _row_keys(batch: tuple[int, ...], key: jax.Array) -> jax.Array:
    return jax.random.bits(key, (*batch, 2), jnp.uint32)


@dataclasses.dataclass(frozen=True)
class _Draws(RowOp):
    """An outcome depends on its row's key and its own number, however the work is cut."""

    bits: tuple[int | None, ...]
    shots: int
    implementation = None

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return self.shots, np.dtype(np.int32)

    def xla(self, *operands: jax.Array) -> jax.Array:
        probabilities, words = operands
        levels = [probabilities]
        while levels[-1].shape[1] > 1:
            levels.append(levels[-1][:, ::2] + levels[-1][:, 1::2])
        keys = jax.random.wrap_key_data(words, impl="threefry2x32")
        cut = chunks.Chunks.of(self.shots, max(_MOST_DRAWS // len(words), 1))

        def chunk(corner: Any) -> jax.Array:
            return self._drawn(levels, keys, corner[1] + jnp.arange(cut.size, dtype=np.int32))

        corners = [(0, start) for start in cut.starts]
        if len(corners) == 1:
            return chunk(corners[0])
        return chunks.filled(jnp.zeros((len(words), self.shots), np.int32), corners, chunk)

    def _drawn(self, levels: list[jax.Array], keys: jax.Array, shots: jax.Array) -> jax.Array:
        """Draws each outcome a bit at a time. A running sum would lose the small probabilities."""
        *finer, total = levels
        places = [place for place, bit in enumerate(self.bits) if bit is not None]
        index = outcomes = jnp.zeros((len(keys), len(shots)), np.int32)
        for place, level in zip(reversed(places), reversed(finer), strict=True):
            zero, one = (jnp.take_along_axis(level, 2 * index + k, 1, mode="clip") for k in (0, 1))
            uniform = _uniform(_random_words(keys, place, shots), total.dtype)
            # A float near 1 has no room for a small chance, so the draw is for the rarer bit.
            is_rare = uniform * (zero + one) < jnp.minimum(zero, one)
            bit = jnp.where(zero < one, ~is_rare, is_rare).astype(np.int32)
            index, outcomes = 2 * index + bit, outcomes | bit << place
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
