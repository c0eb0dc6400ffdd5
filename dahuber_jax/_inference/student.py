"""Student's t distribution at any real degrees of freedom from 1 up, on NumPy or JAX arrays."""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betainc
from jaxtyping import Array, Float

from .._runtime.precision import namespace

Values = Float[Array | np.ndarray, "..."]

_AS_NORMAL = 1e18  # Degrees of freedom that stand in for infinity.
_DEGREE = 15  # Of the series for a quantile: 10 digits at a level of 0.95, and 5 at 1 − 1e-9.
# The trapezoid rule's step and its number of points, for a tail to 6 digits and to 13.
_COARSE, _FINE = (0.3, 48), (0.125, 256)
_FEW = 1024  # SciPy finds more tails than this faster, but takes 0.2 s to import.


def two_sided_pvalue(t: Values, df: Values) -> Values:
    """P(|T| > |t|). The two arrays have one shape and type, or one of them is a scalar."""
    if namespace(t, df) is jnp:
        return _by_quadrature(t, df, *_COARSE)
    if np.broadcast(t, df).size <= _FEW:
        with np.errstate(over="ignore"):
            return _by_quadrature(t, df, *_FINE)
    from scipy.special import stdtr

    return 2 * stdtr(df, -np.abs(t))


def f_pvalue(statistic: Values, rank: Values, df: Values) -> Values:
    """The upper tail of F on `rank` and `df` degrees of freedom."""
    if namespace(statistic, rank, df) is np:
        from scipy.special import fdtrc

        return fdtrc(rank, df, statistic)
    # Past this, the distribution no longer changes, and the incomplete beta function loses digits.
    df = jnp.minimum(df, jnp.finfo(df.dtype).eps ** -0.5)
    return betainc(df / 2, rank / 2, df / (df + rank * statistic))


def _by_quadrature(t: Values, df: Values, step: float, count: int) -> Values:
    """Craig's formula for the normal tail, averaged over the variance:

        P(|T| > t) = 2/π ∫₀^∞ (1 + t²(1 + u²)/df)^(−df/2) du/(1 + u²).

    JAX's incomplete beta function is a long loop, and loses float32's digits at large df.
    """
    xp = namespace(t, df)
    t, df = xp.broadcast_arrays(t, xp.minimum(df, _AS_NORMAL))
    ratio = xp.clip(t * t / df, xp.finfo(t.dtype).tiny, xp.finfo(t.dtype).max)
    share = (ratio / (1 + ratio))[..., None]
    # With u = width · sinh(s), the integrand has about one shape in s for every t and df.
    s = step * (np.arange(count) + 0.5).reshape((1,) * t.ndim + (-1,))
    sinh, cosh = np.sinh(s).astype(t.dtype), np.cosh(s).astype(t.dtype)
    width = 1 / xp.sqrt(1 + df[..., None] * share)
    u = width * sinh
    heights = xp.exp(-df[..., None] / 2 * xp.log1p(share * u * u)) * width * cosh / (1 + u * u)
    integral = 2 / math.pi * step * heights.sum(axis=-1)
    return xp.where(t == 0, 1, xp.minimum(xp.exp(-df / 2 * xp.log1p(ratio)) * integral, 1))


class CriticalValue(NamedTuple):
    """The t that |T| exceeds with one given probability, as a function of the degrees of freedom.

    It is a pytree, so a new level compiles nothing.

    Attributes:
        series: the Chebyshev series, in 1/df, of df · log(1 + t²/df), which barely varies.
    """

    series: Float[Array | np.ndarray, " terms"]

    def __call__(self, df: Values) -> Values:
        xp = namespace(df, self.series)
        inverse = 1 / xp.clip(df, 1, _AS_NORMAL)
        series = xp.asarray(self.series, inverse.dtype)
        x, last, before = 2 * inverse - 1, 0, 0
        for k in range(_DEGREE, 0, -1):  # Clenshaw's recurrence.
            last, before = series[k] + 2 * x * last - before, last
        return xp.sqrt(xp.expm1(inverse * (series[0] + x * last - before)) / inverse)


@functools.lru_cache(maxsize=64)
def critical_value(level: float) -> CriticalValue:
    """For two-sided intervals of coverage `level`: `critical_value(0.95)(df)` is near 1.96."""
    if not 0 < level < 1:
        raise ValueError(f"`level` must be between 0 and 1, such as 0.95, not {level}.")

    def transformed(x: np.ndarray) -> np.ndarray:
        df = 2 / (x + 1)
        log_t = np.zeros_like(df)
        for step in 2.0 ** np.arange(5, -45, -1):  # Bisection, for any t within e^±64.
            log_t += np.where(two_sided_pvalue(np.exp(log_t), df) > 1 - level, step, -step)
        return df * np.log1p(np.exp(2 * log_t) / df)

    return CriticalValue(np.polynomial.chebyshev.chebinterpolate(transformed, _DEGREE))
