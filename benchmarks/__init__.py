"""Benchmarks and the soak run. None of this is installed, and none of it runs in CI."""
