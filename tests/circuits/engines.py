"""Parametrises a test by engine. The native one counts once for each of its vector widths.

QDP_TEST_RUNNERS may list builds of native/runner.cc, as `name=command`, with semicolons between.
The native engine's calls then go to those programs instead. So the same tests check it under a
sanitizer, or under an emulator of another processor.
"""

import os
import shlex
import subprocess

import jax
import numpy as np
import pytest

from qdp_jax._circuits.engines import native
from qdp_jax._core import cpu_engine

RUNNERS = dict(
    each.split("=", 1) for each in os.environ.get("QDP_TEST_RUNNERS", "").split(";") if each
)
# In the order of `Type` in ffi/circuits/calls.h.
TYPES = [np.dtype(name) for name in "bool i4 u4 u8 f4 f8 c8 c16".split()]

# For each way to run the native engine, its instruction set, after the command if it has one.
WAYS = {
    f"{name}-{instructions}": [*shlex.split(command), instructions]
    for name, command in RUNNERS.items()
    for instructions in subprocess.check_output(shlex.split(command), text=True).split()
} or {instructions: [instructions] for instructions in cpu_engine.instruction_sets()}
_chosen = []


def _cases(engine):
    if engine == "native":
        return [(f"native-{name}", ()) for name in WAYS]
    return [(engine, pytest.mark.gpu if engine == "pallas" else ())]


def sizes(**by_engine):
    """Parametrises `qubits` and `implementation`. An engine that compiles takes fewer sizes."""
    cases = [
        pytest.param(qubits, name, marks=marks)
        for engine, counts in by_engine.items()
        for qubits in counts
        for name, marks in _cases(engine)
    ]
    return pytest.mark.parametrize(("qubits", "implementation"), cases, indirect=["implementation"])


def _each(*engines):
    cases = [pytest.param(name, marks=marks) for each in engines for name, marks in _cases(each)]
    return pytest.mark.parametrize("implementation", cases, indirect=True)


each_engine = _each("native", "xla", "interpret", "pallas")
each_width = _each("native")


def implementation(request):
    """The body of the fixture of that name."""
    engine, _, way = request.param.partition("-")
    if engine != "native":
        yield engine
        return
    _chosen[:] = WAYS[way]
    if not RUNNERS:
        cpu_engine.configure(cpu_engine.Settings(way, 0))
    with jax.default_device(jax.devices("cpu")[0]):
        yield engine
    cpu_engine.configure(cpu_engine.default_settings())


def _described(array):
    rows = np.prod(array.shape[:-1], dtype=int)
    return [TYPES.index(array.dtype), len(array.shape), rows, array.shape[-1]]


def run_elsewhere(target, results, *operands):
    """One call, in the format that native/runner.cc reads."""
    header = [cpu_engine.TARGETS.index(target), len(operands), len(results)]
    header += [number for array in (*operands, *results) for number in _described(array)]
    given = b"".join(np.asarray(x).tobytes() for x in (np.array(header, np.int64), *operands))
    done = subprocess.run(_chosen, input=given, capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    arrays, offset = [], 0
    for result in results:
        arrays.append(np.frombuffer(done.stdout, result.dtype, result.size, offset))
        offset += arrays[-1].nbytes
    return [x.reshape(result.shape) for x, result in zip(arrays, results, strict=True)]


def _call_elsewhere(target, results, *operands, **_):
    listed, structure = jax.tree.flatten(results)

    # As bytes, since JAX narrows the 64-bit values of a callback that runs on another thread.
    def on_bytes(*arrays):
        given = zip(arrays, operands, strict=True)
        typed = [np.array(x).view(like.dtype).reshape(like.shape) for x, like in given]
        return [x.ravel().view(np.uint8) for x in run_elsewhere(target, listed, *typed)]

    sizes = [jax.ShapeDtypeStruct((x.size * x.dtype.itemsize,), np.uint8) for x in listed]
    arrays = jax.pure_callback(on_bytes, sizes, *(x.ravel().view(np.uint8) for x in operands))
    pairs = zip(arrays, listed, strict=True)
    return structure.unflatten([_viewed(x, like) for x, like in pairs])


def _viewed(data, like):
    if like.dtype.kind != "c":
        return data.view(like.dtype).reshape(like.shape)
    parts = data.view(np.finfo(like.dtype).dtype)
    return jax.lax.complex(parts[::2], parts[1::2]).reshape(like.shape)


if RUNNERS:
    native.call = _call_elsewhere
