"""Samples clipped about one centre at one τ, and the moments of their means.

Everything here takes NumPy or JAX arrays with any batch axes, under free rank promotion.
"""

import math
from typing import NamedTuple

import numpy as np

from .._estimators.mean import MeanFit, fit_mean
from .._estimators.regression import fit_regression
from .._inference.skewness import RESTORED
from .._model.problem import Problem, Settings, Status
from .._numerics.rows import dot, weigh
from .._runtime.precision import AnyArray, namespace


class Sample(NamedTuple):
    """Values on the last axis, their counts, and covariates of shape (..., n, k)."""

    y: AnyArray
    counts: AnyArray | None = None
    X: AnyArray | None = None

    @property
    def n(self) -> AnyArray:
        if self.counts is None:
            return namespace(self.y).asarray(self.y.shape[-1], self.y.dtype)
        return self.counts.sum(axis=-1)

    def observed(self, values: AnyArray) -> AnyArray:
        """Rows that do not count may hold anything, so this puts 0 there."""
        return (
            values if self.counts is None else namespace(values).where(self.counts != 0, values, 0)
        )

    def average(self, values: AnyArray) -> AnyArray:
        return weigh(values, self.counts).sum(axis=-1) / self.n


class Moments(NamedTuple):
    """Of one sample's clipped residuals, in units of τ. The powers are about their own mean."""

    n: AnyArray
    mean: AnyArray
    second: AnyArray
    third: AnyArray
    sixth: AnyArray


class Clipped(NamedTuple):
    """One or two samples.

    Attributes:
        center, unit: the pooled tuning-free mean, and τ or what stands in for a τ of 0 or ∞.
        residuals: each sample's, in that unit, less any covariates' part.
        pulls: how far each row moves the estimate, relative to its share of a plain mean.
        n_slopes: the degrees of freedom that the covariates took.
    """

    samples: tuple[Sample, ...]
    center: AnyArray
    tau: AnyArray
    unit: AnyArray
    residuals: tuple[AnyArray, ...]
    pulls: tuple[AnyArray | None, ...]
    n_slopes: AnyArray | int
    status: AnyArray

    def deviations(self, index: int, bound: float) -> tuple[AnyArray, AnyArray]:
        """A sample's residuals within ±bound, less their mean; and that mean."""
        sample = self.samples[index]
        values = self.residuals[index].clip(-bound, bound)
        mean = sample.average(values)
        values -= mean[..., None]
        return sample.observed(values), mean

    def moments(self, bound: float) -> tuple[Moments, ...]:
        def of(index: int) -> Moments:
            sample, (values, mean) = self.samples[index], self.deviations(index, bound)
            values = weigh(values, self.pulls[index])
            powers = values * values
            second = sample.average(powers)
            powers *= values
            third = sample.average(powers)
            powers *= powers
            return Moments(sample.n, mean, second, third, sample.average(powers))

        return tuple(map(of, range(len(self.samples))))

    def kept_and_restored(self) -> tuple[tuple[Moments, ...], tuple[Moments, ...]]:
        return self.moments(1.0), self.moments(RESTORED)


def joined(parts: list[AnyArray], axis: int) -> AnyArray:
    """The arrays end to end along an axis counted from the last, with their batches broadcast."""
    xp, batch = namespace(*parts), np.broadcast_shapes(*(part.shape[:axis] for part in parts))
    whole = [xp.broadcast_to(part, batch + part.shape[axis:]) for part in parts]
    return whole[0] if len(whole) == 1 else xp.concatenate(whole, axis)


def pooled(samples: tuple[Sample, ...]) -> Sample:
    xp, counts, X = namespace(samples[0].y), None, None
    if any(sample.counts is not None for sample in samples):
        ones = [xp.ones(sample.y.shape[-1], sample.y.dtype) for sample in samples]
        counts = joined([weigh(v, s.counts) for v, s in zip(ones, samples, strict=True)], -1)
    if samples[0].X is not None:
        X = joined([sample.X for sample in samples], -2)
    return Sample(joined([sample.y for sample in samples], -1), counts, X)


def product(a: AnyArray, b: AnyArray) -> AnyArray:
    return a @ b if namespace(a, b) is np else dot(a, b)


def least_squares(columns: AnyArray, y: AnyArray, weights: AnyArray | None) -> tuple[AnyArray, ...]:
    """Slopes on the columns, of shape (..., k, n), and residuals: rough, but compiling nothing."""
    xp, largest = namespace(columns, y), abs(columns).max(axis=-1, keepdims=True)
    scales = xp.where(largest > 0, largest, 1)
    columns = xp.nan_to_num(columns / scales)
    weighted = columns if weights is None else columns * weights[..., None, :]
    inverse = xp.linalg.pinv(product(weighted, columns.swapaxes(-1, -2)), hermitian=True)
    slopes = product(inverse, product(weighted, y[..., None]))
    return (slopes / scales)[..., 0], y - (columns * slopes).sum(axis=-2)


