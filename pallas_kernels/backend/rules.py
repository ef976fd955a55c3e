"""What each primitive of a kernel is in Triton.

A rule returns the expression for its results, or `Value`s that already hold them, or None if they
must not be used. Results are those of XLA, except that a shift by the type's width or more, a
division of integers by zero and a conversion to an integer type that is too small are undefined.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from qdp_jax.pallas_kernels.backend import formulas
from qdp_jax.pallas_kernels.backend.printer import (
    Printer,
    Rule,
    Value,
    constant,
    literal,
    triton_type,
    unsupported,
)

RULES: dict[str, Rule] = {}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _out(equation: Any) -> Any:
    return equation.outvars[0].aval


def _is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


# Elementwise operations. Triton broadcasts scalars and axes of length 1, as a jaxpr does.

_TEMPLATES = {
    "abs": "tl.abs({})",
    "add": "{} + {}",
    "add_any": "{} + {}",
    "and": "{} & {}",
    "ceil": "tl.ceil({})",
    "cos": "tl.cos({})",
    "eq": "{} == {}",
    "floor": "tl.floor({})",
    "ge": "{} >= {}",
    "gt": "{} > {}",
    "le": "{} <= {}",
    "lt": "{} < {}",
    "max": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "mul": "{} * {}",
    "ne": "{} != {}",
    "or": "{} | {}",
    "program_id": "tl.program_id(0)",
    "rem": "{} % {}",
    "rsqrt": "tl.rsqrt({})",
    "shift_left": "{} << {}",
    "sin": "tl.sin({})",
    "sub": "{} - {}",
    "xor": "{} ^ {}",
}

# For float64, Triton's own would take twice as many instructions to keep a NaN.
_FLOAT64_TEMPLATES = _TEMPLATES | {
    "max": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "min": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
}


def _applied(name: str, dtype: Any, *operands: Any) -> str:
    return (_FLOAT64_TEMPLATES if dtype == np.float64 else _TEMPLATES)[name].format(*operands)


def _narrowed(expression: str, equation: Any) -> str:
    """Triton widens some operations on 16-bit floats."""
    dtype = _out(equation).dtype
    return f"({expression}).to({triton_type(dtype)})" if dtype.itemsize == 2 else expression


@_rule(*_TEMPLATES)
def _template(_: Printer, equation: Any, *operands: Value) -> str:
    return _narrowed(_applied(equation.primitive.name, _out(equation).dtype, *operands), equation)


@_rule(*formulas.FORMULAS)
def _formula(printer: Printer, equation: Any, *operands: Value) -> list[Value]:
    formula = formulas.FORMULAS[equation.primitive.name]
    return printer.call(functools.partial(formula, **equation.params), *operands)


@_rule("neg")
def _neg(_: Printer, equation: Any, x: Value) -> str:
    # Triton's minus subtracts from zero, which never gives -0.
    return f"{x} * {constant(-1, x.dtype)}" if _is_float(x.dtype) else f"-{x}"


@_rule("not")
def _not(_: Printer, equation: Any, x: Value) -> str:
    # Triton's interpreter cannot apply ~ to unsigned integers.
    return f"{x} ^ {constant(~np.zeros((), x.dtype), x.dtype)}"


@_rule("div")
def _div(_: Printer, equation: Any, x: Value, y: Value) -> str:
    # Triton's // rounds towards zero.
    return _narrowed(f"{x} / {y}", equation) if _is_float(x.dtype) else f"{x} // {y}"


@_rule("sqrt")
def _sqrt(_: Printer, equation: Any, x: Value) -> str:
    # For float32, Triton's plain square root is approximate.
    return f"tl.sqrt_rn({x})" if x.dtype == np.float32 else f"tl.sqrt({x})"


@_rule("shift_right_arithmetic", "shift_right_logical")
def _shift_right(_: Printer, equation: Any, x: Value, amount: Value) -> str:
    """Triton takes the kind of shift from the type."""
    kind = "uint" if equation.primitive.name == "shift_right_logical" else "int"
    dtype = np.dtype(f"{kind}{8 * x.dtype.itemsize}")
    if dtype == x.dtype:
        return f"{x} >> {amount}"
    cast = f".to({triton_type(dtype)}, bitcast=True)"
    return f"({x}{cast} >> {amount}{cast}).to({triton_type(x.dtype)}, bitcast=True)"


@_rule("select_n")
def _select(_: Printer, equation: Any, which: Value, *cases: Value) -> str:
    if which.dtype != np.bool_ or len(cases) != 2:
        raise unsupported(equation, "it must choose between two cases, by a boolean")
    return f"tl.where({which}, {cases[1]}, {cases[0]})"


@_rule("convert_element_type")
def _convert(_: Printer, equation: Any, x: Value) -> str:
    return f"{x}.to({triton_type(_out(equation).dtype)})"


@_rule("bitcast_convert_type")
def _bitcast(_: Printer, equation: Any, x: Value) -> str:
    if _out(equation).dtype.itemsize != x.dtype.itemsize:
        raise unsupported(equation, "the types must have the same width")
    return f"{x}.to({triton_type(_out(equation).dtype)}, bitcast=True)"


@_rule("copy", "stop_gradient")
def _same(_: Printer, equation: Any, x: Value) -> list[Value]:
    return [x]


@_rule("qdp_max_contiguous")
def _max_contiguous(_: Printer, equation: Any, index: Value) -> str:
    runs = [int(run) for run in equation.params["runs"]]
    # Told that no axis has a run, Triton 3.6 spreads a warp over rows. Denied any alignment, it
    # also gives a thread single values, but still sees which axis is contiguous.
    hint = "multiple_of" if max(runs) == 1 else "max_contiguous"
    return f"tl.{hint}({index}, {runs})"


@_rule("qdp_ptx")
def _ptx(_: Printer, equation: Any, x: Value) -> str:
    text = f"{equation.params['instruction']} $0, $1;"
    return f"tl.inline_asm_elementwise({text!r}, '=f,f', [{x}], tl.float32, True, 1)"


# Shapes.


def _spread(expression: Any, axes: Sequence[int], shape: Sequence[int]) -> str:
    """Broadcasts a value whose own axes become these `axes` of the result."""
    if 0 < len(axes) < len(shape):
        expression = f"tl.expand_dims({expression}, {sorted(set(range(len(shape))) - set(axes))})"
    return f"tl.broadcast_to({expression}, {list(shape)})" if shape else str(expression)


@_rule("iota")
def _iota(_: Printer, equation: Any) -> str:
    out, axis = _out(equation), equation.params["dimension"]
    line = f"tl.arange(0, {out.shape[axis]}).to({triton_type(out.dtype)})"
    return _spread(line, [axis], out.shape)


@_rule("broadcast_in_dim")
def _broadcast(_: Printer, equation: Any, x: Value) -> str:
    return _spread(x, equation.params["broadcast_dimensions"], _out(equation).shape)


@_rule("reshape", "squeeze")
def _reshape(_: Printer, equation: Any, x: Value) -> str:
    shape = _out(equation).shape
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        raise unsupported(equation, "it must not also transpose")
    return f"tl.reshape({x}, {list(shape)})" if x.shape else _spread(x, [], shape)


def _permuted(expression: Any, order: Sequence[int]) -> str:
    order = [int(axis) for axis in order]
    return str(expression) if order == sorted(order) else f"tl.permute({expression}, {order})"


@_rule("transpose")
def _transpose(_: Printer, equation: Any, x: Value) -> str:
    return _permuted(x, equation.params["permutation"])


@_rule("stack")
def _stack(_: Printer, equation: Any, *parts: Value) -> str:
    if len(parts) != 2:
        raise unsupported(equation, "it must join two arrays")
    order = list(range(len(parts[0].shape)))
    order.insert(equation.params["axis"], len(order))
    return _permuted(f"tl.join({parts[0]}, {parts[1]})", order)


@_rule("unstack")
def _unstack(_: Printer, equation: Any, x: Value) -> str:
    axis = equation.params["axis"]
    if x.shape[axis] != 2:
        raise unsupported(equation, "the axis must have length 2")
    return f"tl.split({_permuted(x, [*range(axis), *range(axis + 1, len(x.shape)), axis])})"


# Reductions and products.


@_rule("reduce_sum", "reduce_min", "reduce_max", "reduce_and", "reduce_or", "reduce_xor")
def _reduce(printer: Printer, equation: Any, x: Value) -> str:
    """Triton's own reductions would widen small types, and drop a NaN."""
    name = equation.primitive.name.removeprefix("reduce_").replace("sum", "add")
    step = _narrowed(_applied(name, x.dtype, "a", "b"), equation)
    expression, combine = str(x), printer.helper(f"{name}_{x.dtype}", step)
    for axis in sorted(equation.params["axes"], reverse=True):
        expression = f"tl.reduce({expression}, {axis}, {combine})"
    return expression


