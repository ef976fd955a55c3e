"""The PennyLane device `qdp_jax.qubit`. Unlike the presets, it imports PennyLane."""
