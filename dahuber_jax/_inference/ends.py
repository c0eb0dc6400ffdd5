"""Intervals and p-values that allow for bias and skewness, on NumPy or JAX arrays."""

from typing import NamedTuple

from .._runtime.precision import namespace
from .results import Inference
from .skewness import hall_inverse, hall_transform
from .student import CriticalValue, Values, two_sided_pvalue

_LARGEST_T = 1e12  # Its cube fits in float32.


class Spread(NamedTuple):
    """How far an estimate may be from the truth. Every field has the estimate's shape.

    Attributes:
        stderr: the one to report; infinite if the data does not determine the estimate.
        down, up: the sums of the clipped parts that would lower it, and raise it.
        down_stderr, up_stderr, restored_stderr: with either of those parts restored, or both.
        skewness: of the estimate with both restored.
    """

    stderr: Values
    down: Values
    down_stderr: Values
    up: Values
    up_stderr: Values
    restored_stderr: Values
    skewness: Values
    df: Values


def _ratio(value: Values, stderr: Values) -> Values:
    xp = namespace(value, stderr)
    ratio = xp.clip(value / xp.where(stderr > 0, stderr, 1), -_LARGEST_T, _LARGEST_T)
    return xp.where(stderr == 0, xp.sign(value) * _LARGEST_T, ratio)


def hall_ends(estimate: Values, s: Spread, quantile: Values) -> tuple[Values, Values]:
    restored = estimate + (s.down + s.up)
    lower, upper = (hall_inverse(x, s.skewness) for x in (quantile, -quantile))
    return restored - s.restored_stderr * lower, restored - s.restored_stderr * upper


def hall_statistic(estimate: Values, s: Spread) -> Values:
    return hall_transform(_ratio(estimate + (s.down + s.up), s.restored_stderr), s.skewness)


def least_statistic(estimate: Values, s: Spread) -> Values:
    """The largest quantile at which `intervals` would leave out 0."""
    xp, hall = namespace(estimate, *s), hall_statistic(estimate, s)
    above = xp.minimum(_ratio(estimate + s.down, s.down_stderr), hall)
    below = xp.maximum(_ratio(estimate + s.up, s.up_stderr), hall)
    return xp.maximum(xp.maximum(above, -below), 0)


def intervals(estimate: Values, s: Spread, critical: CriticalValue) -> Inference:
    """The union of two intervals: Student's with each end's clipped parts restored, and Hall's.

    Hall's alone covers too rarely on symmetric heavy tails, where the sample's skewness is noise.
    """
    xp, quantile = namespace(estimate, *s), critical(s.df)
    lower, upper = hall_ends(estimate, s, quantile)
    lower = xp.minimum(lower, estimate + s.down - quantile * s.down_stderr)
    upper = xp.maximum(upper, estimate + s.up + quantile * s.up_stderr)
    pvalue = two_sided_pvalue(least_statistic(estimate, s), s.df)
    return where_determined(Inference(estimate, s.stderr, lower, upper, pvalue, df=s.df))


def where_determined(result: Inference) -> Inference:
    """The result, with the whole line as the interval wherever the standard error is infinite.

    A p-value that has underflowed becomes the least positive number.
    """
    xp = namespace(result.stderr)
    unknown = xp.isinf(result.stderr)
    return result._replace(
        lower=xp.where(unknown, -xp.inf, result.lower),
        upper=xp.where(unknown, xp.inf, result.upper),
        pvalue=xp.where(unknown, 1, xp.maximum(result.pvalue, xp.finfo(result.pvalue.dtype).tiny)),
    )
