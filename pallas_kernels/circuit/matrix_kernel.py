"""The kernel that multiplies groups of a state's amplitudes by a matrix, on the matrix units.

A group's real and imaginary parts are one line of a sheet, which is multiplied from the right by
the matrix's real form. That is orthogonal, so its transpose undoes it.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from qdp_jax._arithmetic import hadamard
from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax._arithmetic.scaling import scale_for
from qdp_jax.pallas_kernels.backend.launch import launch
from qdp_jax.pallas_kernels.backend.ops import load, positions, store
from qdp_jax.pallas_kernels.backend.target import Target

# A table's line has these three, then the images of the matrix's bits, then those of the groups'.
_OFFSET, _SIDE, _GROUPS, _FIRST_IMAGE = range(4)
_SHEET_BYTES = 16 << 10
# A program stores one gradient for this many sheets.
_MOST_SHEETS = 8
_WARPS = 4
# A warp loads four groups side by side, so it uses whole sectors whichever bits the matrix has.
_NEAR_BITS = 2
# These bring values into float16's range, and leave room for a group's norm.
_VALUE_GAIN, _MATRIX_GAIN = 2.0**11, 2.0**10


def table_of(offset: Any, side: Any, groups: Any, images: Any, group_images: Any) -> np.ndarray:
    """A line for each matrix.

    Amplitude a of group g is at `offset`, XOR the images of the set bits of a and of g. Only the
    first `side` amplitudes and `groups` groups exist.
    """
    return np.concatenate([np.stack([offset, side, groups], 1), images, group_images], 1)


def real_form(matrices: jax.Array) -> jax.Array:
    """From (..., side, side) complex matrices to (..., 2 side, 2 side) real ones."""
    re, im = matrices.real.mT, matrices.imag.mT
    parts = jnp.stack([jnp.stack([re, im], -1), jnp.stack([-im, re], -1)], -3)
    return parts.reshape(*matrices.shape[:-2], 2 * matrices.shape[-1], -1)


class _Plan(NamedTuple):
    """A sheet has 2**height_bits groups of 2**bits amplitudes."""

    bits: int
    height_bits: int
    sheet_bits: int
    program_bits: int
    matrices: int
    differ_by_row: bool


def multiply(
    number: jax.Array,
    table: jax.Array,
    matrices: jax.Array,
    states: Sequence[jax.Array],
    target: Target,
) -> tuple[list[jax.Array], jax.Array | None]:
    """Applies matrix `number` to states, or undoes it on states and their cotangents.

    `matrices` are real forms, (rows or 1, count, width, width). With cotangents it also returns
    each program's share of the gradient in that matrix, (rows or 1, shares, width × width).
    """
    (rows, size), (batch, count, width, _) = states[0].shape, matrices.shape
    bits = ceil_log2(width // 2)
    group_bits = max(ceil_log2(size) - bits, 0)
    most = ceil_log2(_SHEET_BYTES // states[0].dtype.itemsize) - bits
    height_bits = max(min(group_bits, most), ceil_log2(hadamard.MIN_SIDE))
    left = max(group_bits - height_bits, 0)
    sheet_bits = min(left, ceil_log2(_MOST_SHEETS)) if len(states) == 2 else 0
    plan = _Plan(bits, height_bits, sheet_bits, left - sheet_bits, count, batch > 1)
    programs = rows << plan.program_bits
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in states]
    if len(states) == 2:
        results.append(jax.ShapeDtypeStruct((programs, width * width), matrices.dtype))

    def kernel(*refs: Any) -> None:
        _kernel(plan, *refs[len(states) :])

    outputs = launch(
        kernel,
        [*states, number.reshape(1, 1), table, matrices.reshape(-1, width * width)],
        results,
        name="matrix_backward" if len(states) == 2 else "matrix",
        programs=programs,
        warps=_WARPS,
        target=target,
        aliases={k: k for k in range(len(states))},
    )
    if len(states) == 1:
        return list(outputs), None
    return list(outputs[:2]), outputs[2].reshape(batch, -1, width * width)


class _Scaled(NamedTuple):
    """Values in float16's range, and the factor that gives them their true size."""

    values: jax.Array
    inverse: Any

    @staticmethod
    def of(values: jax.Array) -> "_Scaled":
        if values.dtype == jnp.float64:
            return _Scaled(values, 1.0)
        least = jnp.finfo(values.dtype).tiny * _VALUE_GAIN
        factor = scale_for(jnp.maximum(jnp.max(abs(values).reshape(-1)), least)) * _VALUE_GAIN
        return _Scaled(values * factor, scale_for(factor))


