"""How a fit would do on rows that it has not seen, and how much more any fit could explain."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from .._model.losses import Loss
from .._model.penalty import PerCoefficient
from .._model.problem import Flag, PerRow, Scalar
from .._numerics.factorizations import inverse_cholesky
from .._numerics.rows import dot, map_rows, norm, total, weigh
from .._runtime.branches import when
from .calibration import Calibrated
from .lasso import Lasso

Basis = Float[Array, "p p"]

_LOSS_CAP = 64  # In units of τ. Further out, one wild value's rounding would drown all the rest.
_MOST_LEVERAGE = 0.99
_LEVERAGE_STEPS = 10  # Each at least doubles 1/(1 − leverage) until it is near its root.
_MOST_GRAM_COLUMNS = 1024  # Past this, a Gram matrix costs more than the walk that it guides.
_MOST_OWN_COLUMNS = 257  # The same, for a Gram matrix at every step.
# Rows are uneven if they raise the mean of 1/(1 − leverage)² this much. Normal rows give 1.0, and
# near-infrared spectra 2.5. One row counts only up to this leverage.
_UNEVEN, _COUNTED_LEVERAGE = 1.25, 0.9
_ALONE = 1e-4  # A leverage this near 1 is 1, but for float32's rounding.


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
    def of(lasso: Lasso, fit: Calibrated, is_uneven: Flag | None = None) -> "LeaveOneOut":
        """Where the rows are uneven, each has its own leverage. That costs a Gram matrix."""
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
        if is_uneven is not None:
            typical = jnp.full_like(r, b)
            b = when(is_uneven, lambda: _own_odds(lasso, r / tau, active > 0, typical), typical)
            odds = weigh(b, weights)
        # One Newton step from the fit. A scale has already put the row's weight in its score.
        score = tau * equations.loss.unit_score(equations.scaled(r / tau))
        left_out = r + (odds if equations.scales is None else b) * score
        grown = tau / (1 - leverage)
        return LeaveOneOut(left_out, grown, grown * equations.scores(r / tau)[1] / n, leverage)

    def gain_over(self, other: "LeaveOneOut", lasso: Lasso) -> Scalar:
        """The log ratio of the other's risk to this one's, at one τ for both."""
        tau = jnp.minimum(self.tau, other.tau)
        return jnp.log(mean_loss(lasso, other.r / tau) / mean_loss(lasso, self.r / tau))


def _basis(lasso: Lasso, weights: PerRow | None, used: Bool[Array, " p"]) -> Basis:
    """T such that TTᵀ inverts the used columns' weighted mean products, plus the ridge."""
    penalty, columns = lasso.penalty, lasso.scaling.matrix()
    dtype = penalty.scale.dtype
    basis = jnp.diag(used.astype(dtype))
    # One pass resolves singular values down to √eps, which in float32 would miss real signal.
    for _ in range(1 if dtype == jnp.float64 else 2):
        gram = lasso.design.gram(weights, dot(columns, basis)) / lasso.equations.n
        scaled = penalty.scale[:, None] * basis
        gram += penalty.ridge * dot(scaled.T, scaled)
        rounding = 8 * jnp.finfo(dtype).eps * jnp.max(jnp.sum(jnp.abs(gram), axis=1))
        basis = dot(basis, inverse_cholesky(gram + rounding * jnp.eye(len(used), dtype=dtype)).T)
    return basis


def whitening(lasso: Lasso) -> Basis | None:
    """`_basis` for all the columns that are not barred; `None` for wide data."""
    n, d = lasso.design.X.shape
    if d >= n or d > _MOST_GRAM_COLUMNS:
        return None
    return _basis(lasso, lasso.equations.mass, lasso.penalty.threshold < jnp.inf)


def _unit_leverages(lasso: Lasso, basis: Basis) -> PerRow:
    """Each row's leverage for each unit of its weight."""
    design, whitened = lasso.design, dot(lasso.scaling.matrix(), basis)

    def of_rows(X: Float[Array, "rows d"]) -> PerRow:
        rows = dot(X - design.center[None, :], whitened[1:]) + int(design.intercept) * whitened[:1]
        return jnp.sum(rows**2, axis=1)

    return map_rows(of_rows, design.X, design.policy) / lasso.equations.n


def has_uneven_rows(lasso: Lasso, basis: Basis | None) -> Flag | None:
    """Whether some rows' x stand out so far that one leverage for all would understate the risk.

    Spectra are like that. It is `None` where their own leverages would cost too much.
    """
    if basis is None or len(basis) > _MOST_OWN_COLUMNS:
        return None
    leverages = weigh(_unit_leverages(lasso, basis), lasso.problem.weights)
    counts = lasso.problem.observed_counts
    growth = total((1 - jnp.minimum(leverages, _COUNTED_LEVERAGE)) ** -2, counts)
    n = lasso.problem.n_observed
    return growth / n * (1 - total(leverages, counts) / n) ** 2 > _UNEVEN


def _own_odds(lasso: Lasso, u: PerRow, active: Bool[Array, " p"], typical: PerRow) -> PerRow:
    """Each row's own b, as in Rad and Maleki's (2020) approximate leave-one-out."""
    equations = lasso.equations
    unit = _unit_leverages(lasso, _basis(lasso, equations.curvatures(u), active))
    curvatures = weigh(equations.loss.unit_curvature(equations.scaled(u)), lasso.problem.weights)
    rest = 1 - curvatures * unit
    # A row that has a slope to itself takes that slope with it, which this step cannot follow.
    return jnp.where(rest > _ALONE, unit / rest, typical)


def _mean_square_score(lasso: Lasso, fit: Calibrated) -> Scalar:
    """The weighted mean square of the clipped residuals, in units of τ²."""
    equations = lasso.equations
    clipped = equations.loss.unit_score(equations.scaled(fit.progress.r / fit.working_tau))
    if equations.scales is not None:
        clipped /= jnp.where(equations.scales > 0, equations.scales, 1)
    return total(clipped**2, equations.mass) / equations.n


def explainable_share(lasso: Lasso, fit: Calibrated, basis: Basis | None) -> Scalar:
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
