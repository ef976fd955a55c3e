"""The one description of an encoding, which every entry point reads."""

import abc
import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._core import checks
from qdp_jax._core.narrowing import Narrowing
from qdp_jax._core.primitive import Kernel, RowOp
from qdp_jax.pallas_kernels.backend.target import Target


@dataclasses.dataclass(frozen=True)
class Encoding(abc.ABC):
    """An encoding with its options. Subclasses are frozen, since they key compilation."""

    name: ClassVar[str]
    accepts_complex: ClassVar[bool] = False
    has_native: ClassVar[bool] = False
    # Whether phases are made of the features.
    takes_angles: ClassVar[bool] = True
    # How many trailing axes of the argument make one row.
    row_axes: ClassVar[int] = 1

    @property
    def period(self) -> int | None:
        """After how many turns of a feature the state repeats, if it does."""
        return 1

    @property
    def narrowing(self) -> Narrowing:
        """How 64-bit host rows are narrowed."""
        return Narrowing.REDUCE_ANGLES

    @property
    def needs_64_bits(self) -> bool:
        """Whether narrowing loses something, so that eager functions keep 64-bit rows whole."""
        return self.narrowing is Narrowing.CAST

    def qubits(self, width: int) -> int:
        """The qubits that rows of this width make. Raises if they make none."""
        return width

    def width(self, qubits: int) -> int:
        """The widest row that makes this many qubits."""
        return qubits

    def is_real(self, input_dtype: np.dtype) -> bool:
        return False

    def as_rows(self, x: Any) -> Any:
        """The argument, a NumPy or JAX array, as (..., width)."""
        if x.ndim == 0:
            raise ValueError(f"{self.name} needs an axis of features, got a scalar. Pass [x].")
        return x

    def fault(self, row: np.ndarray) -> str:
        """Why a row of finite values has no state."""
        return "its values are too large"

    def scratch_bytes(self, op: "EncodeOp") -> int:
        """An upper bound on the temporary device memory that the kernels take for one row."""
        return 0

    @abc.abstractmethod
    def xla(self, x: jax.Array, op: "EncodeOp") -> jax.Array: ...

    @abc.abstractmethod
    def pallas(self, target: Target, x: jax.Array, op: "EncodeOp") -> jax.Array: ...

    def backward_kernel(self, op: "EncodeOp") -> Kernel | None:
        return None

    def native(self, x: jax.Array, op: "EncodeOp") -> jax.Array:
        """The states from the CPU engine, if it `has_native`."""
        raise NotImplementedError

    def native_gradient(self, op: "EncodeOp") -> Kernel | None:
        """From rows and the states' cotangent to that of the rows."""
        return None


@dataclasses.dataclass(frozen=True)
class EncodeOp(RowOp):
    """An encoding whose arguments have all been checked, from (rows, width) to (rows, 2**n)."""

    encoding: Encoding
    qubits: int
    dtype: np.dtype
    invalid: str
    implementation: str | None

    @property
    def fill(self) -> float:
        return 0.0 if self.invalid == "zero" else np.nan

    @property
    def real_dtype(self) -> np.dtype:
        return jnp.finfo(self.dtype).dtype

    def working_dtype(self, x: Any) -> np.dtype:
        """The real type of the arithmetic: the wider of the input's and the state's."""
        return np.dtype(np.float64) if checks.is_wide(x.dtype) else self.real_dtype

    def out(self, x: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(x), 1 << self.qubits), self.dtype)

    def masked(self, valid: jax.Array, states: jax.Array) -> jax.Array:
        """Fills the invalid rows, both parts of them, and cuts them out of any derivative."""
        fill = complex(self.fill, self.fill) if checks.is_complex(self.dtype) else self.fill
        return jnp.where(valid, states.astype(self.dtype), fill)

    def result(self, *operands: Any) -> tuple[int, np.dtype]:
        return 1 << self.qubits, self.dtype

    def xla(self, *operands: jax.Array) -> jax.Array:
        return self.encoding.xla(operands[0], self)

    def kernel(self) -> Kernel:
        return lambda target, x: self.encoding.pallas(target, x, self)

    def backward_kernel(self) -> Kernel | None:
        return self.encoding.backward_kernel(self)

    def native(self) -> Kernel | None:
        return (
            functools.partial(self.encoding.native, op=self) if self.encoding.has_native else None
        )

    def native_pull_back(self) -> Kernel | None:
        gradient = self.encoding.native_gradient(self)
        return None if gradient is None else lambda _, *operands: [gradient(*operands)]
