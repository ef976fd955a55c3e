"""Pallas kernels, lowered to Triton for NVIDIA and AMD GPUs. Not a public API.

Each family of kernels has a folder, whose `tiles.py` chooses how the work is cut up. A tile never
shrinks to fit a small batch: masks cost nothing there, and Triton has crashed on tiles of one
element. On a card that is not `Target.is_large`, every tile keeps within 64 KiB of shared memory
and needs nothing of the L2 cache.

These modules import Pallas, which takes time, so qdp_jax imports them only when it traces a kernel.
"""
