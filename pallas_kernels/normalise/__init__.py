"""Kernels for states that are a row over its norm."""
