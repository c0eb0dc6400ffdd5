"""Layer 3: the front door. Input checks, precision, batching, derivatives and status."""
