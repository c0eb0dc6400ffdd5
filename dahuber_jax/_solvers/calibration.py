"""The search for τ that the safe solver and the Lasso share.

At a fixed τ the fit is a convex problem, which a descent method solves from any point. The τ
equation is then a continuous function of one variable, which a bracket solves. If it still asks
for a smaller τ at the rounding error of the residuals, the scale is zero.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._math.bracket import Bracket
from .._math.control import choose
from .._math.median import median
from .._math.rows import norm, smallest_positive, total, typical_row
from .equations import Equations, finite_tau
from .problem import Problem, Status, without_dropped_rows

_PATIENCE = 3
_BRIEF = 64  # Steps for a descent whose error may be only rounding.


class Response(NamedTuple):
    """y about its median, so that neither an offset nor a wild value costs any digits."""

    y: Array
    origin: Array
    finest: Array  # The smallest nonzero |y|. Anything far below it is rounding.
    largest: Array

    @staticmethod
    def of(problem: Problem, intercept: bool) -> "Response":
        weights = problem.weights
        y = without_dropped_rows(problem.y, weights)
        origin = jnp.zeros((), y.dtype)
        if intercept:
            guess = typical_row(y, weights)
            origin = median(y, weights, guess, 3 * total(jnp.abs(y - guess), weights) / problem.n)
        size = jnp.abs(y - origin)
        finest = smallest_positive(size)
        return Response(y - origin, origin, jnp.where(finest < jnp.inf, finest, 1), jnp.max(size))

    def residuals(self, fitted: Array, magnitude: Array) -> tuple[Array, Array]:
        """The residuals, with those that are only rounding set to 0; and each one's rounding."""
        noise = jnp.finfo(fitted.dtype).eps * (jnp.abs(self.y) + magnitude)
        r = self.y - fitted
        return jnp.where(jnp.abs(r) <= noise, 0, r), noise

    def first_tau(self, equations: Equations, has_slopes: bool) -> Array:
        """The τ of the empty model.

        If that is 0, the median is already the mean's limit, but slopes must approach theirs from
        a τ at which Newton's method sees most of the rows.
        """
        spread = total(jnp.abs(self.y), equations.weights) / equations.n
        tau = equations.initial_tau(self.y, spread)
        return jnp.where((tau == 0) & has_slopes & (self.largest > 0), self.finest, tau)

    def least_tau(self, equations: Equations, noise: Array) -> Array:
        """The τ at which residuals are lost in the solver's rounding, or in that of y itself."""
        info = jnp.finfo(noise.dtype)
        # A geometric mean, because a wild row that is fitted exactly says nothing of the others.
        logs = jnp.log(jnp.maximum(noise + info.eps * self.finest, info.tiny))
        typical = jnp.exp(total(logs, equations.weights) / equations.n)
        level = jnp.maximum(8 * typical, info.eps * jnp.abs(self.origin) / 2)
        return jnp.maximum(level, 64 * info.tiny) * equations.tau_per_score


class Progress(NamedTuple):
    """Where some descent at a fixed τ ended."""

    theta: Array
    r: Array
    noise: Array
    error: Array  # The relative error of the score equation.
    steps: Array
    memory: Any = None  # Whatever the next descent wants to know.


class Calibrated(NamedTuple):
    progress: Progress
    tau: Array
    working_tau: Array
    status: Array


class _Record(NamedTuple):
    """The best error so far, and how many tries have failed to halve it."""

    best: Array
    stalls: Array

    def after(self, error: Array) -> "_Record":
        return choose(
            error < self.best / 2,
            _Record(error, jnp.int32(0)),
            self._replace(stalls=self.stalls + 1),
        )


class _Search(NamedTuple):
    progress: Progress
    tau: Array
    least: Array
    floor: Array
    middle: Array
    bracket: Bracket
    last_theta: Array
    low_theta: Array  # The fits at the ends of the bracket.
    high_theta: Array
    mixing: Array
    was_lifted: Array
    slack: Array
    tau_error: Array
    descent_record: _Record
    tau_record: _Record
    status: Array


