"""The difference and the lift of two means."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._estimators.array_functions import run_on_arrays
from .._estimators.reporting import reported
from .._inference.ends import where_determined
from .._inference.results import Inference, labelled_frame
from .._inference.student import CriticalValue, critical_value, two_sided_pvalue
from .._inputs.data import Axis
from .._inputs.frames import column_names, is_table
from .._inputs.kinds import Data, Numbers
from .._model.problem import Status
from .._runtime.precision import AnyArray, namespace
from .evidence import Evidence, Test, mean_test, ratio
from .moments import Clipped, Sample, clipped
from .reading import data_of, read_samples

if TYPE_CHECKING:
    import pandas

# Most of the bias of clipping cancels in a difference, so it can clip more than one mean does. At 2
# the errors are smaller still, but arms of very unequal skew reject over a point more than Welch's.
_Z_FACTOR = 1.5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Comparison:
    """Two means compared. Each array has the batch axes.

    Attributes:
        difference: a − b.
        lift: a/b − 1. It has the same p-value. If b may be 0, an end of the interval is infinite.
        mean_a, mean_b: the two means, at the covariates' pooled mean.
        tau: the one threshold of both samples.
        status: `CONVERGED`, `MAX_ITER` or `NONFINITE`.
    """

    difference: Inference
    lift: Inference
    mean_a: AnyArray
    mean_b: AnyArray
    tau: AnyArray
    status: AnyArray

    @property
    def converged(self) -> AnyArray:
        return self.status < int(Status.MAX_ITER)

    def to_frame(self) -> "pandas.DataFrame":
        """A pandas table of numbers, with a row for each difference and each lift."""
        both = (self.difference, self.lift)
        columns = {
            name: np.stack([getattr(result, name) for result in both], axis=-1)
            for name in (*Inference._fields, "df")
        }
        return labelled_frame(columns, ("difference", "lift"), self.difference.groups)


def _level(data: Clipped, mean: AnyArray) -> AnyArray:
    """A sample's mean in units of τ, from that of its residuals. A sample of zeros gets 0."""
    xp, center = namespace(mean), data.center / data.unit
    return xp.where(
        abs(center + mean) <= 64 * xp.finfo(mean.dtype).eps * abs(center), 0, center + mean
    )


def _lift_end(data: Clipped, end: Evidence, reach: AnyArray, sign: AnyArray, side: int) -> AnyArray:
    """The lower end of a/b − 1, for `side` 1, or the upper for −1; `sign` is that of b.

    By Fieller's method: a − (1 + lift) b is as far from 0, in standard errors, as the difference
    is from its own end. So the two intervals leave out 0 together.
    """
    xp = namespace(reach)
    gap, b = side * end.gap, sign * _level(data, end.means[1])
    # A sample with no events shows no variance, so it takes that of the events that it may lack.
    rounding = xp.finfo(b.dtype).eps * sum(end.variances)
    of_a, of_b = (
        xp.where(variance > rounding, variance, reach / 2 / sample.n)
        for variance, sample in zip(end.variances, data.samples, strict=True)
    )
    share = reach**2 * ratio(of_b, of_a + of_b)
    # The end solves (gap − lift · b)² = reach² + 2 lift · share + lift² · share.
    square, linear, constant = b * b - share, gap * b + share, gap * gap - reach**2
    root = xp.sqrt(xp.maximum(linear**2 - square * constant, 0))
    # Where b may be 0, only the end on the side of 0 that a is not on can be finite.
    is_bounded = (square > 0) | ((side * (gap + b) > 0) & (linear**2 > square * constant))
    lift = xp.where(
        side * linear > 0, constant / (linear + side * root), (linear - side * root) / square
    )
    return xp.where(is_bounded, lift, -side * xp.inf)


