"""Benchmarks and the stress test. Run them from the repository root with `python -m`."""
