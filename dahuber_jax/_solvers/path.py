"""Warm-started walks down the penalty: a whole path, or as far as the best penalty."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._model.losses import Loss
from .._model.problem import Solution, Status
from .._numerics.rows import total
from .._runtime.branches import choose
from .calibration import Calibrated, Progress
from .lasso import Lasso

_AUTOMATIC_RATIO = 0.75
_AUTOMATIC_STEPS = 80


def entry_penalty(gradient: Array, strength: Array) -> Array:
    """The penalty at which the first slope leaves zero, from the empty model's mean(ψ u)."""
    penalized = (strength > 0) & (strength < jnp.inf)
    return jnp.max(jnp.where(penalized, jnp.abs(gradient) / jnp.where(penalized, strength, 1), 0))


def prediction_losses(loss: Loss, r: Array, tau: Array) -> Array:
    """ℓ(r/τ), capped far out, where the rounding of one wild value would drown all the rest."""
    return loss((r / tau).clip(-64, 64), 1.0)


class _Walk(NamedTuple):
    end: Calibrated
    theta_before: Array
    penalty: Array
    penalty_before: Array

    @staticmethod
    def begin(lasso: Lasso) -> "_Walk":
        start, tau = lasso.cold_start()
        far = jnp.full_like(tau, jnp.inf)
        return _Walk(
            Calibrated(start, tau, tau, jnp.int32(0), start.theta, jnp.asarray(False)),
            start.theta,
            far,
            far,
        )

    def to(self, lasso: Lasso, penalty: Array) -> "_Walk":
        """Fit at the next penalty. Between kinks the path is a line, so start on that line."""
        last: Progress = self.end.progress
        share = (penalty - self.penalty) / (self.penalty - self.penalty_before)
        ahead = last.theta + jnp.where(jnp.abs(share) <= 1.5, share, 0) * (
            last.theta - self.theta_before
        )
        ahead = jnp.where(jnp.sign(ahead) == jnp.sign(last.theta), ahead, 0).at[0].set(ahead[0])
        end = lasso.solve(penalty, last._replace(theta=ahead), self.end.working_tau)
        return _Walk(end, last.theta, penalty, self.penalty)


class _Outlook(NamedTuple):
    """How a fit would do on rows that it has not seen, by approximate leave-one-out."""

    r: Array
    tau: Array
    standard_error: Array  # Of one standardised slope.
    saturation: Array  # The share of the rows' degrees of freedom that the fit uses.

    @staticmethod
    def of(lasso: Lasso, end: Calibrated) -> "_Outlook":
        equations, now, tau = lasso.equations, end.progress, end.working_tau
        n, u = equations.n, now.r / tau
        rows = total(equations.curvatures(u))
        active = (now.theta != 0).at[0].set(lasso.settings.fit_intercept).astype(u.dtype)
        size = total(active)
        # A ridge spends less than one degree of freedom on each coefficient.
        stiffness = n * total(active * lasso.ridge) / jnp.maximum(size, 1)
        half = (rows + size + stiffness) / 2
        spent = half - jnp.sqrt(jnp.maximum(half**2 - size * rows, 0))
        saturation = jnp.where(spent < 0.99 * rows, spent / rows, 0.99)
        growth = 1 / (1 - saturation)
        r = now.r + (growth - 1) * tau * equations.loss.unit_score(u)
        return _Outlook(r, growth * tau, growth * tau * equations.scores(u)[1] / n, saturation)

    def gain_over(self, other: "_Outlook", lasso: Lasso) -> Array:
        """The log ratio of the other's risk to this one's, at one τ for both."""
        loss, tau = lasso.equations.loss, jnp.minimum(self.tau, other.tau)
        risks = [
            total(prediction_losses(loss, o.r, tau), lasso.problem.mass) for o in (other, self)
        ]
        return jnp.log(risks[0] / risks[1])


def _least_useful(lasso: Lasso, outlook: _Outlook) -> Array:
    """A penalty well below the best: a small share of a standard error, larger on wide data."""
    return (0.1 + 0.35 * jnp.minimum(lasso.varying / lasso.equations.n, 1)) * outlook.standard_error


class _Top(NamedTuple):
    """The top of a default grid."""

    empty: Calibrated
    penalty: Array
    gradient: Array  # The largest mean(ψ u) of a penalised column.

    @staticmethod
    def of(lasso: Lasso, empty: Calibrated) -> "_Top":
        gradient = empty.progress.memory.gradient
        is_penalized = jnp.where(lasso.strength < jnp.inf, jnp.sign(lasso.strength), 0)
        largest = entry_penalty(gradient, is_penalized)
        return _Top(empty, entry_penalty(gradient, lasso.strength), largest)

    def to_fit(self, share: Array, step: Array) -> Array:
        """The penalty to solve at. With no scale left, any positive one gives the empty model."""
        is_empty = (step == 0) | (self.empty.status == Status.ZERO_SCALE)
        return jnp.where(is_empty, jnp.inf, share * self.penalty)


