"""Monte Carlo studies and their summaries."""

from .errors import summarize_errors
from .running import Chunk, simulate, simulate_chunks

__all__ = ["Chunk", "simulate", "simulate_chunks", "summarize_errors"]
