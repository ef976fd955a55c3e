"""Pallas kernels, lowered to Triton for NVIDIA and AMD GPUs. Not a public API.

`pairs`, `scaling`, `turns` and `tiles` import nothing of Pallas, so the plain-XLA forms can share
their arithmetic where Triton is missing.
"""
