"""Writes rows under an encoding as `QuantumCircuit`s. Call it in JAX's 64-bit mode."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from qiskit import QuantumCircuit

from qdp_jax._circuits import arguments
from qdp_jax._circuits.circuit import Circuit
from qdp_jax._core import checks
from qdp_jax._core.errors import InvalidRowError
from qdp_jax._encodings import registry
from qdp_jax._encodings.families.diagonal import Diagonal
from qdp_jax._encodings.families.product import Product
from qdp_jax._encodings.spec import EncoderSpec
from qdp_jax._interop import tensors_in
from qdp_jax.compat._qiskit import writer
from qdp_jax.compat._translation.parametrised import CircuitEncoding

_REAL = np.dtype(np.float64)


def circuits(
    data: Any, encoding: Any, num_qubits: int | None
) -> tuple[Iterator[QuantumCircuit], tuple[int, ...]]:
    """The rows' circuits in order, and the rows' batch shape."""
    spec = registry.resolve(encoding, num_qubits)
    given = spec.as_rows(writer.concrete(tensors_in.as_array(data)))
    checks.numeric(given.dtype)
    batch = given.shape[:-1]
    flat = given.reshape(math.prod(batch), given.shape[-1])

    def require(valid: Any) -> None:
        if (invalid := np.flatnonzero(~np.asarray(valid).all(axis=1))).size:
            row = tuple(map(int, np.unravel_index(invalid[0], batch)))
            raise writer.invalid_row(row, spec.fault(flat[invalid[0]]))

    require(np.isfinite(flat))
    rows = flat.astype(complex if checks.is_complex(flat.dtype) else float)
    if not isinstance(spec, EncoderSpec):
        # A function may index with its rows, so integers stay as they are.
        source = _of_function(encoding, flat if flat.dtype.kind in "biu" else rows)
        _require_qubits(source.num_qubits, num_qubits)
        return _reporting_rows(writer.circuits(source), batch), batch
    kind, qubits = spec.encoding, spec.qubits(rows.shape[1], rows.dtype)
    _require_qubits(qubits, num_qubits)
    if isinstance(kind, CircuitEncoding):
        source = kind.circuit(rows.shape[1]).bound(rows, _REAL)
    elif isinstance(kind, Diagonal):
        require(kind.is_valid(jnp.asarray(rows)))
        return _diagonal(kind, rows, qubits), batch
    elif not isinstance(kind, Product):
        states = np.asarray(EncoderSpec(kind, np.complex128)(rows))
        require(np.isfinite(states))
        function, _ = registry.unwrapped(encoding)
        is_pennylanes = getattr(function, "__module__", "") == "qdp_jax.compat.pennylane"
        source = Circuit(qubits, initial=states, order="big" if is_pennylanes else "little")
    elif (rotations := _rotations(kind, rows, qubits)) is not None:
        source = rotations
    else:
        # A float64 cannot hold every index of a wide basis state.
        is_index = flat.dtype.kind in "iu" and not kind.accepts_complex
        exact = flat.astype(np.int64) if is_index else rows
        factors, valid = kind.factors(jnp.asarray(exact), qubits, _REAL)
        require(valid)
        by_wire = np.asarray(factors)[:, :: 1 if kind.order == "little" else -1]
        return map(_product, by_wire), batch
    return _reporting_rows(writer.circuits(source), batch), batch


def _reporting_rows(
    flat: Iterator[QuantumCircuit], batch: tuple[int, ...]
) -> Iterator[QuantumCircuit]:
    """The same circuits, with an invalid row numbered as in the caller's batch."""
    try:
        yield from flat
    except InvalidRowError as error:
        row = tuple(map(int, np.unravel_index(error.row, batch)))
        raise writer.invalid_row(row, error.reason) from None


def _require_qubits(made: int, num_qubits: int | None) -> None:
    if made < 1:
        raise ValueError(f"A circuit has at least 1 qubit, got {made}.")
    if num_qubits not in (None, made):
        raise ValueError(f"`num_qubits` is {num_qubits}, but the encoding makes {made} qubits.")


def _of_function(function: Any, rows: np.ndarray) -> Circuit:
    made = function(jnp.asarray(rows))
    if not isinstance(made, Circuit):
        states = arguments.states(made)
        made = Circuit(states.shape[-1].bit_length() - 1, initial=states)
    if (batch := writer.batch_of(made)) != (len(rows),):
        raise ValueError(
            f"`encoding` must give a state or a circuit for each of {len(rows)} rows, but its "
            f"batch axes are {batch}. Wrap a function of one row in jax.vmap."
        )
    return made


def _rotations(kind: Any, rows: np.ndarray, qubits: int) -> Circuit | None:
    """The gates that a product encoding is known by, if any."""
    match kind.name:
        case "angle":
            return Circuit(qubits).ry(2 * rows)
        case "phase":
            return Circuit(qubits).h().p(rows)
        case "iqp_z":
            return Circuit(qubits).h().p(rows).h()
        case "angle_embedding":
            rotate = getattr(Circuit(qubits), f"r{kind.rotation.lower()}")
            return rotate(rows, range(rows.shape[1]))
        case "z_feature_map":
            circuit = Circuit(qubits)
            for _ in range(kind.reps):
                circuit = circuit.h().p(kind.alpha * rows)
            return circuit
    return None


def _product(amplitudes: np.ndarray) -> QuantumCircuit:
    """From each qubit's two amplitudes."""
    circuit = QuantumCircuit(len(amplitudes))
    for qubit, (zero, one) in enumerate(amplitudes):
        circuit.global_phase += np.angle(zero or one)
        if not zero:
            circuit.x(qubit)
        elif one:
            tilt = 2 * np.arctan2(abs(one), abs(zero))
            circuit.u(tilt, np.angle(one) - np.angle(zero), 0, qubit)
    return circuit


def _diagonal(kind: Diagonal, rows: np.ndarray, qubits: int) -> Iterator[QuantumCircuit]:
    """Hadamards and phases. A pair whose phase is 0, as in a sparse layout, has no gate."""
    wires, pairs = range(qubits), list(itertools.combinations(range(qubits), 2))
    by_wire = dataclasses.replace(kind, order="little")
    for terms in np.asarray(by_wire.radians(jnp.asarray(rows)).terms):
        end = len(terms) - len(pairs)
        offset, singles, couplings = np.split(terms, [end - qubits, end])
        circuit = QuantumCircuit(qubits, global_phase=kind.repeats * offset.sum())
        for _ in range(kind.repeats):
            circuit.h(wires)
            for wire, angle in zip(wires, singles.tolist(), strict=True):
                circuit.p(angle, wire)
            for pair, angle in zip(pairs, couplings.tolist(), strict=True):
                if angle:
                    circuit.cp(angle, *pair)
        if kind.final_hadamard:
            circuit.h(wires)
        yield circuit
