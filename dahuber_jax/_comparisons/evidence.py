"""The test of a mean, or of a difference of two, one direction at a time.

Clipping pulls the heavier sample toward the centre. A claim that this bias plainly works against
may use the clipped values, which have less noise. Any other uses values restored up to 5τ.

A small sample of skewed values often misses the tail, and then has a low mean and a low variance
together. So Welch's statistic is also corrected by the skewness of the pooled values.
"""

from typing import NamedTuple

import jax

from .._inference.skewness import hall_inverse, hall_transform
from .._runtime.precision import AnyArray, namespace
from .moments import Clipped, Moments

_LARGEST_T = 1e12  # Its cube fits in float32.


class Evidence(NamedTuple):
    """For the claim that the estimate's true value is high; or, with all signs turned, low.

    Attributes:
        gap: the estimate, in units of τ, turned toward the claim.
        variance: Welch's.
        pooled_variance: the variance if all values came from one law.
        growth: how fast the variance grows as the true value moves against the claim.
        thinness: the pooled estimate's skewness, where it thins the tail that the claim lies in.
        skewness: of the estimate, where both its own values and the pooled ones favour the claim.
        means, variances: of each sample, for a lift.
    """

    gap: AnyArray
    variance: AnyArray
    pooled_variance: AnyArray
    growth: AnyArray
    thinness: AnyArray
    skewness: AnyArray
    means: tuple[AnyArray, ...]
    variances: tuple[AnyArray, ...]

    def statistic(self) -> AnyArray:
        """The quantile of Student's law at which `reach` equals `gap`."""
        xp = namespace(self.gap)
        welch, gap = studentized(self.gap, self.variance), xp.maximum(self.gap, 0)
        score = studentized(gap, self.variance + self.growth * gap)
        pooled = studentized(gap, self.pooled_variance)
        pooled = pooled + self.thinness * (pooled * pooled - 1) / 6  # Cornish and Fisher's term.
        widened = xp.minimum(welch, xp.maximum(score, pooled))
        return xp.where(self.growth > 0, widened, hall_transform(welch, self.skewness))

    def reach(self, quantile: AnyArray) -> AnyArray:
        """How far the interval extends from `gap`, against the claim."""
        xp, stderr = namespace(self.gap), self.variance**0.5

        def solved(quantile: AnyArray, variance: AnyArray) -> AnyArray:
            """The x at which x² = quantile² (variance + growth · x)."""
            shift = quantile**2 * self.growth / 2
            return shift + xp.sqrt(xp.maximum(shift**2 + quantile**2 * variance, 0))

        lifted = quantile + self.thinness / 6
        bent = 2 * lifted / (1 + xp.sqrt(1 + 2 / 3 * self.thinness * lifted))
        pooled = bent * self.pooled_variance**0.5
        # The pooled variance is that at a true value of 0. Beyond 0 it grows as well.
        beyond = solved(bent, self.pooled_variance - self.growth * self.gap)
        pooled = xp.where(pooled > self.gap, beyond, pooled)
        widened = xp.maximum(quantile * stderr, xp.minimum(solved(quantile, self.variance), pooled))
        return xp.where(self.growth > 0, widened, stderr * hall_inverse(quantile, self.skewness))


class Test(NamedTuple):
    """The clipped estimate, and the evidence for either claim.

    Attributes:
        df: Satterthwaite's, or those of equal variances if they are fewer. 0 if there are none.
        skewness: of the restored estimate, by its own values.
        asymmetry: the squared z score of the clipped third moment, or of the difference of two.
    """

    kept: Evidence
    high: Evidence
    low: Evidence
    df: AnyArray
    skewness: AnyArray
    asymmetry: AnyArray

    def statistic(self) -> AnyArray:
        xp = namespace(self.df)
        return xp.maximum(
            xp.where(self.kept.gap > 0, self.high.statistic(), self.low.statistic()), 0
        )


def ratio(numerator: AnyArray, denominator: AnyArray) -> AnyArray:
    """The quotient, or 0 where the denominator is."""
    xp = namespace(numerator, denominator)
    return xp.where(denominator == 0, 0, numerator / xp.where(denominator == 0, 1, denominator))


def studentized(gap: AnyArray, variance: AnyArray) -> AnyArray:
    xp = namespace(gap, variance)
    return ratio(gap, xp.maximum(xp.sqrt(variance), abs(gap) / _LARGEST_T))


