"""Quick solvers for the mean and regression. They certify an answer or give up early.

Nearly all data needs only these. The rest is marked `UNCERTIFIED` and goes to the safe solver,
so that one hard replication does not hold up its batch.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._model.design import Design
from .._model.equations import Equations, finite_tau, has_enough_rows, second_step
from .._model.losses import huber
from .._model.problem import (
    UNCERTIFIED,
    Problem,
    Settings,
    Solution,
    Stage,
    Status,
)
from .._numerics.rows import (
    count,
    dot,
    norm,
    product_total,
    reduce_rows,
    total,
    weigh,
)
from .._numerics.whitening import cholesky_basis
from .._runtime.branches import choose, when

_MEAN_PASSES = 12
_REGRESSION_STEPS = 60
_PATIENCE = 5
_ROUGH_STEPS = 4
_GROWTH = 1.5


def _status(problem: Problem, error: Array, magnitude: Array, origin: Array, rms: Array) -> Array:
    """CONVERGED if the error is small, and was measured on residuals well above rounding."""
    eps = jnp.finfo(rms.dtype).eps
    resolved = (eps * magnitude <= problem.tolerance * rms) & (8 * eps * jnp.abs(origin) < rms)
    certified = (error <= problem.tolerance) & resolved & problem.has_valid_options()
    return jnp.where(certified, jnp.int32(Status.CONVERGED), jnp.int32(UNCERTIFIED))


class _MeanIterate(NamedTuple):
    mean: Array  # About the origin.
    tau: Array
    error: Array
    rms: Array  # Of the scores, in the units of x.
    passes: Array


class _MeanSums(NamedTuple):
    """Sums over the rows, of their scales a and of u = a(x − μ)/τ."""

    outside: Array  # The count of rows with |u| > 1.
    u: Array  # This and the next three are over the other rows.
    uu: Array
    au: Array
    aa: Array
    score: Array
    score_squared: Array
    curvature: Array  # Σ aℓ″(u).
    curvature_u: Array  # Σ uℓ″(u).


def _mean_sums(equations: Equations, x: Array, origin: Array, mean: Array, tau: Array) -> _MeanSums:
    loss = equations.loss

    def of_block(x: Array, counts: Array | None, scales: Array | None) -> dict[str, Array]:
        u = weigh((x - origin - mean) * (1 / tau), scales)
        is_outside = jnp.abs(u) > 1
        inside, score = jnp.where(is_outside, 0, u), loss.unit_score(u)
        sums = {
            "outside": total(is_outside.astype(x.dtype), counts),
            "u": total(inside, counts),
            "uu": product_total(inside, inside, counts),
            "score": total(score, counts),
        }
        if scales is not None:
            sums["au"] = product_total(scales, inside, counts)
            sums["aa"] = product_total(scales, jnp.where(is_outside, 0, scales), counts)
        if scales is not None or loss is not huber:
            curvature = loss.unit_curvature(u)
            sums["curvature"] = total(weigh(curvature, scales), counts)
        if loss is not huber:
            sums["curvature_u"] = product_total(curvature, u, counts)
            sums["score_squared"] = product_total(score, score, counts)
        return sums

    sums = reduce_rows(of_block, x, equations.counts, equations.scales, policy=equations.policy)
    # Without scales, or with Huber's loss, some sums follow from the others.
    inside, u = equations.n - sums["outside"], sums["u"]
    implied = {"au": u, "aa": inside, "curvature": inside, "curvature_u": u}
    return _MeanSums(**implied | {"score_squared": sums["uu"] + sums["outside"]} | sums)


def quick_mean(problem: Problem, settings: Settings) -> Stage:
    """Solve both equations as if no point crossed ±τ, and repeat.

    For Huber's loss the step is exact once the partition is right; for the others it is Newton's.
    """
    one = jnp.ones((), problem.y.dtype)
    equations = Equations.of(problem, settings, one)
    n, z, origin = equations.n, equations.z, problem.typical(problem.y)
    x = problem.observed(problem.y)
    limit = jnp.minimum(problem.iteration_limit(_MEAN_PASSES), _MEAN_PASSES)

    def step(state: _MeanIterate) -> _MeanIterate:
        mean, tau = state.mean, state.tau
        sums = _mean_sums(equations, x, origin, mean, tau)
        error = jnp.abs(sums.score) / jnp.sqrt(n * sums.score_squared)

        # The score equation makes the move a + b·ratio, in units of τ, where τ grows by `ratio`.
        a = sums.curvature_u / sums.curvature
        b = (sums.score - sums.curvature_u) / sums.curvature
        ratio = one
        if problem.tau is None:
            error = jnp.maximum(error, jnp.abs((sums.uu + sums.outside) / z - 1))
            # That makes the τ equation a quadratic in `ratio`.
            lead, half = z - sums.outside - sums.aa * b * b, b * (sums.aa * a - sums.au)
            constant = sums.uu - 2 * a * sums.au + sums.aa * a * a
            ratio = (half + jnp.sqrt(half * half + lead * constant)) / lead
            ratio = jnp.where(lead > 0, ratio, _GROWTH)
            # A fall into rounding means ties or a wild value.
            error = jnp.where(ratio > 4 * jnp.finfo(x.dtype).eps ** 0.5, error, jnp.nan)
        done = error <= problem.tolerance
        return _MeanIterate(
            mean=jnp.where(done, mean, mean + tau * (a + b * ratio)),
            tau=jnp.where(done, tau, tau * ratio),
            error=error,
            rms=tau * jnp.sqrt(sums.score_squared / n),
            passes=state.passes + 1,
        )

    def moments(y: Array, mass: Array | None) -> tuple[Array, Array]:
        return total(y - origin, mass), product_total(y - origin, y - origin, mass)

    first, second = reduce_rows(moments, x, equations.mass, policy=settings.policy)
    if problem.tau is None:
        start = jnp.sqrt((second - first * first / n) / z)
    else:
        start = finite_tau(problem.tau, jnp.sqrt(second))
    end = lax.while_loop(
        lambda state: (state.error > problem.tolerance) & (state.passes < limit),
        step,
        _MeanIterate(first / n, start, jnp.inf * one, one, jnp.int32(0)),
    )
    status = _status(problem, end.error, jnp.abs(end.mean), origin, end.rms)
    reported = end.tau if problem.tau is None else problem.tau
    stage = Stage((origin + end.mean)[None], reported, end.tau, z, one, status, end.passes)
    if problem.tau is not None:
        return stage

    def if_constant() -> Stage:
        """Batches of rare events hold many constant samples, too many for the safe solver."""
        others = reduce_rows(
            lambda x: total((x != origin).astype(x.dtype)), x, policy=settings.policy
        )
        zero, status = jnp.zeros_like(origin), jnp.int32(Status.ZERO_SCALE)
        constant = stage._replace(theta=origin[None], tau=zero, working_tau=zero, status=status)
        return choose((others == 0) & problem.has_valid_options(), constant, stage)

    return when(second == 0, if_constant, stage)


class Factored(NamedTuple):
    """What depends on X and the weights alone, and is shared by every y."""

    design: Design
    basis: Array
    mean_row: Array
    column_rms: Array
    sound: Array


def factor_design(problem: Problem, settings: Settings) -> Factored:
    design = Design.of(problem, settings).stored()
    gram = design.gram(problem.mass)
    basis, sound = cholesky_basis(gram, design.present)
    n = count(design.X, problem.mass)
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
    weights, n = problem.mass, problem.n
    design = design.with_spread(column_rms[1:], problem.tolerance)
    y = problem.observed(problem.y)
    zero = jnp.zeros((), y.dtype)
    origin = problem.typical(y) if settings.fit_intercept else zero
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
            proposal, exists = equations.tau_step(r, tau)
            tau = jnp.where(exists, proposal, _GROWTH * tau)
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
    status = jnp.where(has_enough_rows(problem, settings), status, UNCERTIFIED)
    tau = end.tau if problem.tau is None else problem.tau
    first = Stage(end.theta, tau, end.tau, equations.z, size, status, end.steps).shifted(origin)
    second = None
    if settings.two_step:
        second = quick_mean(second_step(problem, y - design.fitted(end.theta)), settings)
        second = second.shifted(end.theta[0]).shifted(origin)
    return Solution(first, second, design.center, problem.penalty)
