"""Qiskit, and the states that it gives. Importing this skips a module if Qiskit is missing."""

import numpy as np
import pytest

from tests.interop.common import peer

qiskit, info = peer("qiskit"), peer("qiskit.quantum_info")
library, Parameter = peer("qiskit.circuit.library"), qiskit.circuit.Parameter
peer("sympy")
QUIET = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning"),
]


def states(circuit, rows):
    rows = np.asarray(rows, float)
    return np.array([info.Statevector(circuit.assign_parameters(row)).data for row in rows])


def values(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.1, 0.9, shape)
