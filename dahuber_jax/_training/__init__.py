"""Losses and gradient transformations for training with optax."""

from .aggregate import AggregateState, robust_aggregate
from .loss import adaptive_huber_loss, whole_sample_loss
from .state import TauState, init_tau

__all__ = [
    "AggregateState",
    "TauState",
    "adaptive_huber_loss",
    "init_tau",
    "robust_aggregate",
    "whole_sample_loss",
]
