"""Whether data is that which a fit was made on, by the fit's own equations."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from .._model.problem import Flag, PerRow, Scalar, Status
from .._model.tails import SHORTFALL_SIGNS, tail_share
from .._numerics.rows import dot, total, weigh
from .._runtime.control import rarely
from .fitted import Fitted, Rows
from .layout import in_memory

# The check allows ten times the solvers' default `tol`, by the precision of the fit.
_TOLERANCE = {False: 1e-6, True: 1e-3}
_ULPS = 16  # Solvers stop within a few units in the last place of what a residual is made of.
_TIE = 128  # At zero scale they leave ties this many times √n roundings apart.
_ALL_BLUR = 1e6  # A blur of this many times the largest score excuses anything, and stays in range.


class _Sums(NamedTuple):
    """Over the rows, for one step."""

    balance: Float[Array, " p"]  # Σ ψx, which should be 0.
    column_squares: Float[Array, " p"]
    score_squares: Scalar
    censored: Scalar  # C(τ), which should be z.


class _Blur(NamedTuple):
    """How much rounding may have changed one step's terms."""

    score_squares: Scalar | float = 0.0
    censored: Scalar | float = 0.0
    typical: Scalar | float = 0.0  # The mean over the residuals.


def belongs(fitted: Fitted) -> Flag:
    """Whether the equations hold, to the fit's tolerance and the data's rounding.

    They are each step's score equations, but for penalised slopes, and C(τ) = z where τ solves
    that. At zero scale, at most z residuals are nonzero; for a quantile, about z or more are 0.
    A fit that did not converge passes.
    """
    line, xp, steps = fitted.line, fitted.xp, range(len(fitted.line.taus))
    eps = max(fitted.model.eps, float(np.finfo(line.z.dtype).eps))
    tol = _TOLERANCE[eps > 1e-10] + (0 if line.tol is None else 2 * line.tol)

    def of_block(rows: Rows) -> tuple[Scalar, Scalar, list[_Sums]]:
        infinite = total(xp.where(xp.isfinite(rows.residuals[-1]), 0, rows.counts))
        return total(rows.counts), infinite, [_sums(fitted, rows, step) for step in steps]

    n, infinite, sums = fitted.reduce(of_block)

    def holds(step: int, blur: _Blur) -> Flag:
        own, tau, model = sums[step], line.taus[step], fitted.model
        score_norm, verdict = xp.sqrt(own.score_squares), infinite == 0
        # A column far from 0 may have been rounded again since the fit, as `jax.jit` does.
        drift = _ULPS * eps * fitted.for_columns(xp.abs(line.center)) / fitted.scales
        allowed = (tol * score_norm + blur.score_squares**0.5) * xp.sqrt(own.column_squares)
        allowed += drift * xp.sqrt(n) * score_norm
        free = int(model.intercept) if step or model.penalized else fitted.width
        if not model.truncated:
            verdict &= (tau == 0) | xp.all((xp.abs(own.balance) <= allowed)[:free])
        if fitted.solves_for_z(step):
            is_solved = xp.abs(own.censored - line.z) <= tol * line.z + blur.censored
            # An exact fit may end at a tiny τ, which its residuals cannot confirm.
            is_exact = (own.score_squares <= blur.score_squares) & (eps**0.5 * tau <= blur.typical)
            verdict &= is_solved | is_exact | (tau == 0) | (tau == np.inf)
        return verdict

    def with_rounding() -> Flag:
        blurs = fitted.reduce(lambda rows: [_blur(fitted, rows, s, eps, n) for s in steps])
        verdict = xp.stack([holds(*step) for step in enumerate(blurs)]).all()
        if window := fitted.window:
            return verdict & ((line.taus[0] > 0) | (window.within_band >= line.z / 2))
        if not fitted.solves_for_z(steps[-1]):
            return verdict

        def untied(rows: Rows) -> Scalar:
            tie = _TIE * xp.sqrt(n) * (_rounding(fitted, rows, eps) + blurs[-1].typical)
            # A tiny weight can make a residual as small as a tie.
            light = None if rows.weights is None else xp.minimum(rows.weights, 1)
            return total(xp.where(weigh(abs(rows.residuals[-1]), light) > tie, rows.counts, 0))

        return verdict & ((line.taus[-1] > 0) | (fitted.reduce(untied) <= (1 + tol) * line.z))

    # Most fits need no allowance for rounding, which costs more than the rest of the check.
    is_plain = xp.stack([holds(step, _Blur()) for step in steps]).all() & (line.taus[-1] > 0)
    is_plain |= line.status >= int(Status.MAX_ITER)
    return rarely(~is_plain, with_rounding, is_plain, fitted.model.policy)


def _rounding(fitted: Fitted, rows: Rows, eps: float) -> PerRow:
    """How much of each residual may be rounding."""
    line, slopes, xp = fitted.line, abs(fitted.line.coef), fitted.xp
    level = xp.abs(line.levels[0])
    if (tail := line.tail) and tail.gap is not None and tail.gap_coef is not None:
        # A shortfall's excesses magnify the rounding of its quantile.
        share = tail_share(tail.level, SHORTFALL_SIGNS[fitted.model.method])
        level, slopes = (level + abs(tail.gap)) / share, (slopes + abs(tail.gap_coef)) / share
    offsets = level + xp.sum(slopes * xp.abs(line.center))
    terms = dot(fitted.for_columns(slopes) * fitted.scales, xp.abs(rows.design))
    return _ULPS * eps * (xp.abs(rows.residuals[-1]) + terms + offsets)


def _in_taus(fitted: Fitted, rows: Rows, step: int) -> PerRow:
    """The sizes of the residuals that τ clips, over τ."""
    inner = rows.weights if fitted.solves_for_z(step) else None
    return abs(weigh(rows.residuals[step], inner)) * (1 / fitted.line.taus[step])


def _sums(fitted: Fitted, rows: Rows, step: int) -> _Sums:
    design, counts, kept, xp = rows.design, rows.counts, rows.scores[step].kept, fitted.xp
    largest_mass = counts if rows.weights is None else counts * xp.maximum(rows.weights, 1)
    return _Sums(
        dot(design, counts * kept),
        dot(design * design, largest_mass),
        total(kept**2, counts),
        total(xp.minimum(_in_taus(fitted, rows, step), 1) ** 2, counts),
    )


def _blur(fitted: Fitted, rows: Rows, step: int, eps: float, n: Scalar) -> _Blur:
    u, rounding, xp = _in_taus(fitted, rows, step), _rounding(fitted, rows, eps), fitted.xp
    # Far beyond τ a score is flat, so there rounding changes it little.
    blur = in_memory(weigh(rounding, rows.weights) / xp.maximum(u / 2, 1), fitted.model.policy)
    relative = xp.minimum(blur * (1 / fitted.line.taus[step]), 1)
    if fitted.window:  # These scores are in units of the window, and not of τ.
        blur = xp.where(u <= 2 + rounding / fitted.window.band, relative * fitted.window.width, 0)
    return _Blur(
        total(xp.minimum(blur * (1 / fitted.unit), _ALL_BLUR) ** 2, rows.counts),
        total(relative * (2 * xp.minimum(u, 1) + relative), rows.counts),
        total(rounding, rows.counts) / n,
    )