def _kernel(
    plan: _Plan,
    number_ref: Any,
    table: Any,
    matrices: Any,
    states: Any,
    cotangents: Any = None,
    gradients: Any = None,
) -> None:
    number, program = load(number_ref, 0, 0), pl.program_id(0)
    row, width = program >> plan.program_bits, 2 << plan.bits
    down, across = positions(width, 0), positions(width, 1)
    entries = down * width + across if cotangents is None else across * width + down
    place = row * plan.matrices + number if plan.differ_by_row else number
    matrix = hadamard.halves(load(matrices, place, entries) * _MATRIX_GAIN)
    first_sheet = (program & ((1 << plan.program_bits) - 1)) << plan.sheet_bits

    def multiplied(values: jax.Array) -> _Scaled:
        scaled = _Scaled.of(values)
        product = hadamard.split_product(hadamard.halves(scaled.values), matrix)
        return _Scaled(product * (1 / _MATRIX_GAIN), scaled.inverse)

    if cotangents is None:
        sheet = _Sheet(plan, table, number, row, first_sheet)
        after = multiplied(sheet.load(states))
        sheet.store(states, after.values * after.inverse)
        return

    def undo(position: jax.Array, total: jax.Array) -> jax.Array:
        sheet = _Sheet(plan, table, number, row, first_sheet + position)
        # The conjugate of JAX's cotangent is the gradient in the real and imaginary parts.
        conjugates = jnp.where(across & 1 == 1, -1, 1).astype(total.dtype)
        values, weights = sheet.load(states), sheet.load(cotangents) * conjugates
        before, weights_before = multiplied(values), multiplied(weights)
        sheet.store(states, before.values * before.inverse)
        sheet.store(cotangents, weights_before.values * weights_before.inverse * conjugates)
        scaled = _Scaled.of(weights)
        left = [part.T for part in hadamard.halves(before.values)]
        products = hadamard.split_product(left, hadamard.halves(scaled.values))
        return total + products * before.inverse * scaled.inverse

    total = jnp.zeros((width, width), gradients.dtype)
    total = jax.lax.fori_loop(jnp.int32(0), jnp.int32(1 << plan.sheet_bits), undo, total)
    store(gradients, program, down * width + across, total)


class _Sheet:
    """Some groups of one row."""

    def __init__(self, plan: _Plan, table: Any, number: Any, row: Any, sheet: Any) -> None:
        field = functools.partial(load, table, number)
        position = positions(1 << (plan.height_bits + plan.bits), 0)
        amplitude = (position >> _NEAR_BITS) & ((1 << plan.bits) - 1)
        group = position >> (_NEAR_BITS + plan.bits) << _NEAR_BITS
        group |= position & ((1 << _NEAR_BITS) - 1)

        def spanned(numbers: jax.Array, first: int, count: int) -> Any:
            images = (jnp.where(numbers >> k & 1 == 1, field(first + k), 0) for k in range(count))
            return functools.reduce(jnp.bitwise_xor, images, jnp.int32(0))

        first_of_groups = _FIRST_IMAGE + plan.bits
        outer_bits = plan.sheet_bits + plan.program_bits
        index = field(_OFFSET) ^ spanned(sheet, first_of_groups + plan.height_bits, outer_bits)
        index ^= spanned(amplitude, _FIRST_IMAGE, plan.bits)
        index ^= spanned(group, first_of_groups, plan.height_bits)
        is_group = (sheet << plan.height_bits) + group < field(_GROUPS)
        self._exists = is_group & (amplitude < field(_SIDE))
        # The interpreter writes a masked place's old value back, so none may be a real place.
        index = jnp.where(self._exists, index, 1 << 29)
        self._plan, self._row, self._columns = plan, row, 2 * index + positions(2, 1)

    def load(self, ref: Any) -> jax.Array:
        values = load(ref, self._row, self._columns, self._exists)
        values = values.reshape(-1, 1 << self._plan.bits, 1 << _NEAR_BITS, 2)
        return values.transpose(0, 2, 1, 3).reshape(-1, 2 << self._plan.bits)

    def store(self, ref: Any, values: jax.Array) -> None:
        values = values.reshape(-1, 1 << _NEAR_BITS, 1 << self._plan.bits, 2)
        values = values.transpose(0, 2, 1, 3).reshape(-1, 2)
        store(ref, self._row, self._columns, values, self._exists)
