"""The public estimators, each beside its result."""
