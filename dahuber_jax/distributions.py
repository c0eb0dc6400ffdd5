"""Noise for simulations, all of mean 0.

Each sampler takes a JAX key and a shape, and gives JAX's default float unless told a `dtype`.
Parameters may be traced, and draws are differentiable in them. A concrete parameter that is out
of range raises; a traced one gives NaN.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betaln

from ._math.precision import is_traced

__all__ = ["lognormal", "normal", "pareto", "skewed_t", "student_t"]

Shape = int | tuple[int, ...]


def _parameter(
    name: str, value: Any, in_range: Callable[[Any], Any], wanted: str, dtype: Any
) -> Array:
    if not is_traced(value) and not np.all(in_range(np.asarray(value))):
        raise ValueError(f"`{name}` must be {wanted}, not {value}.")
    value = jnp.asarray(value, dtype)
    return jnp.where(in_range(value), value, jnp.nan)


def _uniforms(key: Array, shape: Shape, count: int, dtype: Any) -> Array:
    """`count` arrays in (0, 1]. They are finest near 0, which the samplers map to the tail."""
    dtype = jnp.result_type(dtype)
    shape = (shape,) if isinstance(shape, int | np.integer) else tuple(shape)
    width = 64 if dtype == jnp.float64 else 32
    bits = jax.random.bits(key, (count, *shape), jnp.dtype(f"uint{width}"))
    whole = (bits >> 1).astype(f"int{width}").astype(f"float{width}")
    return (whole + 0.5) * 2.0 ** (1 - width)


def _sine(uniform: Array) -> Array:
    """The sine of a uniform angle, by its series: a CPU vectorises that, but not `jnp.sin`."""
    angle = math.pi * (uniform - 0.5)
    series = jnp.ones_like(angle)
    for k in range(10 if angle.dtype == jnp.float64 else 6, 0, -1):
        series = 1 - angle * angle * (1 / (2 * k * (2 * k + 1))) * series
    return angle * series


def _bailey(radial: Array, angular: Array, df: Array) -> Array:
    """Student's t from two uniforms: a radius of the bivariate t, times the sine of an angle."""
    df = jnp.minimum(df, 1e12)
    return jnp.sqrt(df * jnp.expm1(-2 / df * jnp.log(radial))) * _sine(angular)


def normal(key: Array, shape: Shape, sigma: Any = 1.0, *, dtype: Any = float) -> Array:
    """Normal draws with standard deviation `sigma`."""
    shape = (shape,) if isinstance(shape, int | np.integer) else shape
    draws = jax.random.normal(key, shape, jnp.result_type(dtype))
    sigma = _parameter("sigma", sigma, lambda v: v >= 0, "0 or more", draws.dtype)
    return jnp.broadcast_to(sigma, draws.shape) * draws


def student_t(key: Array, shape: Shape, df: Any, *, dtype: Any = float) -> Array:
    """Student's t. Its variance is finite for `df` above 2, and its mean exists above 1.

    >>> import jax, dahuber_jax as dh
    >>> dh.distributions.student_t(jax.random.key(0), (4, 100), 2.5).shape
    (4, 100)
    """
    radial, angular = _uniforms(key, shape, 2, dtype)
    df = _parameter("df", df, lambda v: v > 0, "positive", radial.dtype)
    return _bailey(radial, angular, jnp.broadcast_to(df, radial.shape)).astype(
        jnp.result_type(dtype)
    )


def lognormal(key: Array, shape: Shape, sigma: Any = 1.0, *, dtype: Any = float) -> Array:
    """exp(N(0, sigma²)), less its mean."""
    draws = normal(key, shape, sigma, dtype=dtype)
    return jnp.exp(draws) - jnp.broadcast_to(
        jnp.exp(jnp.asarray(sigma, draws.dtype) ** 2 / 2), draws.shape
    )


def pareto(key: Array, shape: Shape, alpha: Any = 2.0, *, dtype: Any = float) -> Array:
    """The Pareto law with P(X > x) = x^−alpha for x ≥ 1, less its mean."""
    (uniform,) = _uniforms(key, shape, 1, dtype)
    alpha = _parameter(
        "alpha", alpha, lambda v: v > 1, "above 1 for a mean to exist", uniform.dtype
    )
    alpha = jnp.broadcast_to(alpha, uniform.shape)
    return (jnp.exp(-jnp.log(uniform) / alpha) - alpha / (alpha - 1)).astype(jnp.result_type(dtype))


def skewed_t(
    key: Array, shape: Shape, df: Any = 5.0, skew: Any = 0.75, power: Any = 2, *, dtype: Any = float
) -> Array:
    """The skewed generalised t, less its mean.

    Its density is proportional to (1 + |x/s|^power / df)^(−(df + 1)/power), where s is 1 + skew
    for positive x and 1 − skew for negative x. So skew 0 and power 2 give Student's t. Any other
    power needs gamma draws, which are about 30 times slower on a CPU.
    """
    uniform_key, *gamma_keys = jax.random.split(key, 3)
    radial, angular, side = _uniforms(uniform_key, shape, 3, dtype)
    is_square = not is_traced(power) and np.all(np.asarray(power) == 2)
    df = _parameter("df", df, lambda v: (v > 1) & (v < np.inf), "finite, and above 1", side.dtype)
    skew = _parameter("skew", skew, lambda v: abs(v) < 1, "between −1 and 1", side.dtype)
    power = _parameter("power", power, lambda v: v > 0, "positive", side.dtype)
    log_mean = (
        jnp.log(df) / power + betaln(2 / power, (df - 1) / power) - betaln(1 / power, df / power)
    )
    df, skew, power, mean = (
        jnp.broadcast_to(v, side.shape) for v in (df, skew, power, jnp.exp(log_mean))
    )
    if is_square:
        size = jnp.abs(_bailey(radial, angular, df))
    else:
        top, bottom = map(jax.random.loggamma, gamma_keys, (1 / power, df / power))
        size = jnp.exp((jnp.log(df) + (top - bottom).astype(side.dtype)) / power)
    draws = size * jnp.where(2 * side < 1 + skew, skew + 1, skew - 1) - 2 * skew * mean
    return draws.astype(jnp.result_type(dtype))
