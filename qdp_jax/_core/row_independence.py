"""Proves that a traced function treats each row by itself, so that it may be given spare rows.

It compares the function's traces for two numbers of rows. The axes whose lengths differ between
them are the ones that count rows. Whatever is not known to keep rows apart fails the proof.
"""

import math
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from qdp_jax._core.tracing import Trace, value_key

# None of these can mix rows, so long as each result has just one axis of them.
_SAFE = """
    abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh broadcast_in_dim cbrt
    ceil clamp complex concatenate conj convert_element_type copy cos cosh div dot_general
    dynamic_slice eq erf exp exp2 expm1 fft floor ge gt imag integer_pow is_finite le log log1p
    logistic lt max min mul ne neg not or pow real reduce_and reduce_max reduce_min reduce_or
    reduce_prod reduce_sum rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh slice split sqrt square squeeze stack stop_gradient sub tan
    tanh transpose unstack xor qdp_join qdp_split
""".split()
# These only run the jaxprs that they hold.
_CALLS = """
    checkpoint closed_call cond custom_jvp_call custom_vjp_call jit remat2 scan while
""".split()
_SHAPES = "limit_indices", "new_sizes", "shape", "slice_sizes"
_DERIVATIVE_RULES = "bwd", "fwd_jaxpr_thunk", "jvp_jaxpr_fun", "out_trees"


class _NoProof(Exception):
    pass


def ignores_spare_rows(few: Trace, many: Trace, counts: tuple[int, int]) -> bool:
    """Whether the traces, for these two `counts` of rows, agree on the rows that both have."""
    try:
        for a, b in _pairs(few.constants, many.constants):
            _require(a is b or (_is_plain(a) and _is_plain(b) and _equal(*map(np.asarray, (a, b)))))
        _compare(few.program.jaxpr, many.program.jaxpr, counts)
    except _NoProof:
        return False
    return True


def _require(condition: Any) -> None:
    if not condition:
        raise _NoProof


def _pairs(first: Any, second: Any) -> Any:
    _require(len(first) == len(second))
    return zip(first, second, strict=True)


def _is_plain(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer | jax.Ref) and isinstance(array.dtype, np.dtype)


def _equal(a: Any, b: Any) -> bool:
    return value_key(a, False) == value_key(b, False)


def _compare(few: Jaxpr, many: Jaxpr, counts: Any) -> None:
    counterparts: dict[Any, Any] = {}

    def row_axes(first: Any, second: Any) -> list[int | None]:
        """Checks that the atoms correspond, and finds each one's axis of rows."""
        axes: list[int | None] = []
        for a, b in _pairs(first, second):
            if isinstance(a, Literal):
                _require(isinstance(b, Literal) and _equal(a.val, b.val))
            else:
                _require(counterparts.setdefault(a, b) is b)
            sizes = list(_pairs(a.aval.shape, b.aval.shape))
            differing = [pair for pair in sizes if pair[0] != pair[1]]
            _require(a.aval.dtype == b.aval.dtype and differing in ([], [counts]))
            axes.append(sizes.index(counts) if differing else None)
        return axes

    row_axes([*few.constvars, *few.invars], [*many.constvars, *many.invars])
    for a, b in _pairs(few.eqns, many.eqns):
        _require(
            a.primitive is b.primitive and not a.effects and a.params.keys() == b.params.keys()
        )
        inputs, outputs = row_axes(a.invars, b.invars), row_axes(a.outvars, b.outvars)
        for name in a.params.keys() - {*_SHAPES, *_DERIVATIVE_RULES}:
            _compare_parameter(a.params[name], b.params[name], counts)
        has_rows = any(axis is not None for axis in (*inputs, *outputs))
        if has_rows and a.primitive.name not in _CALLS:
            _require(None not in outputs and _keeps_rows_apart(b, inputs[:1], outputs[0]))
    row_axes(few.outvars, many.outvars)


def _compare_parameter(a: Any, b: Any, counts: Any) -> None:
    if isinstance(a, ClosedJaxpr):
        _require(_equal(a.consts, b.consts))
        _compare(a.jaxpr, b.jaxpr, counts)
    elif isinstance(a, Jaxpr):
        _compare(a, b, counts)
    elif isinstance(a, tuple) and isinstance(b, tuple):
        for first, second in _pairs(a, b):
            _compare_parameter(first, second, counts)
    else:
        _require(_equal(a, b))


def _keeps_rows_apart(equation: Any, first_axis: list[Any], out_axis: Any) -> bool:
    """`first_axis` lists the first operand's axis of rows, and `out_axis` is the result's."""
    name, parameters, out = equation.primitive.name, equation.params, equation.outvars[0].aval
    if name in _SAFE:
        return True
    if not first_axis:
        return False
    axis, shape = first_axis[0], equation.invars[0].aval.shape
    if name == "gather":
        return axis is None or parameters["slice_sizes"][axis] == shape[axis]
    if axis is None:
        return False
    if name == "reshape":
        is_in_order = parameters["dimensions"] is None
        return is_in_order and math.prod(shape[:axis]) == math.prod(out.shape[:out_axis])
    if name == "pad":
        return not any(parameters["padding_config"][axis])
    return name == "qdp_rowwise" and axis == out_axis < len(shape) - 1
