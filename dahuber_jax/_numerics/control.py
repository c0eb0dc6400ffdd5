"""Moved to `_runtime/branches.py`."""

from .._runtime.branches import batch_max, choose, in_any_member, stored, when
from .._runtime.policy import policy_for
from .._runtime.unstable import equations_of

__all__ = ["batch_max", "choose", "equations_of", "in_any_member", "on_cpu", "stored", "when"]


def on_cpu() -> bool:
    return policy_for().on_cpu
