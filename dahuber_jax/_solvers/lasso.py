"""The Lasso at one penalty: descend on a working set of columns, then check all of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from .._model.design import Design, Moments, Scaling
from .._model.equations import Equations, finite_tau
from .._model.losses import FAR, clip
from .._model.problem import (
    UNCERTIFIED,
    Problem,
    Settings,
    Solution,
    Stage,
    Status,
)
from .._model.response import Response
from .._numerics.rows import LARGE, dot, total
from .._runtime.branches import batch_max
from .calibration import Calibrated, Calibration, Progress
from .proximal import Columns, Descent, Penalty, minimize
from .safe import intercept_step, without_rounding

T = TypeVar("T")

_MAX_ITER = 50_000
_QUICK_STEPS = 2_000
_SMALLEST_SET = 63  # With the intercept, 64 columns.


def on_working_set(
    design: Design,
    priority: Array,
    needed: Array,
    solve: Callable[[Array | None], T],
    reach: int = 2,
) -> T:
    """`solve(indices)` on at least `needed` columns of highest priority; `None` stands for all.

    Shapes are static, so a few sizes are compiled and the smallest that suffices runs. The last
    resort works on X in place, which makes any support possible. Sets stop at about `reach` columns
    for each row, or 2 if they are large.
    """
    n, d = design.X.shape
    sizes, size = [], _SMALLEST_SET
    while size < d and n * size <= max(LARGE, n * d // 4):
        if size >= (reach if n * size <= LARGE else 2) * n + _SMALLEST_SET:
            break
        sizes.append(size)
        size = 3 * size + 2
    if n * d <= LARGE and d <= 2 * n:
        sizes = [size for size in sizes if 1.5 * size < d]

    def on_top(size: int) -> T:
        # Only in float32 does top_k avoid a full sort.
        return solve(jnp.sort(lax.top_k(priority.astype(jnp.float32), size)[1]))

    branches = [functools.partial(on_top, size) for size in sizes]
    if not sizes:
        return solve(None)
    level = jnp.sum(needed > jnp.asarray(sizes, jnp.int32), dtype=jnp.int32)
    return lax.switch(batch_max(level), [*branches, functools.partial(solve, None)])


def with_intercept(indices: Array) -> Array:
    """Positions in θ, from indices of columns."""
    return jnp.pad(indices + 1, (1, 0))


def penalty_weights(problem: Problem, settings: Settings, deviation: Array) -> tuple[Array, Array]:
    """For each entry of θ, f·s and s: the penalty is λ Σ f s |θ| + ridge/2 Σ (s θ)²."""
    scale = deviation if settings.standardize else jnp.ones_like(deviation)
    strength = scale
    if problem.penalty_factor is not None:
        barred = problem.penalty_factor == jnp.inf
        strength = jnp.where(barred, jnp.inf, jnp.where(barred, 0, problem.penalty_factor) * scale)
    return jnp.pad(strength, (1, 0)), jnp.pad(scale, (1, 0))


class Standardized(NamedTuple):
    """What depends on X and the weights alone."""

    design: Design
    moments: Moments


def standardize(problem: Problem, settings: Settings) -> Standardized:
    design = Design.of(problem, settings)
    return Standardized(design, design.moments(problem.mass))


class _Memory(NamedTuple):
    gradient: Array  # Each column's mean(ψ u) at the end of the last descent.
    curvature: Array


@dataclasses.dataclass(frozen=True)
class Lasso:
    """One data set, ready to be fitted at any penalty.

    θ is the fitted value at the design's centre, then the slopes of the scaled columns. Descent
    works on columns of mean 0, but residuals come from θ, where a rare dummy's zeros stay zeros.

    Unless `thorough`, it takes no Newton steps, which halves the compilation, and gives up early.
    """

    problem: Problem
    settings: Settings
    design: Design
    scaling: Scaling
    response: Response
    equations: Equations
    strength: Array
    ridge: Array
    varying: Array
    valid: Array
    thorough: bool

    @staticmethod
    def of(
        problem: Problem, settings: Settings, standardized: Standardized, thorough: bool
    ) -> "Lasso":
        design, moments = standardized
        scaling = Scaling.of(moments, settings.fit_intercept)
        strength, scale = penalty_weights(problem, settings, moments.deviation)
        varying = total((moments.deviation > 0).astype(problem.y.dtype))
        return Lasso(
            problem,
            settings,
            design.with_spread(moments.deviation, problem.tolerance),
            scaling,
            Response.of(problem, settings.fit_intercept),
            Equations.of(problem, settings, varying),
            jnp.where(scaling.inverse > 0, strength * scaling.inverse, jnp.inf),
            (0 if problem.ridge is None else problem.ridge) * (scale * scaling.inverse) ** 2,
            varying,
            problem.is_valid() & jnp.all(jnp.isfinite(moments.deviation)),
            thorough,
        )

    def _columns(self, indices: Array | None) -> tuple[Columns, Callable[[Array], Any]]:
        """The standardised columns, and a function from their θ to `Response.residuals`."""
        design, scaling, response = self.design, self.scaling, self.response
        n, d = design.X.shape
        if indices is None and not (n * d <= LARGE and d <= 2 * n + _SMALLEST_SET):
            columns = Columns(
                lambda x: design.fitted(scaling.to_design(x)),
                lambda values: scaling.from_design(design.pull(values)),
                (lambda weights: design.gram(weights, scaling.matrix())) if d <= 2 * n else None,
            )
            return columns, lambda theta: response.residuals(
                design.fitted(theta * scaling.inverse), design.magnitude(theta * scaling.inverse)
            )
        chosen: Any = slice(None) if indices is None else indices
        inverse = scaling.inverse[1:][chosen, None]
        rows = (design.X[:, chosen].T - design.center[chosen, None]) * inverse
        rows = jnp.pad(rows, ((1, 0), (0, 0)), constant_values=design.intercept)
        columns = Columns.of(rows - jnp.pad(scaling.shift[1:][chosen], (1, 0))[:, None])
        return columns, lambda theta: response.residuals(
            dot(theta, rows), dot(jnp.abs(theta), jnp.abs(rows))
        )

    def _gradient(self, r: Array, tau: Array) -> tuple[Array, Array]:
        """mean(ψ u) for every column, and rms(ψ), in units of τ."""
        scores, length = self.equations.scores(r * (1 / tau))
        gradient = self.scaling.from_design(self.design.pull(scores)) / self.equations.n
        return gradient, jnp.where(length > 0, length, 1) / jnp.sqrt(self.equations.n)

    def cold_start(self) -> tuple[Progress, Array]:
        """The empty model, and a first τ."""
        response, theta = self.response, jnp.zeros_like(self.strength)
        r, noise = response.residuals(jnp.zeros_like(response.y), jnp.zeros_like(response.y))
        if self.problem.tau is None:
            tau = response.first_tau(self.equations, has_slopes=True)
        else:
            tau = finite_tau(self.problem.tau, response.largest)
        tau = jnp.maximum(tau, response.least_tau(self.equations, noise))
        one = jnp.ones_like(tau)
        memory = _Memory(tau * self._gradient(r, tau)[0], 2 * one)
        return Progress(theta, r, noise, one, jnp.int32(0), memory), tau

    def solve(self, penalty: Array, start: Progress, first_tau: Array) -> Calibrated:
        equations = self.equations
        limit = jnp.where(self.valid, self.problem.iteration_limit(_MAX_ITER), 0)
        limit = limit if self.thorough else jnp.minimum(limit, _QUICK_STEPS)
        settled = (self.strength == 0) | (self.strength == jnp.inf)
        threshold = jnp.where(settled, self.strength, penalty * self.strength)

        def descend(last: Progress, tau: Array, target: Array, stop: Array) -> Progress:
            kept = ((last.theta != 0) | (threshold == 0))[1:]
            excess = (jnp.abs(last.memory.gradient) - threshold)[1:] / tau
            n_kept = jnp.sum(kept, dtype=jnp.int32)
            n_wanting = jnp.sum(~kept & (excess > 0), dtype=jnp.int32)

            def solve_on(indices: Array | None) -> Any:
                columns, residuals = self._columns(indices)
                at: Any = slice(None) if indices is None else with_intercept(indices)
                theta = last.theta[at]
                start = (theta / tau).at[0].set(0)
                # Precision is wasted on a set that leaves out columns which want in.
                crowded = n_kept + n_wanting >= len(theta)
                loose = jnp.where(crowded, 0.03 * jnp.minimum(last.error, 1), 0)
                u = clip(residuals(theta)[0] / tau, FAR)
                x, _, curvature, steps = minimize(
                    columns if self.thorough else columns._replace(gram=None),
                    equations,
                    Penalty(threshold[at] / tau, self.ridge[at]),
                    Descent(start, u, last.memory.curvature, last.steps),
                    jnp.maximum(target, loose),
                    stop,
                )
                steps = jnp.maximum(steps, last.steps + 1)
                level = theta[0] + tau * (x[0] - total(self.scaling.shift[at] * (x - start)))
                theta = jnp.where(x == start, theta, tau * x).at[0].set(level)
                r, noise = residuals(theta)
                return jnp.zeros_like(last.theta).at[at].set(theta), r, noise, curvature, steps

            # Newton steps need a set, so one must hold a support as large as n.
            reach = 4 if self.thorough else 2
            needed = n_kept + jnp.minimum(n_wanting, 8 + n_kept // 16)
            priority = jnp.where(kept, jnp.inf, excess)
            theta, r, noise, curvature, steps = on_working_set(
                self.design, priority, needed, solve_on, reach
            )
            gradient, rms = self._gradient(r, tau)
            violation = Penalty(threshold / tau, self.ridge).violation(theta / tau, gradient)
            memory = _Memory(tau * gradient, curvature)
            return Progress(theta, r, noise, jnp.max(violation) / rms, steps, memory)

        start = start._replace(steps=jnp.int32(0), error=jnp.ones_like(start.error))
        search = Calibration(
            descend, equations, self.response, self.problem.tolerance, limit, slack=0.1
        )
        end = search.run(start, first_tau)
        # A penalised slope needs a positive τ to hold it up. If rounding hid that τ, say so.
        held_up = jnp.any((end.progress.theta != 0) & (threshold > 0))
        lost = (end.status == Status.ZERO_SCALE) & (end.was_drowned | (not self.thorough)) & held_up
        return end._replace(status=jnp.where(lost, jnp.int32(Status.MAX_ITER), end.status))

    def stage(self, end: Calibrated) -> Stage:
        standard = without_rounding(
            end, jnp.ones_like(self.strength), self.equations, self.response
        )
        theta = standard * self.scaling.inverse
        z, steps = self.equations.z, end.progress.steps
        status = end.status
        if not self.thorough:
            status = jnp.where(status == Status.MAX_ITER, UNCERTIFIED, status)
        stage = Stage(theta, end.tau, end.working_tau, z, self.varying, status, steps)
        return stage.shifted(self.response.origin).voided_unless(self.valid)

    def solution(self, end: Calibrated, penalty: Array) -> Solution:
        first, second = self.stage(end), None
        if self.settings.two_step:
            second = intercept_step(self.problem, self.settings, first, end.progress.r)
        return Solution(first, second, self.design.center, penalty)


def solve_lasso(lasso: Lasso) -> Solution:
    penalty = lasso.problem.penalty
    return lasso.solution(lasso.solve(penalty, *lasso.cold_start()), penalty)
