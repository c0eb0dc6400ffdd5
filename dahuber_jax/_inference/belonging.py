"""Whether data is that which a fit was made on, by the fit's own equations."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from .._model.problem import Flag, PerRow, Scalar, Status
from .._numerics.rows import dot, total, weigh
from .fitted import Fitted, Rows, Scores
from .layout import in_memory

# The check allows ten times the solvers' default `tol`, by the precision of the fit.
_TOLERANCE = {False: 1e-6, True: 1e-3}
_ULPS = 16  # Solvers stop within a few units in the last place of what a residual is made of.
_TIE = 128  # At zero scale they leave ties this many times √n roundings apart.
_ALL_BLUR = 1e6  # A blur of this many times the largest score excuses anything, and stays in range.


class _Sums(NamedTuple):
    """Over the rows, for one step. A blur is how much rounding may have changed a term."""

    balance: Float[Array, " p"]  # Σ ψx, which should be 0.
    column_squares: Float[Array, " p"]
    score_squares: Scalar
    score_blur_squares: Scalar
    censored: Scalar  # C(τ), which should be z.
    censored_blur: Scalar


def belongs(fitted: Fitted) -> Flag:
    """Whether the equations hold, to the fit's tolerance and the data's rounding.

    They are each step's score equations, but for penalised slopes, and C(τ) = z where τ solves
    that. At zero scale, at most z residuals are nonzero. A fit that did not converge passes.
    """
    model, line, xp = fitted.model, fitted.line, fitted.xp
    eps = max(model.eps, float(np.finfo(line.z.dtype).eps))
    tol = _TOLERANCE[eps > 1e-10] + (0 if line.tol is None else 2 * line.tol)

    def of_block(rows: Rows) -> tuple[Scalar, Scalar, list[_Sums]]:
        rounding = _rounding(fitted, rows, eps)
        steps = [_sums(fitted, rows, *step, rounding) for step in enumerate(rows.scores)]
        return total(rows.counts), total(rounding, rows.counts), steps

    n, all_rounding, steps = fitted.reduce(of_block)
    # A column far from 0 may have been rounded again since the fit, as `jax.jit` does.
    drift = _ULPS * eps * fitted.for_columns(xp.abs(line.center)) / fitted.scales

    holds = xp.isfinite(all_rounding)
    for step, (sums, tau) in enumerate(zip(steps, line.taus, strict=True)):
        score_norm = xp.sqrt(sums.score_squares)
        allowed = (tol * score_norm + xp.sqrt(sums.score_blur_squares)) * xp.sqrt(
            sums.column_squares
        ) + drift * xp.sqrt(n) * score_norm
        free = int(model.intercept) if step or model.penalized else fitted.width
        if not model.truncated:
            holds &= (tau == 0) | xp.all((xp.abs(sums.balance) <= allowed)[:free])
        if fitted.solves_for_z(step):
            is_solved = xp.abs(sums.censored - line.z) <= tol * line.z + sums.censored_blur
            # An exact fit may end at a tiny τ, which its residuals cannot confirm.
            is_exact = sums.score_squares <= sums.score_blur_squares
            is_exact &= eps**0.5 * tau <= all_rounding / n
            holds &= is_solved | is_exact | (tau == 0) | (tau == np.inf)

    if fitted.solves_for_z(len(steps) - 1):

        def untied(rows: Rows) -> Scalar:
            tie = _TIE * xp.sqrt(n) * (_rounding(fitted, rows, eps) + all_rounding / n)
            return total(xp.where(xp.abs(rows.residuals[-1]) > tie, rows.counts, 0))

        holds &= (line.taus[-1] > 0) | (fitted.reduce(untied) <= (1 + tol) * line.z)
    return holds | (line.status >= int(Status.MAX_ITER))


def _rounding(fitted: Fitted, rows: Rows, eps: float) -> PerRow:
    """How much of each residual may be rounding."""
    line, slopes, xp = fitted.line, abs(fitted.line.coef), fitted.xp
    offsets = xp.abs(line.levels[0]) + xp.sum(slopes * xp.abs(line.center))
    sizes = fitted.for_columns(slopes) * fitted.scales
    terms = dot(sizes, xp.abs(rows.design))
    rounding = _ULPS * eps * (xp.abs(rows.residuals[-1]) + terms + offsets)
    return in_memory(rounding, fitted.model.policy)


def _sums(fitted: Fitted, rows: Rows, step: int, scores: Scores, rounding: PerRow) -> _Sums:
    tau, design, counts, xp = fitted.line.taus[step], rows.design, rows.counts, fitted.xp
    inner = rows.weights if fitted.solves_for_z(step) else None
    u = xp.abs(weigh(rows.residuals[step], inner)) * (1 / tau)
    # Far beyond τ a score is flat, so there rounding changes it little.
    blur = in_memory(weigh(rounding, rows.weights) / xp.maximum(u / 2, 1), fitted.model.policy)
    inside, relative_blur = xp.minimum(u, 1), xp.minimum(blur * (1 / tau), 1)
    largest_mass = counts if rows.weights is None else counts * xp.maximum(rows.weights, 1)
    return _Sums(
        dot(design, counts * scores.kept),
        dot(design * design, largest_mass),
        total(scores.kept**2, counts),
        total(xp.minimum(blur * (1 / fitted.unit), _ALL_BLUR) ** 2, counts),
        total(inside**2, counts),
        total(relative_blur * (2 * inside + relative_blur), counts),
    )
