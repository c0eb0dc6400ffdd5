"""Where and how work runs: precision, batching, threads and compiled programs."""
