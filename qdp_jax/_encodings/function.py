"""A user's own function as an encoding."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.circuit import Circuit
from qdp_jax._core import arrays, checks, tracing
from qdp_jax._core.narrowing import Narrowing
from qdp_jax._core.programs import compiled
from qdp_jax._core.row_independence import ignores_spare_rows
from qdp_jax._core.tracing import Trace
from qdp_jax._encodings.spec import Layout, Spec, qubit_mismatch

CHECKED_ROWS = 8
# How far from 1 a squared norm may be: enough for a function that works in bfloat16.
_NORM_TOLERANCE = 0.03
_MAX_TRACES = 32


def states_of(function: Callable[..., Any], rows: jax.Array) -> jax.Array:
    """Calls the user's function. This is the only place where its result is taken as states."""
    states = function(rows)
    if isinstance(states, Circuit):
        states = states.state()
    if getattr(states, "shape", ())[:-1] != rows.shape[:-1]:
        raise ValueError(
            f"`encoding` must map (rows, {rows.shape[-1]}) to (rows, amplitudes); for {len(rows)} "
            f"rows it gave {jax.tree.map(jnp.shape, states)}. Wrap a function of one row in "
            "jax.vmap."
        )
    return jnp.asarray(states)


class UserFunction:
    """The function, for one call of `encode`, or for the life of one `Loader` or `Encoder`.

    Until `forget_traces`, it is traced once for each shape, with what it closes over as it is then.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        # As in JAX, a jitted function is known by its identity, and is not traced again.
        self.is_jitted = isinstance(function, jax.stages.Wrapped)
        self.is_checked = False
        self._identity = function if self.is_jitted else object()
        self._states = functools.partial(states_of, function)
        self._traces = functools.lru_cache(_MAX_TRACES)(functools.partial(_trace, self._states))

    def forget_traces(self) -> None:
        self._traces.cache_clear()

    def trace(self, rows: jax.ShapeDtypeStruct) -> Trace:
        context = jax.enable_x64.value, jax.sharding.get_abstract_mesh()
        return self._traces(rows, context)

    def trace_rows(self, count: int, width: int, dtype: np.dtype) -> Trace:
        return self.trace(jax.ShapeDtypeStruct((count, width), dtype))

    def __call__(self, rows: jax.Array) -> list[jax.Array]:
        return [self._states(rows)]

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UserFunction) and self._identity is other._identity


def _trace(function: Callable[..., Any], rows: Any, _context: Any) -> Trace:
    program, constants = tracing.trace(function, rows)
    with jax.core.eval_context():
        constants = [jax.device_put(c) if isinstance(c, np.ndarray) else c for c in constants]
    return Trace(program, constants)


@dataclasses.dataclass(frozen=True)
class FunctionSpec(Spec):
    """Any function from (rows, F) to (rows, amplitudes). Once `traced`, it holds a `Program`."""

    encoding = implementation = None

    function: Any
    dtype: Any = None
    invalid: str = "nan"
    out_sharding: Any = None

    @property
    def follows_closure(self) -> bool:
        return not self.function.is_jitted

    def refresh(self) -> None:
        if self.follows_closure:
            self.function.forget_traces()

    def as_rows(self, x: Any) -> Any:
        if x.ndim == 0:
            raise ValueError("The data needs an axis of features, got a scalar. Pass [x].")
        return x

    def layout(
        self, width: int, input_dtype: np.dtype, num_qubits: int | None, on_host: bool
    ) -> Layout:
        row_dtype = jax.dtypes.canonicalize_dtype(input_dtype)
        out = self.function.trace_rows(2, width, row_dtype).program.jaxpr.outvars[0].aval
        size, dtype = out.shape[1], out.dtype
        if self.dtype is not None:
            is_real = not checks.is_complex(dtype)
            dtype = checks.state_dtype(self.dtype, row_dtype, is_real, "encoding")
        if num_qubits is not None:
            checks.qubit_count(num_qubits, checks.ANY_DEVICES)
        if num_qubits is not None and size != 1 << num_qubits:
            advice = "Leave `num_qubits` out, or change the rows."
            raise qubit_mismatch(num_qubits, f"{size} amplitudes", width, advice)
        return Layout(Narrowing.CAST, row_dtype, size, dtype, size * dtype.itemsize)

    def traced(self, rows: Any, differentiable: bool = False) -> tuple[Self, Sequence[Any]]:
        # With jit turned off, the user expects to see the function run on values.
        if self.function.is_jitted or jax.config.jax_disable_jit:
            return self, ()
        kind = jax.typeof(rows)
        sharding = None if kind.sharding.mesh.empty else kind.sharding
        shape = jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding)
        program, constants = self.function.trace(shape)
        if differentiable:
            program = program.for_derivatives
        return self.replace(function=program), tracing.beside(rows, constants)

    def ignores_spare_rows(self, width: int, dtype: np.dtype, count: int, size: int) -> bool:
        try:
            few, many = (self.function.trace_rows(rows, width, dtype) for rows in (count, size))
        except Exception:  # It may refuse that many rows. Any other fault will show again.
            return False
        return ignores_spare_rows(few, many, (count, size))

    def structure(self, width: int, dtype: np.dtype) -> Hashable:
        return self.function.trace_rows(2, width, dtype).program

    def of_rows(self, rows: jax.Array, *constants: jax.Array) -> jax.Array:
        (states,) = self.function(*constants, rows)
        states = states if self.dtype is None else states.astype(self.dtype)
        if self.invalid == "zero":
            return jnp.where(jnp.isfinite(states).all(-1, keepdims=True), states, 0)
        return states

    def check_states(self, states: jax.Array) -> None:
        if self.function.is_checked or not states.size:
            return
        self.function.is_checked = True
        size = states.shape[1]
        with jax.core.eval_context(), jax.set_mesh(None), jax.debug_nans(False):
            squares = np.asarray(compiled(_squared_norms, states.shape)(states))
        # NaN and 0 mark invalid rows.
        wrong = squares[(abs(squares - 1) > _NORM_TOLERANCE) & (squares > 0) & (squares < np.inf)]
        if size < 2 or size & size - 1:
            problem = f"a row has {size} values, where a state of n qubits has 2**n"
        elif wrong.size:
            problem = f"a row has the norm {np.sqrt(wrong[0]):.3g}, where a state has 1"
        else:
            return
        warnings.warn(
            f"The results of `encoding` are not states: {problem}. They are used as they are. To "
            "make states of them, end the function with qdp_jax.amplitude.",
            RuntimeWarning,
            stacklevel=2,
        )

    def batch_bytes(self, rows: int, qubits: int) -> int:
        return rows * checks.state_dtype(self.dtype, np.float32, True, "").itemsize << qubits

    def _narrowed(self, array: np.ndarray) -> np.ndarray:
        dtype = jax.dtypes.canonicalize_dtype(checks.native(array.dtype))
        arrays.require_fit(array, dtype)
        with np.errstate(over="ignore"):
            return array.astype(dtype)


def _squared_norms(states: jax.Array) -> jax.Array:
    sizes = jnp.abs(checks.at_precision(states[:CHECKED_ROWS], np.dtype(np.float32)))
    return jnp.square(sizes).sum(1)
