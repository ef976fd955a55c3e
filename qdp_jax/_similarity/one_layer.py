"""The Bloch vectors of e^(iθ) H |0⟩ for a quadratic θ, computed without the state."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from qdp_jax._arithmetic.polynomials import pair_index, take
from qdp_jax._arithmetic.turns import phasor, phasor_change
from qdp_jax._encodings.families.diagonal import Diagonal


def one_layer_vectors(encoding: Diagonal, real: np.dtype, x: jax.Array) -> jax.Array:
    """(rows, n, 3), from ⟨X_k⟩ + i⟨Y_k⟩ = e^(i a_k) Π_j (1 + e^(i J_kj)) / 2, and ⟨Z_k⟩ = 0."""
    qubits = encoding.qubits(x.shape[1])
    terms = _term_phasors(encoding, real, x)[:, -(qubits * (qubits + 1) // 2) :]
    own, step = np.arange(qubits)[:, None], np.arange(1, qubits)
    pairs = take(terms[:, qubits:], pair_index(own, (own + step) % qubits, qubits))
    coherence = terms[:, :qubits] * jnp.prod((1 + pairs) / 2, -1)
    re, im, zero = coherence.real, coherence.imag, jnp.zeros(coherence.shape, real)
    return jnp.stack([zero, -im, re] if encoding.final_hadamard else [re, im, zero], -1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _term_phasors(encoding: Diagonal, real: np.dtype, x: jax.Array) -> jax.Array:
    """e^(i t) for each term t. Turns give its value, and radians its derivative."""
    value = phasor(encoding.turns(x, real).terms)
    return jax.lax.complex(value.re, value.imag)


@_term_phasors.defjvp
def _term_phasors_jvp(
    encoding: Diagonal, real: np.dtype, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    value = _term_phasors(encoding, real, *primals)
    change = jax.jvp(encoding.radians, primals, tangents)[1].terms.astype(real)
    return value, phasor_change(value, change)
