"""One implicit derivative rule, to which every estimator hands its equations.

Each function here maps tangents of a problem to tangents of its solution. They are ordinary JAX
code in the problem and the solution, so differentiating them again gives the higher orders.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._model.equations import excess_step, quantile_step, right_side, second_step
from .._model.problem import Problem, Settings, Solution, Stage, Status
from .._numerics.rows import dot
from .implicit import (
    System,
    design_at,
    fit_system,
    residuals_at,
    top_penalty,
    truncation_system,
)

T = TypeVar("T")
Tangents = dict[str, Array]  # By field of `Problem`, for the fields that vary.


def _push(function: Callable[..., T], problem: Problem, dots: Tangents, *pairs: Any) -> T:
    """The tangent of `function(problem, *values)`, where each of `pairs` is (value, tangent)."""
    primals = ({name: getattr(problem, name) for name in dots}, *(pair[0] for pair in pairs))
    tangents = (dots, *(pair[1] for pair in pairs))

    def of_fields(fields: Tangents, *values: Any) -> T:
        return function(Problem.of(problem.fields() | fields), *values)

    return jax.jvp(of_fields, primals, tangents)[1]


def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)


def _implicit(
    system: System, problem: Problem, settings: Settings, dots: Tangents, stage: Stage
) -> Stage:
    """The implicit function theorem, with τ eliminated so that only a Hessian is inverted."""
    equations, root, unit, solve_hessian = system
    pushed = _push(lambda problem: equations(root, problem), problem, dots)
    jacobian = jax.linearize(lambda root: equations(root, problem), root)[1]

    last = (jnp.arange(len(root)) == len(root) - 1).astype(root.dtype)
    column, (row,) = lax.stop_gradient((jacobian(last), jax.linear_transpose(jacobian, root)(last)))

    def solver(column: Array, row: Array) -> Callable[[Any, Array], Array]:
        def solve(_: Any, side: Array) -> Array:
            direct, by_tau = solve_hessian(jnp.stack([side[:-1], column[:-1]], axis=1)).T
            pivot = column[-1] - dot(row[:-1], by_tau)
            # Where a range of τ solves the equation, it stays put.
            tau = jnp.where(
                jnp.abs(pivot) > 64 * jnp.finfo(pivot.dtype).eps,
                (side[-1] - dot(row[:-1], direct)) / pivot,
                0,
            )
            return jnp.append(direct - tau * by_tau, tau)

        return solve

    dot_root = -unit * lax.custom_linear_solve(
        jacobian, pushed, solver(column, row), solver(row, column)
    )
    is_live = stage.status != Status.NONFINITE
    dot_root = jnp.where(is_live, dot_root, 0)
    size = lax.stop_gradient(stage.size)
    dot_z = _push(lambda problem: right_side(problem, settings, size), problem, dots)
    return _zeros(stage)._replace(theta=dot_root[:-1], tau=dot_root[-1], z=dot_z)


def _without_failures(problem: Problem, dots: Tangents, solution: Solution) -> Any:
    """Swap a failed replication for a harmless one, or 0 · NaN would reach shared parameters."""
    is_live = solution.status != Status.NONFINITE

    def harmless(tree: Any) -> Any:
        return jax.tree.map(
            lambda a: jnp.where(is_live, a, 1) if jnp.issubdtype(a.dtype, jnp.floating) else a, tree
        )

    dots = {name: jnp.where(is_live, value, 0) for name, value in dots.items()}
    # X is made finite where it is read, which spares a copy.
    return harmless(problem._replace(X=None))._replace(X=problem.X), dots, harmless(solution)


def normalized_tangent(problem: Problem, dots: Tangents) -> tuple[Problem, Tangents]:
    """`problem.normalized()`, and its tangents. Counts move the weights, through Kish's n."""
    dots = {name: dot for name, dot in dots.items() if name not in ("tol", "max_iter")}
    varying = dots.keys() | (
        {"weights"} if "counts" in dots and problem.weights is not None else set()
    )
    moved = _push(Problem.normalized, problem, dots)
    return problem.normalized(), {name: getattr(moved, name) for name in sorted(varying)}


def truncation_tangent(
    problem: Problem, settings: Settings, solution: Solution, dots: Tangents
) -> Solution:
    problem, dots, solution = _without_failures(problem, dots, solution)
    system = truncation_system(problem, settings, solution.first)
    return Solution(_implicit(system, problem, settings, dots, solution.first))


def _stage_tangent(
    problem: Problem, settings: Settings, stage: Stage, center: Array | None, dots: Tangents
) -> Stage:
    return _implicit(fit_system(problem, settings, stage, center), problem, settings, dots, stage)


