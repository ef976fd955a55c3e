"""Kernel matrices of encoded rows."""
