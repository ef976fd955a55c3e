"""A `QuantumCircuit` as a function, as an encoding and as an export. Qiskit is imported on use."""

import dataclasses
import sys
from collections.abc import Iterator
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


def to_circuit(source: Any, *, encoding: Any = None, num_qubits: int | None = None) -> Any:
    """A `Circuit`, or rows under an encoding, as Qiskit's `QuantumCircuit`, global phase included.

    Wire k is qubit k. So where the order is "big", as for PennyLane's presets, the state in
    qdp_jax is `Statevector(exported).reverse_qargs()`. Encodings become their own few gates, and
    amplitudes and `initial` states become a `StatePreparation`.

    Args:
        source: A `Circuit` whose values are known. Or, with `encoding`, rows of shape (..., F).
        encoding: As for `qdp_jax.encode`: a name, an encoder, a preset, or a function that gives
            states or a `Circuit`. It is computed in 64 bits.
        num_qubits: Needed for "basis", and pads "amplitude". For the others it is only checked.

    Returns:
        A `QuantumCircuit`, or for a batch a list of them, nested as the batch axes are.

    Raises:
        InvalidRowError: For a row that is not finite, or has no state of norm 1.
        ValueError: If the circuit is noisy, or the arguments do not fit each other.
        TypeError: If the values are traced, or rows come without an encoding.

    Example:
        >>> import qiskit.qasm2
        >>> from qdp_jax.compat.qiskit import to_circuit
        >>> print(qiskit.qasm2.dumps(to_circuit(qdp_jax.Circuit(2).ry(0.5, 0).cx((0, 1)))))
        OPENQASM 2.0;
        include "qelib1.inc";
        qreg q[2];
        ry(0.5) q[0];
        cx q[0],q[1];
        >>> [circuit.size() for circuit in to_circuit([[0.1, 0.2], [0.3, 0.4]], encoding="angle")]
        [2, 2]
    """
    from qdp_jax.compat._qiskit import encoded_rows, writer

    num_qubits = checks.optional_qubits(num_qubits)
    if isinstance(source, Circuit):
        if encoding is not None:
            raise ValueError("A Circuit takes no `encoding`. Leave it out, or pass rows.")
        if num_qubits not in (None, source.num_qubits):
            raise ValueError(
                f"`num_qubits` is {num_qubits}, but the circuit has {source.num_qubits}."
            )
        return _nested(writer.circuits(source), writer.batch_of(source))
    if encoding is None:
        raise TypeError(
            f"`source` must be a Circuit, or rows with an `encoding`; got {type(source).__name__} "
            'alone. For states, pass encoding="amplitude".'
        )
    with jax.enable_x64(True):
        return _nested(*encoded_rows.circuits(source, encoding, num_qubits))


from_circuit.__module__ = to_circuit.__module__ = "qdp_jax.compat.qiskit"


def _nested(items: Iterator[Any], shape: tuple[int, ...]) -> Any:
    return [_nested(items, shape[1:]) for _ in range(shape[0])] if shape else next(items)


def _is_circuit(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("qiskit"), "QuantumCircuit", ()))


def _encoding_of(circuit: Any) -> CircuitEncoding:
    """The circuit as it is now, with its parameters in the order of `circuit.parameters`."""
    from qdp_jax.compat._qiskit import definitions, reader

    try:
        return QiskitEncoding(reader.translate(circuit))
    except definitions.InexactEvolutionError as error:
        return _Refused(str(error))
