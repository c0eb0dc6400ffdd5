"""Losses and gradient transformations for training with optax."""

from .loss import adaptive_huber_loss, robust_aggregate

__all__ = ["adaptive_huber_loss", "robust_aggregate"]
