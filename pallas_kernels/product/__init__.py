"""Kernels for product states."""
