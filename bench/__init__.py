"""Benchmarks, for pytest-benchmark. README.md has the commands and the method."""
