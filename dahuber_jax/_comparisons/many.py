"""Tests of many means at once, at a given false discovery rate."""

import dataclasses
from collections.abc import Hashable
from dataclasses import field
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._estimators.array_functions import run_on_arrays
from .._estimators.fits import STATIC
from .._estimators.reporting import reported
from .._inference.results import labelled_frame
from .._inference.student import two_sided_pvalue
from .._inputs.frames import column_names
from .._inputs.kinds import Data
from .._inputs.options import check_choice
from .._model.problem import Status
from .._runtime.precision import AnyArray, is_traced, namespace
from .evidence import Test, credibility, mean_test, ratio, studentized
from .factors import with_latent_factors
from .moments import Sample, clipped
from .reading import data_of, read_samples

if TYPE_CHECKING:
    import pandas

LATENT_LIMIT = 5000  # On the lesser of rows and columns, whose cube the eigenvectors cost.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MultipleTests:
    """A test for each column. The arrays have the batch axes, and then one for the columns.

    Attributes:
        estimate: the mean, or the difference of two, less the factors' part.
        stderr: its standard error.
        pvalue: two-sided, for a true value of 0.
        qvalue: the least false discovery rate at which the column is rejected.
        rejected: whether that is at most `fdr`.
        status: `CONVERGED`, `MAX_ITER` or `NONFINITE`. A column that fails is not counted.
        n_factors: how many factors were taken out. It has only the batch axes.
        feature_names: the columns' names, if X had any.
    """

    estimate: AnyArray
    stderr: AnyArray
    pvalue: AnyArray
    qvalue: AnyArray
    rejected: AnyArray
    status: AnyArray
    n_factors: AnyArray
    feature_names: tuple[Hashable, ...] | None = field(default=None, metadata=STATIC, repr=False)

    @property
    def converged(self) -> AnyArray:
        return self.status < int(Status.MAX_ITER)

    def to_frame(self) -> "pandas.DataFrame":
        """A pandas table with a labelled row for each column."""
        fields = ("estimate", "stderr", "pvalue", "qvalue", "rejected")
        names = self.feature_names or tuple(range(np.shape(self.pvalue)[-1]))
        return labelled_frame({name: getattr(self, name) for name in fields}, names)


def step_up(pvalues: AnyArray) -> AnyArray:
    """Benjamini and Hochberg's q-values along the last axis. NaN is no test, and stays NaN."""
    xp, is_test = namespace(pvalues), pvalues == pvalues
    order = xp.argsort(xp.where(is_test, -pvalues, -xp.inf), axis=-1)  # NaN, then the largest.
    ranks = xp.arange(pvalues.shape[-1], 0, -1, dtype=pvalues.dtype)
    n_tests = is_test.sum(axis=-1, keepdims=True, dtype=pvalues.dtype)
    scaled = xp.fmin(xp.take_along_axis(pvalues, order, -1) * n_tests / ranks, 1)
    rising = xp.minimum.accumulate(scaled, axis=-1)
    return xp.where(is_test, xp.take_along_axis(rising, xp.argsort(order, axis=-1), -1), xp.nan)


def _adverse_skewness(test: Test, sign: AnyArray) -> AnyArray:
    """The skewness that works against each column's claim, judged from all the columns.

    A false discovery is typically a column that has missed its own tail, and so shows too little
    skewness. This takes the largest of its own, the mean over all columns, and the mean over those
    that lean its way; the first and last only as far as they exceed noise.
    """
    xp, is_test = namespace(sign), test.kept.variance > 0

    def mean_over(chosen: AnyArray, values: AnyArray) -> AnyArray:
        count = chosen.sum(axis=-1, keepdims=True, dtype=values.dtype)
        return ratio(xp.where(chosen, values, 0).sum(axis=-1, keepdims=True), count)

    own = test.skewness
    alike = xp.where(
        own > 0, mean_over(is_test & (own > 0), own), mean_over(is_test & (own < 0), own)
    )
    # Noise alone gives a squared z score of 1, and plain skewness one of 2 or more.
    alike = alike * xp.clip(mean_over(is_test, test.asymmetry) - 1, 0, 1)
    shared = xp.maximum(xp.maximum(-sign * mean_over(is_test, own), -sign * alike), 0)
    # A sample's skewness cannot exceed 1 on this scale, and so falls short of a large one.
    shared = shared / xp.maximum(1 - shared**2, 0.1)
    return xp.maximum(shared, -sign * own * credibility(test.asymmetry))


