"""Follows the addresses that the kernels use, without computing their values.

The interpreter clamps an index that is out of range, so a stray read whose value is dropped passes
every test of values, and on a GPU may crash. Here results are never stored, so XLA drops the
arithmetic, and batches of a real size take seconds.
"""

import contextlib
import importlib
import math
import pkgutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from qdp_jax import pallas_kernels
from qdp_jax._core import primitive
from qdp_jax.pallas_kernels.arithmetic.pairs import interleave
from qdp_jax.pallas_kernels.backend import primitives

FAULTS = "reads out of range", "writes out of range", "does not write each value once"
_MOST_LAUNCHES, _MOST_TIMES = 64, 128
_PRIMITIVES = {
    "masked_load": lambda memory, index, mask, **_: memory.load(*index, mask),
    "masked_store": lambda memory, index, values, mask, **_: memory.store(*index, mask),
    "atomic_add": lambda memory, row, amount, ordering: memory.add(row, amount),
    "prefetch_p": mock.Mock(bind=lambda memory, *place: memory.load(*place)),
    "ptx_p": mock.Mock(bind=lambda value, instruction: value),
}


def audit(target, function, *arguments):
    """Each kernel that `function` launches on `target`, as its name and a list of its `FAULTS`."""
    operations = []
    bind = primitive.RowOp.__call__

    def record(op, *operands):
        if op.kernel() is not None:
            operations.append((op, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]))
        return bind(op, *operands)

    jax.clear_caches()
    with mock.patch.object(primitive.RowOp, "__call__", record):
        jax.eval_shape(function, *arguments)

    def run_all():
        for op, types in dict.fromkeys((op, tuple(types)) for op, types in operations):
            primitive._flattened(op, target, *(jnp.ones(t.shape, t.dtype) for t in types))

    return audit_launches(run_all)


def audit_launches(run):
    """The same for a function that calls kernels itself."""
    names = []

    def traced():
        table = jax.new_ref(jnp.zeros((_MOST_LAUNCHES, len(FAULTS)), bool))

        def launch(kernel, operands, results, *, name, programs, aliases=None, **_):
            in_place = [*(aliases or {}).values()]
            table[len(names)] |= _faults(kernel, operands, results, programs, in_place)
            names.append(name)
            return [jnp.zeros(result.shape, result.dtype) for result in results]

        with contextlib.ExitStack() as stack:
            for module in _kernel_modules():
                stack.enter_context(mock.patch.object(module, "launch", launch))
            run()
        return table[...]

    table = np.asarray(jax.jit(traced)())
    return [(name, np.compress(table[k], FAULTS).tolist()) for k, name in enumerate(names)]


def _kernel_modules():
    found = pkgutil.walk_packages(pallas_kernels.__path__, f"{pallas_kernels.__name__}.")
    modules = [importlib.import_module(module.name) for module in found]
    return [module for module in modules if callable(getattr(module, "launch", None))]


def _faults(kernel, operands, results, programs, in_place):
    """A result that is `in_place` may be written any number of times, but evenly."""
    strays = jax.new_ref(jnp.zeros(2, bool))
    outputs = [_Memory(jnp.zeros(result.shape, result.dtype), strays) for result in results]
    inputs = [_Memory(operand, strays) for operand in operands]

    def step(program, _):
        with (
            mock.patch.multiple(primitives, **_PRIMITIVES),
            mock.patch.object(pl, "program_id", return_value=program),
        ):
            kernel(*inputs, *outputs)

    jax.lax.fori_loop(jnp.int32(0), jnp.int32(programs), step, None)
    times = [range(_MOST_TIMES) if k in in_place else [1] for k in range(len(outputs))]
    is_whole = jnp.stack([*map(_Memory.is_written, outputs, times)]).all()
    return jnp.append(strays[...], ~is_whole)


class _Memory:
    """Stands for a kernel's ref."""

    def __init__(self, array, strays):
        self._array = interleave(array.real, array.imag) if jnp.iscomplexobj(array) else array
        self.shape, self.dtype, self._strays = self._array.shape, self._array.dtype, strays
        self._written = jax.new_ref(jnp.uint32(0))
        self._sums = jax.new_ref(jnp.zeros(len(array), jnp.int32))

    def __getitem__(self, everything):
        return self._array[everything]

    def load(self, rows, columns, mask):
        self._note(0, rows, columns, mask)
        # Only a table steers addresses, and a large array must not come to exist.
        is_table = math.prod(self.shape) <= 1 << 16
        values = self._array[rows, columns] if is_table else jnp.ones(rows.shape, self.dtype)
        return values if mask is None else jnp.where(mask, values, 0)

    def store(self, rows, columns, mask):
        self._note(1, rows, columns, mask)
        self._written[...] += _checksum(rows, columns, mask)

    def add(self, row, amount):
        """Queues steer addresses, so their sums are kept."""
        self.store(row, 0 * row, None)
        self._sums[row] += amount
        return self._sums[row]

    def is_written(self, times):
        rows, columns = (jax.lax.broadcasted_iota(np.uint32, self.shape, axis) for axis in (0, 1))
        return jnp.any(self._written[...] == np.uint32(times) * _checksum(rows, columns, None))

    def _note(self, kind, rows, columns, mask):
        height, width = map(np.uint32, self.shape)
        outside = (rows.astype(np.uint32) >= height) | (columns.astype(np.uint32) >= width)
        self._strays[kind] |= jnp.any(outside, where=mask)


def _checksum(rows, columns, mask):
    """Does not depend on the order of the places, but on how often each occurs."""
    mixed = rows.astype(np.uint32) * np.uint32(0x9E3779B1) + columns.astype(np.uint32) + 1
    for _ in range(2):
        mixed = (mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B)
    return jnp.sum(mixed, dtype=np.uint32, where=mask)
