"""A function as what it traces to, so that equal computations share their compiled code.

The arrays and numbers that it closes over become arguments. Two closures that differ only in those
are then one program, and the program holds on to neither.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxpr_as_fun
from jax.sharding import NamedSharding, PartitionSpec

# These primitives hold rules that are new objects at each trace, and matter only to a derivative.
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_FORWARD_PARAMETERS = ("call_jaxpr", "num_consts")


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A hashable function from the constants that `trace` gave, and then its arguments, to a list.

    Custom derivatives count in comparisons only if it is `differentiable`.
    """

    jaxpr: Jaxpr
    # The constants are this many arrays, and then this many vectors of the function's scalars.
    num_arrays: int
    num_vectors: int
    differentiable: bool

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        first, last = self.num_arrays, self.num_arrays + self.num_vectors
        scalars = [scalar for vector in operands[first:last] for scalar in jnp.unstack(vector)]
        function = jaxpr_as_fun(ClosedJaxpr(self.jaxpr, ()))
        return function(*operands[:first], *scalars, *operands[last:])

    @functools.cached_property
    def for_derivatives(self) -> "Program":
        return dataclasses.replace(self, differentiable=True)

    @functools.cached_property
    def has_custom_derivatives(self) -> bool:
        return _jaxpr_key(self.jaxpr, True) != _jaxpr_key(self.jaxpr, False)

    @functools.cached_property
    def _key(self) -> Hashable:
        return _jaxpr_key(self.jaxpr, self.differentiable), self.num_arrays, self.num_vectors

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._key == other._key)


class Trace(NamedTuple):
    """A function, and a copy of what it closed over when it was traced."""

    program: Program
    constants: list[Any]


def trace(function: Callable[..., Any], *arguments: jax.ShapeDtypeStruct) -> Trace:
    """A function of arrays as it is at present. One that closes over a tracer is differentiable."""
    # JAX remembers a trace by the function's identity, with the values that it closed over then.
    closed = jax.make_jaxpr(lambda *arrays: function(*arrays))(*arguments)
    arrays = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    scalars: dict[np.dtype, dict[Var, Any]] = {}

    def lifted(atom: Any) -> Any:
        kind = atom.aval
        if not isinstance(atom, Literal) or not _can_be_passed(kind.dtype):
            return atom
        variable = Var(kind)
        (arrays if kind.shape else scalars.setdefault(kind.dtype, {}))[variable] = atom.val
        return variable

    equations = [e.replace(invars=list(map(lifted, e.invars))) for e in closed.jaxpr.eqns]
    inputs = [*arrays, *(variable for group in scalars.values() for variable in group)]
    inputs += closed.jaxpr.invars
    names = closed.jaxpr.debug_info._replace(arg_names=("",) * len(inputs))
    jaxpr = Jaxpr([], inputs, closed.jaxpr.outvars, equations, closed.jaxpr.effects, names)
    constants = [np.array(c) if _is_on_host(c) else c for c in arrays.values()]
    constants += [np.array(list(group.values()), dtype) for dtype, group in scalars.items()]
    differentiable = any(isinstance(constant, jax.core.Tracer) for constant in constants)
    return Trace(Program(jaxpr, len(arrays), len(scalars), differentiable), constants)


def beside(array: Any, constants: Sequence[Any]) -> list[Any]:
    """Moves constants to the array's devices. One committed elsewhere would take the call there."""

    def moved(constant: Any) -> Any:
        if not (_is_concrete(constant) and constant.committed and _is_concrete(array)):
            return constant
        if constant.devices() == array.devices():
            return constant
        where = array.sharding
        whole = where.update(spec=PartitionSpec()) if isinstance(where, NamedSharding) else where
        with jax.core.eval_context():
            return jax.device_put(constant, whole)

    return list(map(moved, constants))


def _is_concrete(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def _can_be_passed(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.number) and jax.dtypes.canonicalize_dtype(dtype) == dtype


def _is_on_host(value: Any) -> bool:
    return not isinstance(value, jax.Array | jax.Ref)


def _jaxpr_key(jaxpr: Jaxpr, differentiable: bool) -> Hashable:
    """Equal only for jaxprs that compute the same. What it cannot compare counts as different."""
    numbers: dict[Var, int] = {}

    def atoms(atoms: Any) -> Hashable:
        return tuple(
            (a.aval, value_key(a.val, False))
            if isinstance(a, Literal)
            else (a.aval, numbers.setdefault(a, len(numbers)))
            for a in atoms
        )

    def step(equation: Any) -> Hashable:
        parameters = equation.params
        if equation.primitive.name in _CUSTOM_DERIVATIVES and not differentiable:
            parameters = {name: parameters[name] for name in _FORWARD_PARAMETERS}
        operands = atoms(equation.invars), atoms(equation.outvars)
        return equation.primitive, equation.ctx, value_key(parameters, differentiable), operands

    inputs = atoms(jaxpr.constvars), atoms(jaxpr.invars)
    return inputs, tuple(map(step, jaxpr.eqns)), atoms(jaxpr.outvars)


def value_key(value: Any, differentiable: bool) -> Any:
    """A parameter or constant of a jaxpr, as something that can be hashed and compared."""
    if isinstance(value, ClosedJaxpr):
        constants = value_key(tuple(value.consts), differentiable)
        return _jaxpr_key(value.jaxpr, differentiable), constants
    if isinstance(value, Jaxpr):
        return _jaxpr_key(value, differentiable)
    if isinstance(value, dict):
        return value_key(tuple(value.items()), differentiable)
    if isinstance(value, tuple | list):
        return tuple(value_key(item, differentiable) for item in value)
    if isinstance(value, float | complex | np.generic | np.ndarray):
        # By its bytes, since an array can be overwritten, NaN equals nothing, and 0 equals −0.
        array = np.asarray(value)
        return array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest()
    try:
        hash(value)
    except TypeError:
        return _Identity(id(value), value) if isinstance(value, jax.Array) else object()
    return type(value), value


@dataclasses.dataclass(frozen=True)
class _Identity:
    address: int
    kept_alive: Any = dataclasses.field(compare=False)
