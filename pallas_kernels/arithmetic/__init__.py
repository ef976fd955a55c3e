"""Arithmetic that the kernels share with each other and with the plain-XLA forms."""