def credibility(squared_z: AnyArray) -> AnyArray:
    """James and Stein's share of an estimate that is not noise."""
    return ratio(namespace(squared_z).maximum(squared_z - 1, 0), squared_z)


def _contrast(values: list[AnyArray]) -> AnyArray:
    return values[0] - values[1] if len(values) == 2 else values[0]


def _cubes(moments: tuple[Moments, ...]) -> AnyArray:
    """The estimate's third moment."""
    return _contrast([m.third / m.n / m.n for m in moments])


def _pooled_slope(kept: tuple[Moments, ...]) -> tuple[AnyArray, AnyArray]:
    """The slope of the estimate's variance in the estimate, if all values came from one law.

    It is 0 for samples of one size. The second result is the share of it that is not noise.
    """
    second, third, sixth = (sum(m.n * m[power] for m in kept) for power in (2, 3, 4))
    slope = ratio(third, second) * _contrast([1 / m.n for m in kept])
    return slope, credibility(ratio(third * third, sixth))


def _evidence(
    moments: tuple[Moments, ...], sign: int, origin: AnyArray, slope: AnyArray, share: AnyArray
) -> Evidence:
    xp = namespace(slope)
    variances = tuple(m.second / xp.maximum(m.n - 1, 1) for m in moments)
    variance: AnyArray = sum(variances)
    pooled = sum(m.n * m.second for m in moments) / xp.maximum(sum(m.n - 1 for m in moments), 1)
    pooled = pooled * sum(1 / m.n for m in moments)
    favourable = xp.minimum(sign * slope, sign * ratio(_cubes(moments), variance))
    return Evidence(
        gap=sign * (origin + _contrast([m.mean for m in moments])),
        variance=variance,
        pooled_variance=pooled,
        growth=xp.maximum(-sign * slope * share, 0),
        thinness=xp.clip(ratio(-sign * slope, xp.sqrt(pooled)), 0, 1),
        skewness=ratio(xp.maximum(favourable, 0), xp.sqrt(variance)),
        means=tuple(m.mean for m in moments),
        variances=variances,
    )


def _degrees_of_freedom(data: Clipped, kept: tuple[Moments, ...], evidence: Evidence) -> AnyArray:
    xp = namespace(evidence.gap)

    def satterthwaite(variances: list[AnyArray]) -> AnyArray:
        shares = [ratio(variance, sum(variances)) for variance in variances]
        inverse = sum(s * s / xp.maximum(m.n - 1, 1) for s, m in zip(shares, kept, strict=True))
        return 1 / inverse

    df = xp.minimum(satterthwaite(list(evidence.variances)), satterthwaite([1 / m.n for m in kept]))
    left = sum(m.n - 1 for m in kept) - data.n_slopes
    is_known = (xp.minimum(kept[0].n, kept[-1].n) > 1) & (left > 0) & ~xp.isnan(evidence.variance)
    return xp.where(is_known, xp.maximum(xp.minimum(df, left), 1), 0)


def mean_test(data: Clipped) -> Test:
    """Of the one sample's mean, or of the first sample's less the second's."""
    xp, (kept, restored) = namespace(data.center), data.kept_and_restored()
    origin = data.center / data.unit if len(kept) == 1 else 0
    slope, share = _pooled_slope(kept)
    lean, restored_lean = (_contrast([m.third for m in each]) for each in (kept, restored))
    asymmetry = ratio(lean * lean, sum(m.sixth / m.n for m in kept))
    # A weaker rule gains power, but passes Welch's error rate where both tails are very heavy.
    is_plain = (asymmetry > 1) & (lean * restored_lean > 0)

    def toward(sign: int) -> Evidence:
        both = (_evidence(moments, sign, origin, slope, share) for moments in (kept, restored))
        return jax.tree.map(lambda a, b: xp.where(is_plain & (sign * lean > 0), a, b), *both)

    estimate, whole = (_evidence(m, 1, origin, slope, share) for m in (kept, restored))
    return Test(
        kept=estimate,
        high=toward(1),
        low=toward(-1),
        df=_degrees_of_freedom(data, kept, estimate),
        skewness=ratio(ratio(_cubes(restored), whole.variance), xp.sqrt(whole.variance)),
        asymmetry=asymmetry,
    )
