"""Benchmarks. Run them with `python -m benchmarks`."""