def _without_covariates(
    samples: tuple[Sample, ...], whole: Sample, n_slopes: AnyArray | int
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The values less the covariates' part, each row's pull, and the regression's status.

    Two samples are brought to the covariates' pooled mean, and one sample to 0.
    """
    xp = namespace(whole.y)
    X: AnyArray = whole.X
    columns, of_two = X.swapaxes(-1, -2), len(samples) == 2
    rows = Sample(columns, None if whole.counts is None else whole.counts[..., None, :])
    columns = rows.observed(columns)
    if of_two:
        columns = columns - rows.average(columns)[..., None]
    X = columns.swapaxes(-1, -2)
    in_first = (xp.arange(X.shape[-2]) < samples[0].y.shape[-1]).astype(X.dtype)
    design = joined([X, in_first[:, None]], -1) if of_two else X
    fit = fit_regression(Problem(whole.y, design, whole.counts), Settings())
    explained = product(fit.coef[..., None, : X.shape[-1]], columns)[..., 0, :]

    # By Frisch, Waugh and Lovell, the rows count as the residuals of the estimate's own column.
    own = in_first - whole.average(in_first)[..., None] if of_two else in_first
    rest = whole.observed(least_squares(columns, own, whole.counts)[1])
    squares = weigh(rest * rest, whole.counts).sum(axis=-1, keepdims=True)
    unadjusted = weigh(own * own, whole.counts).sum(axis=-1, keepdims=True)
    is_confounded = squares < xp.finfo(X.dtype).eps ** 0.5 * unadjusted
    df = (whole.n - len(samples))[..., None]
    inflation = xp.sqrt(df / xp.maximum(df - xp.asarray(n_slopes, X.dtype)[..., None], 1))
    pulls = xp.where(is_confounded, xp.nan, rest / squares) * inflation
    return whole.y - explained, pulls, fit.status


def _pooled_fit(
    samples: tuple[Sample, ...], whole: Sample, adjusted: AnyArray, z_factor: float
) -> MeanFit:
    """The mean of the adjusted values, by the z of the raw ones, which allows for rare events."""
    xp, fit = namespace(whole.y), fit_mean(Problem(whole.y, counts=whole.counts), Settings())
    # A small sample that lies far from the other must not be clipped whole.
    most = xp.maximum(xp.minimum(samples[0].n, samples[-1].n), 1) / 2
    if xp is np:
        is_within = bool(np.all(fit.z <= most))
    else:  # A traced z is known only to be at most log n.
        least = min(sample.y.shape[-1] for sample in samples)
        is_within = whole.counts is None and math.log(whole.y.shape[-1]) <= least / 2
    if is_within and z_factor == 1 and adjusted is whole.y:
        return fit
    z = xp.minimum(z_factor * fit.z, most)
    return fit_mean(Problem(adjusted, counts=whole.counts, z=z), Settings())


def clipped(
    samples: tuple[Sample, ...], n_slopes: AnyArray | None = None, z_factor: float = 1
) -> Clipped:
    """The samples, clipped about one centre at `z_factor` times the pooled mean's default z.

    `n_slopes` is the number of covariates that are not 0, if that is not all of them.
    """
    xp, whole = namespace(samples[0].y), pooled(samples)
    y, status, pulls = whole.y, np.int32(Status.CONVERGED), None
    if n_slopes is None:
        n_slopes = 0 if whole.X is None else whole.X.shape[-1]
    if whole.X is not None:
        y, pulls, status = _without_covariates(samples, whole, n_slopes)
    fit = _pooled_fit(samples, whole, y, z_factor)
    residuals = whole.observed(y - fit.mean[..., None])
    unit, has_scale = fit.tau, (fit.tau > 0) & (fit.tau < math.inf)
    if xp is not np or not has_scale.all():
        largest = abs(residuals).max(axis=-1)
        unit = xp.where(has_scale, unit, xp.where(largest > 0, largest, 1))
    residuals *= (1 / unit)[..., None]

    first = samples[0].y.shape[-1]
    parts = (slice(first), slice(first, None))[: len(samples)]
    shares = [sign * sample.n[..., None] for sign, sample in zip((1, -1), samples, strict=False)]
    status = xp.maximum(status, fit.status)
    return Clipped(
        samples,
        fit.mean,
        fit.tau,
        unit,
        tuple(residuals[..., part] for part in parts),
        tuple(
            None if pulls is None else pulls[..., p] * s for p, s in zip(parts, shares, strict=True)
        ),
        n_slopes,
        # Ties and redundant covariates do no harm here.
        xp.where(status < Status.MAX_ITER, np.int32(Status.CONVERGED), status),
    )
