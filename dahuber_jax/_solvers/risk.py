"""How a fit would do on rows that it has not seen, and how much more any fit could explain."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .._model.losses import Loss
from .._model.penalty import PerCoefficient
from .._model.problem import PerRow, Scalar
from .._numerics.factorizations import inverse_cholesky
from .._numerics.rows import dot, norm, total, weigh
from .calibration import Calibrated
from .lasso import Lasso

_LOSS_CAP = 64  # In units of τ. Further out, one wild value's rounding would drown all the rest.
_MOST_LEVERAGE = 0.99
_LEVERAGE_STEPS = 10  # Each at least doubles 1/(1 − leverage) until it is near its root.
_MOST_GRAM_COLUMNS = 1024  # Past this, a Gram matrix costs more than the walk that it guides.


def prediction_losses(loss: Loss, u: PerRow, scales: PerRow | None, cap: int = _LOSS_CAP) -> PerRow:
    """Each row's loss at u = r/τ, for each unit of its mass.

    With a scale a it is ℓ(a·u)/a², so that mass times its slope is the row's score.
    """
    if scales is None:
        return loss(u.clip(-cap, cap), 1.0)
    scales = jnp.maximum(scales, jnp.finfo(u.dtype).eps)  # A scale of 0 takes the limit.
    return prediction_losses(loss, scales * u, None, cap) / scales**2


def mean_loss(lasso: Lasso, u: PerRow) -> Scalar:
    equations = lasso.equations
    return (
        total(prediction_losses(equations.loss, u, equations.scales), equations.mass) / equations.n
    )


def _leverage_odds(
    curvatures: PerRow, weights: PerRow | None, size: Scalar, ridge: Scalar
) -> Scalar:
    """b, such that a row of weight w has leverage wb/(1 + wb), if no row's x stands out.

    The leverages and the ridge's share, `ridge`·b, add up to the number of coefficients.
    """
    mass = total(curvatures)

    def newton_step(_: Array, b: Scalar) -> Scalar:
        rest = 1 / (1 + weigh(b, weights))
        sums = [mass * v if weights is None else total(v, curvatures) for v in (rest, rest**2)]
        stepped = b + (size - b * (sums[0] + ridge)) / (sums[1] + ridge)
        return jnp.fmin(stepped, _MOST_LEVERAGE / (1 - _MOST_LEVERAGE))

    return lax.fori_loop(0, _LEVERAGE_STEPS, newton_step, jnp.zeros_like(size))


class LeaveOneOut(NamedTuple):
    """Approximately, each row's residual from a fit to the other rows.

    Attributes:
        tau: the fit's τ, grown as the residuals have.
        standard_error: of one standardised slope.
        leverage: the rows' mean leverage, which is 1 in a fit that interpolates them.
    """

    r: PerRow
    tau: Scalar
    standard_error: Scalar
    leverage: Scalar

    @staticmethod
    def of(lasso: Lasso, fit: Calibrated) -> "LeaveOneOut":
        equations, penalty, weights = lasso.equations, lasso.penalty, lasso.problem.weights
        r, tau, n = fit.progress.r, fit.working_tau, lasso.equations.n
        active = (fit.progress.theta != 0).at[0].set(lasso.settings.fit_intercept).astype(r.dtype)
        size, curvatures = total(active), equations.curvatures(r / tau)
        ridge = n * penalty.ridge * total(penalty.scale**2, active) / jnp.maximum(size, 1)
        b = _leverage_odds(curvatures, weights, size, ridge)
        odds = weigh(b, weights)
        leverage = odds / (1 + odds)
        if weights is not None:
            leverage = jnp.fmin(total(leverage, curvatures) / total(curvatures), _MOST_LEVERAGE)
        # One Newton step from the fit. A scale has already put the row's weight in its score.
        score = tau * equations.loss.unit_score(equations.scaled(r / tau))
        left_out = r + (odds if equations.scales is None else b) * score
        grown = tau / (1 - leverage)
        return LeaveOneOut(left_out, grown, grown * equations.scores(r / tau)[1] / n, leverage)

    def gain_over(self, other: "LeaveOneOut", lasso: Lasso) -> Scalar:
        """The log ratio of the other's risk to this one's, at one τ for both."""
        tau = jnp.minimum(self.tau, other.tau)
        return jnp.log(mean_loss(lasso, other.r / tau) / mean_loss(lasso, self.r / tau))


def whitening(lasso: Lasso) -> Float[Array, "p p"] | None:
    """T such that TTᵀ inverts the columns' mean products plus the ridge; `None` for wide data."""
    (n, d), penalty = lasso.design.X.shape, lasso.penalty
    if d >= n or d > _MOST_GRAM_COLUMNS:
        return None
    dtype = penalty.scale.dtype
    usable, columns = penalty.threshold < jnp.inf, lasso.scaling.matrix()
    basis = jnp.diag(usable.astype(dtype))
    # One pass resolves singular values down to √eps, which in float32 would miss real signal.
    for _ in range(1 if dtype == jnp.float64 else 2):
        gram = lasso.design.gram(lasso.equations.mass, dot(columns, basis)) / lasso.equations.n
        scaled = penalty.scale[:, None] * basis
        gram += penalty.ridge * dot(scaled.T, scaled)
        rounding = 8 * jnp.finfo(dtype).eps * jnp.max(jnp.sum(jnp.abs(gram), axis=1))
        basis = dot(basis, inverse_cholesky(gram + rounding * jnp.eye(d + 1, dtype=dtype)).T)
    return basis


def _mean_square_score(lasso: Lasso, fit: Calibrated) -> Scalar:
    """The weighted mean square of the clipped residuals, in units of τ²."""
    equations = lasso.equations
    clipped = equations.loss.unit_score(equations.scaled(fit.progress.r / fit.working_tau))
    if equations.scales is not None:
        clipped /= jnp.where(equations.scales > 0, equations.scales, 1)
    return total(clipped**2, equations.mass) / equations.n


def explainable_share(lasso: Lasso, fit: Calibrated, basis: Float[Array, "p p"] | None) -> Scalar:
    """At most what share of the fit's loss a fit at λ = 0 would remove. Only if wide is it 1."""
    if basis is None:
        return jnp.ones_like(fit.tau)
    gradient: PerCoefficient = fit.progress.memory.gradient / fit.working_tau
    ridge = lasso.penalty.ridge_derivative(fit.progress.theta / fit.working_tau)
    # Without a ridge this is the R² of the scores on all the columns.
    explained = norm(dot(gradient - ridge, basis)) * norm(dot(gradient + ridge, basis))
    share = jnp.fmin(explained / _mean_square_score(lasso, fit), 1 - jnp.finfo(basis.dtype).eps)
    mass = lasso.equations.mass
    is_tall = True if mass is None else jnp.count_nonzero(mass) > lasso.design.X.shape[1]
    return jnp.where(is_tall, share, 1)


def squared_move(lasso: Lasso, fit: Calibrated, r_before: PerRow) -> Scalar:
    """How far the fitted values have moved, in squared standard errors of one slope."""
    equations, tau = lasso.equations, fit.working_tau
    moves = ((fit.progress.r - r_before) / tau).clip(-_LOSS_CAP, _LOSS_CAP)
    return total(moves**2, equations.mass) / _mean_square_score(lasso, fit)
