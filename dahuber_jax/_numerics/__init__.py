"""Sums, medians, root searches and factorisations, which know nothing of the model."""
