"""Standard errors, intervals and p-values for means and regressions."""

import functools
import statistics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._estimators.lasso import LassoFit
from .._estimators.mean import MeanFit
from .._estimators.reporting import quietly
from .._inputs.data import Axis
from .._inputs.narrowing import offsets
from .._inputs.options import check_choice
from .._model.losses import Loss
from .._model.problem import Problem
from .._numerics.rows import dot
from .._runtime.pieces import over_batch, piece_length
from .._runtime.precision import call_in_input_precision, namespace
from .refitting import estimates, problem_of, refit
from .sandwich import Spread, spread

_CORES = (2, 1, 1, 1, 1, 0, 0, 0)  # Of X, y, center, coef, weights, and three scalars.


class Inference(NamedTuple):
    """Each array has the fit's batch axes and, for a regression, the intercept and then the slopes.

    Attributes:
        estimate: the fit's own.
        stderr: its standard error; infinite if the data does not determine the coefficient.
        lower, upper: the interval, which is longer on the side of any bias.
        pvalue: two-sided, for a true value of 0. It is below 1 − level exactly when the interval
            leaves out 0.
    """

    estimate: Any
    stderr: Any
    lower: Any
    upper: Any
    pvalue: Any


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _spreads(loss: Loss, intercept: bool, two_step: bool, *arrays: Any) -> Spread:
    def of_one(
        X: Array, y: Array, center: Array, coef: Array, weights: Any, *rest: Array
    ) -> Spread:
        return spread(loss, intercept, two_step, X, center, y - dot(X, coef), weights, *rest)

    def of_piece(*piece: Any) -> Spread:
        axes = [0 if np.ndim(v) > core else None for v, core in zip(piece, _CORES, strict=True)]
        return (jax.vmap(of_one, axes) if 0 in axes else of_one)(*piece)

    X = arrays[0]
    length = piece_length(X.itemsize * X.shape[-2] * (X.shape[-1] + 1), cpu_bytes=2**18)
    return over_batch(
        of_piece, list(zip(lax.stop_gradient(arrays), _CORES, strict=True)), length, jnp
    )


def _spread_of(fit: Any, problem: Problem) -> Spread:
    y, weights = problem.y, problem.counts
    if isinstance(fit, MeanFit):
        X, center = np.zeros((y.shape[-1], 0), fit.tau.dtype), np.zeros(0, fit.tau.dtype)
        model, level = (fit.loss, True, False), fit.mean
        arrays = (X, y, center, center, weights, fit.tau, np.zeros((), X.dtype), fit.tau)
    else:
        X, level, shift = problem.X, fit.first_level, fit.level - fit.first_level
        model = (fit.loss, fit.fit_intercept, fit.method == "two_step")
        arrays = (X, y, fit.center, fit.coef, weights, fit.tau, shift, fit.intercept_tau)

    def of_piece(level: Any, X: Any, y: Any, center: Any, *rest: Any) -> Spread:
        with np.errstate(invalid="ignore"):
            X = offsets(X, center) if X.size else X
            y = offsets(y[..., None], level[..., None])[..., 0]
        spreads = functools.partial(_spreads, *model)
        return call_in_input_precision(spreads, X, y, options=(center, *rest))

    if namespace(*arrays) is np:
        length = piece_length(8 * X.shape[-2] * (X.shape[-1] + 1), cpu_bytes=2**21)
        fields = [(level, 0), *zip(arrays, _CORES, strict=True)]
        whole = over_batch(of_piece, fields, length, np, threaded=True)
    else:
        whole = of_piece(level, *arrays)
    return whole if model[1] else Spread(*(leaf[..., 1:] for leaf in whole))


def _wallace(df: Array) -> Array:
    """Student's t is close to normal as this factor times √(df · log(1 + t²/df))."""
    return (8 * df + 1) / (8 * df + 3)


@jax.jit
def _by_sandwich(estimate: Array, normal_quantile: Array, *parts: Array) -> Inference:
    s = Spread(*parts)
    quantile = jnp.sqrt(s.df * jnp.expm1((normal_quantile / _wallace(s.df)) ** 2 / s.df))
    low, high = estimate + s.down, estimate + s.up
    t = jnp.where(low > 0, low / s.down_stderr, jnp.where(high < 0, high / s.up_stderr, 0 * low))
    pvalue = lax.erfc(_wallace(s.df) * jnp.sqrt(s.df * jnp.log1p(t**2 / s.df) / 2))
    lower, upper = low - quantile * s.down_stderr, high + quantile * s.up_stderr
    # With no degree of freedom left, the data says nothing of the noise.
    blind = Inference(estimate, *(v + 0 * estimate for v in (jnp.inf, -jnp.inf, jnp.inf, 1)))
    result = Inference(estimate, s.stderr + 0 * estimate, lower, upper, pvalue)
    return jax.tree.map(lambda a, b: jnp.where(s.df > 0, a, b), result, blind)


