"""An encoding with its options, as every entry point sees it. Its checks happen here, once."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from qdp_jax._arithmetic import turns
from qdp_jax._core import checks, memory
from qdp_jax._core.backends import IMPLEMENTATIONS
from qdp_jax._core.devices import default_device
from qdp_jax._core.narrowing import Narrowing, narrow
from qdp_jax._core.programs import MAX_PROGRAMS, compiled
from qdp_jax._encodings import placement
from qdp_jax._encodings.families.base import EncodeOp, Encoding
from qdp_jax._interop import tensors_in

# Kernels load these types as they are, which saves a pass to convert them.
_LOADABLE = {np.dtype(name) for name in "?bBhHiIqQefdFD"} | {np.dtype(jnp.bfloat16)}
_SMALL_BYTES = 64 << 20


class Layout(NamedTuple):
    """The rows and the states of one encoding, on the device.

    Attributes:
        narrowing: How host rows become `row_dtype`.
        state_bytes: What one state takes, with the kernels' temporaries.
    """

    narrowing: Narrowing
    row_dtype: np.dtype
    state_size: int
    dtype: np.dtype
    state_bytes: int


class Spec(abc.ABC):
    """What `registry.resolve` makes of any `encoding`. Subclasses are frozen dataclasses.

    Attributes:
        encoding: The description of its mathematics, or None for a user's function.
    """

    encoding: Encoding | None
    dtype: Any
    invalid: str
    implementation: str | None
    out_sharding: Any

    @property
    def is_opaque(self) -> bool:
        """Whether it may do anything: mix rows, move them, or leave part of a bad row finite."""
        return self.encoding is None

    @property
    def follows_closure(self) -> bool:
        """Whether its results can change with values that a user's function closes over."""
        return False

    def refresh(self) -> None:  # noqa: B027
        """Makes the next batch use those values as they are then."""

    @property
    def row_axes(self) -> int:
        """How many trailing axes of the data make one row."""
        return 1 if self.encoding is None else self.encoding.row_axes

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def as_array(self, data: Any) -> Any:
        """A pure function's argument as an array that the caller is free to overwrite."""
        return self.owned(tensors_in.as_array(data), tensors_in.is_tensor(data))

    def owned(self, array: Any, is_borrowed: bool) -> Any:
        """An array in a type that JAX has at present, in memory that no one else writes to."""
        if isinstance(array, jax.Array) and not is_borrowed:
            return array
        narrows = checks.is_wide(array.dtype) and not jax.config.read("jax_enable_x64")
        if isinstance(array, jax.Array) and not narrows:
            with jax.core.eval_context():
                return jnp.copy(array).block_until_ready()
        array = np.asarray(array)
        # A copy either way, since JAX may share a NumPy array and read it later.
        return self._narrowed(array) if narrows else array.astype(checks.native(array.dtype))

    def fault(self, row: np.ndarray) -> str:
        """Why a row has no state, given its values as the user has them."""
        if (broken := np.flatnonzero(~np.isfinite(row))).size:
            return f"values must be finite, got {row[broken[0]]} in column {broken[0]}"
        if self.encoding is None:
            return "the encoding gave it NaN or infinite amplitudes"
        return self.encoding.fault(row)

    def traced(self, rows: Any, differentiable: bool = False) -> tuple[Self, Sequence[Any]]:
        """A spec that can key compiled code for such rows, and the constants for its `of_rows`."""
        return self, ()

    def ignores_spare_rows(self, width: int, dtype: np.dtype, count: int, size: int) -> bool:
        """Whether `count` rows are sure to have the same states as the first of `size` rows."""
        return True

    def structure(self, width: int, dtype: np.dtype) -> Hashable:
        """What it computes, as a key that does not keep a user's function or values alive."""
        return self

    def check_states(self, states: jax.Array) -> None:  # noqa: B027
        """Warns if these results of the encoding, which lie on one device, are not states."""

    @abc.abstractmethod
    def as_rows(self, x: Any) -> Any:
        """The data, an array or a tensor, as (..., width)."""

    @abc.abstractmethod
    def layout(
        self, width: int, input_dtype: np.dtype, num_qubits: int | None, on_host: bool
    ) -> Layout:
        """Checks the options against (rows, width) input, and the states against `num_qubits`."""

    @abc.abstractmethod
    def of_rows(self, rows: jax.Array, *constants: jax.Array) -> jax.Array:
        """The states of (..., width) rows. Call it under jit."""

    @abc.abstractmethod
    def batch_bytes(self, rows: int, qubits: int) -> int:
        """The device memory that a batch of states takes, as far as that can be known."""

    @abc.abstractmethod
    def _narrowed(self, array: np.ndarray) -> np.ndarray:
        """64-bit host values as new 32-bit ones."""


