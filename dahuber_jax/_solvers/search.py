"""The search for a penalty, which ends because the leave-one-out risk has turned.

It walks down from the empty model. Penalty factors, scales and correlations can each put a long
level stretch before the best penalty, so a risk that has stopped falling does not end the walk.
It ends when no smaller penalty can beat the best, or when the risk has risen and no signal is
left in the residuals.

Every penalty is the top one times a power of `RATIO` that stays put as the data
moves, as the derivative rule assumes.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp

from .._model.problem import Flag, PerRow, Scalar, Status
from .._runtime.branches import choose
from .calibration import Calibrated
from .lasso import Lasso
from .risk import Basis, LeaveOneOut, explainable_share, squared_move

RATIO = 0.75  # The risk is flat enough near its minimum that finer steps gain under 1%.
MOST_STEPS = 400  # Never reached: this many span float64's digits three times.

_STRIDE = 10  # Powers of `RATIO` in one step, where the fit is still and no column is waiting.
_NEGLIGIBLE = 0.1  # In standard errors of one slope.
_NEAR_ROUNDING = 1024  # τ this close to the residuals' rounding means that the fit is exact.
_INTERPOLATED = 1e-5  # Noise this far below y's spread, with no signal left, is all fitted.
_FALSE_ALARMS = 10  # About one in this many samples with no signal has a column that stands out.
# At these leverages the risk estimate becomes noisy, and then meaningless.
_HIGH_LEVERAGE = 0.5
_SATURATED = 0.9
_SHORTFALL_PRICE = 1.5  # Set by simulation, to select under half a slope where there is no signal.


class Candidate(NamedTuple):
    fit: Calibrated
    left_out: LeaveOneOut
    power: Scalar  # Of `RATIO`.

    @staticmethod
    def of(
        lasso: Lasso, fit: Calibrated, power: Scalar, is_uneven: Flag | None = None
    ) -> "Candidate":
        return Candidate(fit, LeaveOneOut.of(lasso, fit, is_uneven), power)


def chance(lasso: Lasso) -> Scalar:
    """About how far luck moves a log ratio of risks."""
    return jnp.sqrt(2 / lasso.equations.n)


def largest_score(lasso: Lasso, fit: Calibrated) -> Scalar:
    """The largest mean score of a penalised column, whatever its factor, less the ridge's part."""
    penalty, progress = lasso.penalty, fit.progress
    unbalanced = progress.memory.gradient - penalty.ridge_derivative(progress.theta)
    return jnp.max(jnp.where(penalty.is_penalized, jnp.abs(unbalanced), 0))


def standout(lasso: Lasso) -> Scalar:
    """How many standard errors a column's score needs to stand out from the noise."""
    return jnp.sqrt(2 * jnp.log(_FALSE_ALARMS * jnp.maximum(lasso.varying, 1)))


def shortfall(lasso: Lasso, now: Candidate) -> Scalar:
    """By how many standard errors the largest score falls short of standing out."""
    return standout(lasso) - largest_score(lasso, now.fit) / now.left_out.standard_error


def _has_signal_left(lasso: Lasso, now: Candidate, explainable: Scalar) -> Flag:
    """Whether one column's score stands out, or all columns together pass an F test."""
    size = jnp.count_nonzero(now.fit.progress.theta[1:]).astype(explainable.dtype)
    freedom = jnp.maximum(lasso.equations.n - size - 1, 1)
    by_chance = jnp.clip((lasso.varying - size) / freedom, 0, 1)
    deviation = jnp.sqrt(2 * by_chance * (1 - by_chance) / freedom)  # Of a beta variable.
    together = (explainable < 1) & (explainable > by_chance + 3 * deviation)
    return together | (shortfall(lasso, now) < 0)


def _is_at_precision(lasso: Lasso, now: Candidate) -> Flag:
    """Whether the fit is exact, or already solves the equations of λ = 0 to the tolerance."""
    fit, n = now.fit, lasso.equations.n
    rounding = lasso.response.least_tau(lasso.equations, fit.progress.noise)
    rms = now.left_out.standard_error * (1 - now.left_out.leverage) * jnp.sqrt(n)
    is_exact = (fit.status == Status.ZERO_SCALE) | (rms <= _NEAR_ROUNDING * rounding / jnp.sqrt(n))
    return is_exact | ~(largest_score(lasso, fit) > 4 * lasso.problem.tolerance * rms)


