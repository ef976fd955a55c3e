"""States that are the row itself, over its norm."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._arithmetic.bits import ceil_log2
from qdp_jax._arithmetic.pairs import interleave
from qdp_jax._arithmetic.scaling import Norm
from qdp_jax._core import checks
from qdp_jax._core.narrowing import Narrowing
from qdp_jax._core.primitive import Kernel
from qdp_jax._encodings.families.base import EncodeOp, Encoding
from qdp_jax.pallas_kernels.backend.target import Target


@dataclasses.dataclass(frozen=True)
class Normalise(Encoding):
    """Pads with `pad`, then normalises; with a `tolerance`, checks for unit norm instead."""

    name = "amplitude"
    takes_angles = False
    accepts_complex = True

    num_qubits: int | None = None
    pad: complex = 0.0
    tolerance: float | None = None

    @property
    def narrowing(self) -> Narrowing:
        return Narrowing.CAST if self.pad or self.tolerance is not None else Narrowing.SCALE_ROWS

    def qubits(self, width: int) -> int:
        least = max(ceil_log2(width), 1)
        if self.num_qubits is None:
            return least
        if 1 <= self.num_qubits < least:
            raise ValueError(
                f"A row must fit in the state, but its width {width} exceeds state vector size "
                f"{1 << self.num_qubits}. Pass num_qubits={least} or more."
            )
        return self.num_qubits

    def width(self, qubits: int) -> int:
        return 1 << qubits

    def is_real(self, input_dtype: np.dtype) -> bool:
        return not checks.is_complex(input_dtype) and not self.pad.imag

    def fault(self, row: np.ndarray) -> str:
        if self.tolerance is not None:
            return f"its norm is {np.linalg.norm(row):.6g}, not 1 (normalize=True would divide it)"
        return "its norm is zero"

    def scratch_bytes(self, op: EncodeOp) -> int:
        size = op.dtype.itemsize << op.qubits
        return size if self.pad else size >> 10

    def padded(self, x: jax.Array, qubits: int, real: np.dtype) -> jax.Array:
        """The row with any padding that changes its norm."""
        if not self.pad:
            return x
        x = x.astype(jnp.result_type(x, real, self.pad))
        return jnp.pad(x, ((0, 0), (0, (1 << qubits) - x.shape[1])), constant_values=self.pad)

    def unit_rows(self, x: jax.Array, real: np.dtype) -> tuple[jax.Array, jax.Array]:
        """The rows over their norms, and which are valid. Invalid rows hold harmless values."""
        return _unit_rows(self.tolerance, checks.at_precision(x, real))

    def xla(self, x: jax.Array, op: EncodeOp) -> jax.Array:
        real = op.working_dtype(x)
        unit, valid = self.unit_rows(self.padded(x, op.qubits, real), real)
        return op.masked(valid, jnp.pad(unit, ((0, 0), (0, (1 << op.qubits) - unit.shape[1]))))

    def pallas(self, target: Target, x: jax.Array, op: EncodeOp) -> jax.Array:
        from qdp_jax.pallas_kernels.normalise.states import normalised_states

        real = op.working_dtype(x)
        x = self.padded(x, op.qubits, real)
        return normalised_states(
            x,
            op.out(x),
            working_dtype=real,
            tolerance=self.tolerance,
            fill=op.fill,
            target=target,
        )

    def backward_kernel(self, op: EncodeOp) -> Kernel | None:
        def gradient(target: Target, x: jax.Array, cotangent: jax.Array) -> jax.Array:
            from qdp_jax.pallas_kernels.normalise.states import normalise_gradient

            return normalise_gradient(x, cotangent, op.working_dtype(x), target)

        return None if self.pad or self.tolerance is not None else gradient


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _unit_rows(tolerance: float | None, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    squares = jnp.sum((x * x.conj()).real, 1, keepdims=True)
    # Finding each row's scale takes a CPU longer than all the rest, and is seldom needed.
    norm = jax.lax.cond(
        jnp.all((squares > 1e-20) & (squares < jnp.inf)),
        lambda: Norm(jnp.ones_like(squares), squares),
        lambda: norm_of(x),
    )
    valid = norm.is_valid(tolerance)
    return jnp.where(valid, norm.divide(x) if tolerance is None else x, 0), valid


@_unit_rows.defjvp
def _unit_rows_jvp(tolerance: float | None, primals: Any, tangents: Any) -> Any:
    def guarded(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Replaces invalid rows before any arithmetic, which would make their gradient NaN."""
        valid = norm_of(jax.lax.stop_gradient(x)).is_valid(tolerance)
        x = jnp.where(valid, x, 1)
        return (norm_of(x).divide(x) if tolerance is None else x), valid

    return jax.jvp(guarded, primals, tangents)


def norm_of(x: jax.Array) -> Norm:
    return Norm.of(interleave(x.real, x.imag) if checks.is_complex(x.dtype) else x)
