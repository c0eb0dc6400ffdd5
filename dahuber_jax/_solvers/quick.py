"""Quick solvers for the mean and regression. They certify an answer or give up early.

Nearly all data needs only these. The rest is marked `UNCERTIFIED` and goes to the safe solver,
so that one hard replication does not hold up its batch.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from .._model.design import Design
from .._model.equations import Equations, finite_tau, has_enough_rows, has_enough_tail, second_step
from .._model.losses import huber
from .._model.problem import UNCERTIFIED, Flag, Problem, Settings, Solution, Stage, Status
from .._model.tau import longest_fall
from .._numerics.rows import PerRow, Scalar, dot, norm, reduce_rows, total, totals, weigh
from .._numerics.whitening import cholesky_basis
from .._runtime.branches import choose, when
from .._runtime.folds import fold
from .._runtime.policy import LARGE, Policy
from .._runtime.stragglers import while_loop
from .secant import Secant

# Limits that 999 in 1,000 heavy-tailed samples stay well within.
_MEAN_PASSES = 12
_REGRESSION_STEPS = 60
# A regression gives up after this many steps that each fail to cut its least error by a fifth.
_PATIENCE, _PROGRESS = 5, 0.8
_TAIL_PATIENCE = 16  # With a level, the first steps only bring τ and the fit into range.
_HELD_BAND = 0.9  # No step is longer than the band, so that barely narrows until they are shorter.
_ROUGH_STEPS = 4  # An exact median is wasted while the residuals still move a lot.
_GROWTH = 1.5  # Of a τ that clips more than z rows, where Newton's step does not exist.
_LONGEST_STRIDE = 1.8  # Any step below 2 descends, because no curvature exceeds 1.
_WILD = 16  # y is wild if clipping it cuts τ this many times further than fitting it does.


def _status(problem: Problem, error: Scalar, size: Scalar, origin: Scalar, rms: Scalar) -> Array:
    """CONVERGED if the error is small, and was measured on residuals well above rounding.

    Args:
        size: of the fitted values about the `origin`.
        rms: of the scores.
    """
    eps = jnp.finfo(rms.dtype).eps
    resolved = (eps * size <= problem.tolerance * rms) & (8 * eps * jnp.abs(origin) < rms)
    if not problem.is_unweighted:
        resolved &= problem.n_observed >= 2  # Below that, the safe solver checks the counts.
    certified = (error <= problem.tolerance) & resolved & problem.has_valid_options()
    return jnp.where(certified, jnp.int32(Status.CONVERGED), jnp.int32(UNCERTIFIED))


def _unless_constant(
    stage: Stage, problem: Problem, origin: Scalar, suspected: Flag, policy: Policy
) -> Stage:
    """The zero-scale fit, if every y is `origin`. Batches of rare events hold many such samples."""
    if problem.tau is not None:
        return stage

    def checked() -> Stage:
        zero = jnp.zeros_like(origin)
        constant = stage._replace(
            theta=jnp.zeros_like(stage.theta),
            tau=zero,
            working_tau=zero,
            status=jnp.int32(Status.ZERO_SCALE),
        )
        holds = jnp.all(problem.observed(problem.y) == origin) & problem.has_valid_options()
        return choose(suspected & holds, constant, stage)

    # An accelerator checks as it reads y for its first sums, which costs less than a branch.
    return checked() if policy.is_one_accelerator else when(suspected, checked, stage)


class _MeanIterate(NamedTuple):
    mean: Scalar  # About the origin.
    tau: Scalar
    error: Scalar
    rms: Scalar  # Of the scores, in the units of y.
    passes: Int[Array, ""]


class _MeanSums(NamedTuple):
    """Sums over the rows, of their scales a and of u = a(y − μ)/τ."""

    outside: Scalar  # The count of rows with |u| > 1.
    u: Scalar  # This and the next three are over the other rows.
    uu: Scalar
    au: Scalar
    aa: Scalar
    score: Scalar
    score_squared: Scalar
    curvature: Scalar  # Σ aℓ″(u).
    curvature_u: Scalar  # Σ uℓ″(u).


def _huber_sums(u: PerRow) -> dict[str, Scalar]:
    """For Huber's loss and plain rows. A pass can count, for free, beside one sum of floats."""
    is_outside = jnp.abs(u) > 1
    inside = jnp.where(is_outside, 0, u)
    uu, outside = fold((lax.add, inside * inside), (lax.add, is_outside.astype(jnp.int32)))
    linear, above = fold((lax.add, inside), (lax.add, (u > 1).astype(jnp.int32)))
    outside, lean = outside.astype(u.dtype), (2 * above - outside).astype(u.dtype)
    return {"outside": outside, "u": linear, "uu": uu, "score": linear + lean}