def _lift(data: Clipped, test: Test, quantile: AnyArray, difference: Inference) -> Inference:
    xp, kept = namespace(quantile), test.kept
    b = _level(data, kept.means[1])
    sign = xp.where(b < 0, -xp.ones_like(b), 1)
    estimate = kept.gap / b
    stderr = xp.sqrt(kept.variances[0] + (1 + estimate) ** 2 * kept.variances[1]) / abs(b)

    def end(side: int, own: Evidence, other: Evidence) -> AnyArray:
        # A negative b turns the difference's ends round.
        chosen = jax.tree.map(lambda u, v: xp.where(b < 0, v, u), own, other)
        return _lift_end(data, chosen, xp.maximum(chosen.reach(quantile), 0), sign, side)

    lower, upper = end(1, test.high, test.low), end(-1, test.low, test.high)
    ends = xp.fmin(lower, estimate), xp.fmax(upper, estimate)
    result = where_determined(Inference(estimate, difference.stderr, *ends, difference.pvalue))
    is_unknown = xp.isinf(difference.stderr) | (b == 0)
    return result._replace(stderr=xp.where(is_unknown, xp.inf, stderr), df=difference.df)


def _compare(_: None, samples: tuple[Sample, Sample], critical: CriticalValue) -> Comparison:
    data = clipped(samples, z_factor=_Z_FACTOR)
    xp, test = namespace(data.center), mean_test(data)
    df, gap = xp.maximum(test.df, 1), test.kept.gap
    quantile = critical(df)
    lower = xp.minimum(test.high.gap - test.high.reach(quantile), gap)
    upper = xp.maximum(test.low.reach(quantile) - test.low.gap, gap)
    stderr = xp.where(test.df > 0, xp.sqrt(test.kept.variance), xp.inf)
    scaled = (data.unit * value for value in (gap, stderr, lower, upper))
    difference = Inference(*scaled, two_sided_pvalue(test.statistic(), df), df=test.df)
    results = (
        where_determined(difference),
        _lift(data, test, quantile, difference),
        *(data.unit * _level(data, mean) for mean in test.kept.means),
    )
    status = xp.where(xp.isnan(gap), np.int32(Status.NONFINITE), data.status)
    difference, lift, mean_a, mean_b = jax.tree.map(
        lambda leaf: xp.where(status == Status.NONFINITE, xp.nan, leaf), results
    )
    return Comparison(difference, lift, mean_a, mean_b, data.tau, status)


def compare(
    a: Data,
    b: Data,
    *,
    axis: Axis = None,
    covariates: Any = None,
    level: float = 0.95,
    counts: Numbers | None = None,
    nan_policy: str = "propagate",
) -> Comparison:
    """The difference and the lift of two means, such as the arms of an A/B test.

    Both samples are clipped about one centre at one τ. Their sizes, variances and skewness may
    differ.

    Args:
        a, b: the two independent samples; b is the control.
        axis: the axes that hold one sample, as in `jnp.mean`. The others are a batch.
        covariates: a pair, with an array of shape (..., n, k) for each sample; or one array with
            a's rows and then b's. They are regressed out with pooled slopes, which narrows the
            intervals. The treatment must not affect them.
        level: the intervals' coverage.
        counts: a pair, with how many times each value of each sample occurs.
        nan_policy: as in `huber_mean`.

    >>> import numpy as np, dahuber_jax as dh
    >>> rng = np.random.default_rng(0)
    >>> result = dh.compare(1.5 * rng.lognormal(0, 1.5, 2000), rng.lognormal(0, 1.5, 8000))
    >>> print(result.lift.lower < 0.5 < result.lift.upper, result.difference.pvalue < 0.001)
    True True
    """
    critical = critical_value(float(level))
    samples = read_samples({"a": a, "b": b}, axis, ("covariates", covariates), counts, nan_policy)
    result = run_on_arrays(_compare, None, data_of(samples), samples, critical)
    by_column = (
        is_table(a) and axis in (0, -2) and np.shape(result.tau) == (len(column_names(a) or ()),)
    )
    groups = column_names(a) if by_column else None
    labelled = {
        name: getattr(result, name)._replace(names=(name,), groups=groups)
        for name in ("difference", "lift")
    }
    return reported(dataclasses.replace(result, **labelled))
