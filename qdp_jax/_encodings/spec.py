"""From an encoder's arguments to its states: every check happens here, once."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from qdp_jax._core import checks
from qdp_jax._core.backends import IMPLEMENTATIONS
from qdp_jax._core.narrowing import Narrowing, narrow
from qdp_jax._encodings import placement
from qdp_jax._encodings.families.base import EncodeOp, Encoding
from qdp_jax.pallas_kernels.arithmetic import turns

_Function = TypeVar("_Function", bound=Callable[..., Any])
# The types that kernels load as they are, by the bytes they save.
_LOADABLE = {np.dtype(name) for name in "?bBhHiIqQefdFD"} | {np.dtype(jnp.bfloat16)}


class EncoderSpec(NamedTuple):
    """An encoding and the keywords that all encoders share."""

    encoding: Encoding
    dtype: Any = None
    invalid: str = "nan"
    implementation: str | None = None
    out_sharding: Any = None

    def qubits(self, width: int, input_dtype: np.dtype) -> int:
        """Checks the rows' width and type, though not the size of their states."""
        name = self.encoding.name
        checks.numeric(input_dtype)
        if checks.is_complex(input_dtype) and not self.encoding.accepts_complex:
            raise TypeError(f"{name} takes real numbers, got {input_dtype}. Pass the real part.")
        if width == 0:
            raise ValueError(
                f"A state has at least 1 qubit, so {name} needs at least 1 value a row; "
                "got empty rows."
            )
        return self.encoding.qubits(width)

    def states(self, width: int, input_dtype: np.dtype, devices: int = 1) -> EncodeOp:
        """The checked operation, for states that are each spread over `devices`."""
        qubits = checks.qubit_count(self.qubits(width, input_dtype), devices)
        is_real = self.encoding.is_real(input_dtype)
        return EncodeOp(
            self.encoding,
            qubits,
            checks.state_dtype(self.dtype, input_dtype, is_real, self.encoding.name),
            checks.one_of("invalid", self.invalid, ("nan", "zero")),
            checks.one_of("implementation", self.implementation, IMPLEMENTATIONS),
        )

    def __call__(self, x: Any) -> jax.Array:
        if x is _QUERY:
            return self  # type: ignore[return-value]
        if not isinstance(x, jax.Array):
            x = as_array(x, self.encoding)
        return _encode(x, self)

    def of_rows(self, rows: jax.Array) -> jax.Array:
        """The states of (..., width) rows. Call it under jit."""
        if rows.dtype not in _LOADABLE:
            checks.numeric(rows.dtype)
            rows = rows.astype(np.float32)
        sharding: Sharding | None = placement.resolved(self.out_sharding)
        op = self.states(rows.shape[-1], rows.dtype, placement.pieces(sharding, rows.ndim))
        rows = with_angles_kept(rows, self.encoding, op.dtype)
        return op(rows) if sharding is None else placement.placed(op, rows, sharding)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _encode(x: jax.Array, plan: EncoderSpec) -> jax.Array:
    return plan.of_rows(plan.encoding.as_rows(x))


def with_angles_kept(rows: jax.Array, encoding: Encoding, state_dtype: np.dtype) -> jax.Array:
    """Takes whole turns off 32-bit integers that float32 would round by a radian or more."""
    is_angles = encoding.narrowing is Narrowing.REDUCE_ANGLES
    if not is_angles or rows.dtype not in (np.int32, np.uint32) or checks.is_wide(state_dtype):
        return rows
    reduced = turns.of_integers(rows).astype(np.float32) * (math.pi / 2**31)
    rounded = rows.astype(np.float32)
    return jnp.where(jnp.abs(rounded) < 2**24, rounded, reduced)


def host_narrowing(encoding: Encoding, dtype: np.dtype) -> tuple[Narrowing, np.dtype]:
    """How host values of a 64-bit type best become 32-bit ones."""
    if encoding.narrowing is Narrowing.CHECK_INDEX:
        return encoding.narrowing, np.dtype(np.int32)
    return encoding.narrowing, np.dtype(np.complex64 if checks.is_complex(dtype) else np.float32)


def host_array(data: Any) -> np.ndarray:
    """Lists, scalars and array-likes as a NumPy array of numbers."""
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"Rows must all have the same length: {error}") from None
    if array.dtype == object and all(type(value) in (int, float) for value in array.flat):
        # Python integers too large for int64.
        array = array.astype(np.float64)
    if np.ma.is_masked(data):
        raise ValueError("The data has masked values. Fill them first, with `.filled(value)`.")
    checks.numeric(array.dtype)
    return array


def as_array(x: Any, encoding: Encoding) -> Any:
    """A pure function's argument as an array, narrowed with more care than JAX would take."""
    if isinstance(x, jax.Array):
        return x
    if isinstance(x, list | tuple) and any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x)
    ):
        return jnp.asarray(x)
    x = host_array(x)
    narrows = checks.is_wide(x.dtype) and not jax.config.read("jax_enable_x64")
    if narrows and (encoding.accepts_complex or not checks.is_complex(x.dtype)):
        return narrow(x, *host_narrowing(encoding, x.dtype)).reshape(x.shape)
    # The copy leaves the caller free to overwrite their array, which JAX may share on a CPU.
    return x.astype(checks.native(x.dtype))


class _Query:
    """Passed to an encoder in place of data, it makes the encoder return its `EncoderSpec`."""

    ndim = 1


_QUERY = _Query()
_IMMUTABLE = {bool, int, float, str, type, type(None)}
_described: list[Callable[..., Any]] = []


def register_encoder(function: _Function) -> _Function:
    """Marks an encoder of one array, which must hand that array straight to an `EncoderSpec`."""

    # Making a plan again would add a sixth to the time that a small batch takes.
    @functools.lru_cache(256, typed=True)
    def compiled(*options: Any, **keywords: Any) -> Callable[[jax.Array], jax.Array]:
        return jax.jit(lambda x: function(x, *options, **keywords))

    @functools.wraps(function)
    def encoder(*arguments: Any, **keywords: Any) -> Any:
        x, options = arguments[0] if arguments else None, arguments[1:]
        if (
            isinstance(x, jax.Array)
            and not isinstance(x, jax.core.Tracer)
            and _IMMUTABLE.issuperset(map(type, (*options, *keywords.values())))
        ):
            return compiled(*options, **keywords)(x)
        return function(*arguments, **keywords)

    _described.append(encoder)
    return cast(_Function, encoder)


def plan_of(function: Callable[..., Any], num_qubits: int | None) -> EncoderSpec | None:
    """The plan of a built-in encoder or preset, bare or in a partial; None for other functions."""
    keywords: dict[str, Any] = {}
    while isinstance(function, functools.partial) and not function.args:
        keywords = function.keywords | keywords
        function = function.func
    if not any(function is known for known in _described):
        return None
    parameter = inspect.signature(function).parameters.get("num_qubits")
    if parameter is not None and keywords.get("num_qubits") is None:
        if num_qubits is None and parameter.default is parameter.empty:
            raise ValueError(f"{function.__name__} needs `num_qubits`, got None. Pass it.")
        keywords["num_qubits"] = num_qubits
    return function(_QUERY, **keywords)
