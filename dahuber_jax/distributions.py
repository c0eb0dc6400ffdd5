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

from ._numerics import control
from ._runtime.precision import is_traced

__all__ = ["lognormal", "normal", "pareto", "skewed_t", "student_t"]

Shape = int | tuple[int, ...]


def _parameter(
    name: str, value: Any, in_range: Callable[[Any], Any], wanted: str, dtype: Any
) -> Array:
    if not is_traced(value) and not np.all(in_range(np.asarray(value))):
        raise ValueError(f"`{name}` must be {wanted}, not {value}.")
    value = jnp.asarray(value, dtype)
    return jnp.where(in_range(value), value, jnp.nan)


def _as_tuple(shape: Shape) -> tuple[int, ...]:
    return (int(shape),) if isinstance(shape, int | np.integer) else tuple(shape)


def _uniforms(key: Array, shape: Shape, dtype: Any) -> tuple[Array, Array]:
    """Two arrays in (0, 1], for a radius and an angle. The first is finest near 0, in the tail."""
    if jnp.result_type(dtype) == jnp.float64:
        # Random bits are most of the cost, so the two share 64 of them.
        bits = jax.random.bits(key, _as_tuple(shape), jnp.uint64)
        radial, angular = (v.astype(jnp.int64).astype(float) for v in (bits >> 24, bits % 2**24))
        return (radial + 0.5) * 2.0**-40, (angular + 0.5) * 2.0**-24
    bits = jax.random.bits(key, (2, *_as_tuple(shape)), jnp.uint32)
    radial, angular = ((bits >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31
    return radial, angular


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
    df, power = (jnp.broadcast_to(v, radial.shape) for v in (df, -2 / df))
    # A uniform may round to 1, where the root has no derivative.
    logarithm = jnp.minimum(jnp.log(radial), -1e-20)
    return jnp.sqrt(df * jnp.expm1(power * logarithm)) * _sine(angular)


def normal(key: Array, shape: Shape, sigma: Any = 1.0, *, dtype: Any = float) -> Array:
    """Normal draws with standard deviation `sigma`."""
    # By Box and Muller's transform, which gives two draws for one logarithm.
    size = math.prod(_as_tuple(shape))
    radial, angular = _uniforms(key, (1, (size + 1) // 2), dtype)

    def transformed() -> Array:
        turn = angular + jnp.asarray([[0], [0.25]], angular.dtype)
        return jnp.sqrt(-2 * jnp.log(radial)) * _sine(jnp.abs(2 * (turn - jnp.floor(turn)) - 1))

    draws = control.stored(transformed, after=radial).ravel()[:size].reshape(shape)
    sigma = _parameter("sigma", sigma, lambda v: v >= 0, "0 or more", draws.dtype)
    return jnp.asarray(jnp.broadcast_to(sigma, draws.shape) * draws, jnp.result_type(dtype))


def student_t(key: Array, shape: Shape, df: Any, *, dtype: Any = float) -> Array:
    """Student's t. Its variance is finite for `df` above 2, and its mean exists above 1.

    >>> import jax, dahuber_jax as dh
    >>> dh.distributions.student_t(jax.random.key(0), (4, 100), 2.5).shape
    (4, 100)
    """
    radial, angular = _uniforms(key, shape, dtype)
    df = _parameter("df", df, lambda v: v > 0, "positive", radial.dtype)
    return jnp.asarray(_bailey(radial, angular, df), jnp.result_type(dtype))


def lognormal(key: Array, shape: Shape, sigma: Any = 1.0, *, dtype: Any = float) -> Array:
    """exp(N(0, sigma²)), less its mean."""
    draws = normal(key, shape, sigma, dtype=dtype)
    return jnp.exp(draws) - jnp.broadcast_to(
        jnp.exp(jnp.asarray(sigma, draws.dtype) ** 2 / 2), draws.shape
    )


def pareto(key: Array, shape: Shape, alpha: Any = 2.0, *, dtype: Any = float) -> Array:
    """The Pareto law with P(X > x) = x^−alpha for x ≥ 1, less its mean."""
    uniform = _uniforms(key, shape, dtype)[0]
    alpha = _parameter(
        "alpha", alpha, lambda v: v > 1, "above 1 for a mean to exist", uniform.dtype
    )
    alpha = jnp.broadcast_to(alpha, uniform.shape)
    return jnp.asarray(
        jnp.exp(-jnp.log(uniform) / alpha) - alpha / (alpha - 1), jnp.result_type(dtype)
    )


def skewed_t(
    key: Array, shape: Shape, df: Any = 5.0, skew: Any = 0.75, power: Any = 2, *, dtype: Any = float
) -> Array:
    """The skewed generalised t, less its mean.

    Its density is proportional to (1 + |x/s|^power / df)^(−(df + 1)/power), where s is 1 + skew
    for positive x and 1 − skew for negative x. So skew 0 and power 2 give Student's t. Any other
    power needs gamma draws, which are about 30 times slower on a CPU.
    """
    size_key, side_key, *gamma_keys = jax.random.split(key, 4)
    radial, angular = _uniforms(size_key, shape, dtype)
    side = jax.random.uniform(side_key, radial.shape, radial.dtype)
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
    return jnp.asarray(draws, jnp.result_type(dtype))
