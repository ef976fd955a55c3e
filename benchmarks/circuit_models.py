"""The model of `training_step`, in qdp_jax and in the simulators that it is timed against.

Each is a function from weights, (layers, n, 3), and rows, (rows, n), to every ⟨Z⟩, (rows, n).
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import qdp_jax

Model = Callable[[jax.Array, jax.Array], jax.Array]


def ring(layer: int, qubits: int) -> list[tuple[int, int]]:
    """The CNOTs of one of PennyLane's `StronglyEntanglingLayers`."""
    return [(wire, (wire + 1 + layer % (qubits - 1)) % qubits) for wire in range(qubits)]


def every_z(qubits: int) -> list[str]:
    return [f"Z{wire}" for wire in range(qubits)]


def step_of(model: Model) -> Any:
    """The loss and its gradient in the weights."""
    return jax.jit(jax.value_and_grad(lambda weights, x: jnp.mean(model(weights, x) ** 2)))


def ours(weights: jax.Array, x: jax.Array, implementation: str | None = None) -> jax.Array:
    qubits = x.shape[1]
    circuit = qdp_jax.Circuit(qubits, implementation=implementation).ry(x)
    for number, layer in enumerate(weights):
        circuit = circuit.rot(layer).cx(ring(number, qubits))
    return qdp_jax.expectation(circuit, every_z(qubits))


def z_signs(qubits: int, dtype: Any) -> jax.Array:
    bits = (jnp.arange(1 << qubits)[:, None] >> jnp.arange(qubits)[None]) % 2
    return jnp.where(bits == 1, -1, 1).astype(dtype)


def plain_z(states: jax.Array) -> jax.Array:
    sizes = (states * states.conj()).real
    signs = z_signs(states.shape[1].bit_length() - 1, sizes.dtype)
    return jnp.matmul(sizes, signs, precision="highest")


def plain_start(x: jax.Array) -> jax.Array:
    """RY(x) on each wire of |0⟩."""
    factors = jnp.stack([jnp.cos(x.T / 2), jnp.sin(x.T / 2)], -1)
    return functools.reduce(jax.vmap(jnp.kron), factors[::-1]) * (1 + 0j)


def rot_matrices(angles: jax.Array) -> jax.Array:
    """(..., 3) angles as (..., 2, 2) matrices."""
    before, half, after = jnp.moveaxis(angles / 2, -1, 0)
    cos, sin = jnp.cos(half), jnp.sin(half)
    turn = jnp.stack([jnp.stack([cos, -sin], -1), jnp.stack([sin, cos], -1)], -2)
    left, right = (jnp.exp(1j * jnp.stack([-z, z], -1)) for z in (after, before))
    return left[..., :, None] * turn * right[..., None, :]


@jax.custom_vjp
def _shuffled(states: jax.Array, there: jax.Array, back: jax.Array) -> jax.Array:
    """A gather whose transpose is a gather too. JAX's own would be a slower scatter."""
    return states.at[:, there].get(mode="promise_in_bounds")


_shuffled.defvjp(
    lambda states, there, back: (_shuffled(states, there, back), (back, there)),
    lambda indices, cotangent: (_shuffled(cotangent, *indices), None, None),
)


def plain(block: int, weights: jax.Array, x: jax.Array) -> jax.Array:
    """Plain JAX at its best: `block` qubits a product, a gather for the CNOTs, and `scan`."""
    rows, qubits = x.shape
    back = np.tile(np.arange(1 << qubits, dtype=np.int32), (len(weights), 1))
    for number, images in enumerate(back):
        for control, target in ring(number, qubits):
            images ^= (images >> control) % 2 << target
    there = np.empty_like(back)
    np.put_along_axis(there, back, np.arange(1 << qubits, dtype=np.int32)[None], 1)

    def layer(states: jax.Array, each: Any) -> tuple[jax.Array, None]:
        matrices, *indices = each
        for first in range(0, qubits, block):
            matrix = functools.reduce(jnp.kron, matrices[first : first + block][::-1])
            states = states.reshape(rows, -1, len(matrix), 1 << first)
            states = jnp.einsum("ab,rhbl->rhal", matrix, states, precision="highest")
        return _shuffled(states.reshape(rows, -1), *indices), None

    return plain_z(jax.lax.scan(layer, plain_start(x), (rot_matrices(weights), there, back))[0])


def tensorcircuit(weights: jax.Array, x: jax.Array) -> jax.Array:
    """Gate by gate, since its default order of contraction runs out of memory."""
    import tensorcircuit as tc

    tc.set_backend("jax")
    tc.set_contractor("plain")
    qubits = x.shape[1]

    def state(row: jax.Array) -> jax.Array:
        # Its wire 0 is the highest bit.
        circuit, wires = tc.Circuit(qubits), range(qubits)[::-1]
        for wire, angle in zip(wires, row, strict=True):
            circuit.ry(wire, theta=angle)
        for number, matrices in enumerate(rot_matrices(weights)):
            for wire, matrix in zip(wires, matrices, strict=True):
                circuit.any(wire, unitary=matrix)
            for control, target in ring(number, qubits):
                circuit.cnot(wires[control], wires[target])
        return circuit.state()

    return plain_z(jax.vmap(state)(x))


def triton_qml_step(weights: np.ndarray, x: np.ndarray, fused: int = 3) -> Callable[[], Any]:
    """The whole step in PyTorch, with the rotations of `fused` qubits in each kernel."""
    import torch
    from triton_qml.simulator import FunctionalQuantumSimulator

    layers, qubits, _ = weights.shape
    simulator = FunctionalQuantumSimulator(qubits)
    start = torch.tensor(np.asarray(plain_start(x))).cuda()
    signs = torch.tensor(np.asarray(z_signs(qubits, np.float32))).cuda()
    angles = {
        place: torch.tensor([value], device="cuda", requires_grad=True)
        for place, value in np.ndenumerate(weights)
    }

    def step() -> tuple[Any, Any]:
        states = start.clone()
        for number in range(layers):
            gates = [
                [name, wire, angles[number, wire, k]]
                for wire in range(qubits)
                for k, name in enumerate(["rz", "ry", "rz"])
            ]
            for first in range(0, len(gates), 3 * fused):
                group = gates[first : first + 3 * fused]
                states = simulator.apply_1q2q_pauli_rotation_gate_sequence(states, group)
            states = simulator.apply_fused_cnot_gate(states, [*map(list, ring(number, qubits))])
        loss = ((states.real**2 + states.imag**2) @ signs).square().mean()
        parts = torch.autograd.grad(loss, [*angles.values()])
        return loss.item(), torch.stack([part.reshape(()) for part in parts]).cpu().numpy()

    return step