def fit_tangent(
    problem: Problem, settings: Settings, solution: Solution, dots: Tangents
) -> Solution:
    """For a mean, a regression, or the Lasso at a given penalty."""
    problem, dots, solution = _without_failures(problem, dots, solution)
    first = _stage_tangent(problem, settings, solution.first, solution.center, dots)
    tangent = _zeros(solution)._replace(first=first)
    if "penalty" in dots:
        tangent = tangent._replace(penalty=dots["penalty"])
    if solution.second is None:
        return tangent

    def without_slopes(problem: Problem, theta: Array) -> Array:
        design = design_at(problem, settings, solution.center)
        return residuals_at(problem, design, theta.at[0].set(0))

    def mean_of(problem: Problem, theta: Array) -> Problem:
        return second_step(problem, without_slopes(problem, theta))

    theta = solution.first.theta
    mean, moved = mean_of(problem, theta), _push(mean_of, problem, dots, (theta, first.theta))
    varying = {"y"} | ({"counts", "weights"} & dots.keys())
    varying |= {"z"} if {"counts", "weights", "z"} & dots.keys() else set()
    mean_dots = {name: getattr(moved, name) for name in sorted(varying)}
    # Rows that the first step tied are tied here too, up to that step's rounding.
    second = solution.second
    tied_within = jnp.where(
        solution.first.status == Status.ZERO_SCALE, solution.first.working_tau, 0
    )
    blur = jnp.where(second.status == Status.ZERO_SCALE, 2 * tied_within, 0)
    second = second._replace(working_tau=second.working_tau + blur)
    return tangent._replace(second=_stage_tangent(mean, settings, second, None, mean_dots))


def shortfall_tangent(
    problem: Problem, settings: Settings, solution: Solution, dots: Tangents
) -> Solution:
    problem, dots, solution = _without_failures(problem, dots, solution)
    quantile, center = solution.quantile, solution.center
    assert quantile is not None
    own_dots = {name: dot for name, dot in dots.items() if name not in ("z", "tau")}
    moved = _stage_tangent(*quantile_step(problem, settings), quantile, center, own_dots)

    def excess_of(problem: Problem, theta: Array) -> Problem:
        r = residuals_at(problem, design_at(problem, settings, center), theta)
        return excess_step(problem, settings, quantile, r)

    y_dot = _push(excess_of, problem, dots, (quantile.theta, moved.theta)).y
    excess_dots = {name: dot for name, dot in dots.items() if name != "level"} | {"y": y_dot}
    gap = solution.first._replace(theta=solution.first.theta - quantile.theta)
    first = _stage_tangent(excess_of(problem, quantile.theta), settings, gap, center, excess_dots)
    first = first._replace(theta=first.theta + moved.theta)
    return _zeros(solution)._replace(first=first, quantile=moved)


def _relative_top_tangent(
    problem: Problem, settings: Settings, empty: Solution, dots: Tangents
) -> Array:
    """The relative tangent of the top of a default grid, which all its penalties share."""
    problem, dots, empty = _without_failures(problem, dots, empty)
    problem = problem._replace(penalty=jnp.full_like(empty.first.tau, jnp.inf))
    stage, center = empty.first, empty.center
    moved = _stage_tangent(problem, settings, stage, center, dots)

    def log_top(problem: Problem, theta: Array, tau: Array) -> Array:
        top = top_penalty(problem, settings, stage._replace(theta=theta, tau=tau), center)
        return jnp.log(jnp.where((top > 0) & (stage.status == Status.CONVERGED), top, 1))

    return _push(log_top, problem, dots, (stage.theta, moved.theta), (stage.tau, moved.tau))


def _at_penalty(
    problem: Problem, settings: Settings, solution: Solution, dots: Tangents, penalty_dot: Array
) -> Solution:
    problem = problem._replace(penalty=solution.penalty)
    return fit_tangent(problem, settings, solution, {**dots, "penalty": penalty_dot})


def automatic_tangent(
    problem: Problem, settings: Settings, solution: Solution, dots: Tangents
) -> Solution:
    assert solution.empty is not None
    empty = Solution(solution.empty, center=solution.center)
    relative = _relative_top_tangent(problem, settings, empty, dots)
    penalty = jnp.nan_to_num(jnp.asarray(solution.penalty))
    tangent = _at_penalty(problem, settings, solution, dots, penalty * relative)
    # Second derivatives differentiate this rule, which reads the empty model.
    at_top = problem._replace(penalty=jnp.full_like(penalty, jnp.inf))
    return tangent._replace(empty=fit_tangent(at_top, settings, empty, dots).first)


def path_tangent(
    problem: Problem, settings: Settings, solution: Solution, dots: Tangents
) -> Solution:
    dots, penalties = dict(dots), jnp.nan_to_num(jnp.asarray(solution.penalty))
    if problem.penalties is None:
        empty = jax.tree.map(lambda leaf: leaf[0], solution._replace(second=None))
        penalty_dots = penalties * _relative_top_tangent(problem, settings, empty, dots)
    else:
        penalty_dots = dots.pop("penalties", jnp.zeros_like(penalties))

    @jax.checkpoint
    def at_one(pair: tuple[Solution, Array]) -> Solution:
        return _at_penalty(problem, settings, pair[0], dots, pair[1])

    return lax.map(at_one, (solution, penalty_dots))
