"""Layer 2: solvers for one problem, and the equations that they solve."""
