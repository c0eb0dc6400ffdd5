"""The one scale of relative weights."""

from .._runtime.precision import AnyArray, namespace


def kish_scaled(weights: AnyArray, counts: AnyArray | None = None) -> AnyArray:
    """The multiple of `weights`, along their last axis, whose sum is Kish's n = (Σw)²/Σw².

    Their squares then have that sum too. Weights of 0 and 1 stay as they are.
    """
    xp = namespace(weights, counts)
    largest = abs(weights).max(axis=-1)[..., None]
    weights = weights / xp.where(largest > 0, largest, 1)  # So that no square leaves the range.
    counted = weights if counts is None else counts * weights
    first, second = abs(counted).sum(axis=-1), (counted * weights).sum(axis=-1)
    return weights * (first / xp.where(second > 0, second, 1))[..., None]