@_rule("dot_general")
def _dot(printer: Printer, equation: Any, left: Value, right: Value) -> Any:
    """Triton makes the other operand of a following sum the dot's accumulator."""
    (left_axes, right_axes), batch = equation.params["dimension_numbers"]
    if (len(left.shape), len(right.shape), len(left_axes)) != (2, 2, 1) or any(batch):
        raise unsupported(equation, "it must be a product of two matrices")
    if left.dtype != right.dtype or not _is_float(left.dtype):
        raise unsupported(equation, "the operands must have one floating-point type")
    (left_axis,), (right_axis,), out = left_axes, right_axes, _out(equation)
    wide = jnp.promote_types(left.dtype, np.float32)
    is_for_matrix_units = equation.params["precision"] == jax.lax.DotAlgorithmPreset.F64_F64_F64
    if min(*left.shape, *right.shape) < 16 and not is_for_matrix_units:
        # Too small for some matrix units, on which Triton can crash.
        def product(a: Any, b: Any) -> Any:
            a, b = (a if left_axis else a.T), (b.T if right_axis else b)
            return formulas.small_dot(a.astype(wide), b.astype(wide)).astype(out.dtype)

        return printer.call(product, left, right)
    a, b = (
        _permuted(left, [1 - left_axis, left_axis]),
        _permuted(right, [right_axis, 1 - right_axis]),
    )
    dot = f"tl.dot({a}, {b}, input_precision='ieee', out_dtype={triton_type(wide)})"
    return f"{dot}.to({triton_type(out.dtype)})"