def _mean_sums(
    problem: Problem, equations: Equations, origin: Scalar, at: _MeanIterate
) -> _MeanSums:
    loss, policy = equations.loss, equations.policy

    def of_slice(y: PerRow, counts: PerRow | None, scales: PerRow | None) -> dict[str, Scalar]:
        u = weigh((y - origin - at.mean) * (1 / at.tau), scales)
        if loss is huber and problem.is_unweighted and policy.in_kernel:
            return _huber_sums(weigh(u, counts))
        # An accelerator would store a u that all these sums read, so some read it worked out anew.
        minus_u = weigh((origin - y + at.mean) * (1 / at.tau), scales)
        is_outside, score = jnp.abs(u) > 1, -loss.unit_score(minus_u)
        inside, outside = jnp.where(is_outside, 0, u), (jnp.abs(minus_u) > 1).astype(u.dtype)
        terms = {"outside": outside, "u": inside, "uu": inside**2, "score": score}
        if scales is not None:
            terms |= {"au": scales * inside, "aa": scales * jnp.where(is_outside, 0, scales)}
        if scales is not None or loss is not huber:
            terms["curvature"] = weigh(loss.unit_curvature(u), scales)
        if loss is not huber:
            terms |= {"curvature_u": loss.unit_curvature(u) * u, "score_squared": score**2}
        return totals(terms, counts, policy)

    rows = (problem.observed(problem.y), equations.counts, equations.scales)
    sums = reduce_rows(of_slice, *rows, policy=policy)
    # Without scales, or with Huber's loss, some sums follow from the others.
    inside, u = equations.n - sums["outside"], sums["u"]
    implied = {"au": u, "aa": inside, "curvature": inside, "curvature_u": u}
    return _MeanSums(**implied | {"score_squared": sums["uu"] + sums["outside"]} | sums)


def quick_mean(problem: Problem, settings: Settings) -> Stage:
    """Solve both equations as if no point crossed ±τ, and repeat.

    For Huber's loss the step is exact once the partition is right; for the others it is Newton's.
    """
    one = jnp.ones((), problem.dtype)
    equations = Equations.of(problem, settings, one)
    n, z, origin = equations.n, equations.z, problem.typical(problem.y)
    limit = jnp.minimum(problem.iteration_limit(_MEAN_PASSES), _MEAN_PASSES)
    resolution = 4 * jnp.finfo(one.dtype).eps ** 0.5  # Of the root of a difference of squares.

    def step(at: _MeanIterate) -> _MeanIterate:
        sums = _mean_sums(problem, equations, origin, at)
        error = jnp.abs(sums.score) / jnp.sqrt(n * sums.score_squared)

        # The score equation makes the move a + b·ratio, in units of τ, where τ grows by `ratio`.
        a = sums.curvature_u / sums.curvature
        b = (sums.score - sums.curvature_u) / sums.curvature
        ratio, is_lost = one, jnp.asarray(False)
        if problem.tau is None:
            error = jnp.maximum(error, jnp.abs((sums.uu + sums.outside) / z - 1))
            # That makes the τ equation a quadratic in `ratio`.
            lead, half = z - sums.outside - sums.aa * b * b, b * (sums.aa * a - sums.au)
            constant = sums.uu - 2 * a * sums.au + sums.aa * a * a
            ratio = (half + jnp.sqrt(half * half + lead * constant)) / lead
            ratio = jnp.where(lead > 0, ratio, _GROWTH)
            # A wild value drags the mean so far that the others are lost in its rounding. About
            # the origin they are not, so start again from there.
            least = jnp.where(at.mean == 0, longest_fall(one.dtype), resolution)
            is_lost = ~(ratio > least)
            ratio = jnp.where(is_lost, least, ratio)
        done = error <= problem.tolerance
        mean = jnp.where(is_lost, 0, at.mean + at.tau * (a + b * ratio))
        return _MeanIterate(
            mean=jnp.where(done, at.mean, mean),
            tau=jnp.where(done, at.tau, at.tau * ratio),
            error=error,
            rms=at.tau * jnp.sqrt(sums.score_squared / n),
            passes=at.passes + 1,
        )

    def moments(y: PerRow, mass: PerRow | None) -> dict[str, Scalar]:
        return totals({"first": y - origin, "second": (y - origin) ** 2}, mass, settings.policy)

    rows = (problem.observed(problem.y), equations.mass)
    sums = reduce_rows(moments, *rows, policy=settings.policy)
    first, second = sums["first"], sums["second"]
    if problem.tau is None:
        start = jnp.sqrt((second - first * first / n) / z)
    else:
        start = finite_tau(problem.tau, jnp.sqrt(second))
    end = while_loop(
        lambda at: (at.error > problem.tolerance) & (at.passes < limit),
        step,
        _MeanIterate(first / n, start, jnp.inf * one, one, jnp.int32(0)),
        settings.policy,
    )
    status = _status(problem, end.error, jnp.abs(end.mean), origin, end.rms)
    reported = end.tau if problem.tau is None else problem.tau
    stage = Stage(end.mean[None], reported, end.tau, z, one, status, end.passes)
    return _unless_constant(stage, problem, origin, second == 0, settings.policy).shifted(origin)


