"""Comparisons of two samples, and tests of many means at once."""

__all__: list[str] = []
