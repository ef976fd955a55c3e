"""Reads a Qiskit `QuantumCircuit`. Qiskit is imported only once there is one to read."""

import dataclasses
import functools
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from qdp_jax._circuits.circuit import Circuit
from qdp_jax._core import checks
from qdp_jax._encodings.families.base import Encoding
from qdp_jax._interop import tensors_in
from qdp_jax.compat._translation.expressions import Expression
from qdp_jax.compat._translation.layers import GLOBAL_PHASE
from qdp_jax.compat._translation.parametrised import Builder, CircuitEncoding, ParametrisedCircuit

# Qiskit's standard gates, as methods of `Circuit`. The rest are taken by their definitions.
_GATES = {
    name: [name]
    for name in "h x y z s t sx cx cy cz swap ccx rx ry rz p crx cry crz cp rxx ryy rzz".split()
} | {"id": [], "sdg": ["z", "s"], "tdg": ["z", "s", "t"], "sxdg": ["x", "sx"]}
_SYMPY_FUNCTIONS = {
    **{"Add": "add", "Mul": "mul", "Pow": "pow", "Abs": "abs"},
    # SymPy brings these in itself, as when it rewrites abs(exp(a)).
    **{"re": "real", "im": "imag"},
    **{"acos": "arccos", "asin": "arcsin", "atan": "arctan"},
    **{name: name for name in ("conjugate", "cos", "exp", "log", "sign", "sin", "tan")},
}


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


class CircuitFunction:
    """From (..., P) values to a `Circuit`, for a `QuantumCircuit` as it was when this was made."""

    def __init__(self, circuit: Any) -> None:
        self._original, self.encoding = circuit.copy(), QiskitEncoding(translate(circuit))

    def __call__(self, values: ArrayLike = ()) -> Circuit:  # type: ignore[assignment]
        array = tensors_in.as_array(values)
        if checks.is_complex(array.dtype):
            raise TypeError(f"A circuit's parameters are real, got {array.dtype}.")
        rows = jnp.array(self.encoding.as_rows(array))
        rows = rows if checks.is_wide(rows.dtype) and rows.dtype.kind == "f" else rows.astype("f4")
        return self.encoding.circuit(rows.shape[-1]).bound(rows)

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

    Parameter expressions, nested instructions and the global phase are kept. A gate is taken by
    its definition, so a `PauliEvolutionGate` is its product formula, with a warning if that is
    not the exact exponential.

    Args:
        circuit: A unitary `QuantumCircuit`. Later changes to it do not count.

    Returns:
        A function from (..., P) values, in the order of `circuit.parameters`, to a
        `qdp_jax.Circuit` with those batch axes.

    Raises:
        ValueError: If the circuit measures, resets or branches, or has a gate with no definition.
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


def as_encoding(value: Any) -> Encoding | None:
    if isinstance(value, CircuitFunction):
        return value.encoding
    return QiskitEncoding(translate(value)) if _is_circuit(value) else None


def translate(circuit: Any) -> ParametrisedCircuit:
    """The circuit as it is now, with its parameters in the order of `circuit.parameters`."""
    reader = _Reader([parameter.name for parameter in circuit.parameters])
    reader.read(circuit, range(circuit.num_qubits))
    return reader.builder.circuit(circuit.num_qubits, circuit.num_parameters)


class _Reader:
    def __init__(self, names: Sequence[str]) -> None:
        self.builder = Builder()
        self._columns = {name: Expression.column(number) for number, name in enumerate(names)}

    def read(self, circuit: Any, wires: Sequence[int]) -> None:
        if (phase := self._angle(circuit.global_phase)) != Expression.of(0):
            self.builder.gate(GLOBAL_PHASE, (), phase)
        wire_of = dict(zip(circuit.qubits, wires, strict=True))
        for instruction in circuit.data:
            places = [wire_of[qubit] for qubit in instruction.qubits]
            # A gate of the user's own may have any name.
            name = instruction.name if instruction.is_standard_gate() else None
            if name in _GATES:
                for method in _GATES[name]:
                    self.builder.gate(method, places, *map(self._angle, instruction.params))
            elif name == "u":
                theta, phi, lam = map(self._angle, instruction.params)
                for method, angle in ("p", lam), ("ry", theta), ("p", phi):
                    self.builder.gate(method, places, angle)
            elif (definition := _definition(instruction.operation)) is not None:
                self.read(definition, places)

    def _angle(self, value: Any) -> Expression:
        if not getattr(value, "parameters", None):
            return Expression.of(complex(value))
        if value.is_symbol():
            return self._columns[next(iter(value.parameters)).name]
        return self._from_sympy(value.sympify())

    def _from_sympy(self, formula: Any) -> Expression:
        if formula.is_Symbol:
            return self._columns[formula.name]
        if formula.is_number:
            return Expression.of(complex(formula))
        if (name := _SYMPY_FUNCTIONS.get(type(formula).__name__)) is None:
            raise ValueError(f"The angle {formula} uses a function that is not supported.")
        first, *others = map(self._from_sympy, formula.args)
        if not others:
            return Expression.apply(name, first)
        return functools.reduce(functools.partial(Expression.apply, name), others, first)


