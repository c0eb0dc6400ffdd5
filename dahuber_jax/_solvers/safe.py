"""The solver for means and regressions that converges from any data: damped Newton steps."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._model.design import Design, Moments, Scaling
from .._model.equations import Equations, finite_tau, has_enough_rows, has_enough_tail, second_step
from .._model.problem import Problem, Settings, Solution, Stage, Status
from .._model.response import Response
from .._numerics.rows import dot, largest, norm, total
from .._numerics.whitening import rank_revealing_basis
from .._runtime.kernels import long_code_in_kernel
from .calibration import Calibrated, Calibration, Progress
from .descent import damped_curvatures, line_search, newton_direction

_MAX_ITER = 500  # All but a few in a million of the stress run's problems need fewer.


class ColumnSpace(NamedTuple):
    """The columns' moments; a basis in which the weighted design is orthonormal; and its rank."""

    moments: Moments
    basis: Array
    rank: Array


def _revealed(design: Design, moments: Moments, mass: Array | None) -> ColumnSpace:
    if design.width == 1:
        n = design.gram(mass)
        return ColumnSpace(moments, jnp.where(n > 0, n**-0.5, 0), jnp.sign(n[0, 0]))
    # A column far from 0 was rounded coarsely, which can hide an exact dependence.
    scaling = Scaling.of(moments, design.intercept)
    offset = jnp.abs(design.center) * scaling.inverse[1:]
    coarseness = jnp.clip(jnp.pad(offset, (1, 0)) / 32, 1, 1e-4 / jnp.finfo(offset.dtype).eps)
    basis, rank = rank_revealing_basis(lambda T: design.gram(mass, T), scaling.matrix(), coarseness)
    return ColumnSpace(moments, basis, rank)


def reveal_rank(problem: Problem, settings: Settings) -> ColumnSpace:
    design = Design.of(problem, settings)
    moments = long_code_in_kernel(
        lambda _: design.moments(problem.mass), settings.policy, *problem.size
    )
    return _revealed(design, moments, problem.mass)


def without_rounding(
    end: Calibrated, column_rms: Array, equations: Equations, response: Response
) -> Array:
    """θ, where at zero scale what is below the last τ is exactly the 0 that ties call for."""
    theta, tau = end.progress.theta, end.working_tau / equations.tau_per_score
    negligible = jnp.abs(theta) * column_rms <= 2 * tau
    # Large terms may cancel to nothing, too.
    fitted = largest(jnp.abs(response.y - end.progress.r))
    negligible |= fitted <= jnp.minimum(16 * tau, response.finest / 64)
    return jnp.where((end.status == Status.ZERO_SCALE) & negligible, 0, theta)


