"""Arithmetic that the GPU kernels and the plain-XLA forms share."""
