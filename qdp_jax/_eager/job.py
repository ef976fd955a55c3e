"""What the eager functions know about one encoding of rows of one width and type."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec, Sharding

from qdp_jax._core import checks, memory
from qdp_jax._core.devices import default_device
from qdp_jax._core.narrowing import Narrowing
from qdp_jax._core.row_counts import RowCounts
from qdp_jax._encodings import placement
from qdp_jax._encodings.spec import Spec

# Beyond this, spare rows would take memory and time that matter.
_ROUNDED_BYTES = 64 << 20
_NO_SCOPE = contextlib.nullcontext()


@dataclasses.dataclass(frozen=True)
class Job:
    """A checked, hashable recipe from (rows, width) to (rows, state_size).

    `raises` says whether an invalid row is an error. The fields after it are as `Spec.layout`
    gives them.
    """

    spec: Spec
    width: int
    raises: bool
    narrowing: Narrowing
    row_dtype: np.dtype
    state_size: int
    dtype: np.dtype
    state_bytes: int

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Rows must be uploaded and encoded in here, on any thread: it admits 64-bit types."""
        # `tensors_in.x64_scope` would double what this costs each small batch.
        wide = jax.enable_x64(True) if self._is_wide else _NO_SCOPE
        debugs = jax.debug_nans.value or jax.debug_infs.value or jax.config.jax_disable_jit
        return self._without_debugging(wide) if debugs else wide

    @contextlib.contextmanager
    def _without_debugging(self, scope: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
        """JAX's checks would take the NaN of an invalid row for a fault, and kernels need jit."""
        unjitted = jax.config.jax_disable_jit and self.spec.is_opaque
        with scope, jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(unjitted):
            yield

    @functools.cached_property
    def _is_wide(self) -> bool:
        return checks.is_wide(self.row_dtype) or checks.is_wide(self.dtype)

    def traced(self, rows: Any) -> tuple["Job", Sequence[Any]]:
        """The job as a key of compiled code for these rows, and that code's further arguments."""
        spec, constants = self.spec.traced(rows)
        if spec is self.spec:
            return self, constants
        return dataclasses.replace(self, spec=spec), constants

    def with_sharding(self, sharding: Any) -> "Job":
        """The same job with another `out_sharding`, if it has one."""
        if self.spec.out_sharding is None:
            return self
        return dataclasses.replace(self, spec=self.spec.replace(out_sharding=sharding))

    def destination(self, device: Any) -> Any:
        """Where the states of host rows go."""
        sharding = self.spec.out_sharding
        return device if sharding is None else placement.concrete(sharding)

    def row_placement(self, device: Any) -> Any:
        """Where the (rows, width) input goes for states on `device`, which may split each state."""
        if placement.pieces(device, 2) == 1:
            return device
        # Only amplitude rows are as large as their states, and so worth splitting too.
        if self.width == self.state_size:
            return device
        return device.update(spec=PartitionSpec(device.spec[0]))

    @property
    def row_bytes(self) -> int:
        """What one row of input takes on the device."""
        return self.width * self.row_dtype.itemsize

    @functools.cached_property
    def row_counts(self) -> RowCounts:
        structure = self.spec.structure(self.width, self.row_dtype)
        largest = _ROUNDED_BYTES // (self.state_bytes + self.row_bytes)
        return _row_counts(structure, self.width, self.row_dtype, largest)

    def rounded(self, count: int, device: Any) -> int:
        """How many rows to encode for a batch of `count`."""
        if self.spec.out_sharding is not None or isinstance(device, Sharding):
            return count
        padded_count = self.row_counts.choose(count)
        if padded_count == count:
            return count
        if self.spec.ignores_spare_rows(self.width, self.row_dtype, count, padded_count):
            return padded_count
        return count

    @functools.cached_property
    def _description(self) -> str:
        # NumPy takes as long to name a type as a GPU does to start a kernel.
        return f"{self.state_size:,} {self.dtype} amplitudes"

    def require_memory(self, rows: int, device: Any, input_rows: int = 0) -> None:
        """Raises MemoryError unless the states fit, beside `input_rows` yet to be uploaded."""
        needed = rows * self.state_bytes + input_rows * self.row_bytes
        what = f"{rows:,} states of {self._description}"
        if not isinstance(device, Sharding):
            memory.require(needed, device or default_device(), what)
            return
        # Any shape that divides evenly gives the share that one device holds.
        whole = (device.num_devices, device.num_devices)
        try:
            share = math.prod(device.shard_shape(whole)) / math.prod(whole)
        except ValueError:
            share = 1 / device.num_devices
        for local in device.addressable_devices:
            memory.require(math.ceil(needed * share), local, what)


@functools.lru_cache(256)
def _row_counts(_structure: Any, _width: int, _dtype: np.dtype, largest: int) -> RowCounts:
    """One for all the jobs that share compiled code. The first arguments are the cache's key."""
    return RowCounts(largest)


def prepare(spec: Spec, width: int, input_dtype: Any, **keywords: Any) -> Job:
    """Checks `encode`'s keywords against the rows.

    The result is remembered, since checking takes as long as encoding a small batch.
    """
    # A function must not be kept alive, and what a sharding means can depend on the mesh.
    if not spec.is_opaque and spec.out_sharding is None:
        try:
            return _remembered(jax.enable_x64.value, spec, width, input_dtype, **keywords)
        except TypeError:
            pass  # An argument may be unhashable, and then the checks give a clearer error.
    return _checked(spec, width, input_dtype, **keywords)


@functools.lru_cache(256, typed=True)
def _remembered(_x64: bool, *arguments: Any, **keywords: Any) -> Job:
    return _checked(*arguments, **keywords)


def _checked(
    spec: Spec,
    width: int,
    input_dtype: Any,
    *,
    num_qubits: int | None = None,
    dtype: Any = None,
    invalid: str = "raise",
    device: Any = None,
    on_host: bool = True,
) -> Job:
    checks.one_of("invalid", invalid, ("raise", "nan", "zero"))
    checks.numeric(input_dtype)
    checks.placement(device)
    # With the default policy, a partial's own invalid="zero" stands.
    if invalid == "raise" and spec.invalid == "zero":
        invalid = "zero"
    # Unless the device splits them, the states simply follow the rows.
    sharding = device if placement.pieces(device, 2) > 1 else spec.out_sharding
    spec = spec.replace(
        dtype=spec.dtype if dtype is None else dtype,
        invalid="zero" if invalid == "zero" else "nan",
        out_sharding=placement.resolved(sharding),
    )
    qubits = checks.optional_qubits(num_qubits)
    layout = spec.layout(width, checks.native(input_dtype), qubits, on_host)
    return Job(
        spec=spec.replace(dtype=layout.dtype),
        width=width,
        raises=invalid == "raise",
        narrowing=layout.narrowing,
        row_dtype=layout.row_dtype,
        state_size=layout.state_size,
        dtype=layout.dtype,
        state_bytes=layout.state_bytes,
    )
