"""One module a suite; see `benchmarks.__main__`."""
