"""Joins a tape's parameters into the two arrays of angles that a simulation reads.

This happens in the parameters' own framework, which then differentiates it. Parameters of one kind
are stacked at once, so the work and the graph grow with the kinds and not with the gates.
"""

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import autograd.extend
import autograd.numpy
import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qml

from qdp_jax._circuits import columns, matrices
from qdp_jax._circuits.angles import as_real
from qdp_jax._interop import tensors_in
from qdp_jax.compat._pennylane import parameters
from qdp_jax.compat._translation import angles


class Form(enum.Enum):
    ANGLES = enum.auto()
    MATRIX = enum.auto()
    # The parameters of a `SpecialUnitary`, which stand for its matrix.
    GENERATOR = enum.auto()


class _Kind(NamedTuple):
    """`shape` is that of one value, which ends in `rank` axes that are not batch axes."""

    # None for constants.
    array_type: Any
    shape: tuple[int, ...]
    rank: int
    form: Form
    divisor: float

    @property
    def batch(self) -> tuple[int, ...]:
        return self.shape[: len(self.shape) - self.rank]

    @property
    def width(self) -> int:
        """The columns that one value takes."""
        count = math.prod(self.shape[len(self.batch) :])
        if self.form is Form.ANGLES:
            return count
        return 2 * count if self.form is Form.MATRIX else 2 * (count + 1)


class Place(NamedTuple):
    """The `number` of a value among those of its `kind`, and an `offset` into its columns."""

    kind: int
    number: int
    offset: int = 0


class Gathering:
    def __init__(self, real: np.dtype) -> None:
        self._real = real
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._kinds: list[_Kind] = []
        self._values: list[list[Any]] = []

    def add(self, value: Any, rank: int = 0, form: Form = Form.ANGLES, divisor: float = 1) -> Place:
        value = parameters.tensor(value)
        array_type = None
        if not isinstance(value, parameters.CONSTANTS):
            # Autograd's box of a Python float has neither a type nor a shape.
            array_type = type(value), getattr(value, "dtype", None)
        key = array_type, tuple(getattr(value, "shape", ())), rank, form, divisor
        kind = self._numbers.setdefault(key, len(self._kinds))
        if kind == len(self._kinds):
            self._kinds.append(_Kind(*key))
            self._values.append([])
        self._values[kind].append(value)
        return Place(kind, len(self._values[kind]) - 1)

    def _used(self, is_own: bool) -> list[int]:
        return [k for k, kind in enumerate(self._kinds) if bool(kind.batch) == is_own]

    def _widths(self) -> tuple[int, int]:
        own, shared = (
            sum(self._kinds[k].width * len(self._values[k]) for k in self._used(is_own))
            for is_own in (True, False)
        )
        if own + shared > columns.MAX_ANGLES // 4:
            raise ValueError(f"A tape has at most {columns.MAX_ANGLES // 4:,} angles a row.")
        return columns.padded_widths(max(own, len(self._used(True))), shared)

    def columns_of(self, places: Sequence[Place]) -> tuple[int, ...]:
        starts, widths = [0] * len(self._kinds), [kind.width for kind in self._kinds]
        for is_own, first in (True, 0), (False, self._widths()[0]):
            for k in self._used(is_own):
                starts[k], first = first, first + widths[k] * len(self._values[k])
        return tuple([starts[k] + number * widths[k] + offset for k, number, offset in places])

    def joined(self) -> list[Any]:
        """The rows' own angles, and the shared ones."""
        results = []
        for is_own, width in zip((True, False), self._widths(), strict=True):
            pieces = [self._piece(self._kinds[k], self._values[k]) for k in self._used(is_own)]
            batch = tuple(pieces[0].shape[:-1]) if pieces else ()
            padding = np.zeros((*batch, width - sum(x.shape[-1] for x in pieces)), self._real)
            results.append(_concatenated([*pieces, padding]))
        return results

    def _piece(self, kind: _Kind, values: list[Any]) -> Any:
        """(*batch, columns) real numbers."""
        if kind.form is Form.MATRIX and isinstance(values[0], jax.core.Tracer):
            checked = matrices.nan_unless_unitary(values)
            values = [checked[id(x)] for x in values]
        stacked = _stacked(values, len(kind.batch))
        if kind.form is Form.GENERATOR:
            stacked = _special_unitaries(stacked)
        if kind.form is not Form.ANGLES:
            stacked = _real_and_imaginary(stacked)
        flat = stacked.reshape((*kind.batch, kind.width * len(values)))
        flat = _as_angles(flat, self._real)
        return flat / kind.divisor if kind.divisor != 1 else flat


