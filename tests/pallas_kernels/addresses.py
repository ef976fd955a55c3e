"""Follows the addresses that the kernels use, without computing their values.

The interpreter clamps an index that is out of range, so a stray read whose value is dropped passes
every test of values, and on a GPU may crash. Here results are never stored, so XLA drops the
arithmetic, and batches of a real size take seconds.
"""

import contextlib
import functools
import importlib
import math
import pkgutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import jaxprs_in_params

from qdp_jax import pallas_kernels
from qdp_jax._arithmetic.pairs import Pair, interleave
from qdp_jax._arithmetic.signs import Signs
from qdp_jax._core import primitive
from qdp_jax.pallas_kernels.backend import primitives
from qdp_jax.pallas_kernels.circuit import step_kernel, visit

FAULTS = "reads out of range", "writes out of range", "does not write each value once"
_MOST_LAUNCHES, _MOST_TIMES = 64, 128
_UNCACHED_LAUNCH = step_kernel._launch.__wrapped__
_PRIMITIVES = {
    "masked_load": lambda memory, index, mask, **_: memory.load(*index, mask),
    "masked_store": lambda memory, index, values, mask, **_: memory.store(*index, mask),
    "atomic_add": lambda memory, row, amount, ordering: memory.add(row, amount),
    "prefetch_p": mock.Mock(bind=lambda memory, *place: memory.load(*place)),
    "ptx_p": mock.Mock(bind=lambda value, instruction: value),
}


def audit(target, function, *arguments):
    """Each kernel that `function` launches on `target`, as its name and a list of its `FAULTS`."""
    operations = dict.fromkeys(_row_operations(jax.make_jaxpr(function)(*arguments).jaxpr))

    def run_all():
        for op, types in operations:
            form = op.xla if op.kernel() is None else functools.partial(op.kernel(), target)
            primitive._flattened(op, form, *(jnp.ones(t.shape, t.dtype) for t in types))

    return audit_launches(run_all)


def _row_operations(jaxpr):
    """Each operation that has a kernel, with its operands' types."""
    for equation in jaxpr.eqns:
        op = equation.params.get("op")
        if isinstance(op, primitive.RowOp) and op.kernel() is not None:
            yield op, tuple(atom.aval for atom in equation.invars)
        for inner in jaxprs_in_params(equation.params):
            yield from _row_operations(inner)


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
            # A launch that JAX remembers would not come here.
            stack.enter_context(mock.patch.object(step_kernel, "_launch", _UNCACHED_LAUNCH))
            # These touch no memory, and are most of what a circuit's kernel has to trace.
            stack.enter_context(mock.patch.object(visit, "transformed", lambda _, __, x: x))
            stack.enter_context(mock.patch.object(Signs, "phasors", _no_phases))
            run()
        return table[...]

    table = np.asarray(jax.jit(traced)())
    return [(name, np.compress(table[k], FAULTS).tolist()) for k, name in enumerate(names)]


def _no_phases(signs, turns, has_ptx):
    return Pair(1.0, 0.0)


@functools.cache
def _kernel_modules():
    found = pkgutil.walk_packages(pallas_kernels.__path__, f"{pallas_kernels.__name__}.")
    modules = [importlib.import_module(module.name) for module in found]
    return [module for module in modules if callable(getattr(module, "launch", None))]


def _faults(kernel, operands, results, programs, in_place):
    """A result that is `in_place` may be written any number of times, but evenly."""
    strays = [jax.new_ref(False), jax.new_ref(False)]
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
    return jnp.stack([strays[0][...], strays[1][...], ~is_whole])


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
        if math.prod(self.shape) <= 1 << 16:
            return _looked_up(self._array, rows, columns, mask)
        return jnp.ones(rows.shape, self.dtype)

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
        self._strays[kind][...] |= _is_outside(self.shape, rows, columns, mask)


# A kernel has hundreds of loads of a few shapes, and `jit` traces each shape once.
@jax.jit
def _looked_up(table, rows, columns, mask):
    return table[rows, columns] if mask is None else jnp.where(mask, table[rows, columns], 0)


@functools.partial(jax.jit, static_argnums=0)
def _is_outside(shape, rows, columns, mask):
    height, width = map(np.uint32, shape)
    outside = (rows.astype(np.uint32) >= height) | (columns.astype(np.uint32) >= width)
    return jnp.any(outside, where=mask)


@jax.jit
def _checksum(rows, columns, mask):
    """Does not depend on the order of the places, but on how often each occurs."""
    mixed = rows.astype(np.uint32) * np.uint32(0x9E3779B1) + columns.astype(np.uint32) + 1
    for _ in range(2):
        mixed = (mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B)
    return jnp.sum(mixed, dtype=np.uint32, where=mask)
