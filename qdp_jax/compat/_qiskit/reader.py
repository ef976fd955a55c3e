"""Reads a `QuantumCircuit`'s gates and parameter expressions."""

from collections.abc import Iterable, Sequence
from typing import Any

from qiskit.circuit import CircuitInstruction, ParameterExpression, QuantumCircuit

from qdp_jax._circuits.gates import GATES
from qdp_jax.compat._qiskit import definitions, matrices
from qdp_jax.compat._translation.expressions import Expression
from qdp_jax.compat._translation.layers import GLOBAL_PHASE
from qdp_jax.compat._translation.parametrised import Builder, ParametrisedCircuit

# Qiskit's standard gates, as methods of `Circuit`. The rest are taken by their definitions.
_GATES = {kind.qiskit: kind.name for kind in GATES.values() if kind.qiskit}
_SYMPY_FUNCTIONS = {
    **{"Add": "sum", "Mul": "prod", "Pow": "pow", "Abs": "abs"},
    # SymPy brings these in itself, as when it rewrites abs(exp(a)).
    **{"re": "real", "im": "imag", "arg": "angle", "sinh": "sinh", "cosh": "cosh", "tanh": "tanh"},
    **{"acos": "arccos", "asin": "arcsin", "atan": "arctan"},
    **{name: name for name in ("conjugate", "cos", "exp", "log", "sign", "sin", "tan")},
}


def translate(circuit: QuantumCircuit) -> ParametrisedCircuit:
    reader = _Reader([parameter.name for parameter in circuit.parameters])
    reader.read(circuit, range(circuit.num_qubits))
    return reader.builder.circuit(circuit.num_qubits, circuit.num_parameters)


def translate_instructions(
    circuit: QuantumCircuit, instructions: Iterable[tuple[CircuitInstruction, Sequence[int]]]
) -> ParametrisedCircuit:
    """Some of the circuit's instructions, each on its wires, without its global phase."""
    reader = _Reader([parameter.name for parameter in circuit.parameters])
    for instruction, wires in instructions:
        reader.place(instruction, wires)
    return reader.builder.circuit(circuit.num_qubits, circuit.num_parameters)


class _Reader:
    def __init__(self, names: Sequence[str]) -> None:
        self.builder = Builder()
        self._columns = {name: Expression.column(number) for number, name in enumerate(names)}

    def read(self, circuit: QuantumCircuit, wires: Sequence[int]) -> None:
        if (phase := self._angle(circuit.global_phase)) != Expression.of(0):
            self.builder.gate(GLOBAL_PHASE, (), phase)
        wire_of = dict(zip(circuit.qubits, wires, strict=True))
        for instruction in circuit.data:
            self.place(instruction, [wire_of[qubit] for qubit in instruction.qubits])

    def place(self, instruction: CircuitInstruction, places: Sequence[int]) -> None:
        # A gate of the user's own may have any name.
        name = instruction.name if instruction.is_standard_gate() else None
        if name in _GATES:
            self.builder.gate(_GATES[name], places, *map(self._angle, instruction.params))
        elif name == "u":
            # Every other definition ends in this gate, which has none.
            theta, phi, lam = map(self._angle, instruction.params)
            for part, angle in ("p", lam), ("ry", theta), ("p", phi):
                self.builder.gate(_GATES[part], places, angle)
        elif name == "id":
            return
        elif (name is None or len(places) > 2) and (
            matrix := matrices.fixed_matrix(instruction.operation)
        ):
            self.builder.add(matrix, places)
        else:
            self.read(definitions.exact(instruction.operation), places)

    def _angle(self, value: Any) -> Expression:
        if not isinstance(value, ParameterExpression) or not value.parameters:
            return Expression.of(complex(value))
        if value.is_symbol():
            # Of `0 * x + b`, `parameters` still holds x, and `sympify` gives either at random.
            return self._columns[str(value)]
        return self._from_sympy(value.sympify())

    def _from_sympy(self, formula: Any) -> Expression:
        if formula.is_Symbol:
            return self._columns[formula.name]
        if formula.is_number:
            return Expression.of(complex(formula))
        if (name := _SYMPY_FUNCTIONS.get(type(formula).__name__)) is None:
            raise ValueError(f"The angle {formula} uses a function that is not supported.")
        return Expression.apply(name, *map(self._from_sympy, formula.args))
