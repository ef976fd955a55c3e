"""Kernels for states made of phases and Hadamard layers."""
