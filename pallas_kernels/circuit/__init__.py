"""Kernels that run circuits as phases and Hadamard transforms, and read Pauli products out."""