def qubit_mismatch(num_qubits: int, made: str, width: int, advice: str) -> ValueError:
    return ValueError(
        f"`num_qubits` is {num_qubits}, but the encoding makes {made} from rows of {width} values. "
        f"{advice}"
    )


@dataclasses.dataclass(frozen=True)
class EncoderSpec(Spec):
    """A built-in encoding or a preset, and the keywords that all encoders share."""

    encoding: Encoding
    dtype: Any = None
    invalid: str = "nan"
    implementation: str | None = None
    out_sharding: Any = None

    def __call__(self, x: Any) -> jax.Array:
        x = x if isinstance(x, jax.Array) else self.as_array(x)
        if isinstance(x, jax.core.Tracer):
            return _encode_inline(self, x)
        return run_encoder(_encode, x, self.out_sharding, self)

    def as_rows(self, x: Any) -> Any:
        return self.encoding.as_rows(x)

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

    def operation(self, width: int, input_dtype: np.dtype, devices: int = 1) -> EncodeOp:
        """The checked operation, for states that are each spread over `devices`."""
        qubits = checks.qubit_count(self.qubits(width, input_dtype), devices)
        is_real = self.encoding.is_real(input_dtype)
        if self.implementation == "native" and not self.encoding.has_native:
            raise ValueError(
                f"{self.encoding.name} has no native form, since plain XLA makes its states in one "
                "pass on a CPU. Leave `implementation` out."
            )
        return EncodeOp(
            self.encoding,
            qubits,
            checks.state_dtype(self.dtype, input_dtype, is_real, self.encoding.name),
            checks.one_of("invalid", self.invalid, ("nan", "zero")),
            checks.one_of("implementation", self.implementation, IMPLEMENTATIONS),
        )

    def layout(
        self, width: int, input_dtype: np.dtype, num_qubits: int | None, on_host: bool
    ) -> Layout:
        # Before the size of the states is checked, which a row of the wrong width may also fail.
        if num_qubits is not None and (made := self.qubits(width, input_dtype)) != num_qubits:
            expected = self.encoding.width(checks.qubit_count(num_qubits, checks.ANY_DEVICES))
            advice = f"It expects {expected} values a row for those."
            raise qubit_mismatch(num_qubits, f"{made} qubits", width, advice)
        op = self.operation(width, input_dtype, placement.pieces(self.out_sharding, 2))
        rows = Narrowing.CAST, input_dtype
        narrows = checks.is_wide(input_dtype) and not checks.is_wide(op.dtype)
        if on_host and narrows and not self.encoding.needs_64_bits:
            rows = self._narrowing(input_dtype)
        state_bytes = (op.dtype.itemsize << op.qubits) + self.encoding.scratch_bytes(op)
        return Layout(*rows, 1 << op.qubits, op.dtype, state_bytes)

    def of_rows(self, rows: jax.Array, *constants: jax.Array) -> jax.Array:
        if rows.dtype not in _LOADABLE:
            checks.numeric(rows.dtype)
            rows = rows.astype(np.float32)
        sharding: Sharding | None = placement.resolved(self.out_sharding)
        op = self.operation(rows.shape[-1], rows.dtype, placement.pieces(sharding, rows.ndim))
        rows = with_angles_kept(rows, self.encoding, op.dtype)
        return op(rows) if sharding is None else placement.placed(op, rows, sharding)

    def batch_bytes(self, rows: int, qubits: int) -> int:
        width = self.encoding.width(qubits)
        layout = self.replace(out_sharding=None).layout(width, np.dtype(np.float32), qubits, True)
        return rows * (layout.state_bytes + width * jnp.finfo(layout.dtype).dtype.itemsize)

    def _narrowing(self, dtype: np.dtype) -> tuple[Narrowing, np.dtype]:
        """How host values of a 64-bit type best become 32-bit ones."""
        narrowing = self.encoding.narrowing
        if narrowing is Narrowing.CHECK_INDEX:
            return narrowing, np.dtype(np.int32)
        return narrowing, np.dtype(np.complex64 if checks.is_complex(dtype) else np.float32)

    def _narrowed(self, array: np.ndarray) -> np.ndarray:
        if checks.is_complex(array.dtype) and not self.encoding.accepts_complex:
            return array.astype(np.complex128)  # For `qubits` to refuse.
        return narrow(array, *self._narrowing(array.dtype)).reshape(array.shape)


