"""A penalised fit at one λ: descend on a working set of columns, then check all of them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from .._model.design import Design, Moments, Scaling
from .._model.equations import Equations, finite_tau
from .._model.losses import FAR, clip
from .._model.penalty import Penalty, PerCoefficient, Positions
from .._model.problem import (
    UNCERTIFIED,
    Flag,
    PerRow,
    Problem,
    Scalar,
    Settings,
    Solution,
    Stage,
    Status,
)
from .._model.response import Response
from .._numerics.rows import dot, norm, total
from .._runtime.branches import choose
from .._runtime.kernels import in_kernel
from .calibration import Calibrated, Calibration, Progress
from .columns import Columns, Count, Listing, Rows, can_list, gathered, listed, scaled_rows
from .proximal import Descent, Objective
from .safe import intercept_step, without_rounding
from .working_set import on_working_set, with_intercept

_MAX_ITER = 50_000
_QUICK_STEPS = 2_000  # Past this, Newton steps are worth their compilation.
_CONCAVE_EFFORT = 8  # A concave fit that needs tangents takes about this many convex ones' steps.
_UNFINISHED: Any = np.int32(Status.MAX_ITER)
_TAU_SLACK = 0.1  # As in `Calibration`.
_CROWDED_GAIN = 0.03  # The share of the error to leave, on a set that omits columns which want in.
# A working set has room for at least this many new columns, and one more for each 16 that it keeps.
_ROOM = 8
_LIST_GROWTH = 32  # A list gains at most this many, and one more for each two that it keeps.
_MOST_DRIFT = 1e-3  # Of the scores' size. A gradient this near is as good for the penalty search.
# The Lasso that starts a concave fit is solved to this share of its threshold, or of the noise.
_START_ERRORS = (1e-2, 1e-3)
_DIRECT_STEPS = 1_000  # For descent on a concave penalty itself, before tangents take over.
_TANGENT_SHARE = 0.2  # Of the tolerance: how far a last tangent may be from the penalty's slopes.


class Standardized(NamedTuple):
    """What depends on X and the weights alone."""

    design: Design
    moments: Moments


def standardize(problem: Problem, settings: Settings) -> Standardized:
    design = Design.of(problem, settings)
    return Standardized(design, design.moments(problem.mass))


class Fits(NamedTuple):
    """The Lasso at some λ, and the fit of the wanted kind that starts from it."""

    lasso: Calibrated
    final: Calibrated


class _Rounds(NamedTuple):
    fits: Fits
    number: Count


class _Memory(NamedTuple):
    """What one descent leaves for the next.

    Attributes:
        gradient: each standardised column's mean score, in the units of y.
        scores: the rows' scores, in those units.
        drift: a bound on how far `gradient` is out of date, off the working set.
    """

    gradient: PerCoefficient
    scores: PerRow
    drift: Scalar
    curvature: Scalar
    is_ill_conditioned: Flag


@dataclasses.dataclass(frozen=True)
class Lasso:
    """One data set, ready to be fitted at any penalty.

    θ is the fitted value at the design's centre, then the slopes of the scaled columns. Descent
    works on columns of mean 0, but residuals come from θ, where a rare dummy's zeros stay zeros.

    Attributes:
        penalty: on the scaled columns, at λ = 1.
        deviation: the columns' standard deviations.
        varying: how many columns are not constant.
        thorough: without it there are no Newton steps, which halves the compilation, and a hard
            fit is given up early.
        rows: the scaled columns, if working sets are lists of them and not copies.
    """

    problem: Problem
    settings: Settings
    design: Design
    scaling: Scaling
    response: Response
    equations: Equations
    penalty: Penalty
    deviation: Float[Array, " d"]
    varying: Scalar
    valid: Flag
    thorough: bool
    rows: Rows | None

    @staticmethod
    def of(
        problem: Problem, settings: Settings, standardized: Standardized, thorough: bool
    ) -> "Lasso":
        design, moments = standardized
        scaling = Scaling.of(moments, settings.fit_intercept)
        varying = total((moments.deviation > 0).astype(problem.y.dtype))
        equations = Equations.of(problem, settings, varying)
        return Lasso(
            problem,
            settings,
            design.with_spread(moments.deviation, problem.tolerance),
            scaling,
            Response.of(problem, equations, settings.fit_intercept),
            equations,
            Penalty.of(problem, settings, moments.deviation).on_scaled_columns(scaling.inverse),
            moments.deviation,
            varying,
            problem.is_valid() & jnp.all(jnp.isfinite(moments.deviation)),
            thorough,
            scaled_rows(design, scaling) if can_list(design, settings.policy) else None,
        )

    def _gradient(self, scores: PerRow) -> PerCoefficient:
        """Every column's mean score."""
        if self.rows is None:
            return self.scaling.from_design(self.design.crossprod(scores)) / self.equations.n
        sums = dot(self.rows, scores)
        return (sums - self.scaling.shift * sums[0]) / self.equations.n

    def cold_start(self) -> Calibrated:
        """No slopes, and a first τ."""
        response, theta = self.response, jnp.zeros_like(self.scaling.inverse)
        r, noise = response.residuals(jnp.zeros_like(response.y), jnp.zeros_like(response.y))
        if self.problem.tau is None:
            tau = response.first_tau(self.equations, has_slopes=True)
        else:
            tau = finite_tau(self.problem.tau, response.largest)
        tau = jnp.maximum(tau, response.least_tau(self.equations, noise))
        one = jnp.ones_like(tau)
        scores = self.equations.row_scores(r * (1 / tau))
        gradient = tau * self._gradient(scores)
        memory = _Memory(gradient, tau * scores, 0 * one, 2 * one, jnp.asarray(False))
        progress = Progress(theta, r, noise, one, jnp.int32(0), memory)
        return Calibrated(progress, tau, tau, jnp.int32(0), theta, jnp.asarray(False))

    def _descend(
        self, penalty: Penalty, last: Progress, tau: Scalar, target: Scalar, stop: Count
    ) -> Progress:
        """Descend on the nonzero columns and those most likely to join them; then check all."""
        penalty, n = penalty.times(1 / tau), self.equations.n
        kept, gradient = penalty.is_active(last.theta).at[0].set(True), last.memory.gradient / tau
        priority = jnp.where(kept, jnp.inf, penalty.excess(gradient))
        n_kept = jnp.sum(kept, dtype=jnp.int32)
        n_wanting = jnp.sum(priority > 0, dtype=jnp.int32) - n_kept

        def descend_on(columns: Columns, at: Positions) -> Progress:
            is_crowded = n_kept + n_wanting > columns.size
            loose = jnp.where(is_crowded, _CROWDED_GAIN * jnp.minimum(last.error, 1), 0)
            columns = columns if self.thorough else columns._replace(with_gram=None)
            objective = Objective(columns, self.equations, penalty.at(at))
            return self._minimize(objective, at, last, tau, jnp.maximum(target, loose), stop)

        if self.rows is None:
            now = on_working_set(
                self.design,
                priority[1:],
                needed=n_kept - 1 + jnp.minimum(n_wanting, _ROOM + n_kept // 16),
                solve=lambda indices: descend_on(
                    gathered(self.design, self.scaling, indices), with_intercept(indices)
                ),
                reach=4 if self.thorough else 2,  # Newton steps need a set that holds n columns.
            )
        else:
            least = n_kept + jnp.minimum(n_wanting + _ROOM, _LIST_GROWTH + n_kept // 2)
            policy, bound = self.settings.policy, jnp.max(jnp.abs(gradient))
            listing = in_kernel(lambda _: Listing.of(priority, least, bound), policy, True)
            columns = listed(self.design, self.scaling, self.rows, listing, policy)
            now = descend_on(columns, slice(None))

        scores, length = self.equations.scores(now.r * (1 / tau))
        rms = jnp.where(length > 0, length, 1) / jnp.sqrt(n)
        drift = jnp.zeros_like(rms)
        if self.rows is None or self.rows.shape[0] <= len(scores):
            gradient = self._gradient(scores)
        else:
            # On wide data, the pass over all columns is skipped while none of them can enter.
            # By Cauchy and Schwarz, no column's mean score has moved by more than the rows' scores.
            mass = self.equations.mass
            inverse = None if mass is None else 1 / jnp.where(mass > 0, mass, jnp.inf)
            drift = norm(scores - last.memory.scores / tau, inverse) / jnp.sqrt(n)
            drift += last.memory.drift / tau
            is_safe = jnp.max(jnp.where(listing.is_in, -jnp.inf, priority)) + drift < 0
            is_safe &= (drift < _MOST_DRIFT * rms) & jnp.any(penalty.is_penalized)
            gradient, drift = lax.cond(
                is_safe,
                lambda: (jnp.where(listing.is_in, columns.transposed(scores) / n, gradient), drift),
                lambda: (self._gradient(scores), jnp.zeros_like(drift)),
            )
        error = jnp.max(penalty.violation(now.theta / tau, gradient)) / rms
        memory = now.memory._replace(
            gradient=tau * gradient, scores=tau * scores, drift=tau * drift
        )
        return now._replace(error=error, memory=memory)

    def _minimize(
        self,
        objective: Objective,
        at: Positions,
        last: Progress,
        tau: Scalar,
        target: Scalar,
        stop: Count,
    ) -> Progress:
        """`objective.minimize`, whose columns are at these positions, in the units of y."""

        def residuals(theta: PerCoefficient) -> tuple[PerRow, PerRow]:
            return self.response.residuals(*objective.columns.terms(theta))

        theta, memory = last.theta[at], last.memory
        start, u = (theta / tau).at[0].set(0), clip(residuals(theta)[0] / tau, FAR)
        first = Descent(start, u, memory.curvature, memory.is_ill_conditioned, last.steps)
        end = objective.minimize(first, target, stop)
        level = theta[0] + tau * (end.x[0] - total(self.scaling.shift[at] * (end.x - start)))
        theta = jnp.where(end.x == start, theta, tau * end.x).at[0].set(level)
        return Progress(
            jnp.zeros_like(last.theta).at[at].set(theta),
            *residuals(theta),
            last.error,
            jnp.maximum(end.steps, last.steps + 1),
            memory._replace(curvature=end.curvature, is_ill_conditioned=end.is_ill_conditioned),
        )

    def solve(self, strength: Scalar, start: Calibrated, is_wanted: Flag | bool = True) -> Fits:
        """The fits at λ = `strength`, found from the θ and τ of `start`.

        Unless the final fit `is_wanted`, the Lasso stands in for it.
        """
        limit = jnp.where(self.valid, self.problem.iteration_limit(_MAX_ITER), 0)
        if not self.thorough:
            most = _QUICK_STEPS * (1 if self.penalty.taper is None else _CONCAVE_EFFORT)
            # After one failure the thorough solver does the whole walk again.
            limit = jnp.where(start.status == Status.MAX_ITER, 0, jnp.minimum(limit, most))
        penalty = self.penalty.times(strength)
        start = start._replace(progress=start.progress._replace(steps=jnp.int32(0)))
        if penalty.taper is None:
            fit = self._calibrate(penalty, start, self.problem.tolerance, limit)
            return Fits(fit, fit)
        return self._from_lasso(penalty, start, limit, is_wanted)

    def _from_lasso(
        self, penalty: Penalty, start: Calibrated, limit: Count, is_wanted: Flag | bool
    ) -> Fits:
        """Round 0 fits the Lasso, and round 1 descends from it on the concave penalty.

        That can cycle, where τ and the choice of local minimum each undo the other. Later rounds
        then fit the penalty's tangent at the last fit, as in Zou and Li's (2008) local linear
        approximation. Each is convex, and so has a τ of its own.
        """
        tolerance = self.problem.tolerance
        least = jnp.min(jnp.where(penalty.is_penalized, penalty.threshold, jnp.inf))
        noise = start.working_tau / self.equations.tau_per_score
        rough = jnp.minimum(_START_ERRORS[0] * least / noise, _START_ERRORS[1])
        rough = jnp.where(least < jnp.inf, jnp.maximum(rough, tolerance), tolerance)

        def next_round(state: _Rounds) -> _Rounds:
            last, is_first, is_direct = state.fits.final, state.number == 0, state.number == 1
            stated = penalty.tangent_unless(is_direct, jnp.where(is_first, 0, last.progress.theta))
            stop = jnp.where(
                is_direct, jnp.minimum(last.progress.steps + _DIRECT_STEPS, limit), limit
            )
            fit = self._calibrate(stated, last, jnp.where(is_first, rough, tolerance), stop)
            gaps = jnp.abs(penalty.shrinkage(fit.progress.theta) - stated.threshold)
            gap = jnp.max(jnp.where(penalty.is_penalized, gaps, 0)) / fit.working_tau
            length = self.equations.scores(fit.progress.r / fit.working_tau)[1]
            is_off = gap > _TANGENT_SHARE * tolerance * length / jnp.sqrt(self.equations.n)
            final = fit._replace(
                status=jnp.where(is_off & (state.number > 1), _UNFINISHED, fit.status)
            )
            # A jump between minima can also fake a collapse of τ, so a tangent must repeat it.
            # No fit can move at a collapsed τ, so the next round starts from the Lasso's.
            again = fit._replace(status=_UNFINISHED, working_tau=state.fits.lasso.working_tau)
            is_open = is_direct | (final.status == Status.MAX_ITER)
            final = choose(is_open & (fit.tau == 0) & ~is_first, again, final)
            return _Rounds(Fits(choose(is_first, fit, state.fits.lasso), final), state.number + 1)

        def continues(state: _Rounds) -> Flag:
            last = state.fits.final
            is_open = (last.status == Status.MAX_ITER) & (last.progress.steps < limit)
            return (state.number == 0) | (is_wanted & ((state.number == 1) | is_open))

        return lax.while_loop(continues, next_round, _Rounds(Fits(start, start), jnp.int32(0))).fits

    def _calibrate(
        self, penalty: Penalty, start: Calibrated, tolerance: Scalar, limit: Count
    ) -> Calibrated:
        descend = functools.partial(self._descend, penalty)
        search = Calibration(descend, self.equations, self.response, tolerance, limit, _TAU_SLACK)
        end = search.run(start.progress._replace(error=jnp.ones_like(tolerance)), start.working_tau)
        status = jnp.where(self._is_lost(penalty, end), _UNFINISHED, end.status)
        return end._replace(status=status)

    def _is_lost(self, penalty: Penalty, end: Calibrated) -> Flag:
        """Whether the equations hold only because rounding hides their error."""
        theta, tau = end.progress.theta, end.working_tau
        # At τ = 0 the scores vanish, and so cannot balance a nonzero slope's penalty.
        is_shrunk = jnp.any((theta != 0) & (penalty.shrinkage(theta) > 0))
        hides_tau = (end.status == Status.ZERO_SCALE) & (
            end.rounding_passed_tau | (not self.thorough)
        )
        if theta.dtype == jnp.float64:
            return is_shrunk & hides_tau
        # Without a ridge, more nonzero slopes than curved rows leave a direction that is flat for
        # the loss, but not for the penalty. float32 can stop anywhere along it.
        curved = jnp.count_nonzero(self.equations.curvatures(end.progress.r / tau))
        size = jnp.count_nonzero(theta[1:]) + int(self.design.intercept)
        is_flat = (size > curved) & (penalty.ridge == 0)
        return is_shrunk & (hides_tau | (is_flat & (end.status == Status.CONVERGED)))

    def stage(self, end: Calibrated) -> Stage:
        inverse, status = self.scaling.inverse, end.status
        theta = inverse * without_rounding(
            end, jnp.ones_like(inverse), self.equations, self.response
        )
        if not self.thorough:
            # As τ collapses, only Newton steps can follow the slopes that are not shrunk.
            is_stranded = (status == Status.ZERO_SCALE) & jnp.any(theta[1:] != 0)
            status = jnp.where(is_stranded | (status == Status.MAX_ITER), UNCERTIFIED, status)
        z, steps = self.equations.z, end.progress.steps
        stage = Stage(theta, end.tau, end.working_tau, z, self.varying, status, steps)
        return stage.shifted(self.response.origin).voided_unless(self.valid)

    def solution(self, end: Calibrated, strength: Scalar) -> Solution:
        first, second = self.stage(end), None
        if self.settings.two_step:
            second = intercept_step(self.problem, self.settings, first, end.progress.r)
        return Solution(first, second, self.design.center, strength)


def solve_lasso(lasso: Lasso) -> Solution:
    strength = lasso.problem.penalty
    return lasso.solution(lasso.solve(strength, lasso.cold_start()).final, strength)
