"""A `QuantumCircuit` as a function and as an encoding. Importing this does not import Qiskit."""

import dataclasses
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from qdp_jax._circuits.circuit import Circuit
from qdp_jax._core import checks
from qdp_jax._encodings.sources import EncodingSource
from qdp_jax._interop import tensors_in
from qdp_jax.compat._translation.parametrised import CircuitEncoding, ParametrisedCircuit


@dataclasses.dataclass(frozen=True)
class QiskitEncoding(CircuitEncoding):
    name = "a QuantumCircuit"

    translated: ParametrisedCircuit

    def circuit(self, width: int) -> ParametrisedCircuit:
        if width != (count := self.translated.num_parameters):
            raise ValueError(
                f"The circuit has {count} parameters, so a row must hold {count} values; got "
                f"{width}. Bind any others first, with `assign_parameters`."
            )
        return self.translated

    def width(self, qubits: int) -> int:
        return self.translated.num_parameters


@dataclasses.dataclass(frozen=True)
class _Refused(CircuitEncoding):
    """A circuit that is refused only as it is used, so that a stored model with it still opens."""

    name = QiskitEncoding.name

    reason: str

    def circuit(self, width: int) -> ParametrisedCircuit:
        raise ValueError(self.reason)


class CircuitFunction(EncodingSource):
    """From (..., P) values to a `Circuit`, for a `QuantumCircuit` as it was when this was made."""

    encoding: CircuitEncoding

    def __init__(self, circuit: Any) -> None:
        self._original, self.encoding = circuit.copy(), _encoding_of(circuit)

    def __call__(self, values: ArrayLike = ()) -> Circuit:  # type: ignore[assignment]
        array = tensors_in.as_array(values)
        if checks.is_complex(array.dtype):
            raise TypeError(f"A circuit's parameters are real, got {array.dtype}.")
        checks.numeric(array.dtype)
        rows = self.encoding.as_rows(array)
        if isinstance(rows, jax.Array) and tensors_in.is_tensor(values):
            # The tensor's memory may be overwritten before the circuit runs.
            rows = jnp.array(rows)
        real = np.finfo(checks.state_dtype(None, rows.dtype, False, self.encoding.name)).dtype
        return self.encoding.circuit(rows.shape[-1]).bound(rows, real)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CircuitFunction) and self.encoding == other.encoding

    def __hash__(self) -> int:
        return hash(self.encoding)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_circuit, (self._original,)

    def __repr__(self) -> str:
        return f"from_circuit(<{self._original.name}>)"


def from_circuit(circuit: Any) -> CircuitFunction:
    """A Qiskit circuit as a function of its parameters, which can be jitted and differentiated.

    Parameter expressions, nested instructions and the global phase are kept. The state is that of
    Qiskit's `Statevector`, so a `PauliEvolutionGate` is the exact exponential.

    Args:
        circuit: A unitary `QuantumCircuit`. Later changes to it do not count.

    Returns:
        A function from (..., P) values, in the order of `circuit.parameters`, to a
        `qdp_jax.Circuit` with those batch axes.

    Raises:
        ValueError: If the circuit measures, resets or branches, or has a gate with no definition.
            From the function, if it has an evolution on more than 5 qubits whose terms do not
            commute.
        TypeError: If it is no `QuantumCircuit`.

    Example:
        >>> import qdp_jax
        >>> from qiskit.circuit import Parameter, QuantumCircuit
        >>> from qdp_jax.compat.qiskit import from_circuit
        >>> circuit = QuantumCircuit(2)
        >>> _ = circuit.ry(2 * Parameter("a"), 0), circuit.cx(0, 1)
        >>> print(f"{qdp_jax.expectation(from_circuit(circuit)([0.5]), 'Z1'):.4f}")
        0.5403
    """
    if not _is_circuit(circuit):
        raise TypeError(f"`circuit` must be a QuantumCircuit, got {type(circuit).__name__}.")
    return CircuitFunction(circuit)


from_circuit.__module__ = "qdp_jax.compat.qiskit"


def _is_circuit(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("qiskit"), "QuantumCircuit", ()))


def _encoding_of(circuit: Any) -> CircuitEncoding:
    """The circuit as it is now, with its parameters in the order of `circuit.parameters`."""
    from qdp_jax.compat._qiskit import definitions, reader

    try:
        return QiskitEncoding(reader.translate(circuit))
    except definitions.InexactEvolutionError as error:
        return _Refused(str(error))
