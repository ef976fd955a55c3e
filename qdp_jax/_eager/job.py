"""What the eager functions know about one encoding of rows of one width and type."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec, Sharding

from qdp_jax._core import checks, memory
from qdp_jax._core.narrowing import Narrowing
from qdp_jax._encodings import api, placement
from qdp_jax._encodings.families.base import EncodeOp
from qdp_jax._encodings.spec import EncoderSpec, host_narrowing, plan_of

EncodingLike = str | Callable[..., jax.Array]
NAMED = {
    name: getattr(api, name) for name in ("amplitude", "angle", "basis", "phase", "iqp", "iqp_z")
}
_NO_SCOPE = contextlib.nullcontext()


def resolve(
    encoding: EncodingLike, num_qubits: int | None
) -> EncoderSpec | Callable[..., jax.Array]:
    """The plan of a name, built-in or preset; or for any other function, one that calls it."""
    if isinstance(encoding, str):
        return _plan_named(encoding, checks.optional_qubits(num_qubits))
    if not callable(encoding):
        raise TypeError(f"`encoding` must be a name or a function, got {encoding!r}.")
    plan = plan_of(encoding, checks.optional_qubits(num_qubits))
    # Compiled code is kept by identity, and would go on using the values that a function closed
    # over when first seen. So it gets a new identity, unless its owner chose that by jitting it.
    return plan or (
        encoding if isinstance(encoding, jax.stages.Wrapped) else functools.partial(encoding)
    )


@functools.lru_cache(256)
def _plan_named(name: str, num_qubits: int | None) -> Any:
    function = NAMED.get(name.lower().replace("-", "_"))
    if function is None:
        raise ValueError(f"Unknown encoding: {name}. Choose from {', '.join(NAMED)}.")
    return plan_of(function, num_qubits)


@dataclasses.dataclass(frozen=True)
class Job:
    """A checked, hashable recipe from (rows, width) to (rows, state_size).

    Attributes:
        function: A plan, or the user's own function.
        op: The plan's operation; None for the user's own function.
        narrowing: How host rows become `row_dtype`.
        row_dtype: The type that rows have on the device.
    """

    function: EncoderSpec | Callable[..., jax.Array]
    op: EncodeOp | None
    width: int
    narrowing: Narrowing
    row_dtype: np.dtype
    state_size: int
    dtype: np.dtype
    invalid: str

    @property
    def raises(self) -> bool:
        return self.invalid == "raise"

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Rows must be uploaded and encoded in here, on any thread: it admits 64-bit types."""
        # `_tensors.x64_scope` would double what this costs each small batch.
        wide = jax.enable_x64(True) if self._is_wide else _NO_SCOPE
        debugs = jax.debug_nans.value or jax.debug_infs.value or jax.config.jax_disable_jit
        return self._without_debugging(wide) if debugs else wide

    @contextlib.contextmanager
    def _without_debugging(self, scope: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
        """JAX's checks would take the NaN of an invalid row for a fault, and kernels need jit."""
        unjitted = jax.config.jax_disable_jit and self.op is None
        with scope, jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(unjitted):
            yield

    @functools.cached_property
    def _is_wide(self) -> bool:
        return checks.is_wide(self.row_dtype) or checks.is_wide(self.dtype)

    def row_placement(self, device: Any) -> Any:
        """Where the (rows, width) input goes for states on `device`, which may split each state."""
        if placement.pieces(device, 2) == 1:
            return device
        # Only amplitude rows are as large as their states, and so worth splitting too.
        splits = self.width == self.state_size
        return device if splits else device.update(spec=PartitionSpec(device.spec[0]))

    def states(self, rows: jax.Array) -> jax.Array:
        """Encodes (..., width) rows. Call it under jit, or call `run`."""
        if isinstance(self.function, EncoderSpec):
            return self.function.of_rows(rows)
        states = self.function(rows).astype(self.dtype)
        if self.invalid == "zero":
            return jnp.where(jnp.isfinite(states).all(-1, keepdims=True), states, 0)
        return states

    def first_invalid(self, states: jax.Array) -> jax.Array:
        """The flat index of the first invalid row, or -1. Traceable."""
        # A built-in encoding fills all of an invalid row, so one amplitude tells.
        is_split = jax.typeof(states).sharding.spec[-1] is not None
        witnesses = states if self.op is None or is_split else states[..., :1]
        bad = ~jnp.isfinite(witnesses).all(-1)
        if bad.size == 0:
            return jnp.int32(-1)
        if bad.size >= 1 << 31:
            raise ValueError(f"Rows are counted in 32 bits, got {bad.size:,}. Split the batch.")
        # As an unsigned number −1 is the largest, so this takes a single reduction.
        number = jnp.arange(bad.size, dtype=jnp.uint32).reshape(bad.shape)
        return jnp.min(jnp.where(bad, number, np.uint32(2**32 - 1))).astype(jnp.int32)

    def run(self, rows: Any) -> tuple[jax.Array, jax.Array | None]:
        """The states and, if invalid rows raise, `first_invalid`, in one compiled call."""
        with self.scope():
            return _run(rows, self)

    def error(self, number: Any, row: np.ndarray) -> "InvalidRowError":
        """The error for an invalid row, given its values as the user has them."""
        broken = np.flatnonzero(~np.isfinite(row))
        if broken.size:
            reason = f"values must be finite, got {row[broken[0]]} in column {broken[0]}"
        elif self.op is None:
            reason = "the encoding gave it NaN or infinite amplitudes"
        else:
            reason = self.op.encoding.fault(row)
        return InvalidRowError(number, reason)

    @functools.cached_property
    def bytes_a_state(self) -> int:
        if self.op is None:
            return self.state_size * self.dtype.itemsize
        return memory.bytes_needed(self.op, 1, 0)

    @functools.cached_property
    def _description(self) -> str:
        # NumPy takes as long to name a type as a GPU does to start a kernel.
        return f"{self.state_size:,} {self.dtype} amplitudes"

    def require_memory(self, rows: int, device: Any, input_rows: int = 0) -> None:
        """Raises MemoryError unless the states fit, beside `input_rows` yet to be uploaded."""
        needed = rows * self.bytes_a_state + input_rows * self.width * self.row_dtype.itemsize
        what = f"{rows:,} states of {self._description}"
        if not isinstance(device, Sharding):
            memory.require(needed, device or default_device(), what)
            return
        # Any shape that divides evenly gives the share that one device holds.
        whole = (device.num_devices,) * 2
        try:
            share = math.prod(device.shard_shape(whole)) / math.prod(whole)
        except ValueError:
            share = 1 / device.num_devices
        for local in device.addressable_devices:
            memory.require(math.ceil(needed * share), local, what)


class InvalidRowError(ValueError):
    """A row has no state."""

    def __init__(self, row: Any, reason: str) -> None:
        super().__init__(row, reason)
        self.row, self.reason = row, reason

    def __str__(self) -> str:
        return (
            f"Row {self.row} has no valid state: {self.reason}. Fix or drop the row, or pass "
            "invalid='nan' or invalid='zero'."
        )


@functools.partial(jax.jit, static_argnums=1)
def _run(rows: jax.Array, job: Job) -> tuple[jax.Array, jax.Array | None]:
    states = job.states(rows)
    return states, job.first_invalid(states) if job.raises else None


def default_device() -> jax.Device:
    chosen = jax.config.jax_default_device
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def prepare(
    function: EncoderSpec | Callable[..., jax.Array],
    width: int,
    input_dtype: Any,
    *,
    num_qubits: int | None = None,
    dtype: Any = None,
    invalid: str = "raise",
    device: Any = None,
    on_host: bool = True,
    rank: int = 2,
) -> Job:
    """Checks `encode`'s keywords against the rows. `function` comes from `resolve`.

    `rank` is that of the states, which tells whether `device` splits each of them.
    """
    checks.one_of("invalid", invalid, ("raise", "nan", "zero"))
    checks.numeric(input_dtype)
    checks.placement(device)
    input_dtype = checks.native(input_dtype)
    num_qubits = checks.optional_qubits(num_qubits)
    if isinstance(function, EncoderSpec):
        # Before the size of the states is checked, which a row of the wrong width may also fail.
        if num_qubits is not None and (made := function.qubits(width, input_dtype)) != num_qubits:
            expected = function.encoding.width(checks.qubit_count(num_qubits, 1 << 33))
            advice = f"It expects {expected} values a row for those."
            raise _other_size(num_qubits, f"{made} qubits", width, advice)
        # Otherwise the states simply follow the rows.
        sharding = device if placement.pieces(device, rank) > 1 else function.out_sharding
        return _planned(function, width, input_dtype, dtype, invalid, sharding, on_host, rank)
    job = _custom(function, width, input_dtype, dtype, invalid)
    if num_qubits is not None and job.state_size != 1 << checks.qubit_count(num_qubits, 1 << 33):
        advice = "Leave `num_qubits` out, or change the rows."
        raise _other_size(num_qubits, f"{job.state_size} amplitudes", width, advice)
    return job


def _other_size(num_qubits: int, made: str, width: int, advice: str) -> ValueError:
    return ValueError(
        f"`num_qubits` is {num_qubits}, but the encoding makes {made} from rows of {width} values. "
        f"{advice}"
    )


def _planned(
    plan: EncoderSpec,
    width: int,
    input_dtype: np.dtype,
    dtype: Any,
    invalid: str,
    sharding: Any,
    on_host: bool,
    rank: int,
) -> Job:
    # With the default policy, a partial's own invalid="zero" stands.
    if invalid == "raise" and plan.invalid == "zero":
        invalid = "zero"
    plan = plan._replace(
        dtype=plan.dtype if dtype is None else dtype,
        invalid="zero" if invalid == "zero" else "nan",
        out_sharding=placement.resolved(sharding),
    )
    op = plan.states(width, input_dtype, placement.pieces(plan.out_sharding, rank))
    narrowing, row_dtype = Narrowing.CAST, input_dtype
    narrows = checks.is_wide(input_dtype) and not checks.is_wide(op.dtype)
    if on_host and narrows and not plan.encoding.needs_64_bits:
        narrowing, row_dtype = host_narrowing(plan.encoding, input_dtype)
    plan = plan._replace(dtype=op.dtype)
    return Job(plan, op, width, narrowing, row_dtype, 1 << op.qubits, op.dtype, invalid)


def _custom(
    function: Callable[..., jax.Array], width: int, input_dtype: np.dtype, dtype: Any, invalid: str
) -> Job:
    row_dtype = jax.dtypes.canonicalize_dtype(input_dtype)
    out = jax.eval_shape(function, jax.ShapeDtypeStruct((2, width), row_dtype))
    if getattr(out, "shape", ())[:-1] != (2,):
        raise ValueError(
            f"`encoding` must map (rows, {width}) to (rows, amplitudes); for 2 rows it gave {out}. "
            "Wrap a function of one row in jax.vmap."
        )
    if dtype is not None:
        dtype = checks.state_dtype(dtype, row_dtype, not checks.is_complex(out.dtype), "encoding")
    dtype = out.dtype if dtype is None else dtype
    return Job(function, None, width, Narrowing.CAST, row_dtype, out.shape[1], dtype, invalid)


def estimate_memory(
    encoding: EncodingLike, num_qubits: int, batch_size: int, *, dtype: Any = None
) -> int:
    """The device memory, in bytes, that encoding one batch takes on a GPU.

    It counts the states, the widest real input rows that make them, and the kernels' temporaries.
    For a function that is not a built-in or a preset, it counts the states alone.
    """
    qubits = checks.qubit_count(checks.whole_number("num_qubits", num_qubits))
    rows = checks.whole_number("batch_size", batch_size, 0)
    function = resolve(encoding, qubits)
    # Nothing is computed, so a 64-bit type needs no flag.
    with jax.enable_x64(True):
        if not isinstance(function, EncoderSpec):
            return rows * checks.state_dtype(dtype, np.float32, True, "").itemsize << qubits
        width = function.encoding.width(qubits)
        job = prepare(function, width, np.float32, num_qubits=qubits, dtype=dtype)
    assert job.op is not None
    return memory.bytes_needed(job.op, rows, width * job.op.real_dtype.itemsize)
