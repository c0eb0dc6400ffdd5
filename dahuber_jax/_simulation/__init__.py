"""Monte Carlo studies and their summaries."""

from .errors import summarize_errors
from .running import Chunk, simulate, simulate_chunks
from .studies import Study, study
from .tables import ErrorTable

__all__ = [
    "Chunk",
    "ErrorTable",
    "Study",
    "simulate",
    "simulate_chunks",
    "study",
    "summarize_errors",
]