def calibrate(
    descend: Callable[[Progress, Array, Array, Array], Progress],
    start: Progress,
    first_tau: Array,
    equations: Equations,
    response: Response,
    tolerance: Array,
    limit: Array,
    *,
    slack: float = 0.0,
    score_floor: Any = 0.0,
) -> Calibrated:
    """Solve both equations.

    Args:
        descend: improves the fit at a τ, until it reaches a given error or count of steps.
        slack: τ may move once the score's error is this share of the τ equation's.
        score_floor: the relative rounding error of the score equation, apart from the residuals'.
    """
    zero, eps = jnp.zeros_like(first_tau), jnp.finfo(first_tau.dtype).eps
    max_stride = eps ** (-1 / 3)
    fresh = _Record(zero + jnp.inf, jnp.int32(0))
    fixed = None
    if equations.fixed_tau is not None:
        fixed = finite_tau(equations.fixed_tau, response.largest)

    def opened_at(tau: Array) -> Bracket:
        # A far point gives the first secant a slope of 1, so it moves to the implied τ.
        return Bracket.open(tau / eps**0.5, tau / eps**0.5)

    def step(state: _Search) -> _Search:
        tau = state.tau
        # Mixtures of two fits may use the tolerance's reserve, or descent would undo the mixing.
        enough = jnp.where(state.mixing, 1.75, 1) * tolerance
        is_far = (tau > 2 * state.least) & (state.tau_error > state.floor)
        loose = jnp.where(is_far, state.slack * state.tau_error / 8, 0)
        target = jnp.maximum(loose, jnp.minimum(state.floor, state.least / tau) / 16)
        is_rounding = state.progress.error <= state.floor
        stop = jnp.where(is_rounding, jnp.minimum(state.progress.steps + _BRIEF, limit), limit)
        now = descend(state.progress, tau, jnp.maximum(enough, target), stop)
        least = response.least_tau(equations, now.noise)
        implied, middle = equations.implied_tau(now.r, tau, state.middle)
        if fixed is not None:
            implied = jnp.maximum(fixed, least)
        tau_error = jnp.minimum(equations.tau_error(implied, tau), 1)

        u = now.r * (1 / tau)
        blur = jnp.where(jnp.abs(now.r) <= 2 * tau + now.noise, jnp.minimum(now.noise / tau, 1), 0)
        floor = 2 * norm(blur, equations.weights) / equations.scores(u)[1] + score_floor + 4 * eps
        descent_record = state.descent_record.after(now.error)
        patience = jnp.where(now.error < 0.2, _PATIENCE, 3 * _PATIENCE)
        solved = (now.error <= enough) | (
            (now.error <= floor) & (descent_record.stalls >= patience)
        )
        is_clear = (tau > 2 * least) & (tau_error > floor)
        moves = solved | (is_clear & (now.error <= state.slack * tau_error))

        tau_record = state.tau_record.after(tau_error)
        bracket, proposal = state.bracket.advance(tau, tau - implied, max_stride)
        at_floor = bracket.is_closed() & (tau_record.stalls >= _PATIENCE) & (tau_error <= 4 * floor)
        # Rounding may hide the sign here, which is harmless if a τ not far above was too large.
        doubt = jnp.where(
            state.bracket.high <= 2 * max_stride * least, jnp.minimum(floor, 0.125), 0
        )
        collapsed = (tau <= 2 * least) & (implied <= tau * (1 + doubt))
        if fixed is None:
            balanced = (tau_error <= tolerance) | at_floor
            status = jnp.where(solved & balanced, Status.CONVERGED, Status.MAX_ITER)
            status = jnp.where(solved & collapsed, Status.ZERO_SCALE, status)
        else:
            balanced = (tau == fixed) | ((fixed <= tau) & (tau <= 2 * least))
            status = jnp.where(solved & balanced, Status.CONVERGED, Status.MAX_ITER)
            proposal = jnp.maximum(fixed, tau / 8)
        proposal = jnp.maximum(proposal, least)

        # A bracket that closes on no root was misled by a loose descent: start it again.
        width = (bracket.high - bracket.low) / tau
        narrow = width <= jnp.maximum(tolerance / 8, 4 * eps)
        misled = (narrow | (width <= 1e-3 * tau_error)) & (state.slack > 0) & (fixed is None)
        bracket = choose(misled, Bracket.open(tau, tau - implied), bracket)
        proposal = jnp.where(misled, jnp.maximum(implied, least), proposal)

        # The fit is close to linear in τ, and exactly so as τ collapses.
        share = (proposal - tau) / (tau - state.bracket.last_x)
        share = jnp.where((jnp.abs(share) <= 2) & (state.tau_record.best < jnp.inf), share, 0)
        ahead = now.theta + jnp.where(now.theta == 0, 0, share * (now.theta - state.last_theta))
        # Where the fit jumps at one τ, every mixture of its two sides is a fit: bisect those.
        low_theta = jnp.where(tau < implied, now.theta, state.low_theta)
        high_theta = jnp.where(tau < implied, state.high_theta, now.theta)
        mixing = narrow & ~misled
        ahead = jnp.where(mixing, (low_theta + high_theta) / 2, ahead)

        stayed = state._replace(
            progress=now,
            least=least,
            floor=floor,
            middle=middle,
            tau_error=tau_error,
            descent_record=descent_record,
            status=status.astype(jnp.int32),
        )
        moved = stayed._replace(
            progress=now._replace(theta=ahead),
            tau=jnp.where(mixing, tau, proposal),
            mixing=mixing,
            bracket=bracket,
            last_theta=now.theta,
            low_theta=low_theta,
            high_theta=high_theta,
            slack=jnp.where(misled, 0, state.slack),
            descent_record=fresh,
            tau_record=tau_record,
        )
        # A wild value that drags the fit can lift its rounding above τ. Come down from above it.
        high = least * max_stride
        lifted = stayed._replace(
            tau=high,
            floor=zero,
            bracket=opened_at(high),
            descent_record=fresh,
            tau_record=fresh,
            was_lifted=jnp.asarray(True),
        )
        unfinished = (status == Status.MAX_ITER) & (now.steps < limit)
        is_drowned = (tau < least / 4) & ~state.was_lifted & (fixed is None)
        return choose(unfinished & is_drowned, lifted, choose(unfinished & moves, moved, stayed))

    def continues(state: _Search) -> Array:
        has_steps = (state.progress.steps < limit) & ~jnp.isnan(state.progress.error)
        return has_steps & (state.status == Status.MAX_ITER)

    least = response.least_tau(equations, start.noise)
    tau = jnp.maximum(first_tau, least)
    first = _Search(
        progress=start,
        tau=tau,
        least=least,
        floor=zero,
        middle=zero,
        bracket=opened_at(tau),
        last_theta=start.theta,
        low_theta=start.theta,
        high_theta=start.theta,
        mixing=jnp.asarray(False),
        was_lifted=jnp.asarray(False),
        slack=zero + slack,
        tau_error=zero + int(fixed is None),
        descent_record=fresh,
        tau_record=fresh,
        status=jnp.int32(Status.MAX_ITER),
    )
    end = lax.while_loop(continues, step, first)
    if equations.fixed_tau is not None:
        return Calibrated(end.progress, equations.fixed_tau, end.tau, end.status)
    reported = jnp.where(end.status == Status.ZERO_SCALE, 0, end.tau)
    return Calibrated(end.progress, reported, end.tau, end.status)
