"""Each row's term in the error of an estimate, from which every interval and test is built.

To first order the coefficients' error is H⁻¹ Σ ψ(rᵢ)xᵢ, where H = Σ ψ′(rᵢ)xᵢxᵢᵀ. Where
TTᵀ = H⁻¹, row i adds (Tᵀl)·(Tᵀxᵢ) ψ(rᵢ) to the error of the contrast l. Tᵀl is the contrast's
loading, and Tᵀxᵢ the whitened row. With two steps, the second adds a term of the same form.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Array, Bool, Float

from .._model.problem import PerRow, Scalar
from .._numerics.rows import cross_product, dot, total, weigh
from .._numerics.whitening import cholesky_basis, rank_revealing_basis
from .._runtime.control import rarely
from .._runtime.policy import Policy
from .fitted import Fitted, Rows
from .layout import in_memory, mixed

T = TypeVar("T")
Square = Float[Array, "p p"]
PerContrast = Float[Array, " k"]
ByRow = Float[Array, "k n"]

_LOST = 1e-3  # A sum of terms that cancel to this share of their size counts as 0.


class StepTerms(NamedTuple):
    """One step's part in a block of rows."""

    whitened: Float[Array, "p n"]
    score: PerRow
    curvature: PerRow
    inflation: PerRow  # 1/√(1 − leverage). A residual shows only that share of its row's noise.


class RowTerms(NamedTuple):
    """A block of rows.

    Attributes:
        clipped: the part of each residual of the last step that lies beyond ±τ.
        unclipped_pull: the share of its pull that a row would keep if it were not clipped, since
            it would then add to H. Intervals restore what is clipped, so they use this.
        is_exact: marks rows of leverage 1. They show no noise of their own, so their scores are
            the typical noise, and their inflation is 1.
    """

    steps: tuple[StepTerms, ...]
    clipped: PerRow
    unclipped_pull: PerRow
    is_exact: Bool[Array, " n"]
    counts: PerRow
    weights: PerRow | None

    def effects(self, pulls: list[ByRow]) -> ByRow:
        """How far a unit of each row's noise moves each contrast, if nothing is clipped."""
        weights = None if self.weights is None else self.weights[None, :]
        return weigh(sum(pulls[1:], pulls[0]), weights)


class Loadings(NamedTuple):
    """Contrasts as `size` times a loading for each step, the largest entry of which is 1."""

    steps: tuple[Float[Array, "k p"], ...]
    size: PerContrast
    is_unknown: Bool[Array, " k"]  # Whether the data leaves the contrast undetermined.


