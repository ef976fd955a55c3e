"""Angles as formulas of a row's values, which can be compared, and computed many at a time."""

import collections
import dataclasses
import functools
import numbers
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._arithmetic.polynomials import take

# The methods of Qiskit's parameters. `np.sin(x)` calls `x.sin()`, so NumPy's functions work too.
_METHODS = "abs arccos arcsin arctan conjugate cos exp log sign sin tan".split()
_OPERATORS = {name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow")}


def _binary(name: str, reflected: bool = False) -> Callable[..., "Expression"]:
    def method(self: "Expression", other: Any) -> "Expression":
        if isinstance(other, np.ndarray) and other.ndim:
            return NotImplemented
        return self.apply(name, *((other, self) if reflected else (self, other)))

    return method


@dataclasses.dataclass(frozen=True)
class Expression:
    """A function of `operands`; or else a "column" of the row, or a "number", given by `value`.

    A function has its name in NumPy or in `operator`. "sum" and "prod" take any number of operands.
    """

    name: str
    operands: tuple["Expression", ...] = ()
    value: Any = None

    @staticmethod
    def of(value: Any) -> "Expression":
        if isinstance(value, Expression):
            return value
        if isinstance(value, np.ndarray | np.generic) and not value.ndim:
            return Expression.of(value.item())
        if not isinstance(value, numbers.Complex):
            raise TypeError(f"An angle is made of features and numbers, got {value!r}.")
        number = complex(value)
        return Expression("number", value=number if number.imag else number.real)

    @staticmethod
    def column(number: int) -> "Expression":
        return Expression("column", value=number)

    @staticmethod
    def apply(name: str, *operands: Any) -> "Expression":
        made = tuple(map(Expression.of, operands))
        if name == "pow" and isinstance(power := made[1].value, float) and power.is_integer():
            # A whole power has every derivative at 0, and at negative values.
            return Expression("whole_power", made[:1], int(power))
        return Expression(name, made)

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("truediv"), _binary("truediv", True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", True)

    def __neg__(self) -> "Expression":
        return self * -1

    def __abs__(self) -> "Expression":
        return self.apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError(
            "A feature has no value while the circuit is built, so nothing can test it."
        )

    def __getattr__(self, name: str) -> Callable[[], "Expression"]:
        if name not in _METHODS:
            raise AttributeError(name)
        return functools.partial(self.apply, name, self)

    def on_columns(self, columns: Sequence[int]) -> "Expression":
        """The formula with each column k replaced by `columns[k]`."""
        if self.name == "column":
            return Expression.column(columns[self.value])
        return Expression(
            self.name, tuple(x.on_columns(columns) for x in self.operands), self.value
        )

    @functools.cached_property
    def is_constant(self) -> bool:
        return self.name != "column" and all(x.is_constant for x in self.operands)

    @functools.cached_property
    def form(self) -> Hashable:
        """The same for formulas that differ only in their columns and numbers."""
        if not self.operands:
            return self.name
        return self.name, self.value, *(x.form for x in self.operands)


def evaluate(expressions: Sequence[Expression], rows: Any) -> Any:
    """Formulas of one `form`, on (..., P) floats: (..., formulas), or (formulas,) if constant.

    NumPy rows give a NumPy array, and JAX rows a JAX array.
    """
    with (
        np.errstate(all="ignore"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        return _evaluate(expressions, rows, np if isinstance(rows, np.ndarray) else jnp)


def _evaluate(expressions: Sequence[Expression], rows: Any, xp: Any) -> Any:
    first = expressions[0]
    if first.name == "column":
        return take(rows, np.array([e.value for e in expressions]))
    if first.name == "number":
        values = np.array([e.value for e in expressions])
        if np.iscomplexobj(values):
            return xp.asarray(values, np.result_type(rows.dtype, np.complex64))
        return xp.asarray(values, rows.dtype)
    if first.name in ("sum", "prod"):
        return _reduced(expressions, rows, xp)
    by_position = zip(*(e.operands for e in expressions), strict=True)
    operands = [_evaluate(x, rows, xp) for x in by_position]
    if first.name == "whole_power":
        return operands[0] ** first.value
    if first.name in _OPERATORS:
        return _OPERATORS[first.name](*operands)
    return getattr(xp, first.name)(*operands)


def _reduced(expressions: Sequence[Expression], rows: Any, xp: Any) -> Any:
    """Sums or products. Operands of one form are computed together, however many there are."""
    name, positions = expressions[0].name, collections.defaultdict(list)
    for position, operand in enumerate(expressions[0].operands):
        positions[operand.form].append(position)
    parts = []
    for group in positions.values():
        values = _evaluate([e.operands[k] for e in expressions for k in group], rows, xp)
        if len(group) > 1:
            values = values.reshape(*values.shape[:-1], len(expressions), len(group))
            values = getattr(xp, name)(values, axis=-1)
        parts.append(values)
    return functools.reduce(operator.add if name == "sum" else operator.mul, parts)