class Factored(NamedTuple):
    """What depends on X and the weights alone, and is shared by every y."""

    design: Design
    basis: Float[Array, "p p"]  # In which the weighted design is orthonormal.
    mean_row: Float[Array, " p"]
    column_rms: Float[Array, " p"]
    is_sound: Flag


def factor_design(problem: Problem, settings: Settings) -> Factored:
    design = Design.for_many_passes(problem, settings)

    def factors(dtype: DTypeLike) -> tuple[Array, Array, Flag]:
        if settings.policy.in_kernel and problem.is_unweighted:  # Filler is 0 but in the corner.
            gram = design.gram(None, dtype=dtype)
            is_corner = jnp.arange(gram.size).reshape(gram.shape) == 0
            gram = jnp.where(is_corner, int(settings.fit_intercept) * problem.n.astype(dtype), gram)
        else:
            gram = design.gram(problem.mass, dtype=dtype)
        basis, is_sound = cholesky_basis(gram, design.present)
        return gram.astype(problem.dtype), basis.astype(problem.dtype), is_sound

    if design.X.size > LARGE // 4 and problem.dtype != jnp.float32:
        # The product is half of a large fit's time, and a basis need not be exact to steer steps.
        rough = factors(jnp.float32)
        gram, basis, is_sound = when(~rough[2], lambda: factors(problem.dtype), rough)
    else:
        gram, basis, is_sound = factors(problem.dtype)
    is_sound &= has_enough_rows(problem, settings)
    rms = jnp.sqrt(jnp.diagonal(gram) / problem.n)
    return Factored(design, basis, gram[0] / problem.n, rms, is_sound)


class _Iterate(NamedTuple):
    theta: Float[Array, " p"]
    tau: Scalar
    median: Scalar  # Of the residuals, if τ comes from their MAD.
    error: Scalar
    rms: Scalar  # Of the scores, in the units of y.
    least_error: Scalar
    stalls: Int[Array, ""]
    steps: Int[Array, ""]
    secant: Secant | None = None  # With a level, the Gram matrix is far from the Hessian.


def _first_iterate(factored: Factored, equations: Equations, y: PerRow) -> tuple[_Iterate, Scalar]:
    """Least squares, or no slopes at all if a wild value would drag those; and the norm of y."""
    n, z, zero = equations.n, equations.z, jnp.zeros((), y.dtype)
    projection = dot(factored.design.crossprod(weigh(y, equations.mass)), factored.basis)
    length = norm(y, equations.mass)
    resolution = float(jnp.finfo(jnp.float32).eps)  # That of a large design's basis.
    left = jnp.maximum(length**2 - total(projection**2), resolution * length**2)
    of_y, exists = equations.tau_step(y, length / jnp.sqrt(z))
    is_wild = exists & (_WILD * of_y < jnp.sqrt(left / z))
    theta = jnp.where(is_wild, 0, dot(factored.basis, projection))
    tau = jnp.where(is_wild, of_y, jnp.sqrt(left / z))
    if equations.by_mad:
        tau *= jnp.sqrt(z / n)
    if equations.fixed_tau is not None:
        tau = finite_tau(equations.fixed_tau, length)
    far, none = zero + jnp.inf, jnp.int32(0)
    return _Iterate(theta, tau, zero, far, zero, far, none, none), length


def _first_tail_iterate(
    factored: Factored, equations: Equations, y: PerRow
) -> tuple[_Iterate, Scalar]:
    """`_first_iterate`, as for the mean of y. A quantile starts with most rows in its band."""
    z = len(factored.basis) + jnp.log(equations.n) if equations.has_band else equations.z
    plain = dataclasses.replace(equations, expectile_level=None, quantile_level=None, z=z)
    first, length = _first_iterate(factored, plain, y)
    tau = first.tau * jnp.sqrt(z / equations.n) if equations.has_band else first.tau
    return first._replace(tau=tau, secant=Secant.first(first.theta)), length


