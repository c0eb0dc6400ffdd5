"""What is estimated: the losses, τ, the design and the estimating equations."""
