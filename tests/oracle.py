"""The encodings in plain NumPy, straight from their definitions. Shares no code with qdp_jax."""

import itertools
import math

import numpy as np

ENCODINGS = ("amplitude", "angle", "basis", "phase", "iqp", "iqp_z")


def error(states, expected):
    """The largest L2 distance between matching states. NaN counts as infinitely far."""
    states = np.asarray(states)
    assert states.shape == expected.shape
    distance = np.linalg.norm(states - expected, axis=-1).max(initial=0)
    return np.inf if np.isnan(distance) else float(distance)


def sample(encoding, qubits, batch=(), *, size=2 * np.pi, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    if encoding == "basis":
        return rng.integers(0, 1 << qubits, batch, dtype=np.int32)
    width = {"amplitude": 1 << qubits, "iqp": qubits * (qubits + 1) // 2}.get(encoding, qubits)
    return rng.uniform(-size, size, (*batch, width)).astype(dtype)


def state(encoding, x, qubits, **options):
    """Any of `ENCODINGS` by name."""
    sized = {"num_qubits": qubits} if encoding in ("amplitude", "basis") else {}
    return globals()[encoding](x, **sized, **options)


def _wide(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def _reordered(states, order):
    if order == "little":
        return states
    qubits, batch = states.shape[-1].bit_length() - 1, states.ndim - 1
    cube = states.reshape(*states.shape[:-1], *[2] * qubits)
    return cube.transpose(*range(batch), *range(cube.ndim - 1, batch - 1, -1)).reshape(states.shape)


def amplitude(x, num_qubits=None):
    x = _wide(x)
    size = 1 << (num_qubits or max(math.ceil(math.log2(x.shape[-1])), 1))
    x = x / np.abs(x).max(-1, keepdims=True)
    states = np.zeros((*x.shape[:-1], size), np.complex128)
    states[..., : x.shape[-1]] = x / np.linalg.norm(x, axis=-1, keepdims=True)
    return states


def basis(index, num_qubits):
    return (np.asarray(index)[..., None] == np.arange(1 << num_qubits)).astype(np.complex128)


def product_state(qubits, order="little"):
    qubits = amplitude(qubits)
    states = np.ones((*qubits.shape[:-2], 1), np.complex128)
    for k in range(qubits.shape[-2]):
        states = np.concatenate([states * qubits[..., k, :1], states * qubits[..., k, 1:]], -1)
    return _reordered(states, order)


def angle(x, order="little"):
    x = _wide(x)
    return product_state(np.stack([np.cos(x), np.sin(x)], -1), order)


def hadamard(states):
    shape = states.shape
    for k in range(shape[-1].bit_length() - 1):
        pairs = states.reshape(-1, 2, 1 << k)
        states = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], 1) / np.sqrt(2)
    return states.reshape(shape)


def diagonal_state(single, pair, offset=0, repeats=1, final_hadamard=False, order="little"):
    """Applies one gate at a time, so that no large sum of angles is ever rounded."""
    single, pair = np.exp(1j * _wide(single)), np.exp(1j * _wide(pair))
    qubits = single.shape[-1]
    position = {ij: k for k, ij in enumerate(itertools.combinations(range(qubits), 2))}
    phases = np.exp(1j * _wide(offset))[..., None]
    for j in range(qubits):
        gates = single[..., j, None]
        for i in range(j):
            gates = np.concatenate(
                np.broadcast_arrays(gates, gates * pair[..., [position[i, j]]]), -1
            )
        phases = np.concatenate(np.broadcast_arrays(phases, phases * gates), -1)
    states = phases / 2 ** (qubits / 2)
    for _ in range(repeats - 1):
        states = phases * hadamard(states)
    return _reordered(hadamard(states) if final_hadamard else states, order)


def phase(x, order="little", final_hadamard=False):
    qubits = np.shape(x)[-1]
    no_pairs = np.zeros(qubits * (qubits - 1) // 2)
    return diagonal_state(x, no_pairs, final_hadamard=final_hadamard, order=order)


def iqp_z(x, order="little"):
    return phase(x, order, final_hadamard=True)


def iqp(x, order="little"):
    x = np.asarray(x)
    qubits = math.isqrt(2 * x.shape[-1])
    return diagonal_state(x[..., :qubits], x[..., qubits:], final_hadamard=True, order=order)


def _parity_circuit(single, weights, **options):
    """Phases `single` on each bit, and `weights` on the parity of each pair of bits."""
    qubits = single.shape[-1]
    first, second = np.triu_indices(qubits, 1)
    matrix = np.zeros((*single.shape, qubits))
    matrix[..., first, second] = matrix[..., second, first] = weights
    return diagonal_state(single + matrix.sum(-1), -2 * weights, **options)


def iqp_embedding(x, n_repeats=1):
    x = _wide(x)
    first, second = np.triu_indices(x.shape[-1], 1)
    weights = x[..., first] * x[..., second]
    offset = -(x.sum(-1) + weights.sum(-1)) / 2
    return _parity_circuit(x, weights, offset=offset, repeats=n_repeats, order="big")


def zz_feature_map(x, reps=2):
    x = _wide(x)
    first, second = np.triu_indices(x.shape[-1], 1)
    weights = 2 * (np.pi - x[..., first]) * (np.pi - x[..., second])
    return _parity_circuit(2 * x, weights, repeats=reps)


def bloch_vectors(states):
    """(rows, n, 3), from each qubit's reduced density matrix."""
    paulis = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
    cubes = [
        np.reshape(states, (len(states), -1, 2, 1 << k))
        for k in range(np.shape(states)[1].bit_length() - 1)
    ]
    return np.stack([np.einsum("rhal,pab,rhbl->rp", c.conj(), paulis, c).real for c in cubes], 1)