def _solve(
    problem: Problem, settings: Settings, design: Design, columns: ColumnSpace
) -> tuple[Stage, Array]:
    """The stage and its residuals."""
    moments, basis, rank = columns
    eps = jnp.finfo(problem.y.dtype).eps
    valid = problem.is_valid() & jnp.all(jnp.isfinite(moments.deviation))
    valid &= has_enough_rows(problem, settings)
    if problem.level is not None:
        valid &= has_enough_tail(problem, settings)
    counted = rank
    if settings.penalized:
        counted = jnp.sum((moments.deviation > 0).astype(rank.dtype))
    equations = Equations.of(problem, settings, counted)
    response = Response.of(problem, equations, design.intercept)

    column_rms = jnp.concatenate([jnp.ones(1, rank.dtype), jnp.hypot(*moments)])

    def residuals(theta: Array) -> tuple[Array, Array]:
        return response.residuals(design.fitted(theta), design.magnitude(theta))

    def gradient_at(u: Array) -> tuple[Array, Array]:
        scores, length = equations.scores(u)
        gradient = dot(design.crossprod(scores), basis)
        return gradient, norm(gradient) / jnp.where(length > 0, length, 1)

    def descend(last: Progress, tau: Array, target: Array, stop: Array) -> Progress:
        u = residuals(last.theta)[0] / tau
        gradient, error = gradient_at(u)
        hessian = design.gram(damped_curvatures(equations, u, error), basis)
        direction = dot(basis, newton_direction(hessian, gradient))
        change = design.fitted(direction)

        def slope_at(length: Array) -> Array:
            return -total(equations.scores(u - length * change)[0] * change)

        # Rounding can put two readings of one error on either side of the target.
        is_short = (error > target) | ((last.error > target) & (last.steps > 0))
        # A fit that needs no step must not keep the others of its batch searching.
        slope = jnp.where(is_short & (last.steps < stop), slope_at(jnp.zeros_like(tau)), 0)
        length = line_search(slope_at, slope)[0]
        theta = last.theta + jnp.where(length > 0, tau * length * direction, 0)
        r, noise = residuals(theta)
        return Progress(theta, r, noise, gradient_at(r / tau)[1], last.steps + 1)

    first_tau = response.first_tau(equations, has_slopes=design.width > 1)
    if problem.tau is not None:
        # A small τ is approached from above, where Newton's method sees most of the rows.
        first_tau = jnp.maximum(first_tau / 64, finite_tau(problem.tau, response.largest))
    theta = jnp.zeros_like(column_rms)
    limit = jnp.where(valid, problem.iteration_limit(_MAX_ITER), 0)
    floor = 2 * eps * jnp.linalg.norm(column_rms[:, None] * basis)
    search = Calibration(descend, equations, response, problem.tolerance, limit, score_floor=floor)
    end = search.run(
        Progress(theta, *residuals(theta), jnp.ones_like(rank), jnp.int32(0)), first_tau
    )

    # The last τ is not quite 0. Go the rest of the way, if that is as short as it should be.
    rest = largest(jnp.abs(design.fitted(end.theta_at_zero - end.progress.theta)))
    finishes = (end.status == Status.ZERO_SCALE) & (rest <= 8 * end.working_tau)
    theta = jnp.where(finishes, end.theta_at_zero, end.progress.theta)
    end = end._replace(progress=end.progress._replace(theta=theta))
    theta = without_rounding(end, column_rms, equations, response)
    deficient = rank < design.width - (not design.intercept)
    status = jnp.maximum(end.status, jnp.where(deficient, Status.RANK_DEFICIENT, 0))
    stage = Stage(
        theta,
        end.tau,
        end.working_tau,
        equations.z,
        counted,
        status.astype(jnp.int32),
        end.progress.steps,
    )
    return stage.shifted(response.origin).voided_unless(valid), residuals(theta)[0]


def safe_mean(problem: Problem, settings: Settings) -> Stage:
    design, moments = Design.of_mean(problem.y), Moments(problem.y[:0], problem.y[:0])
    return _solve(problem, settings, design, _revealed(design, moments, problem.mass))[0]


def intercept_step(problem: Problem, settings: Settings, first: Stage, r: Array) -> Stage:
    """The second of two steps: the tuning-free mean of the first step's residuals."""
    # Rows that the first step fitted exactly are ties, whatever rounding is left in them.
    tied = (first.status == Status.ZERO_SCALE) & (jnp.abs(r) <= 4 * first.working_tau)
    mean = second_step(problem, jnp.where(tied, 0, r))
    second = long_code_in_kernel(
        lambda policy: safe_mean(mean, settings._replace(policy=policy)), settings.policy, len(r)
    )
    return second.shifted(first.theta[0]).voided_unless(first.status != Status.NONFINITE)


def safe_regression(problem: Problem, settings: Settings, columns: ColumnSpace) -> Solution:
    design = Design.for_many_passes(problem, settings)
    first, r = _solve(problem, settings, design, columns)
    second = intercept_step(problem, settings, first, r) if settings.two_step else None
    return Solution(first, second, design.center, problem.penalty)