# Memory.


@dataclasses.dataclass(frozen=True)
class Address:
    """What `ref[rows, columns]` gives. Only a load, a store or an atomic sum can use it."""

    ref: Value
    pointers: str

    def __str__(self) -> str:
        raise NotImplementedError("qdp_jax cannot lower an indexed ref to Triton. Use `ops.load`")


class _Written(Value):
    """Values that are already in memory, so that their assignment to the ref prints nothing."""


def _pointers(ref: Value, rows: Value, columns: Value) -> str:
    widen = ".to(tl.int64)" if math.prod(ref.shape) >= 1 << 31 else ""
    offset = f"{rows}{widen} * {ref.shape[1]} + {columns}{widen}"
    # Added in two steps, a constant column becomes a part of the instruction.
    return f"{ref} + ({offset})" if columns.shape else f"{ref} + {offset}"


def _eviction(equation: Any) -> str:
    return f"eviction_policy={equation.params['eviction_policy'] or ''!r}"


@_rule("qdp_load")
def _load(_: Printer, equation: Any, address: Address, mask: Any = None, other: Any = None) -> str:
    hints = f"{_eviction(equation)}, volatile={equation.params['volatile']}"
    return f"tl.load({address.pointers}, {mask}, {other}, {hints})"


@_rule("qdp_store")
def _store(
    printer: Printer, equation: Any, address: Address, values: Value, mask: Any = None
) -> list[Value]:
    printer.line(f"tl.store({address.pointers}, {values}, {mask}, {_eviction(equation)})")
    return [_Written(values.text, values.shape, values.dtype)]


@_rule("qdp_atomic_add")
def _atomic_add(printer: Printer, equation: Any, address: Address, amount: Value) -> list[Value]:
    # One thread adds, so barriers order the other threads' stores and loads around it.
    ordering, total = equation.params["ordering"], printer.name()
    if ordering == "release":
        printer.line("tl.debug_barrier()")
    before = f"tl.atomic_add({address.pointers}, {amount}, sem={ordering!r}, scope='gpu')"
    printer.line(f"{total} = {before} + {amount}")
    if ordering == "acquire":
        printer.line("tl.debug_barrier()")
    return [_Written(total, amount.shape, amount.dtype)]


@_rule("swap")
def _swap(_: Printer, equation: Any, ref: Value, values: Value, *index: Value) -> None:
    if not isinstance(values, _Written):
        raise unsupported(equation, "a ref cannot be written so. Use `ops.store`")


@_rule("qdp_prefetch")
def _prefetch(_: Printer, __: Any, ref: Value, rows: Value, columns: Value, mask: Value) -> str:
    text = "{.reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0;}"
    operands = f"[{_pointers(ref, rows, columns)}, {mask}.to(tl.int32)]"
    return f"tl.inline_asm_elementwise({text!r}, '=r,l,r', {operands}, tl.int32, False, 1)"


