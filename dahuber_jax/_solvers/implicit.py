"""A solved stage's equations as smooth functions, for the derivative rule to linearise."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._model.design import Design, Scaling
from .._model.equations import Equations
from .._model.losses import FAR, clip
from .._model.penalty import Penalty
from .._model.problem import Problem, Settings, Stage, Status
from .._numerics.rows import LARGE, dot, total, weigh
from .._numerics.whitening import cholesky_basis, rank_revealing_basis
from .._runtime.stragglers import rarely
from .truncation import clipped_mean
from .working_set import Indices, on_working_set, with_intercept


class System(NamedTuple):
    """`equations(root, problem)` = 0, where `root` is θ and then τ, in multiples of `unit`."""

    equations: Callable[[Array, Problem], Array]
    root: Array
    unit: Array
    solve_hessian: Callable[[Array], Array]  # The pseudo-inverse of the θ block, on columns.


def _finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)


def design_at(problem: Problem, settings: Settings, center: Array | None) -> Design:
    """The design that a solver used, with anything that is not finite set to the centre."""
    if problem.X is None or center is None:
        return Design.of_mean(problem.y)
    centered = _finite(problem.X - lax.stop_gradient(center)[None, :])
    design = Design(centered, jnp.zeros_like(center), settings.fit_intercept, settings.policy)
    return design.stored() if settings.policy.in_kernel else design.copied()


def residuals_at(problem: Problem, design: Design, theta: Array) -> Array:
    return _finite(problem.y) - theta[0] - design.fitted(theta.at[0].set(0))


def _deviations(problem: Problem, design: Design) -> Array:
    """The columns' standard deviations, in a form that can be differentiated."""
    frozen = _frozen(design).moments(lax.stop_gradient(problem.mass)).deviation
    unit = jnp.where(frozen > 0, frozen, 1)
    X = design.X * (1 / unit)[None, :]
    share = weigh(jnp.ones_like(problem.y), problem.mass) / problem.n
    variance = dot(share, (X - dot(share, X)[None, :]) ** 2)
    return frozen * jnp.sqrt(jnp.where(frozen > 0, variance, 1))


def _frozen(design: Design) -> Design:
    X, centered = lax.stop_gradient((design.X, design.centered))
    return dataclasses.replace(design, X=X, centered=centered)


def hessian_basis(
    design: Design, weights: Array | None, curvatures: Array, used: Array, ridge: Any = None
) -> Array:
    """T such that TTᵀ is the pseudo-inverse of the Hessian, on the `used` columns.

    A penalty adds `ridge`·|`ridge`| to the diagonal, which as one number might overflow.
    """
    streamed = design if design.X.size <= LARGE else dataclasses.replace(design, centered=None)

    def hessian_in(basis: Array | None) -> Array:
        gram = streamed.gram(curvatures, basis)
        if ridge is None:
            return gram
        root = jnp.diag(ridge) if basis is None else ridge[:, None] * basis
        return gram + dot(root.T, jnp.sign(ridge)[:, None] * root)

    def revealed() -> Array:
        start = Scaling.of(design.moments(weights), design.intercept).matrix()
        start = jnp.where(used[None, :], start, 0)
        return rank_revealing_basis(hessian_in, start, jnp.ones_like(start[0]))[0]

    basis, sound = cholesky_basis(hessian_in(None), used)
    return rarely(~sound, revealed, basis, design.policy)


def _solve_on_support(
    design: Design, problem: Problem, curvatures: Array, used: Array, ridge: Array, sides: Array
) -> Array:
    """Solve with the Hessian of the Lasso's nonzero coefficients. `ridge` is as above."""

    def by_conjugate_gradients() -> Array:
        # Only a ridge gives more coefficients than rows, and it makes the Hessian definite.
        scaling = Scaling.of(design.moments(problem.mass), design.intercept)

        def hessian(x: Array) -> Array:
            theta = scaling.to_design(jnp.where(used, x, 0))
            pulled = design.crossprod(curvatures * design.fitted(theta)) + jnp.abs(ridge) * (
                ridge * theta
            )
            return jnp.where(used, scaling.from_design(pulled), 0)

        def solve(side: Array) -> Array:
            side = jnp.where(used, scaling.from_design(side), 0)
            size = jnp.maximum(jnp.max(jnp.abs(side)), jnp.finfo(side.dtype).tiny)
            x = jax.scipy.sparse.linalg.cg(
                hessian, side / size, tol=jnp.finfo(side.dtype).eps ** 0.75
            )
            return _finite(scaling.to_design(size * x[0]))

        return jax.vmap(solve, 1, 1)(sides)

    def solve_on(indices: Indices) -> Array:
        n, d = design.X.shape
        if indices is None and d > max(n, 64):
            return by_conjugate_gradients()
        at = with_intercept(indices)
        part = design if indices is None else design.select(indices)
        basis = hessian_basis(part, problem.mass, curvatures, used[at], ridge[at])
        return jnp.zeros_like(sides).at[at].set(dot(basis, dot(basis.T, sides[at])))

    return on_working_set(design, used[1:], jnp.sum(used[1:], dtype=jnp.int32), solve_on)