def _tests(is_latent: bool, samples: tuple[Sample, ...], fdr: AnyArray) -> MultipleTests:
    xp, data = namespace(samples[0].y), clipped(samples)
    n_factors = xp.asarray(data.n_slopes)
    if is_latent:
        samples, n_factors = with_latent_factors(data)
        if samples[0].X is not None:
            data = clipped(samples, n_factors[..., None].astype(data.unit.dtype))
    test = mean_test(data)
    is_high = test.kept.gap > 0
    end = jax.tree.map(lambda high, low: xp.where(is_high, high, low), test.high, test.low)
    # Far in the tail a correction for favourable skewness cannot be trusted.
    statistic = end._replace(skewness=0 * end.skewness).statistic()
    growth = _adverse_skewness(test, xp.sign(test.kept.gap)) * xp.sqrt(end.variance)
    statistic = xp.minimum(statistic, studentized(end.gap, end.variance + growth * abs(end.gap)))

    pvalue = two_sided_pvalue(xp.maximum(statistic, 0), xp.maximum(test.df, 1))
    pvalue = xp.where(test.df > 0, xp.maximum(pvalue, xp.finfo(pvalue.dtype).tiny), 1)
    stderr = xp.where(test.df > 0, xp.sqrt(test.kept.variance), xp.inf)
    status = xp.where(xp.isnan(test.kept.gap), np.int32(Status.NONFINITE), data.status)
    estimate, stderr, pvalue = (
        xp.where(status == Status.NONFINITE, xp.nan, value)
        for value in (data.unit * test.kept.gap, data.unit * stderr, pvalue)
    )
    qvalue = step_up(pvalue)
    n_factors = xp.broadcast_to(n_factors, pvalue.shape[:-1]).astype(np.int32)
    return MultipleTests(estimate, stderr, pvalue, qvalue, qvalue <= fdr, status, n_factors)


def multiple_tests(
    X: Data,
    Y: Data | None = None,
    *,
    factors: Any = None,
    fdr: float = 0.05,
    nan_policy: str = "propagate",
) -> MultipleTests:
    """Test whether each column's mean is 0, or is the same in two samples.

    Args:
        X, Y: the samples, of shape (..., n, d), with the same columns.
        factors: common factors, whose part is taken out of each column's mean and variance.
            "latent" estimates them, and assumes that most of the true values are 0. Known ones
            are an array of shape (..., n, k), and the test is of the mean where they are 0; for
            two samples they are as the `covariates` of `compare`.
        fdr: the false discovery rate, for Benjamini and Hochberg's rule.
        nan_policy: as in `huber_mean`, for each column by itself.

    >>> import numpy as np, dahuber_jax as dh
    >>> X = np.random.default_rng(0).standard_t(3, (100, 200))
    >>> X[:, :3] += 2
    >>> print(np.flatnonzero(dh.multiple_tests(X).rejected))
    [0 1 2]
    """
    if not is_traced(fdr) and not 0 < fdr < 1:
        raise ValueError(f"`fdr` must be between 0 and 1, such as 0.05, not {fdr}.")
    is_latent = isinstance(factors, str)
    if is_latent:
        check_choice("factors", factors, ("latent",))
    given = {"X": X} if Y is None else {"X": X, "Y": Y}
    known = ("factors", None if is_latent else factors)
    samples = read_samples(given, -2, known, None, nan_policy, by_column=True)
    widths, n = [sample.y.shape[-2] for sample in samples], sum(s.y.shape[-1] for s in samples)
    if widths[0] != widths[-1]:
        raise ValueError(f"`X` has {widths[0]} columns, but `Y` has {widths[1]}.")
    if is_latent and min(n, widths[0]) > LATENT_LIMIT:
        raise ValueError(
            f"Latent factors need at most {LATENT_LIMIT:,} rows or at most as many columns, but "
            f"there are {n:,} and {widths[0]:,}. Pass the factors as an array."
        )
    result = run_on_arrays(_tests, is_latent, data_of(samples), samples, fdr)
    return reported(dataclasses.replace(result, feature_names=column_names(X)))