@_rule("get")
def _get(_: Printer, equation: Any, ref: Value, *index: Value) -> str | list[Address]:
    if len(index) == len(ref.shape) == 2:
        return [Address(ref, _pointers(ref, *index))]
    if index or _out(equation).shape != ref.shape or len(ref.shape) != 2:
        raise unsupported(equation, "only a whole matrix can be read so. Use `ops.load`")
    rows, columns = (f"tl.arange(0, {size})" for size in ref.shape)
    return f"tl.load({ref} + ({rows}[:, None] * {ref.shape[1]} + {columns}[None, :]))"


# Control flow.


@_rule("jit", "custom_jvp_call")
def _call(printer: Printer, equation: Any, *operands: Value) -> list[Value]:
    return printer.inline(equation.params.get("jaxpr") or equation.params["call_jaxpr"], operands)


@_rule("cond")
def _cond(printer: Printer, equation: Any, index: Value, *operands: Value) -> list[Value]:
    results, branches = printer.variables(equation.outvars), equation.params["branches"]
    for number in reversed(range(len(branches))):
        word = "if" if number == len(branches) - 1 else "elif"
        with printer.block(f"{word} {index} == {number}" if number else "else"):
            printer.assign(results, printer.inline(branches[number], operands))
    return results


@_rule("scan")
def _scan(printer: Printer, equation: Any, *operands: Value) -> list[Value]:
    body = equation.params["jaxpr"]
    outside, inside = [*equation.invars, *equation.outvars], [*body.in_avals, *body.out_avals]
    if [atom.aval.shape for atom in outside] != [aval.shape for aval in inside]:
        raise unsupported(equation, "it must only carry values, as `fori_loop` does")
    carry = printer.variables(equation.outvars)
    constants = operands[: len(operands) - len(carry)]
    printer.assign(carry, operands[len(constants) :])
    with printer.block(f"for {printer.name()} in range({equation.params['length']})"):
        printer.assign(carry, printer.inline(body, [*constants, *carry]))
    return carry


@_rule("while")
def _while(printer: Printer, equation: Any, *operands: Value) -> list[Value]:
    test, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
    carry = printer.variables(equation.outvars)
    split, start = equation.params["cond_nconsts"], len(operands) - len(carry)
    printer.assign(carry, operands[start:])
    test_operands, body_operands = [*operands[:split], *carry], [*operands[split:start], *carry]
    if bounds := _counted(test.jaxpr, body.jaxpr, test_operands):
        # Triton chooses layouts better across a `for` than across a `while`.
        with printer.block(f"for {printer.name()} in range({bounds[0]}, {bounds[1]})"):
            printer.assign(carry, printer.inline(body, body_operands))
        return carry
    goes_on = printer.variables(test.jaxpr.outvars)
    printer.assign(goes_on, printer.inline(test, test_operands))
    with printer.block(f"while {goes_on[0]}"):
        printer.assign(carry, printer.inline(body, body_operands))
        printer.assign(goes_on, printer.inline(test, test_operands))
    return carry


def _counted(test: Any, body: Any, operands: Sequence[Value]) -> list[Any] | None:
    """The first value and the limit of a loop's counter, if it rises by one to a fixed limit."""
    if [e.primitive.name for e in test.eqns] != ["lt"] or test.eqns[0].outvars != test.outvars:
        return None
    counter, limit = test.eqns[0].invars
    # The carried values come last, in the test and in the body.
    steps = zip(body.invars[::-1], body.outvars[::-1], strict=False)
    step_of = dict(zip(test.invars[::-1], steps, strict=False))
    values = dict(zip(test.invars, operands, strict=True))
    if isinstance(counter, Literal) or counter not in step_of or counter.aval.dtype.kind != "i":
        return None
    before, after = step_of[counter]
    if not any(_is_increment(equation, before, after) for equation in body.eqns):
        return None
    if isinstance(limit, Literal):
        return [values[counter], literal(limit)]
    is_fixed = limit not in step_of or step_of[limit][0] is step_of[limit][1]
    return [values[counter], values[limit]] if is_fixed else None


def _is_increment(equation: Any, before: Any, after: Any) -> bool:
    if equation.primitive.name != "add" or equation.outvars[0] is not after:
        return False
    first, second = equation.invars
    return first is before and isinstance(second, Literal) and second.val == 1