def _by_bootstrap(
    fit: Any, problem: Problem, s: Spread, level: float, n_boot: int, seed: int
) -> Inference:
    xp, rng = namespace(s.stderr), np.random.default_rng(seed)
    n, dtype = problem.y.shape[-1], s.stderr.dtype
    shape = (n_boot, *(1,) * np.ndim(fit.tau), n)
    weights: Any = rng.standard_exponential(shape).astype(dtype)
    if problem.counts is not None:
        # A row that counts w times takes the sum of w multipliers.
        counts = xp.asarray(problem.counts, dtype)
        shape = np.broadcast_shapes(shape, counts.shape)
        if xp is np:
            weights = rng.standard_gamma(np.nan_to_num(counts), shape).astype(dtype)
        else:
            weights = jax.random.gamma(jax.random.key(seed), counts, shape, dtype)
        n = counts.sum(axis=-1, keepdims=True)
    with quietly(), np.errstate(invalid="ignore"):
        weights = weights * (n / weights.sum(axis=-1, keepdims=True))
        draws = estimates(refit(fit, problem, weights, xp.where(fit.z > 0, fit.z, 0.5)), xp)

    # The ends are order statistics, so that counting draws gives a p-value that agrees with them.
    rank = int(np.ceil((1 - level) / 2 * (n_boot + 1) - 1e-9)) - 2
    if rank < 0:
        raise ValueError(f"`n_boot`={n_boot} is too few for a `level` of {level}.")
    known, draws = xp.isfinite(s.stderr), xp.sort(draws, axis=0)
    lower = xp.where(known, draws[rank] + s.down, -s.stderr)
    upper = xp.where(known, draws[-1 - rank] + s.up, s.stderr)
    beyond = xp.minimum((draws <= -s.down[None]).sum(axis=0), (draws >= -s.up[None]).sum(axis=0))
    pvalue = xp.where(known, xp.minimum(2 * (beyond + 1).astype(dtype) / (n_boot + 1), 1), 1)
    estimate = estimates(fit, xp)
    stderr = xp.where(known, draws.std(axis=0, ddof=1), s.stderr)
    return Inference(estimate, *(v + 0 * estimate for v in (stderr, lower, upper, pvalue)))


def inference(
    fit: Any,
    X: Any,
    y: Any = None,
    *,
    axis: Axis = None,
    weights: Any = None,
    level: float = 0.95,
    method: str = "sandwich",
    n_boot: int = 1000,
    seed: int = 0,
) -> Inference:
    """Standard errors, intervals and p-values that allow for the bias of clipping under skew.

    The standard errors are constants under `jax.grad`.

    Args:
        fit: from `huber_mean` or `huber_regression`.
        X, y, axis, weights: the data that it was made on; for a mean, X alone.
        level: the intervals' coverage.
        method: "sandwich", or "bootstrap" to refit under `n_boot` sets of exponential weights.
        seed: of those weights.

    >>> import numpy as np, dahuber_jax as dh
    >>> x = np.random.default_rng(0).lognormal(size=200)
    >>> result = dh.inference(dh.huber_mean(x), x)
    >>> print(result.lower < np.exp(0.5) < result.upper)
    True
    """
    check_choice("method", method, ("sandwich", "bootstrap"))
    if not 0 < level < 1:
        raise ValueError(f"`level` must be between 0 and 1, such as 0.95, not {level}.")
    problem = problem_of(fit, X, y, axis, weights)
    if isinstance(fit, LassoFit) or fit.loss is None:
        raise ValueError(
            "`fit` is shrunk toward 0, so these intervals would not cover. Use a fit from "
            "`huber_mean` or `huber_regression`."
        )
    parts = _spread_of(fit, problem)
    if method == "bootstrap":
        result = _by_bootstrap(fit, problem, parts, level, n_boot, seed)
    else:
        estimate = estimates(fit, namespace(parts.stderr))
        quantile = statistics.NormalDist().inv_cdf((1 + level) / 2)
        result = call_in_input_precision(_by_sandwich, estimate, quantile, *parts)
    return Inference(*(leaf[..., 0][()] for leaf in result)) if isinstance(fit, MeanFit) else result