def _definition(operation: Any) -> Any:
    """A circuit of simpler gates, or None for an instruction that does nothing to the state."""
    import qiskit
    from qiskit import circuit, synthesis
    from qiskit.circuit import library

    if isinstance(operation, circuit.Barrier | circuit.Delay):
        return None
    if isinstance(operation, circuit.BoxOp):
        return operation.body
    advice = {
        circuit.Measure: " Call `remove_final_measurements`, and use qdp_jax.sample.",
        circuit.Reset: " In place of `initialize`, use `prepare_state`.",
        circuit.ControlFlowOp: " Qiskit's UnrollForLoops pass removes a loop.",
        circuit.Store: "",
    }
    for kind, remedy in advice.items():
        if isinstance(operation, kind):
            raise ValueError(f"The circuit must be unitary, but it has `{operation.name}`.{remedy}")
    if isinstance(operation, library.UnitaryGate) and operation.num_qubits == 2:
        # Its own definition may be a cheaper gate that is up to 1e-5 away.
        exact = synthesis.TwoQubitWeylDecomposition(operation.to_matrix(), fidelity=None)
        return exact.circuit(euler_basis="U")
    if isinstance(operation, library.HamiltonianGate):
        return _exact_evolution(*operation.params)
    if isinstance(operation, library.PauliEvolutionGate):
        _warn_if_approximate(operation)
    try:
        if (definition := getattr(operation, "definition", None)) is not None:
            return definition
    except qiskit.QiskitError as error:
        raise ValueError(
            f"The circuit has `{operation.name}`, which Qiskit cannot turn into gates: {error}"
        ) from None
    # Permutations, Cliffords and annotated operations have only the transpiler to define them.
    alone = qiskit.QuantumCircuit(operation.num_qubits, operation.num_clbits)
    alone.append(operation, alone.qubits, alone.clbits)
    if operation.name not in _GATES and operation.name != "u":
        try:
            return qiskit.transpile(
                alone, basis_gates=[*_GATES, "u"], optimization_level=0, qubits_initially_zero=False
            )
        except qiskit.QiskitError:
            pass
    raise ValueError(f"The circuit has `{operation.name}`, which Qiskit cannot turn into gates.")


def _exact_evolution(hamiltonian: np.ndarray, time: Any) -> Any:
    """exp(−i time H) as phases in the eigenbasis. Qiskit defines it only once the time is bound."""
    from qiskit import QuantumCircuit
    from scipy.linalg import hadamard

    energies, basis = np.linalg.eigh(hamiltonian)
    # Weight k belongs to the product of Z on the bits that are set in k.
    weights = (hadamard(len(energies)) @ energies / len(energies)).tolist()
    circuit = QuantumCircuit(len(weights).bit_length() - 1, global_phase=-weights[0] * time)
    circuit.unitary(basis.conj().T, circuit.qubits)
    for mask, weight in enumerate(weights[1:], 1):
        target, *controls = (k for k in range(circuit.num_qubits) if mask >> k & 1)
        for control in controls:
            circuit.cx(control, target)
        circuit.rz(2 * weight * time, target)
        for control in controls:
            circuit.cx(control, target)
    circuit.unitary(basis, circuit.qubits)
    return circuit


def _warn_if_approximate(gate: Any) -> None:
    from qiskit.quantum_info import SparsePauliOp
    from qiskit.synthesis import ProductFormula

    parts = gate.operator if isinstance(gate.operator, list) else [gate.operator]
    sums = [
        x if isinstance(x, SparsePauliOp) else SparsePauliOp.from_sparse_observable(x)
        for x in parts
    ]
    paulis = SparsePauliOp.sum(sums).paulis
    all_commute = all(paulis.commutes(pauli).all() for pauli in paulis)
    if isinstance(gate.synthesis, ProductFormula) and not all_commute:
        warnings.warn(
            "The terms of a PauliEvolutionGate do not commute, so its product formula differs from "
            "the exact exponential that Qiskit's Statevector takes. To ask for the formula, pass "
            "`circuit.decompose()`; for the exponential, use a HamiltonianGate.",
            stacklevel=1,
        )