def _unit(tau: Array) -> Array:
    """A power of two near τ, or 1 if there is none. Dividing by it is exact."""
    tau = lax.stop_gradient(jnp.where((tau > 0) & (tau < jnp.inf), tau, 1))
    return jnp.ldexp(jnp.ones_like(tau), jnp.frexp(tau)[1] - 1)


def _in_units(problem: Problem, unit: Array, is_free: Array, stand_in: Array) -> Problem:
    if problem.tau is None:
        return problem
    return problem._replace(tau=jnp.where(is_free, problem.tau, stand_in) / unit)


def fit_system(problem: Problem, settings: Settings, stage: Stage, center: Array | None) -> System:
    """The equations of a mean, a regression or a Lasso.

    At zero scale they say that the tied rows stay tied, in the least-squares sense.
    """
    collapsed = stage.status == Status.ZERO_SCALE
    is_free = ~collapsed & (stage.tau == stage.working_tau)
    tau = jnp.where(
        is_free, stage.tau, jnp.where(collapsed, 1, lax.stop_gradient(stage.working_tau))
    )
    unit = _unit(tau)
    data, solved = lax.stop_gradient((problem, stage))
    X, own_design = problem.X, design_at(problem, settings, center)
    design = _frozen(own_design)
    r = residuals_at(data, design, solved.theta)
    rounding = 4 * jnp.finfo(r.dtype).eps * jnp.abs(_finite(data.y))
    tied = jnp.abs(r) <= 4 * solved.working_tau + rounding

    used = design.present
    penalized = settings.penalized and problem.X is not None
    if penalized:
        solved_penalty = Penalty.of(data, settings, design.moments(data.mass).deviation)
        solved_penalty = solved_penalty.times(data.penalty)
        used &= solved_penalty.is_active(solved.theta)

    def equations(root: Array, problem: Problem) -> Array:
        theta, tau = root[:-1], root[-1]
        stated = Equations.of(
            _in_units(problem, unit, is_free, solved.working_tau), settings, solved.size
        )
        design = own_design if problem.X is X else design_at(problem, settings, center)
        r = clip(residuals_at(problem, design, theta * unit) / unit, FAR)
        tied_scores = weigh(jnp.where(tied, r, 0), stated.mass)
        scores = tau * stated.row_scores(r / tau)
        balance = -design.crossprod(jnp.where(collapsed, tied_scores, scores))
        if penalized:
            penalty = Penalty.of(problem, settings, _deviations(problem, design))
            slopes = penalty.times(_finite(problem.penalty) / unit).derivative(theta)
            balance += jnp.where(collapsed, 0, stated.n * slopes)
        # Away from zero scale these residuals are never all 0, where the root has no slope.
        spread = jnp.where(collapsed, 1, r)
        implied = stated.implied_tau(spread, tau, jnp.zeros_like(tau), differentiable=True)[0]
        return jnp.append(jnp.where(used, balance, 0), tau - jnp.where(collapsed, 1, implied))

    def solve_hessian(sides: Array) -> Array:
        curvatures = Equations.of(data, settings, solved.size).curvatures(
            r / lax.stop_gradient(tau)
        )
        curvatures = jnp.where(collapsed, weigh(tied.astype(r.dtype), data.mass), curvatures)
        if penalized:
            bend = data.n * solved_penalty.curvature(solved.theta)
            ridge = jnp.sign(bend) * jnp.sqrt(jnp.abs(bend)) * solved_penalty.scale
            return _solve_on_support(design, data, curvatures, used, ridge, sides)
        if design.width == 1:
            mass = total(curvatures)
            return jnp.where(mass > 0, sides / jnp.where(mass > 0, mass, 1), 0)
        basis = hessian_basis(design, data.mass, curvatures, used)
        return dot(basis, dot(basis.T, sides))

    return System(equations, jnp.append(stage.theta, tau) / unit, unit, solve_hessian)


def truncation_system(problem: Problem, settings: Settings, stage: Stage) -> System:
    is_free = (stage.tau > 0) & (stage.tau < jnp.inf)
    unit = _unit(stage.tau)

    def equations(root: Array, problem: Problem) -> Array:
        mean, tau = root
        x = clip(_finite(problem.y) / unit, FAR)
        stated = Equations.of(problem, settings, stage.size)
        implied = stated.implied_tau(jnp.where(is_free, x, 1), tau, mean)[0]
        bound = jnp.where(is_free, tau, lax.stop_gradient(stage.tau))
        return jnp.stack(
            [mean - clipped_mean(x, bound, problem), tau - jnp.where(is_free, implied, 1)]
        )

    root = jnp.append(stage.theta, jnp.where(is_free, stage.tau, 1)) / unit
    return System(equations, root, unit, lambda sides: sides)


def top_penalty(problem: Problem, settings: Settings, empty: Stage, center: Array | None) -> Array:
    """The top of a default grid, as a smooth function of the data and the empty model."""
    design = design_at(problem, settings, center)
    r = residuals_at(problem, design, empty.theta)
    tau = jnp.where(empty.tau > 0, empty.tau, lax.stop_gradient(empty.working_tau))
    stated = Equations.of(problem, settings, empty.size)
    scores = weigh(settings.loss.score(stated.scaled(r), tau), stated.counts)
    gradient = design.crossprod(scores) / problem.n
    return Penalty.of(problem, settings, _deviations(problem, design)).entry(gradient)
