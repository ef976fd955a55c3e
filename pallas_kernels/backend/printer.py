"""Prints a kernel's jaxpr as the source of a Triton function. `rules.py` has the primitives."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal


@dataclasses.dataclass(frozen=True)
class Value:
    """An expression in the source, and its type in the jaxpr."""

    text: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def __str__(self) -> str:
        return self.text


# From the printer, an equation and its operands to an expression for each result.
Rule = Callable[..., Any]


def triton_type(dtype: Any) -> str:
    return "tl.int1" if dtype == np.bool_ else f"tl.{np.dtype(dtype).name}"


def constant(number: Any, dtype: Any) -> str:
    number = np.asarray(number, dtype).item()
    if isinstance(number, float) and not math.isfinite(number):
        return f"tl.full([], float('{number}'), {triton_type(dtype)})"
    if number == 0 and math.copysign(1, number) < 0:
        # Triton drops the sign of a constant zero.
        return f"({constant(0, dtype)} * {constant(-1, dtype)})"
    return f"tl.full([], {number!r}, {triton_type(dtype)})"


def literal(atom: Any) -> Value:
    return Value(constant(atom.val, atom.aval.dtype), (), atom.aval.dtype)


class Printer:
    """Collects the lines of one function, which needs `jit` and `tl` from Triton."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self._rules, self._lines, self._depth = rules, ["@jit"], 0
        self._helpers: dict[str, str] = {}
        self._numbers = itertools.count()
        self.refs: list[Value] = []

    def function(self, name: str, jaxpr: Any) -> str:
        """The whole source. Its arguments are a pointer for each of the jaxpr's refs."""
        self.refs = self.variables(jaxpr.invars)
        with self.block(f"def {name}({', '.join(map(str, self.refs))})"):
            self.inline(jaxpr, self.refs)
        helpers = (f"@jit\ndef {k}(a, b):\n    return {v}" for k, v in self._helpers.items())
        return "\n".join([*helpers, *self._lines, ""])

    def helper(self, name: str, result: str) -> str:
        """Defines a function of `a` and `b` beside the kernel, and returns its name."""
        self._helpers[name] = result
        return name

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        self._depth += 1
        self.line("pass")
        yield
        self._depth -= 1

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def variables(self, atoms: Sequence[Any]) -> list[Value]:
        """New names, with the types of these variables of a jaxpr."""
        return [Value(self.name(), atom.aval.shape, atom.aval.dtype) for atom in atoms]

    def assign(self, variables: Sequence[Value], expressions: Sequence[Any]) -> None:
        """All at once, since an expression may be one of the variables."""
        if variables:
            self.line(f"{', '.join(map(str, variables))} = {', '.join(map(str, expressions))}")

    def inline(self, jaxpr: Any, operands: Sequence[Value]) -> list[Value]:
        """Prints the equations of a jaxpr, closed or not, and returns its results."""
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip(jaxpr.invars, operands, strict=True))

        def read(atom: Any) -> Value:
            return literal(atom) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            rule = self._rules.get(equation.primitive.name)
            if rule is None:
                raise unsupported(equation, "it has no rule")
            results = rule(self, equation, *map(read, equation.invars))
            if isinstance(results, str):
                expression, results = results, self.variables(equation.outvars)
                self.assign(results, [expression])
            known.update(zip(equation.outvars, results or (), strict=results is not None))
        return [read(atom) for atom in jaxpr.outvars]

    def call(self, function: Callable[..., Any], *operands: Value) -> list[Value]:
        """Prints what a JAX function does to these operands."""
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
        return self.inline(jax.make_jaxpr(function)(*types), operands)


def unsupported(equation: Any, reason: str) -> NotImplementedError:
    types = ", ".join(atom.aval.str_short() for atom in equation.invars)
    return NotImplementedError(
        f"qdp_jax cannot lower `{equation.primitive.name}` of ({types}) to Triton: {reason}"
    )
