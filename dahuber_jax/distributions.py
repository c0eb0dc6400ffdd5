"""Noise and designs for simulations, all of mean 0.

Each sampler takes a JAX key and a shape, and gives JAX's default float unless told a `dtype`.
Parameters may be traced, and draws are differentiable in them. A concrete parameter that is out
of range raises; a traced one gives NaN.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import betaln

from ._inputs.arrays import as_array
from ._runtime.branches import stored
from ._runtime.precision import is_traced

__all__ = [
    "ar1",
    "equicorrelated",
    "lognormal",
    "multivariate_t",
    "normal",
    "pareto",
    "skewed_t",
    "student_t",
]

Shape = int | tuple[int, ...]

_NORMAL_DF = 1e12  # It stands in for an infinite df.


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
    df = jnp.minimum(df, _NORMAL_DF)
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

    draws = stored(transformed, after=radial).ravel()[:size].reshape(shape)
    sigma = _parameter("sigma", sigma, lambda v: v >= 0, "0 or more", draws.dtype)
    return jnp.asarray(jnp.broadcast_to(sigma, draws.shape) * draws, jnp.result_type(dtype))


class _Proposals(NamedTuple):
    draws: Array
    is_pending: Array
    n_rounds: Array


@jax.custom_jvp
def _gamma(key: Array, concentration: Array) -> Array:
    """Gamma draws for a concentration of 1 or more, by Marsaglia and Tsang's (2000) rejection.

    JAX's own sampler loops over the draws. This redraws them all at once, and a round accepts 95%.
    """
    mode, shape, dtype = concentration - 1 / 3, concentration.shape, concentration.dtype

    def propose(old: _Proposals) -> _Proposals:
        normal_key, uniform_key = jax.random.split(jax.random.fold_in(key, old.n_rounds))
        x = normal(normal_key, shape, dtype=dtype)
        step = jnp.maximum(x * lax.rsqrt(9 * mode), -1)
        # The bound x²/2 + mode·(1 − v + log v) at v = (1 + step)³, without its cancelling terms.
        bound = 3 * mode * (jnp.log1p(step) - step * (1 - step * (1 / 2 - step / 3)))
        is_refused = jnp.log(jax.random.uniform(uniform_key, shape, dtype)) >= bound
        draws = jnp.where(old.is_pending, mode * (1 + step) ** 3, old.draws)
        return _Proposals(draws, old.is_pending & is_refused, old.n_rounds + 1)

    start = _Proposals(mode, jnp.ones(shape, bool), jnp.uint32(0))
    return lax.while_loop(lambda state: state.is_pending.any(), propose, start).draws


@_gamma.defjvp
def _gamma_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Array]) -> tuple[Array, Array]:
    draws = _gamma(*primals)
    return draws, lax.random_gamma_grad(primals[1], draws) * tangents[1]


def _log_gamma(key: Array, concentration: Array) -> Array:
    """Logarithms of gamma draws: Γ(a) has the law of Γ(a + 1)·U^(1/a), which may underflow."""
    gamma_key, uniform_key = jax.random.split(key)
    uniform = 1 - jax.random.uniform(uniform_key, concentration.shape, concentration.dtype)
    return jnp.log(_gamma(gamma_key, concentration + 1)) + jnp.log(uniform) / concentration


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
    for positive x and 1 − skew for negative x. So skew 0 and power 2 give Student's t.
    """
    size_key, side_key, gamma_key, _ = jax.random.split(key, 4)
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
        top, bottom = _log_gamma(gamma_key, jnp.stack([1 / power, df / power]))
        size = jnp.exp((jnp.log(df) + top - bottom) / power)
    draws = size * jnp.where(2 * side < 1 + skew, skew + 1, skew - 1) - 2 * skew * mean
    return jnp.asarray(draws, jnp.result_type(dtype))


def _design_shape(shape: Shape) -> tuple[int, ...]:
    if not (shape := _as_tuple(shape)) or shape[-1] < 1:
        raise ValueError(f"`shape` must end with the number of columns, but it is {shape}.")
    return shape


