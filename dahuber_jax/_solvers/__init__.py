"""Solvers for one problem, and the derivatives of their solutions."""
