"""Circuits gate by gate in NumPy, from the gates' matrices. It shares no code with the library.

A circuit is a list of calls, (method, wires of each gate, angles or None). For a Pauli rotation
the method is its letters. A matrix gate is ("unitary", (wires, controls), matrix).
"""

import functools

import numpy as np

PAULIS = {
    "I": np.eye(2),
    "X": np.array([[0, 1], [1, 0]]),
    "Y": np.array([[0, -1j], [1j, 0]]),
    "Z": np.diag([1, -1]),
}


def product(letters):
    return functools.reduce(np.kron, [PAULIS[letter] for letter in letters], np.eye(1))


def rotation(letters, angle):
    matrix = product(letters)
    return np.cos(angle / 2) * np.eye(len(matrix)) - 1j * np.sin(angle / 2) * matrix


def controlled(matrix):
    return np.kron(np.diag([1, 0]), np.eye(len(matrix))) + np.kron(np.diag([0, 1]), matrix)


def excitation(size, first, second, angle):
    matrix = np.eye(size)
    matrix[np.ix_([first, second], [first, second])] = rotation("Y", angle).real
    return matrix


FIXED = {
    "h": np.array([[1, 1], [1, -1]]) / np.sqrt(2),
    "x": PAULIS["X"],
    "y": PAULIS["Y"],
    "z": PAULIS["Z"],
    "s": np.diag([1, 1j]),
    "t": np.diag([1, np.exp(0.25j * np.pi)]),
    "sx": np.array([[1 + 1j, 1 - 1j], [1 - 1j, 1 + 1j]]) / 2,
    "cx": controlled(PAULIS["X"]),
    "cy": controlled(PAULIS["Y"]),
    "cz": controlled(PAULIS["Z"]),
    "swap": np.eye(4)[[0, 2, 1, 3]],
    "ccx": controlled(controlled(PAULIS["X"])),
}
ROTATIONS = {
    **{f"r{p.lower()}": functools.partial(rotation, p) for p in ["X", "Y", "Z", "XX", "YY", "ZZ"]},
    **{f"cr{p.lower()}": lambda a, p=p: controlled(rotation(p, a)) for p in "XYZ"},
    "p": lambda a: np.diag([1, np.exp(1j * a)]),
    "cp": lambda a: np.diag([1, 1, 1, np.exp(1j * a)]),
    "single_excitation": functools.partial(excitation, 4, 0b01, 0b10),
    "double_excitation": functools.partial(excitation, 16, 0b0011, 0b1100),
    "rot": lambda a: rotation("Z", a[2]) @ rotation("Y", a[1]) @ rotation("Z", a[0]),
}


def matrix_of(name, angle=None):
    if name in FIXED:
        return FIXED[name]
    return ROTATIONS[name](angle) if name in ROTATIONS else rotation(name, angle)


def wire_count(name):
    return len(matrix_of(name, np.zeros(3) if name == "rot" else 0.0)).bit_length() - 1


def applied(matrix, state, wires, order="little"):
    """The matrix, whose first wire is its highest bit, applied to one state."""
    qubits, count = state.size.bit_length() - 1, len(wires)
    axes = [qubits - 1 - wire if order == "little" else wire for wire in wires]
    tensor = np.moveaxis(state.reshape((2,) * qubits), axes, range(count))
    tensor = (matrix @ tensor.reshape(len(matrix), -1)).reshape(tensor.shape)
    return np.moveaxis(tensor, range(count), axes).ravel()


def with_matrix(matrix, state, wires, controls, order):
    """As `Circuit.unitary` numbers the matrix's bits."""
    qubits, index = state.size.bit_length() - 1, np.arange(state.size)
    result = applied(matrix, state, wires[::-1] if order == "little" else wires, order)
    for wire in controls:
        bit = wire if order == "little" else qubits - 1 - wire
        result = np.where(index >> bit & 1, result, state)
    return result


def states(qubits, calls, rows, initial=None, order="little"):
    """(rows, 2**qubits). Angles are (gates,) or (rows, gates), and then 3 for "rot"."""
    start = np.eye(1, 1 << qubits) if initial is None else initial
    results = []
    for row, state in enumerate(np.broadcast_to(start, (rows, 1 << qubits)).astype(complex)):
        for name, places, angles in calls:
            if name == "unitary":
                matrix = angles[row] if np.ndim(angles) > 2 else angles
                state = with_matrix(matrix, state, *places, order)
                continue
            if angles is not None:
                angles = np.asarray(angles, float)
                angles = angles[row] if angles.ndim > 1 + (name == "rot") else angles
            for k, wires in enumerate(places):
                matrix = matrix_of(name, None if angles is None else angles[k])
                state = applied(matrix, state, wires, order)
        results.append(state)
    return np.array(results)


def images(states, text, order="little"):
    """A Pauli product applied to each state."""
    results = []
    for state in np.asarray(states, complex):
        for word in text.split():
            state = applied(PAULIS[word[0]], state, [int(word[1:] or 0)], order)
        results.append(state)
    return np.array(results)


def expectation(states, text, order="little"):
    return (np.conj(states) * images(states, text, order)).sum(1).real


def expectations(states, products, order="little"):
    return np.stack([expectation(states, text, order) for text in products], -1)
