"""A circuit whose angles are formulas of a row, and the same as an encoding."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._circuits.circuit import Circuit
from qdp_jax._core import checks
from qdp_jax._core.narrowing import Narrowing
from qdp_jax._core.programs import compiled
from qdp_jax._encodings.families.base import EncodeOp, Encoding
from qdp_jax.compat._translation import angles
from qdp_jax.compat._translation.expressions import Expression, evaluate
from qdp_jax.compat._translation.layers import GLOBAL_PHASE, Layer, Layers
from qdp_jax.pallas_kernels.backend.target import Target


class Builder(Layers):
    """Takes angles that are numbers or `Expression`s."""

    def gate(self, name: str, wires: Any, angle: Any = None) -> None:
        formula = None if angle is None else Expression.of(angle)
        self.add(name, wires, formula, None if formula is None else formula.form)

    def circuit(self, num_qubits: int, num_parameters: int) -> "ParametrisedCircuit":
        layers = tuple((layer, tuple(angles)) for layer, angles in self.finished())
        return ParametrisedCircuit(num_qubits, num_parameters, layers)


@dataclasses.dataclass(frozen=True)
class ParametrisedCircuit:
    num_qubits: int
    num_parameters: int
    layers: tuple[tuple[Layer, tuple[Expression, ...]], ...]

    def bound(self, rows: Any, real: np.dtype, **options: Any) -> Circuit:
        """The circuit of (..., P) NumPy or JAX rows, with `real` angles and `Circuit`'s options."""
        circuit, is_batched = Circuit(self.num_qubits, **options), False
        for layer, formulas in self.layers:
            values = _angles(formulas, rows, real) if formulas else None
            circuit = layer.after(circuit, values)
            is_batched |= values is not None and values.ndim == rows.ndim
        if is_batched:
            return circuit
        # No gate has taken the batch axes and the type from the rows.
        nothing = jnp.zeros((*rows.shape[:-1], 1), real)
        return Layer(GLOBAL_PHASE, ((),)).after(circuit, nothing)


def _angles(formulas: tuple[Expression, ...], rows: Any, real: np.dtype) -> Any:
    """The formulas' values, computed in float64, and rounded only once whole turns are taken off.

    A feature map multiplies features, so that float32 would miss its angles by whole radians.
    """
    if formulas[0].is_constant:
        rows = np.zeros(0)
    if isinstance(rows, np.ndarray):
        return angles.reduced(angles.real(evaluate(formulas, rows.astype(np.float64))), real)
    if isinstance(rows, jax.core.Tracer):
        return _angles_in_jax(formulas, real, rows)
    return compiled(_angles_in_jax, rows.shape, formulas, real)(rows)


def _angles_in_jax(formulas: Sequence[Expression], real: np.dtype, rows: jax.Array) -> jax.Array:
    if checks.is_wide(real):
        return angles.real(evaluate(formulas, rows.astype(real)))
    if formulas[0].name == "column" and rows.dtype == real:
        return evaluate(formulas, rows)
    constants = jax.lax.stop_gradient(rows)
    with jax.enable_x64(True):
        exact = angles.reduced(angles.real(evaluate(formulas, constants.astype(np.float64))), real)
    # Derivatives are traced later, when 64-bit mode may be off, so they come from narrow values.
    rounded = evaluate(formulas, rows.astype(real)).real
    return exact + (rounded - jax.lax.stop_gradient(rounded))


@dataclasses.dataclass(frozen=True)
class CircuitEncoding(Encoding):
    """The state that a circuit makes from |0⟩."""

    has_native = True

    @abc.abstractmethod
    def circuit(self, width: int) -> ParametrisedCircuit:
        """The circuit for rows of this width. Raises if there is none."""

    @property
    def period(self) -> int | None:
        return None

    @property
    def narrowing(self) -> Narrowing:
        return Narrowing.CAST

    def qubits(self, width: int) -> int:
        return self.circuit(width).num_qubits

    def scratch_bytes(self, op: EncodeOp) -> int:
        return op.dtype.itemsize << op.qubits

    def xla(self, x: jax.Array, op: EncodeOp) -> jax.Array:
        valid = jnp.isfinite(x).all(1, keepdims=True)
        # The circuit is an operation of its own, which picks its kernels by `implementation`.
        circuit = self.circuit(x.shape[1]).bound(
            jnp.where(valid, x, np.ones((), x.dtype)),
            op.real_dtype,
            dtype=op.dtype,
            invalid=op.invalid,
            implementation=op.implementation,
        )
        return op.masked(valid, circuit.state())

    def native(self, x: jax.Array, op: EncodeOp) -> jax.Array:
        return self.xla(x, op)

    def pallas(self, target: Target, x: jax.Array, op: EncodeOp) -> jax.Array:
        return self.xla(x, op)