def _stacked(values: Sequence[Any], axis: int) -> Any:
    first = values[0]
    if isinstance(first, parameters.CONSTANTS):
        return np.array(values).swapaxes(0, axis)
    if isinstance(first, autograd.extend.Box):
        return _stacked_in_autograd(axis, *values)
    if isinstance(first, jax.Array):
        return jnp.stack(values, axis)
    import torch

    if any(x.device != first.device for x in values):
        return qml.math.stack(values, axis=axis)
    return torch.stack(list(values), axis)


@autograd.extend.primitive
def _stacked_in_autograd(axis: int, *values: Any) -> np.ndarray:
    return np.array(values).swapaxes(0, axis)


def _unstacked(positions: Sequence[int], _: Any, arguments: Sequence[Any], __: Any) -> Any:
    rows = (slice(None),) * arguments[0]
    return lambda gradient: tuple(gradient[(*rows, position - 1)] for position in positions)


def _stacked_tangents(positions: Any, tangents: Any, _: Any, arguments: Any, __: Any) -> Any:
    values = dict(enumerate(np.zeros_like(x) for x in arguments))
    values.update(zip(positions, tangents, strict=True))
    return _stacked_in_autograd(arguments[0], *list(values.values())[1:])


autograd.extend.defvjp_argnums(_stacked_in_autograd, _unstacked)
autograd.extend.defjvp_argnums(_stacked_in_autograd, _stacked_tangents)


def _special_unitaries(generators: Any) -> Any:
    count = generators.shape[-1]
    rows = generators.reshape((-1, count))
    function = functools.partial(
        qml.SpecialUnitary.compute_matrix, num_wires=count.bit_length() // 2
    )
    if not isinstance(rows, jax.Array):
        return function(rows)
    # Given a batch, PennyLane would trace an exponential for each row.
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        return jax.vmap(function)(rows)


def _real_and_imaginary(values: Any) -> Any:
    if tensors_in.is_torch(values) and values.is_complex():
        import torch

        return torch.view_as_real(values.resolve_conj())
    return qml.math.stack([qml.math.real(values), qml.math.imag(values)], axis=-1)


def _as_angles(values: Any, real: np.dtype) -> Any:
    values = parameters.as_angles(values, real)
    if isinstance(values, jax.Array):
        return as_real(real, angles.real(values))
    if isinstance(values, np.ndarray):
        return values
    if parameters.has_complex_type(values):
        values = qml.math.real(values)
    if parameters.dtype_name(values) == real.name:
        return values
    if isinstance(values, autograd.extend.Box):
        return values.astype(real)
    if not values.is_floating_point():
        # Whole turns come off before a large integer is rounded.
        halves = values.double() / 2
        values = 2 * halves.sin().atan2(halves.cos())
    return values.double() if real == np.float64 else values.float()


def _concatenated(pieces: Sequence[Any]) -> Any:
    leader = next((x for x in pieces if not isinstance(x, np.ndarray)), None)
    if leader is None:
        return np.concatenate(pieces, -1)
    if isinstance(leader, jax.Array):
        return jnp.concatenate(pieces, -1)
    if isinstance(leader, autograd.extend.Box):
        return autograd.numpy.concatenate(pieces, -1)
    import torch

    device = next((x.device for x in pieces if torch.is_tensor(x) and not x.is_cpu), leader.device)
    *given, padding = pieces
    zeros = torch.zeros(padding.shape, dtype=leader.dtype, device=device)
    return torch.cat([*(torch.as_tensor(x, device=device) for x in given), zeros], -1)