class Search(NamedTuple):
    """The state of the search, between two fits.

    Attributes:
        top: the penalty at which the first slope leaves zero.
        power: of `RATIO`, for the next fit.
        r: the last fit's residuals.
        is_still: whether the last step left the fitted values where they were.
        failed: whether a fit that did not converge cut the search short.
    """

    empty: Candidate
    best: Candidate
    top: Scalar
    power: Scalar
    r: PerRow
    is_still: Flag
    has_signal_left: Flag
    steps: Scalar
    finished: Flag
    failed: Flag

    @staticmethod
    def begin(lasso: Lasso, start: Calibrated) -> "Search":
        zero, no, r = jnp.zeros_like(start.tau), jnp.asarray(False), start.progress.r
        blank = Candidate(start, LeaveOneOut(r, zero, zero, zero), zero)
        return Search(blank, blank, zero, zero, r, no, no, zero, ~lasso.valid, no)

    def penalty(self, power: Scalar) -> Scalar:
        return self.top * RATIO**power

    def penalty_to_fit(self, power: Scalar) -> Scalar:
        """The top is found from the empty model. With no scale, any penalty gives that model."""
        is_empty = (power == 0) | (self.empty.fit.status == Status.ZERO_SCALE)
        return jnp.where(is_empty, jnp.inf, self.penalty(power))

    def after(self, lasso: Lasso, now: Candidate, basis: Basis | None, for_grid: bool) -> "Search":
        """The search, once it has seen the fit at `power`. `basis` is from `whitening`.

        Other scores than this one choose from a grid. So a search for a grid goes on until the
        risk has plainly risen, or the fit is as good as that at λ = 0.
        """
        is_first, luck, leverage = self.steps == 0, chance(lasso), now.left_out.leverage
        top = jnp.where(is_first, lasso.penalty.entry(now.fit.progress.memory.gradient), self.top)
        empty, best = choose(is_first, (now, now), (self.empty, self.best))
        gain = now.left_out.gain_over(best.left_out, lasso)
        # The estimate grows noisy with leverage, so a larger fit must gain more to count.
        doubt = luck * jnp.log((1 - best.left_out.leverage) / (1 - leverage))
        is_best = gain > jnp.maximum(doubt, 0)
        best = choose(is_best, now, best)

        explainable = explainable_share(lasso, now.fit, basis)
        # Later fits have no less leverage, and cannot remove more than `explainable` of the loss.
        most_gain = jnp.where(is_best | for_grid, 0, gain) - jnp.log1p(-explainable)
        is_unbeatable = lasso.equations.n * most_gain < _NEGLIGIBLE**2
        is_halved = RATIO ** (now.power - best.power) < 0.5
        has_turned = (gain < -2 * luck) | (is_halved & (leverage > _HIGH_LEVERAGE))
        # Repeated rows let the estimate fall all the way to a fit that interpolates them.
        has_turned |= now.left_out.standard_error < _INTERPOLATED * empty.left_out.standard_error
        has_signal_left = _has_signal_left(lasso, now, explainable)
        has_turned &= ~has_signal_left
        finished = is_unbeatable | has_turned | (leverage > _SATURATED)
        finished |= _is_at_precision(lasso, now)
        is_open = now.fit.status == Status.MAX_ITER
        failed = ~finished & (is_open | (self.steps + 1 >= MOST_STEPS))
        failed |= is_open & (not lasso.thorough)  # The quick solver may have stopped anywhere.

        # The steps to come add up to RATIO/(1 − RATIO) of this one, while no column enters.
        move = squared_move(lasso, now.fit, self.r) * (RATIO / (1 - RATIO)) ** 2
        is_still = ~is_first & (move < _NEGLIGIBLE**2)
        power = jnp.where(is_still, _next_entry(lasso, now, top), now.power + 1)
        r, steps = now.fit.progress.r, self.steps + 1
        return Search(
            empty, best, top, power, r, is_still, has_signal_left, steps, finished | failed, failed
        )

    def choice(self, lasso: Lasso) -> Candidate:
        """The best fit, if one column stands out or its gain makes up the shortfall; else none."""
        empty, best, lacking = self.empty, self.best, shortfall(lasso, self.empty)
        needed = chance(lasso) * (1 + _SHORTFALL_PRICE * lacking)
        needed /= jnp.sqrt(1 - best.left_out.leverage)
        stands = (lacking < 0) | (best.left_out.gain_over(empty.left_out, lasso) > needed)
        return choose(stands, best, empty)


def _next_entry(lasso: Lasso, now: Candidate, top: Scalar) -> Scalar:
    """The power to go on at, across a stretch where the fit is still."""
    gradient, theta = now.fit.progress.memory.gradient, now.fit.progress.theta
    is_waiting = (theta == 0) & (jnp.abs(gradient) > _NEGLIGIBLE * now.left_out.standard_error)
    entry = lasso.penalty.entry(jnp.where(is_waiting, gradient, 0))
    at_entry = jnp.ceil((jnp.log(entry) - jnp.log(top)) / math.log(RATIO))
    return jnp.where(entry > 0, jnp.maximum(at_entry, now.power + 1), now.power + _STRIDE)
