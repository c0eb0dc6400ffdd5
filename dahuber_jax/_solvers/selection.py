"""The penalty at which SCAD or MCP best recovers the true columns.

Along the Lasso's search, each concave fit is scored by a robust likelihood ratio less a price for
each slope, as in Foster and George's (1994) risk inflation criterion.
"""

from typing import NamedTuple

import jax.numpy as jnp

from .._model.problem import Scalar, Status
from .._numerics.rows import total
from .._runtime.branches import choose
from .lasso import Lasso
from .risk import mean_loss
from .search import Candidate, Search, chance, largest_score, shortfall, standout

# Among k slopes, one whose score is t standard errors past its threshold costs at most
# 1 + 5/k + 2.5·t·√price. It adds little error, so a few are worth less shrinkage of the others.
# The numbers are set by simulation, to keep the share of false slopes under 15%.
_LEAST_PRICE = 1
_SHARE_PRICE = 5
_PRICE_RISE = 2.5
_HALF_STEPS_WITHIN = 2  # Standard errors of standing out. There a whole step can miss the best.
_NOISE_ENTERS = 0.55  # Below this share of √price standard errors, new slopes are mostly noise.


def _price(lasso: Lasso) -> Scalar:
    """What the best of d null columns would gain, and with few columns the price of BIC."""
    return jnp.maximum(2 * jnp.log(jnp.maximum(lasso.varying, 1)), jnp.log(lasso.equations.n))


class Scored(NamedTuple):
    """A concave fit.

    Attributes:
        deviation: the robust counterpart of the noise's standard deviation, τ√(Σψ²/Σψ′).
        size: how many penalised slopes it selects.
        cost: the price of its slopes.
    """

    candidate: Candidate
    deviation: Scalar
    size: Scalar
    cost: Scalar

    @staticmethod
    def of(lasso: Lasso, candidate: Candidate, strength: Scalar) -> "Scored":
        equations, penalty = lasso.equations, lasso.penalty.times(strength)
        theta, tau = candidate.fit.progress.theta, candidate.fit.working_tau
        u = candidate.fit.progress.r / tau
        spread = equations.scores(u)[1] / jnp.sqrt(jnp.maximum(total(equations.curvatures(u)), 1))
        deviation = tau * jnp.maximum(spread, jnp.finfo(u.dtype).eps ** 2)
        past = jnp.maximum(jnp.abs(theta) + penalty.shrinkage(theta) - penalty.threshold, 0)
        price, t = _price(lasso), past / deviation * jnp.sqrt(equations.n)
        selected = ((theta != 0) & lasso.penalty.is_penalized).astype(theta.dtype)
        size = total(selected)
        least = _LEAST_PRICE + _SHARE_PRICE / jnp.maximum(size, 1)
        costs = jnp.fmin(least + _PRICE_RISE * t * jnp.sqrt(price), price)
        return Scored(candidate, deviation, size, total(costs, selected))

    def likelihood_ratio(self, other: "Scored", lasso: Lasso) -> Scalar:
        """Twice its log, in this fit's favour: on normal noise, n log(RSS before/RSS after)."""
        fits = other.candidate.fit, self.candidate.fit
        tau = jnp.maximum(*(fit.working_tau for fit in fits))
        before, after = (mean_loss(lasso, fit.progress.r / tau) for fit in fits)
        # The logarithmic mean of the two variances, in units of τ².
        larger = jnp.maximum(self.deviation, other.deviation)
        log_ratio = 2 * jnp.abs(jnp.log(self.deviation) - jnp.log(other.deviation))
        variance = (larger / tau) ** 2 * jnp.where(
            log_ratio > 0, -jnp.expm1(-log_ratio) / log_ratio, 1
        )
        return 2 * lasso.equations.n * (before - after) / variance


class Selection(NamedTuple):
    empty: Scored
    best: Scored

    def after(self, lasso: Lasso, now: Scored) -> "Selection":
        is_first = now.candidate.power == 0
        is_best = now.likelihood_ratio(self.best, lasso) > now.cost - self.best.cost
        return Selection(
            choose(is_first, now, self.empty), choose(is_first | is_best, now, self.best)
        )

    def steered(self, lasso: Lasso, search: Search, now: Candidate) -> Search:
        """The Lasso's search after its fit `now`, with the steps and end that selection needs."""
        best = self.best.candidate.left_out
        noise_level = _NOISE_ENTERS * jnp.sqrt(_price(lasso)) * best.standard_error
        # While the Lasso still gains and is not far behind, many small slopes may be hiding.
        is_done = search.best.power < now.power
        is_done |= best.gain_over(now.left_out, lasso) > 2 * chance(lasso)
        is_done &= (largest_score(lasso, now.fit) < noise_level) & ~search.has_signal_left
        is_done |= self.best.candidate.fit.status == Status.ZERO_SCALE  # No fit beats an exact one.
        is_close = ~search.is_still & (shortfall(lasso, now) > -_HALF_STEPS_WITHIN)
        power = jnp.where(is_close, now.power + 0.5, search.power)
        return search._replace(power=power, finished=search.finished | is_done)

    def choice(self, lasso: Lasso) -> Candidate:
        """The best fit, if one column stands out or its slopes do on average; else none."""
        empty, best = self
        stands = best.likelihood_ratio(empty, lasso) > best.size * standout(lasso) ** 2
        stands |= shortfall(lasso, empty.candidate) < 0
        return choose(stands, best.candidate, empty.candidate)
