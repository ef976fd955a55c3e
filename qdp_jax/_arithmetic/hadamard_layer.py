"""The Hadamard transform in plain XLA."""

import jax
import jax.numpy as jnp

from qdp_jax._arithmetic.hadamard import hadamard_signs

# Bits that one matrix product transforms.
_HADAMARD_BITS = 5


def hadamard_layer(states: jax.Array) -> jax.Array:
    """A Hadamard on every qubit of (rows, 2**n) complex states."""
    qubits = states.shape[1].bit_length() - 1
    planes = jnp.stack([states.real, states.imag])
    groups = -(-qubits // _HADAMARD_BITS)
    for group in range(groups):
        bits = (qubits + group) // groups
        matrix = hadamard_signs(bits).astype(planes.dtype)
        # Each product moves the bits it transforms from the top of the index to the bottom.
        planes = planes.reshape(2 * len(states), 1 << bits, -1)
        planes = jnp.einsum("sgr,gh->srh", planes, matrix, precision="highest")
    re, im = planes.reshape(2, *states.shape) * 2 ** (-qubits / 2)
    return jax.lax.complex(re, im)
