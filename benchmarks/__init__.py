"""Benchmarks and the soak run. None of this is installed, and CI times none of it."""
