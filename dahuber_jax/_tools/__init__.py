"""Layer 4: what is built on the public estimators."""