def quick_regression(problem: Problem, settings: Settings, factored: Factored) -> Solution:
    """From least squares, alternate τ with steps preconditioned by the design's Gram matrix.

    Few rows are clipped, so that matrix is close to the Hessian.
    """
    design = factored.design.with_spread(factored.column_rms[1:], problem.tolerance)
    basis, n, zero = factored.basis, problem.n, jnp.zeros((), problem.dtype)
    origin = problem.typical(problem.y) if settings.fit_intercept else zero
    y = problem.observed(problem.y) - origin
    # As in `Stage`: a Lasso at penalty 0 counts its columns, and a regression its rank.
    size = zero + design.width - int(settings.penalized or not settings.fit_intercept)
    equations = Equations.of(problem, settings, size)
    limit = jnp.minimum(problem.iteration_limit(_REGRESSION_STEPS), _REGRESSION_STEPS)
    start, patience, is_sound = _first_iterate, _PATIENCE, factored.is_sound
    if problem.level is not None:
        start, patience = _first_tail_iterate, _TAIL_PATIENCE
        is_sound &= has_enough_tail(problem, settings)
    first, length = start(factored._replace(design=design), equations, y)

    filler, is_quantile = None, equations.quantile_level is not None
    if problem.is_unweighted and not is_quantile:
        # Filler whose residual is 0 adds to no score, so needs no counts.
        filler, equations = equations.counts, dataclasses.replace(equations, counts=None)

    def step(at: _Iterate) -> _Iterate:
        r = weigh(y - design.fitted(at.theta), filler)
        tau, median, tau_error = at.tau, at.median, zero
        if equations.by_mad:
            is_rough = (at.steps < _ROUGH_STEPS) & (at.steps + 2 < limit)
            tau, median = equations.implied_tau(r, tau, median, rough=is_rough)
            tau_error = jnp.where(is_rough, jnp.minimum(at.least_error, 1) / 2, zero)
        elif problem.tau is None:
            proposal, exists = equations.tau_step(r, tau)
            tau = jnp.where(exists, proposal, _GROWTH * tau)
            if equations.has_band and at.secant:
                tau = jnp.maximum(tau, jnp.where(at.secant.was_cut, _HELD_BAND * at.tau, 0))
            tau_error = equations.tau_error(equations.implied_tau(r, tau, median)[0], tau)
        u = r * (1 / tau)
        scores, score_norm = equations.scores(u)
        gradient = dot(design.crossprod(scores), basis)
        error = jnp.maximum(norm(gradient) / score_norm, tau_error)

        stride, secant = n / total(equations.curvatures(u)), at.secant
        rms = tau * score_norm / jnp.sqrt(n)
        if secant is None:
            move = tau * jnp.minimum(stride, _LONGEST_STRIDE) * dot(basis, gradient)
        else:
            stride = jnp.minimum(stride, n)
            # A quantile's scores are shares, where an expectile's are residuals in units of τ.
            descent, stride_now = (
                (gradient, tau * stride) if is_quantile else (tau * gradient, stride)
            )
            longest = tau * jnp.sqrt(n) if is_quantile else 4 * tau * score_norm
            secant = secant.stepped(descent, stride_now, longest, tau > 0.5 * at.tau)
            move = dot(basis, secant.step)
        if is_quantile:  # Rounding moves only the rows in the band, and their count most of all.
            rms = jnp.minimum(rms * stride, tau * jnp.sqrt(equations.z) / 2)
        move = jnp.where(error <= problem.tolerance, 0, move)
        improved = error < _PROGRESS * at.least_error
        return _Iterate(
            theta=at.theta + move,
            tau=tau,
            median=median - dot(factored.mean_row, move),
            error=error,
            rms=rms,
            least_error=jnp.where(improved, error, at.least_error),
            stalls=jnp.where(improved, 0, at.stalls + 1),
            steps=at.steps + 1,
            secant=secant,
        )

    def continues(at: _Iterate) -> Flag:
        is_hopeful = is_sound & (at.stalls < patience) & (at.steps < limit)
        return is_hopeful & (at.error > problem.tolerance)

    end = while_loop(continues, step, first, settings.policy)
    status = _status(problem, end.error, norm(end.theta * factored.column_rms), origin, end.rms)
    tau = end.tau if problem.tau is None else problem.tau
    slopes = Stage(end.theta, tau, end.tau, equations.z, size, status, end.steps)
    slopes = _unless_constant(slopes, problem, origin, (length == 0) & is_sound, settings.policy)
    second = None
    if settings.two_step:
        second = quick_mean(second_step(problem, y - design.fitted(slopes.theta)), settings)
        second = second.shifted(slopes.theta[0]).shifted(origin)
    return Solution(slopes.shifted(origin), second, design.center, problem.penalty)