def solve_path(lasso: Lasso) -> Solution:
    problem, settings = lasso.problem, lasso.settings
    walk = _Walk.begin(lasso)

    def given(walk: _Walk, penalty: Array) -> tuple[_Walk, Solution]:
        walk = walk.to(lasso, penalty)
        return walk, lasso.solution(walk.end, penalty)

    if problem.penalties is not None:
        return lax.scan(given, walk, problem.penalties)[1]

    def default(state: Any, step: Array) -> tuple[Any, Solution]:
        walk, top, share, last_share = state
        walk = walk.to(lasso, top.to_fit(share, step))
        top = choose(step == 0, _Top.of(lasso, walk.end), top)
        # The end follows the noise level, which only shows as the signal is fitted. Rounding it
        # keeps the grid a fixed multiple of its top, as the derivative assumes.
        wanted = _least_useful(lasso, _Outlook.of(lasso, walk.end)) / top.gradient
        wanted = jnp.exp2(jnp.floor(4 * jnp.log2(wanted)) / 4)
        last_share = jnp.fmin(last_share, jnp.maximum(wanted, 1e-7))
        ratio = (last_share / share) ** (1 / jnp.maximum(settings.grid_size - 1 - step, 1))
        solution = lasso.solution(walk.end, share * top.penalty)
        return (walk, top, share * ratio, last_share), solution

    one = jnp.ones((), problem.y.dtype)
    start = (walk, _Top.of(lasso, walk.end), one, one / 8)
    return lax.scan(default, start, jnp.arange(settings.grid_size, dtype=one.dtype))[1]


class _Candidate(NamedTuple):
    end: Calibrated
    outlook: _Outlook
    share: Array


def solve_automatic(lasso: Lasso) -> Solution:
    """Walk down the path, and keep the fit whose leave-one-out risk looks least."""
    n = lasso.equations.n
    chance = jnp.sqrt(2 / n)  # About how far luck moves a log ratio of risks.

    def step_down(state: Any) -> Any:
        walk, top, best, step, _ = state
        share = _AUTOMATIC_RATIO**step
        walk = walk.to(lasso, top.to_fit(share, step))
        top = choose(step == 0, _Top.of(lasso, walk.end), top)
        now = _Candidate(walk.end, _Outlook.of(lasso, walk.end), share)
        gain = now.outlook.gain_over(best.outlook, lasso)
        # The estimate grows noisy as the fit saturates, so it must then gain more to count.
        doubt = chance * jnp.log((1 - best.outlook.saturation) / (1 - now.outlook.saturation))
        best = choose((step == 0) | (gain > jnp.maximum(doubt, 0)), now, best)
        past_best = (gain < -2 * chance) | (
            (share < 0.5 * best.share) & (now.outlook.saturation > 0.5)
        )
        exhausted = share * top.gradient < _least_useful(lasso, now.outlook)
        finished = (step > 0) & (past_best | exhausted | (now.outlook.saturation > 0.9))
        return walk, top, best, step + 1, finished | (walk.end.status == Status.ZERO_SCALE)

    walk, zero = _Walk.begin(lasso), jnp.zeros_like(n)
    first = _Candidate(walk.end, _Outlook.of(lasso, walk.end), zero + 1)
    _, top, best, _, _ = lax.while_loop(
        lambda state: ~state[4] & (state[3] < _AUTOMATIC_STEPS) & lasso.valid,
        step_down,
        (walk, _Top.of(lasso, walk.end), first, zero, jnp.asarray(False)),
    )

    # Keep the empty model unless one column stands out, or the fit's gain makes up the shortfall.
    empty = _Candidate(top.empty, _Outlook.of(lasso, top.empty), zero + 1)
    by_chance = jnp.sqrt(2 * jnp.log(10 * jnp.maximum(lasso.varying, 1)))
    shortfall = by_chance - top.gradient / empty.outlook.standard_error
    needed = chance * (1 + 1.5 * shortfall) / jnp.sqrt(1 - best.outlook.saturation)
    stands = (shortfall < 0) | (best.outlook.gain_over(empty.outlook, lasso) > needed)
    best = choose(stands, best, empty)
    solution = lasso.solution(best.end, best.share * top.penalty)
    return solution._replace(empty=lasso.stage(top.empty))