def _encode(spec: EncoderSpec, x: jax.Array) -> jax.Array:
    return spec.of_rows(spec.as_rows(x))


_encode_inline = jax.jit(_encode, static_argnums=0, inline=True)


def run_encoder(
    function: Callable[..., jax.Array], x: Any, out_sharding: Any, /, *static: Any, **keywords: Any
) -> jax.Array:
    """`function(*static, x, **keywords)`, compiled, for concrete rows whose states must fit."""
    sharding = x.sharding if isinstance(x, jax.Array) else None
    kind = x.shape, x.dtype, sharding, jax.enable_x64.value
    if needed := _large_result_bytes(function, kind, *static, **keywords):
        where = placement.concrete(out_sharding) or sharding
        devices = where.device_set if where is not None else {default_device()}
        for device in where.addressable_devices if where is not None else devices:
            # No device holds less than an equal share.
            memory.require(needed // len(devices), device, "The states")
    return compiled(function, x.shape, *static, **keywords)(x)


@functools.lru_cache(MAX_PROGRAMS, typed=True)
def _large_result_bytes(
    function: Callable[..., jax.Array], kind: tuple[Any, ...], /, *static: Any, **keywords: Any
) -> int:
    """The size of the states, or 0 if they are too small to be worth a look at the memory."""
    shape, dtype, sharding, _x64 = kind
    rows = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype), sharding=sharding)
    states = compiled(function, shape, *static, **keywords).eval_shape(rows)
    size = math.prod(states.shape) * states.dtype.itemsize
    return size if size > _SMALL_BYTES else 0


def with_angles_kept(rows: jax.Array, encoding: Encoding, state_dtype: np.dtype) -> jax.Array:
    """Integer rows as floats, if rounding them could change an angle by a radian or more."""
    if not encoding.takes_angles or not jnp.issubdtype(rows.dtype, jnp.integer):
        return rows
    is_wide = checks.is_wide(rows.dtype) or checks.is_wide(state_dtype)
    real = np.dtype(np.float64 if is_wide else np.float32)
    if rows.dtype.itemsize < real.itemsize:
        return rows
    if encoding.period is not None:
        return turns.integers_as_angles(rows, real, encoding.period)
    floats = rows.astype(real)
    # The largest integer rounds up, and converting that back would give it again.
    is_exact = (floats.astype(rows.dtype) == rows) & (rows != jnp.iinfo(rows.dtype).max)
    return jnp.where(is_exact, floats, np.nan)
