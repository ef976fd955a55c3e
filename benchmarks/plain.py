"""The encodings as an expert would write them in `jax.numpy`, with no checks or range scaling."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np


def _tensor_product(zero: jax.Array, one: jax.Array) -> jax.Array:
    """Two half-size tables, then a single product for each amplitude."""
    qubits = jnp.stack([zero, one], -1).swapaxes(0, 1)

    def join(low: jax.Array, high: jax.Array) -> jax.Array:
        return (high[:, :, None] * low[:, None, :]).reshape(len(low), -1)

    half = len(qubits) // 2
    return join(functools.reduce(join, qubits[:half]), functools.reduce(join, qubits[half:]))


def amplitude(x: jax.Array, qubits: int) -> jax.Array:
    unit = x / jnp.linalg.norm(x, axis=1, keepdims=True)
    return jnp.pad(unit, ((0, 0), (0, 2**qubits - x.shape[1]))).astype(jnp.complex64)


def angle(x: jax.Array, qubits: int) -> jax.Array:
    return _tensor_product(jnp.cos(x), jnp.sin(x)).astype(jnp.complex64)


def basis(index: jax.Array, qubits: int) -> jax.Array:
    return jax.nn.one_hot(index, 2**qubits, dtype=jnp.complex64)


def phase(x: jax.Array, qubits: int) -> jax.Array:
    one = jnp.exp(1j * x) * 0.5**0.5
    return _tensor_product(jnp.full_like(one, 0.5**0.5), one)


def iqp_z(x: jax.Array, qubits: int) -> jax.Array:
    half = jnp.exp(1j * x) / 2
    return _tensor_product(0.5 + half, 0.5 - half)


def iqp(x: jax.Array, qubits: int) -> jax.Array:
    """Phases by matrix products, over tables of half the bits if many; then a butterfly a qubit."""
    couplings = jnp.zeros((len(x), qubits, qubits), x.dtype)
    couplings = couplings.at[:, *np.triu_indices(qubits, 1)].set(x[:, qubits:])
    couplings = couplings.at[:, *np.diag_indices(qubits)].set(x[:, :qubits])
    einsum = functools.partial(jnp.einsum, precision="highest")

    def monomials(index: jax.Array) -> jax.Array:
        return ((index[:, None] >> jnp.arange(qubits)[None]) & 1).astype(x.dtype)

    if qubits <= 12:
        bits, (first, second) = monomials(jnp.arange(2**qubits)), np.triu_indices(qubits, 1)
        theta = einsum("rt,bt->rb", x, jnp.hstack([bits, bits[:, first] * bits[:, second]]))
    else:
        low = monomials(jnp.arange(2 ** (qubits // 2)))
        high = monomials(jnp.arange(2 ** (qubits - qubits // 2)) << qubits // 2)
        theta = einsum("li,rij,hj->rhl", low, couplings, high)
        theta += einsum("li,rij,lj->rl", low, couplings, low)[:, None]
        theta += einsum("hi,rij,hj->rh", high, couplings, high)[:, :, None]
    states = jnp.exp(1j * theta) / 2**qubits
    for k in range(qubits):
        zero, one = jnp.unstack(states.reshape(len(x), -1, 2, 2**k), axis=2)
        states = jnp.stack([zero + one, zero - one], 2)
    return states.reshape(len(x), -1)


def encoder(name: str, qubits: int) -> Callable[[jax.Array], jax.Array]:
    return functools.partial(globals()[name], qubits=qubits)
