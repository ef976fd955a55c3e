"""Classical data to quantum state vectors in JAX."""
