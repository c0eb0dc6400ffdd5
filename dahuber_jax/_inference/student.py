"""Student's t distribution at any real degrees of freedom from 1 up, on NumPy or JAX arrays."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._runtime.precision import namespace

Values = Float[Array | np.ndarray, "..."]

_AS_NORMAL = 1e15  # Degrees of freedom that stand in for infinity.
_DEGREE = 15  # Of the series for a quantile: 10 digits at a level of 0.95, and 5 at 1 − 1e-9.
_STEP, _N_STEPS = 0.3, 48  # Of the trapezoid rule for a tail: 6 digits, however far out.


def two_sided_pvalue(t: Values, df: Values) -> Values:
    """P(|T| > |t|). The two arrays have one shape and type, or one of them is a scalar."""
    if namespace(t, df) is np:
        from scipy.special import stdtr  # Importing it takes 0.2 s.

        return 2 * stdtr(df, -np.abs(t))
    return _by_quadrature(t, df)


def _by_quadrature(t: Values, df: Values) -> Array:
    """Craig's formula for the normal tail, averaged over the variance:

        P(|T| > t) = 2/π ∫₀^∞ (1 + t²(1 + u²)/df)^(−df/2) du/(1 + u²).

    JAX's incomplete beta function is a long loop, and loses float32's digits at large df.
    """
    t, df = jnp.broadcast_arrays(t, jnp.minimum(df, _AS_NORMAL))
    ratio = jnp.clip(t * t / df, jnp.finfo(t.dtype).tiny, jnp.finfo(t.dtype).max)
    share = (ratio / (1 + ratio))[..., None]
    # With u = width · sinh(s), the integrand has about one shape in s for every t and df.
    s = _STEP * (np.arange(_N_STEPS) + 0.5).reshape((1,) * t.ndim + (-1,))
    sinh, cosh = np.sinh(s).astype(t.dtype), np.cosh(s).astype(t.dtype)
    width = jax.lax.rsqrt(1 + df[..., None] * share)
    u = width * sinh
    heights = jnp.exp(-df[..., None] / 2 * jnp.log1p(share * u * u)) * width * cosh / (1 + u * u)
    integral = 2 / math.pi * _STEP * heights.sum(axis=-1)
    return jnp.where(t == 0, 1, jnp.minimum(jnp.exp(-df / 2 * jnp.log1p(ratio)) * integral, 1))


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
    from scipy.special import stdtrit

    if not 0 < level < 1:
        raise ValueError(f"`level` must be between 0 and 1, such as 0.95, not {level}.")

    def transformed(x: np.ndarray) -> np.ndarray:
        df = 2 / (x + 1)
        return df * np.log1p(stdtrit(df, (1 - level) / 2) ** 2 / df)

    return CriticalValue(np.polynomial.chebyshev.chebinterpolate(transformed, _DEGREE))
