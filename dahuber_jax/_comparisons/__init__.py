"""Comparisons of two samples, and tests of many means at once."""

from .many import MultipleTests, multiple_tests
from .two_samples import Comparison, compare

__all__ = ["Comparison", "MultipleTests", "compare", "multiple_tests"]
