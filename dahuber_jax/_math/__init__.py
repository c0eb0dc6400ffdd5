"""Layer 1: losses, the τ equation, order statistics and the array kernels under them."""