def _working_dtype(dtype: Any) -> np.dtype:
    return np.dtype(np.float64 if jnp.result_type(dtype) == jnp.float64 else np.float32)


def ar1(key: Array, shape: Shape, rho: Any, *, dtype: Any = float) -> Array:
    """Standard normals whose columns j and k, on the last axis, have correlation rho^|j − k|.

    >>> import jax, dahuber_jax as dh
    >>> dh.distributions.ar1(jax.random.key(0), (100, 5), 0.5).shape
    (100, 5)
    """
    *rows, d = _design_shape(shape)
    shocks = normal(key, (d, *rows), dtype=_working_dtype(dtype))
    rho = _parameter("rho", rho, lambda v: abs(v) <= 1, "from −1 to 1", shocks.dtype)
    rho = jnp.broadcast_to(rho, (*rows, 1))[..., 0]

    def advance(column: Array, shock: Array) -> tuple[Array, Array]:
        return rho * column + jnp.sqrt(1 - rho**2) * shock, column

    columns = lax.scan(advance, shocks[-1] + 0 * rho, shocks)[1]  # The last shock is spare.
    return jnp.asarray(jnp.moveaxis(columns, 0, -1), jnp.result_type(dtype))


def equicorrelated(key: Array, shape: Shape, rho: Any, *, dtype: Any = float) -> Array:
    """Standard normals whose d columns, on the last axis, all have correlation rho ≥ −1/(d − 1)."""
    d = _design_shape(shape)[-1]
    draws, least = normal(key, shape, dtype=_working_dtype(dtype)), -1 / max(d - 1, 1)
    rho = _parameter(
        "rho", rho, lambda v: (v >= least) & (v <= 1), f"from {least:.3g} to 1", draws.dtype
    )
    # The matrix has the eigenvalue 1 + (d − 1)·rho along a row's mean, and 1 − rho across it.
    mean = draws.mean(axis=-1, keepdims=True)
    rho = jnp.broadcast_to(rho, mean.shape)
    along = jnp.sqrt(jnp.maximum(1 + (d - 1) * rho, 0))
    return jnp.asarray(jnp.sqrt(1 - rho) * (draws - mean) + along * mean, jnp.result_type(dtype))


def multivariate_t(
    key: Array, shape: Shape, df: Any, scale: Any = None, *, dtype: Any = float
) -> Array:
    """Normal rows, on the last axis, each divided by its own √(χ²/df).

    `scale` is the normals' covariance, by default the identity. The rows' is df/(df − 2) times it.
    """
    *rows, d = _design_shape(shape)
    normal_key, gamma_key = jax.random.split(key)
    draws = normal(normal_key, shape, dtype=_working_dtype(dtype))
    if scale is not None:
        draws = jnp.matmul(draws, _cholesky(scale, d, draws.dtype).T, precision="highest")
    df = _parameter("df", df, lambda v: v > 0, "positive", draws.dtype)
    half = jnp.broadcast_to(jnp.minimum(df, _NORMAL_DF) / 2, (*rows, 1))
    stretch = jnp.exp((jnp.log(half) - _log_gamma(gamma_key, half)) / 2)
    return jnp.asarray(draws * stretch, jnp.result_type(dtype))


def _cholesky(scale: Any, d: int, dtype: np.dtype) -> Array:
    scale = as_array(scale, "scale")
    if scale.shape != (d, d):
        raise ValueError(f"`scale` must have shape {(d, d)}, not {scale.shape}.")
    if is_traced(scale):
        return jnp.linalg.cholesky(jnp.asarray(scale, dtype))
    scale = np.asarray(scale, np.float64)
    if np.allclose(scale, scale.T, atol=1e-5 * abs(scale).max()):
        with contextlib.suppress(np.linalg.LinAlgError):
            return jnp.asarray(np.linalg.cholesky(scale), dtype)
    raise ValueError("`scale` must be symmetric and positive definite.")
