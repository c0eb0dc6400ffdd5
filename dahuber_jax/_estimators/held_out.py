"""Scoring the folds' paths on the rows that they held out, for one replication."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from .._model.equations import right_side
from .._model.problem import PerRow, Problem, Scalar, Settings
from .._model.tau import find_tau, newton_step
from .._numerics.rows import total, weigh
from .._solvers.risk import prediction_losses

_NORMAL_SHARE = 0.39  # C(τ)/n for normal residuals at the two-step τ.
_LEAST_Z = 0.1  # One row has z = log 1 = 0.


class FoldFits(NamedTuple):
    """Each fold's path. A fit predicts level + (x − center)·coef."""

    status: Int[Array, " *batch"]  # The worst of all the fits.
    center: Float[Array, "*batch folds d"]
    level: Float[Array, "*batch folds k"]
    coef: Float[Array, "*batch folds k d"]


class Scores(NamedTuple):
    """Each penalty's mean held-out loss and its standard error; and the index of the chosen one."""

    mean: Float[Array, "*batch k"]
    stderr: Float[Array, "*batch k"]
    chosen: Int[Array, " *batch"]


def _z(problem: Problem, settings: Settings) -> Scalar:
    if settings.two_step:
        z = _NORMAL_SHARE * problem.n
    else:
        z = right_side(problem, settings, jnp.asarray(problem.size[1], problem.y.dtype))
    return jnp.maximum(jnp.minimum(z, problem.n_observed / 2), _LEAST_Z)


def held_out_scores(static: tuple[Settings, str], problem: Problem, fits: FoldFits) -> Scores:
    """`problem` holds the held-out rows, with the number of the fold for each as its `cluster`."""
    settings, rule = static
    fold, (n_folds, n_penalties, d) = problem.cluster.astype(jnp.int32), fits.coef.shape
    X, y, mass = problem.X, problem.y, weigh(jnp.ones_like(problem.y), problem.mass)
    # Rows of weight 0 may hold anything. Finite ones stay, for the derivative in that weight.
    X, y = jnp.where(jnp.isfinite(X), X, 0) - fits.center[fold], jnp.where(jnp.isfinite(y), y, 0)
    # As in the fits, two steps keep the weights outside the loss.
    scales, counts = (None, mass) if settings.two_step else (problem.weights, problem.counts)
    z, penalties = _z(problem, settings), jnp.arange(n_penalties, dtype=jnp.int32)

    def computed(k: Array) -> PerRow:
        r = y - fits.level[:, k][fold] - jnp.sum(X * fits.coef[:, k][fold], axis=1)
        return jnp.where(jnp.isinf(r) & (mass == 0), 0, r)

    # All penalties' residuals are stored only where they take no more memory than X.
    residuals = lax.map(computed, penalties).__getitem__ if n_penalties <= d else computed

    # The τ of the penalty that predicts best serves all, so that scores can be compared.
    def own_tau(k: Array) -> Scalar:
        return find_tau(*lax.stop_gradient((weigh(residuals(k), scales), z, counts)))[0]

    taus = lax.map(own_tau, penalties)
    least = jnp.argmin(jnp.where(taus > 0, taus, jnp.inf))
    r, has_tau = weigh(residuals(least), scales), taus[least] > 0
    # A Newton step from the root leaves it in place, and gives it the implicit derivative.
    tau = newton_step(jnp.where(has_tau, r, 1), jnp.where(has_tau, taus[least], 1), z, counts)[0]
    largest = lax.stop_gradient(jnp.max(jnp.where(mass > 0, jnp.abs(r), 0)))
    tau = jnp.where(has_tau, tau, jnp.where(largest > 0, largest, 1))

    @jax.checkpoint
    def score(k: Array) -> tuple[Scalar, Scalar]:
        u = residuals(k) / tau
        mean = total(prediction_losses(settings.loss, u, scales), mass) / problem.n
        # A wild row adds about the same to every score, so it must not widen their standard error.
        bounded = prediction_losses(settings.loss, u, scales, cap=1)
        deviations = mass * (bounded - total(bounded, mass) / problem.n)
        variance = total(jax.ops.segment_sum(deviations, fold, n_folds) ** 2)
        variance *= n_folds / max(n_folds - 1, 1)
        has_spread = variance != 0
        return mean, has_spread.astype(u.dtype) * jnp.sqrt(jnp.where(has_spread, variance, 1))

    mean, stderr = lax.map(score, penalties)
    stderr /= problem.n
    chosen = jnp.argmin(mean)
    if rule == "1se":
        chosen = jnp.argmax(mean <= mean[chosen] + stderr[chosen])
    return Scores(mean * tau**2, stderr * tau**2, chosen.astype(jnp.int32))
