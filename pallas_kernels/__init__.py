"""Pallas kernels, lowered to Triton for NVIDIA and AMD GPUs."""
