"""A `Circuit` as a notebook shows it."""

import html
import math

from qdp_jax._circuits.circuit import Circuit
from qdp_jax._circuits.gates import UNITARY
from qdp_jax.compat._qiskit import writer

# Showing a value must stay quick, and a larger drawing could not be read.
_MOST_GATES, _MOST_QUBITS, _MOST_PREPARED_QUBITS = 1000, 64, 10
_STYLE = "line-height: 1.1; white-space: pre; overflow-x: auto"


def as_html(circuit: Circuit) -> str | None:
    """Qiskit's text drawing of the first row, or None if there is none."""
    gates = circuit._run().gates
    # A matrix is decomposed as it is exported.
    count = sum(
        gate.angles_per_place // 16 + 1 if gate.name == UNITARY else len(gate.places)
        for gate in gates
    )
    most_qubits = _MOST_QUBITS if circuit._initial is None else _MOST_PREPARED_QUBITS
    if count > _MOST_GATES or circuit.num_qubits > most_qubits:
        return None
    try:
        first = next(writer.circuits(circuit))
    except (StopIteration, TypeError, ValueError):
        # It has no rows, or is traced, noisy or invalid.
        return None
    text = str(first.draw("text", fold=-1))
    if (rows := math.prod(circuit._contents().batch)) > 1:
        text = f"The first of {rows} rows\n{text}"
    return f'<pre style="{_STYLE}">{html.escape(text)}</pre>'
