"""The parts of a docstring that all encoders share, so that `help` on each is complete."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

_PARTS = {
    "order": """\
order: "little" makes qubit k bit k of the index, as in Qiskit and Mahout. "big" makes
    qubit 0 the highest bit, as in PennyLane.""",
    "keywords": """\
dtype: complex64 by default, or complex128 for 64-bit floats under `jax_enable_x64`. Real
    states may be asked for as float32 or float64.
invalid: "nan" or "zero": what fills a row that has no state, such as one that holds a NaN.
    Its gradient is zero.
implementation: "pallas", "xla", "interpret", or None for the fastest on the platform. The
    entangling encodings also have "native", for a CPU.
out_sharding: Where the result goes. By default it follows the input's batch axes; one that
    splits the last axis spreads each state over devices.""",
    "errors": """\
ValueError: For a bad option, rows of a width that makes no state, or more than 30 qubits
    on a device.
TypeError: For data of a type that the encoding does not take, or a traced option.
MemoryError: Outside jit, if the states cannot fit.""",
}


def filled_in(text: str) -> str:
    """A docstring in which the lines that say {order}, {keywords} or {errors} are written out."""
    for name, part in _PARTS.items():
        text = text.replace(f"    {{{name}}}", textwrap.indent(part, "    "))
    return text


def with_shared_docs(function: _Function) -> _Function:
    function.__doc__ = filled_in(inspect.cleandoc(function.__doc__ or ""))
    return function
