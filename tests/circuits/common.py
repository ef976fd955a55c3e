import jax
import jax.numpy as jnp
import numpy as np

import qdp_jax
from tests.circuits import oracle

METHODS = [*oracle.FIXED, *oracle.ROTATIONS]


def random_calls(seed, qubits, rows, count=None, real=np.float32, size=7.0):
    """Calls of every gate that fits and some Pauli rotations, or `count` of them, in any order."""
    rng = np.random.default_rng(seed)
    letters = ["".join(rng.choice([*"XYZ"], rng.integers(min(qubits, 5) + 1))) for _ in range(4)]
    names = [name for name in METHODS if oracle.wire_count(name) <= qubits] + letters
    calls = []
    for name in rng.permutation(names) if count is None else rng.choice(names, count):
        gates = rng.integers(1, 4) if name in METHODS else 1
        wires = oracle.wire_count(name)
        places = [tuple(rng.permutation(qubits)[:wires].tolist()) for _ in range(gates)]
        shape = (rows,) * rng.integers(2) + (gates,) + (3,) * (name == "rot")
        angles = None if name in oracle.FIXED else rng.uniform(-size, size, shape).astype(real)
        calls.append((str(name), places, angles))
    return calls


def layered_calls(seed, qubits, rows, layers, real=np.float32):
    """RY of each row's data, and then layers of general rotations and a ring of CNOTs."""
    rng, each = np.random.default_rng(seed), [(wire,) for wire in range(qubits)]
    calls = [("ry", each, rng.uniform(0, 3, (rows, qubits)).astype(real))]
    for layer in range(layers):
        ring = [(q, (q + layer % (qubits - 1) + 1) % qubits) for q in range(qubits)]
        calls += [("rot", each, rng.uniform(0, 6, (qubits, 3)).astype(real)), ("cx", ring, None)]
    return calls


def random_unitaries(rng, *shape):
    """(*batch, side, side), for the shape (*batch, side)."""
    return np.linalg.qr(rng.normal(size=(*shape, 2 * shape[-1])).view(complex))[0]


def with_matrices(seed, qubits, rows, count, dtype=np.complex64, most_wires=5):
    """Matrices of all sizes, shared or not and with any controls, among other gates."""
    rng, calls = np.random.default_rng(seed), []
    for number in range(count):
        size = 1 + number % min(qubits, most_wires)
        wires = rng.permutation(qubits).tolist()
        controls = wires[size : size + rng.choice([0, 0, 1, 2, qubits])]
        matrix = random_unitaries(rng, *(rows,) * rng.integers(2), 1 << size).astype(dtype)
        calls.append(("unitary", (wires[:size], controls), matrix))
        calls += random_calls(rng, qubits, rows, rng.choice([0, 0, 2]), np.finfo(dtype).dtype)
        if qubits > 1:
            calls.append(("cx", [tuple(rng.permutation(qubits)[:2].tolist())], None))
    return calls


def angles_of(calls):
    return [angles for _, _, angles in calls]


def with_angles(calls, angles):
    return [(name, places, new) for (name, places, _), new in zip(calls, angles, strict=True)]


def circuit_of(qubits, calls, **options):
    circuit = qdp_jax.Circuit(qubits, **options)
    for name, places, angles in calls:
        if name == "unitary":
            circuit = circuit.unitary(angles, places[0], controls=places[1])
            continue
        if name not in METHODS:
            text = " ".join(f"{letter}{wire}" for letter, wire in zip(name, *places, strict=True))
            circuit = circuit.pauli_rotation(angles[..., 0], text)
            continue
        wires = [wires[0] if len(wires) == 1 else wires for wires in places]
        circuit = getattr(circuit, name)(*([] if angles is None else [angles]), wires)
    return circuit


def random_states(seed, rows, qubits, dtype=np.complex64):
    values = np.random.default_rng(seed).normal(size=(rows, 2 << qubits)).view(complex)
    return (values / np.linalg.norm(values, axis=1, keepdims=True)).astype(dtype)


def assert_states_close(actual, expected, bound=1e-5):
    """Each state's L2 error is within the bound."""
    errors = np.linalg.norm(np.asarray(actual) - expected, axis=-1)
    assert np.shape(actual)[-1] == expected.shape[-1]
    assert errors.max() <= bound, errors


def assert_relatively_close(actual, expected, bound=2e-5):
    assert np.shape(actual) == np.shape(expected)
    error, size = np.linalg.norm(np.asarray(actual) - expected), np.linalg.norm(expected)
    assert size > 0
    assert error <= bound * size, error / size


def random_products(seed, qubits, count, letters="IXYZ"):
    chosen = np.random.default_rng(seed).choice(list(letters), (count, qubits))
    return [" ".join(f"{letter}{wire}" for wire, letter in enumerate(each)) for each in chosen]


def _flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


def _slope(function, point, direction, step=1e-4):
    """A fourth-order central difference."""

    def at(t):
        return function(*jax.tree.map(lambda x, d: x + t * step * d, point, direction))

    return (8 * (at(1) - at(-1)) - at(2) + at(-2)) / (12 * step)


def slopes_of(loss, point):
    """For each argument, a random direction and the loss's slope along it."""
    rng, slopes = np.random.default_rng(0), []

    def direction_like(x):
        real, imaginary = rng.normal(size=(2, *x.shape))
        return real + 1j * imaginary if x.dtype.kind == "c" else real

    for part in range(len(point)):
        direction = list(jax.tree.map(np.zeros_like, point))
        direction[part] = jax.tree.map(direction_like, point[part])
        slopes.append((_flat(direction[part]), _slope(loss, list(point), direction)))
    return slopes


def assert_gradient(gradient, slopes, bound):
    """Along a random direction, an error shows at about its own norm."""
    for part, (direction, slope) in zip(gradient, slopes, strict=True):
        error = (_flat(part) * direction).sum().real - slope
        assert abs(error) < 3 * bound * np.linalg.norm(_flat(part))


WEIGHTS, ROWS = np.float32([0.3, -0.8, 0.5]), np.float32([[0.1, 0.9], [1.2, -0.4], [0.6, 2.0]])


def small_model(weights, x, **options):
    circuit = qdp_jax.Circuit(2, **options).ry(x).ry(weights[:2]).cx((0, 1))
    return qdp_jax.expectation(circuit.rx(weights[2], 1), "Z1")


def closed_form(weights, x):
    """What `small_model` gives."""
    return jnp.cos(x[..., 0] + weights[0]) * jnp.cos(x[..., 1] + weights[1]) * jnp.cos(weights[2])
