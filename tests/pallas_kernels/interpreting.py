"""Runs the source that the lowering prints, on the CPU, in Triton's interpreter.

`implementation="interpret"` runs a kernel's jaxpr, and so never sees the lowering's rules.
"""

import contextlib
import functools
import math
import random
import threading
import warnings
from unittest import mock

import jax
import numpy as np
import pytest

from qdp_jax._core import backends
from qdp_jax.pallas_kernels.backend import compiler, look_ups, lowering, rules
from qdp_jax.pallas_kernels.backend.target import Target

TARGET = Target("cuda", "NVIDIA H100", "sm_90")


def through_triton(function, *arguments, target=TARGET, gpu=None):
    """The result of `jax.jit(function)`, whose kernels have the tiles of `target`.

    Programs run one by one, in order, unless an `UnorderedGpu` is given.
    """
    pytest.importorskip("triton")
    with (
        mock.patch.object(backends, "target", return_value=target),
        mock.patch.object(backends, "with_fallback", lambda form, first, _: form(first)),
        mock.patch.object(backends, "uses_cpu_engine", return_value=False),
        mock.patch.object(lowering, "run", side_effect=functools.partial(_call_back, gpu)) as run,
        mock.patch.dict(rules.RULES, qdp_ptx=_without_assembly, qdp_prefetch=_as_a_load),
        mock.patch.object(look_ups, "LEAST_COUNT", math.inf),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        results = jax.device_get(jax.jit(lambda *given: function(*given))(*arguments))
    assert run.called, "no kernel ran"
    return results


def _without_assembly(printer, equation, x):
    return f"tl.{equation.params['instruction'].split('.')[0]}({x})"


def _as_a_load(printer, equation, ref, rows, columns, mask):
    return f"tl.load({rules._pointers(ref, rows, columns)}, {mask}, 0).to(tl.int32) * 0"


def _call_back(gpu, call, operands):
    """Arrays travel as bytes, since a callback's thread would narrow 64-bit types."""
    request = lowering.printed(call, operands)
    sizes = [jax.ShapeDtypeStruct((t.size * t.dtype.itemsize,), np.uint8) for t in call.results]

    def run(*inputs):
        inputs = [np.array(x) for x in inputs]
        # As on a GPU, a result holds rubbish at first.
        outputs = [np.full(size.shape, 0xFF, np.uint8) for size in sizes]
        for operand, result in call.aliases:
            outputs[result] = inputs[operand]
        launch(request, call.programs, [*inputs, *outputs], gpu)
        return outputs

    outputs = jax.pure_callback(run, sizes, *(x.reshape(-1).view(np.uint8) for x in operands))
    return [x.view(t.dtype).reshape(t.shape) for x, t in zip(outputs, call.results, strict=True)]


def launch(request, programs, buffers, gpu=None):
    """Runs a printed kernel on NumPy arrays, in place."""
    import triton.language as tl
    from triton.runtime import interpreter

    types = [tl.str_to_ty(compiler.pointer_type(dtype), None) for dtype in request.dtypes]
    pointers = [
        tl.tensor(interpreter.TensorHandle(np.array([x.ctypes.data], np.uint64), kind), kind)
        for x, kind in zip(buffers, types, strict=True)
    ]
    kernel = compiler.define(request.name, request.source, interpreter.InterpretedFunction)
    with _repaired(interpreter), warnings.catch_warnings(action="ignore"):
        if gpu is None:
            kernel[(programs,)](*pointers)
        else:
            gpu.run(kernel, programs, pointers)


class UnorderedGpu:
    """Starts programs last first, keeps only a few running, and switches at each atomic sum.

    Each program is a thread, and one thread runs at a time, so a run repeats exactly.
    """

    def __init__(self, running):
        self._most_running = running
        self._random = random.Random(0)
        # How often a program has looked at a queue again, since its ticket had to wait.
        self.waits = 0

    def run(self, kernel, programs, pointers):
        from triton.runtime import interpreter

        builder, function = interpreter.interpreter_builder, kernel.rewrite()
        paused, wakers, errors = threading.Semaphore(0), {}, []
        self._waits_in_a_row = 0

        def atomic(operation, pointer, amount, *others, original=builder.create_atomic_rmw):
            is_wait = not amount.data.any()
            self.waits += is_wait
            self._waits_in_a_row = self._waits_in_a_row + 1 if is_wait else 0
            assert self._waits_in_a_row < 1000, "every running program waits"
            result, waker = original(operation, pointer, amount, *others), wakers[builder.grid_idx]
            paused.release()
            waker.acquire()
            return result

        def program(index):
            wakers[index].acquire()
            try:
                function(*pointers)
            except Exception as error:
                errors.append(error)
            del wakers[index]
            paused.release()

        builder.set_grid_dim(programs, 1, 1)
        unstarted = [(number, 0, 0) for number in range(programs)]
        patches = interpreter._patch_lang(kernel.fn)
        with mock.patch.object(builder, "create_atomic_rmw", atomic):
            while unstarted or wakers:
                if unstarted and len(wakers) < self._most_running:
                    index = unstarted.pop()
                    wakers[index] = threading.Semaphore(0)
                    threading.Thread(target=program, args=[index]).start()
                    continue
                index = self._random.choice(list(wakers))
                builder.set_grid_idx(*index)
                wakers[index].release()
                paused.acquire()
        patches.restore()
        if errors:
            raise errors[0]


@contextlib.contextmanager
def _repaired(interpreter):
    """Mends where the interpreter is very slow, fails on a new NumPy, or mistypes a comparison."""

    def reduce_by_halves(self, operands):
        (x,) = operands
        data = np.moveaxis(x.handle.data, self.axis, 0)
        while len(data) > 1:
            halves = (self.to_tensor(half, x.dtype) for half in np.split(data, 2))
            data = self.combine_fn.fn(*halves).handle.data
        return [self.to_tensor(data[0], x.dtype)]

    @functools.wraps(interpreter._patch_lang_tensor)
    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def binary_op(self, *arguments, original=interpreter.InterpreterBuilder.binary_op):
        result = original(self, *arguments)
        if result.data.dtype == bool:
            result.dtype = interpreter.tl.int1
        return result

    with (
        mock.patch.object(interpreter.InterpreterBuilder, "binary_op", binary_op),
        mock.patch.object(interpreter.ReduceOps, "generic_reduce", reduce_by_halves),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor),
    ):
        yield
