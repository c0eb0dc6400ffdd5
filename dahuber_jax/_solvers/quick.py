"""Quick solvers for the mean and regression. They certify an answer or give up early.

Nearly all data needs only these. The rest is marked `UNCERTIFIED` and goes to the safe solver,
so that one hard replication does not hold up its batch.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._model.design import Design
from .._model.equations import Equations, finite_tau
from .._model.losses import FAR, Loss, huber
from .._model.problem import (
    UNCERTIFIED,
    Problem,
    Settings,
    Solution,
    Stage,
    Status,
    without_dropped_rows,
)
from .._model.tau import newton_step
from .._numerics.control import choose, when
from .._numerics.rows import (
    count,
    dot,
    norm,
    product_total,
    reduce_rows,
    smallest,
    total,
    typical_row,
    weigh,
)
from .._numerics.whitening import cholesky_basis

_MEAN_PASSES = 12
_REGRESSION_STEPS = 60
_PATIENCE = 5
_ROUGH_STEPS = 4


def _is_in_range(problem: Problem) -> Array:
    valid = problem.has_valid_options()
    if problem.weights is None:
        return valid
    return valid & (smallest(problem.weights) >= 0) & (problem.n >= 2)


def _status(problem: Problem, error: Array, magnitude: Array, origin: Array, rms: Array) -> Array:
    """CONVERGED if the error is small, and was measured on residuals well above rounding."""
    eps = jnp.finfo(rms.dtype).eps
    resolved = (eps * magnitude <= problem.tolerance * rms) & (8 * eps * jnp.abs(origin) < rms)
    certified = (error <= problem.tolerance) & resolved & _is_in_range(problem)
    return jnp.where(certified, jnp.int32(Status.CONVERGED), jnp.int32(UNCERTIFIED))


def quick_mean(problem: Problem, settings: Settings) -> Stage:
    """Solve both equations as if no point crossed ±τ, and repeat.

    For Huber's loss the step is exact once the partition is right; for the others it is Newton's.
    """
    weights, n, loss = problem.weights, problem.n, settings.loss
    x = without_dropped_rows(problem.y, weights)
    one = jnp.ones((), x.dtype)
    z = Equations.of(problem, settings, one).z
    origin = typical_row(x, weights)
    limit = jnp.minimum(problem.iteration_limit(_MEAN_PASSES), _MEAN_PASSES)

    def moments(x: Array, weights: Array | None) -> tuple[Array, Array]:
        return total(x - origin, weights), product_total(x - origin, x - origin, weights)

    def step(state: Any) -> Any:
        mean, tau, _, _, passes = state

        def sums(x: Array, weights: Array | None) -> tuple[list[Array], list[Array]]:
            u = (x - origin - mean) * (1 / tau)
            outside = jnp.abs(u) > 1
            inside, score = jnp.where(outside, 0, u), loss.unit_score(u)
            terms, products = [inside, outside.astype(x.dtype), score], [(inside, inside)]
            if loss is not huber:
                curvature = loss.unit_curvature(u)
                terms, products = [*terms, curvature], [*products, (curvature, u), (score, score)]
            singles = [total(v, weights) for v in terms]
            return singles, [product_total(*pair, weights) for pair in products]

        (linear, outside, score, *rest), (square, *more) = reduce_rows(sums, x, weights)
        inside = n - outside
        curvature, moment, power = rest + more or (inside, linear, square + outside)
        error = jnp.abs(score) / jnp.sqrt(n * power)

        # The score equation makes the move a + b·ratio, in units of τ, where τ grows by `ratio`.
        a, b = moment / curvature, (score - moment) / curvature
        ratio = one
        if problem.tau is None:
            error = jnp.maximum(error, jnp.abs((square + outside) / z - 1))
            lead, half = z - outside - inside * b * b, b * (inside * a - linear)
            constant = square - 2 * a * linear + inside * a * a
            ratio = (half + jnp.sqrt(half * half + lead * constant)) / lead
            ratio = jnp.where(lead > 0, ratio, 1.5)
            # A fall into rounding means ties or a wild value.
            error = jnp.where(ratio > 4 * jnp.finfo(x.dtype).eps ** 0.5, error, jnp.nan)
        done = error <= problem.tolerance
        mean = jnp.where(done, mean, mean + tau * (a + b * ratio))
        rms = tau * jnp.sqrt(power / n)
        return mean, jnp.where(done, tau, tau * ratio), error, rms, passes + 1

    first, second = reduce_rows(moments, x, weights)
    if problem.tau is None:
        start = jnp.sqrt((second - first * first / n) / z)
    else:
        start = finite_tau(problem.tau, jnp.sqrt(second))
    mean, tau, error, rms, passes = lax.while_loop(
        lambda state: (state[2] > problem.tolerance) & (state[4] < limit),
        step,
        (first / n, start, jnp.inf * one, one, jnp.int32(0)),
    )
    status = _status(problem, error, jnp.abs(mean), origin, rms)
    reported = tau if problem.tau is None else problem.tau
    stage = Stage((origin + mean)[None], reported, tau, z, one, status, passes)
    if problem.tau is not None:
        return stage
    return when(status == UNCERTIFIED, lambda: _if_tied(stage, x, origin, problem, loss), stage)


def _if_tied(stage: Stage, x: Array, value: Array, problem: Problem, loss: Loss) -> Stage:
    """The zero-scale mean, if so much of x equals `value` that no positive τ exists; else `stage`.

    As τ → 0 the ties share one r/τ, whose score must balance the others within what z leaves.
    """

    def sides(x: Array, weights: Array | None) -> list[Array]:
        signs = jnp.where(jnp.isfinite(x), jnp.sign(x - value), jnp.nan)
        return [total(signs, weights), total(jnp.abs(signs), weights)]

    lean, others = reduce_rows(sides, x, problem.weights)
    ties = problem.n - others
    allowed, far = loss.unit_score(jnp.stack([jnp.sqrt((stage.z - others) / ties), FAR + 0 * ties]))
    collapsed = (ties * allowed >= jnp.abs(lean) * far) & _is_in_range(problem)
    zero, status = jnp.zeros_like(value), jnp.int32(Status.ZERO_SCALE)
    tied = stage._replace(theta=value[None], tau=zero, working_tau=zero, status=status)
    return choose(collapsed, tied, stage)


class Factored(NamedTuple):
    """What depends on X and the weights alone, and is shared by every y."""

    design: Design
    basis: Array
    mean_row: Array
    column_rms: Array
    sound: Array


def factor_design(problem: Problem, settings: Settings) -> Factored:
    X = without_dropped_rows(problem.X, problem.weights)
    design = Design.of(X, problem.weights, settings.fit_intercept)
    gram = design.gram(problem.weights)
    basis, sound = cholesky_basis(gram, design.present)
    n = count(X, problem.weights)
    return Factored(design, basis, gram[0] / n, jnp.sqrt(jnp.diagonal(gram) / n), sound)


class _Iterate(NamedTuple):
    theta: Array
    tau: Array
    middle: Array
    error: Array
    rms: Array
    best: Array
    stalls: Array
    steps: Array


def quick_regression(problem: Problem, settings: Settings, factored: Factored) -> Solution:
    """From least squares, alternate τ with steps preconditioned by the design's Gram matrix.

    Few rows are clipped, so that matrix is close to the Hessian.
    """
    design, basis, mean_row, column_rms, sound = factored
    weights, n = problem.weights, problem.n
    design = design.with_spread(column_rms[1:], problem.tolerance)
    y = without_dropped_rows(problem.y, weights)
    zero = jnp.zeros((), y.dtype)
    origin = typical_row(y, weights) if settings.fit_intercept else zero
    y = y - origin
    rank = zero + design.width - int(not settings.fit_intercept)
    size = zero + design.width - 1 if settings.penalized else rank
    equations = Equations.of(problem, settings, size)
    limit = jnp.minimum(problem.iteration_limit(_REGRESSION_STEPS), _REGRESSION_STEPS)

    def step(state: _Iterate) -> _Iterate:
        r = y - design.fitted(state.theta)
        tau, middle, tau_error = state.tau, state.middle, zero
        if equations.by_mad:
            # An exact median is wasted while the residuals still move a lot.
            rough = (state.steps < _ROUGH_STEPS) & (state.steps + 2 < limit)
            tau, middle = equations.implied_tau(r, tau, middle, rough=rough)
            tau_error = jnp.where(rough, jnp.minimum(state.best, 1) / 2, zero)
        elif problem.tau is None:
            proposal, exists = newton_step(r, tau, equations.z, weights)
            tau = jnp.where(exists, proposal, 1.5 * tau)
            tau_error = equations.tau_error(equations.implied_tau(r, tau, middle)[0], tau)
        u = r * (1 / tau)
        scores, length = equations.scores(u)
        gradient = dot(design.pull(scores), basis)
        error = jnp.maximum(norm(gradient) / length, tau_error)

        # Any step below 2 descends, because no curvature exceeds 1.
        stride = n / jnp.maximum(total(equations.curvatures(u)), 0.55 * n)
        move = jnp.where(error <= problem.tolerance, 0, tau * stride * dot(basis, gradient))
        improved = error < 0.8 * state.best
        return _Iterate(
            state.theta + move,
            tau,
            middle - dot(mean_row, move),
            error,
            tau * length / jnp.sqrt(n),
            jnp.where(improved, error, state.best),
            jnp.where(improved, 0, state.stalls + 1),
            state.steps + 1,
        )

    def continues(state: _Iterate) -> Array:
        hopeful = sound & (state.stalls < _PATIENCE) & (state.steps < limit)
        return hopeful & (state.error > problem.tolerance)

    projection, spread = dot(design.pull(weigh(y, weights)), basis), norm(y, weights)
    if problem.tau is None:
        left = jnp.maximum(spread**2 - total(projection**2), jnp.finfo(y.dtype).eps * spread**2)
        start = jnp.sqrt(left / (n if equations.by_mad else equations.z))
    else:
        start = finite_tau(problem.tau, spread)
    far, none = zero + jnp.inf, jnp.int32(0)
    end = lax.while_loop(
        continues, step, _Iterate(dot(basis, projection), start, zero, far, zero, far, none, none)
    )

    status = _status(problem, end.error, norm(end.theta * column_rms), origin, end.rms)
    tau = end.tau if problem.tau is None else problem.tau
    first = Stage(end.theta, tau, end.tau, equations.z, size, status, end.steps).shifted(origin)
    second = None
    if settings.two_step:
        second = quick_mean(problem.second_step(y - design.fitted(end.theta)), settings)
        second = second.shifted(end.theta[0]).shifted(origin)
    return Solution(first, second, design.center, problem.penalty)