@dataclasses.dataclass(frozen=True)
class Terms:
    """What turns rows and contrasts into terms.

    Attributes:
        bases: T, for each step.
        undetermined: the projection onto the directions in which H is 0.
        mean_row: with two steps, the row at which the second one measures the level.
        noise: the standard deviation of a typical residual.
        residual_df: n less the rank.
        whole: as in `Fitted`.
    """

    fitted: Fitted
    bases: tuple[Square, ...]
    undetermined: Square
    mean_row: Float[Array, " p"]
    noise: Scalar
    n: Scalar
    residual_df: Scalar
    whole: RowTerms | None = None

    @staticmethod
    def of(fitted: Fitted) -> "Terms":
        def sums(rows: Rows) -> tuple[Scalar, Scalar, Scalar, Array]:
            scores, counts = rows.scores, rows.counts
            return (
                total(counts),
                total(scores[0].restored ** 2, counts),
                total(counts, None if rows.weights is None else rows.weights**2),
                dot(rows.design, counts * scores[-1].curvature),
            )

        xp = fitted.xp
        n, squares, weight_squares, last_sums = fitted.reduce(sums)
        basis, undetermined = _whitening(fitted)
        residual_df = n - xp.round(fitted.width - xp.trace(undetermined))
        noise = xp.sqrt(squares / weight_squares * n / residual_df)
        bases = (basis, last_sums[None, :1] ** -0.5)[: len(fitted.line.taus)]
        terms = Terms(fitted, bases, undetermined, last_sums / last_sums[0], noise, n, residual_df)
        return dataclasses.replace(terms, whole=fitted.whole and terms._of_rows(fitted.whole))

    @property
    def policy(self) -> Policy:
        return self.fitted.model.policy

    def _of_rows(self, rows: Rows) -> RowTerms:
        design, scores, xp = rows.design, rows.scores, self.fitted.xp
        whitened = [mixed(basis.T, design[: len(basis)], self.policy) for basis in self.bases]
        lengths = [dot(xp.ones_like(columns[:, 0]), columns * columns) for columns in whitened]
        lengths = in_memory(lengths, self.policy)
        slacks = [1 - own.curvature * length for own, length in zip(scores, lengths, strict=True)]
        # Leverage is good to about √eps in the worst design that is factorised in one pass.
        is_exact = (slacks[0] < np.finfo(design.dtype).eps ** 0.4) & (rows.counts > 0)
        is_plain = ~is_exact & (rows.counts > 0)
        borrowed = weigh(xp.where(is_exact, self.noise, 0), rows.weights)
        steps = [
            (
                xp.where(is_plain, own.kept, borrowed),
                xp.where(is_plain, own.curvature, 0),
                1 / xp.sqrt(xp.where(is_plain, slack, 1)),
            )
            for own, slack in zip(scores, slacks, strict=True)
        ]
        last = scores[-1]
        clipped = last.restored - xp.where(self.fitted.line.taus[-1] == 0, 0, last.kept)
        lost_curvature = (1 if rows.weights is None else rows.weights) - last.curvature
        unclipped_pull = 1 / (1 + xp.maximum(lost_curvature, 0) * lengths[-1])
        if self.fitted.window:  # A quantile clips nothing.
            clipped, unclipped_pull = xp.zeros_like(clipped), xp.ones_like(unclipped_pull)
        elif (share := self.fitted.telling_share) is not None and self.fitted.width > 1:
            # A shortfall's row drew the quantile toward itself, by its leverage within the tail.
            steps = [(steps[0][0] * xp.sqrt(1 + (1 - slacks[0]) / share), *steps[0][1:])]
        stored = in_memory((steps, clipped, unclipped_pull, is_exact), self.policy)
        steps, clipped, unclipped_pull, is_exact = stored
        terms = tuple(StepTerms(q, *own) for q, own in zip(whitened, steps, strict=True))
        return RowTerms(terms, clipped, unclipped_pull, is_exact, rows.counts, rows.weights)

    def of_all_rows(self) -> RowTerms:
        return self.whole or self._of_rows(self.fitted.all_rows())

    def reduce(self, function: Callable[[RowTerms], T]) -> T:
        """The sum of `function` over blocks of rows."""
        if self.whole is not None:
            return function(self.whole)
        return self.fitted.reduce(lambda rows: function(self._of_rows(rows)))

    def pulls(self, loadings: Loadings, rows: RowTerms) -> list[ByRow]:
        """For each step, how far a unit of each row's score moves each contrast."""
        both = zip(loadings.steps, rows.steps, strict=True)
        return [mixed(own, step.whitened, self.policy) for own, step in both]

    def even_variances(self, loadings: Loadings, rows: RowTerms) -> ByRow:
        """The variance of each row's term, if all residuals had a variance of 1."""
        return rows.effects(self.pulls(loadings, rows)) ** 2

    def loadings(self, contrasts: Float[Array, "k p"]) -> Loadings:
        """For contrasts that act on the level at the fit's centre, and on the slopes."""
        parts, xp = [contrasts / self.fitted.scales[None, :]], self.fitted.xp
        if len(self.bases) == 2:
            # The slopes move the level by their error at the mean row. The rest is the second step.
            level = parts[0][:, :1]
            parts = [parts[0] - level * self.mean_row[None, :], level]
        steps = [dot(part, basis) for part, basis in zip(parts, self.bases, strict=True)]
        size = xp.abs(xp.hstack(steps)).max(axis=1)

        lost = xp.abs(dot(parts[0], self.undetermined))
        rounding = _LOST * dot(xp.abs(parts[0]), xp.abs(self.undetermined))
        return Loadings(
            tuple(step / xp.where(size > 0, size, 1)[:, None] for step in steps),
            size * self.fitted.unit,
            xp.any(lost > rounding, axis=1) | ~(self.residual_df > 0),
        )


def _whitening(fitted: Fitted) -> tuple[Square, Square]:
    """A basis T for the first step, and the projection onto what it leaves undetermined."""

    def hessian_in(basis: Square | None) -> Square:
        def of_block(rows: Rows) -> Square:
            design = rows.design
            design = design if basis is None else dot(basis.T, design)
            return cross_product(
                design.T, rows.counts * rows.scores[0].curvature, fitted.model.policy
            )

        return fitted.reduce(of_block)

    hessian, xp = hessian_in(None), fitted.xp
    if fitted.width == 1:
        return xp.where(hessian > 0, hessian**-0.5, 0), (~(hessian > 0)).astype(hessian.dtype)

    def revealed() -> tuple[Square, Square]:
        identity, diagonal = xp.eye(fitted.width, dtype=hessian.dtype), xp.diag(hessian)
        scales = xp.sqrt(xp.where(diagonal > 0, diagonal, 1))[:, None]
        basis, _ = rank_revealing_basis(hessian_in, identity / scales, xp.ones_like(diagonal))
        directions = basis * scales  # These columns are orthogonal, or 0.
        lengths = xp.sum(directions * directions, axis=0, keepdims=True)
        rest = identity - dot(directions / xp.where(lengths > 0, lengths, 1), directions.T)
        rest = xp.where(xp.abs(rest) > np.finfo(rest.dtype).eps ** 0.5, rest, 0)
        return basis, rest * scales.T / scales

    basis, is_sound = cholesky_basis(hessian, xp.ones(fitted.width, bool))
    if fitted.model.is_quick:
        return xp.where(is_sound, basis, np.nan), xp.zeros_like(hessian)
    return rarely(~is_sound, revealed, (basis, xp.zeros_like(hessian)), fitted.model.policy)
