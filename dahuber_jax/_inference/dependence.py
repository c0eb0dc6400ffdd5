"""How rows depend on each other: not at all, over a few lags, or within clusters.

Each kind pools the rows' terms into *units*, whose squares add up to a variance.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._model.problem import PerRow, Scalar
from .._numerics.rows import dot, total
from .._runtime.control import loop_while
from .._runtime.precision import namespace
from .satterthwaite import bell_mccaffrey
from .terms import ByRow, Loadings, PerContrast, RowTerms, StepTerms, Terms

T = TypeVar("T")
ByUnit = Float[Array, "k units"]
ByCluster = Float[Array, "p clusters"]


class UnitTerms(NamedTuple):
    """Each unit's term in the error of each contrast, corrected for leverage."""

    for_stderr: ByUnit
    for_interval: ByUnit


@dataclasses.dataclass(frozen=True)
class Independent:
    """Each row is a unit. Standard errors are HC3, and intervals HC2."""

    terms: Terms

    @property
    def xp(self) -> Any:
        return self.terms.fitted.xp

    def reduce(self, function: Callable[[RowTerms], T]) -> T:
        """The sum of `function` over blocks of rows, each of which holds whole units."""
        return self.terms.reduce(function)

    def pooled(self, values: ByRow) -> ByUnit:
        return values

    def counts(self, rows: RowTerms) -> Float[Array, " units"]:
        """How many times each unit's square counts."""
        return rows.counts

    def whitened_terms(self, rows: RowTerms) -> list[Float[Array, "p units"]]:
        """For each step, the terms that loadings turn into `UnitTerms.for_stderr`."""
        return [self.pooled(s.whitened * (s.score * s.inflation**2)[None, :]) for s in rows.steps]

    def unit_terms(self, loadings: Loadings, pulls: list[ByRow], rows: RowTerms) -> UnitTerms:
        hc3 = [s.score * s.inflation**2 for s in rows.steps]
        hc2 = [s.score * s.inflation for s in rows.steps]
        hc2[-1] *= rows.unclipped_pull

        def summed(scores: list[PerRow]) -> ByUnit:
            parts = [pull * score[None, :] for pull, score in zip(pulls, scores, strict=True)]
            return self.pooled(sum(parts[1:], parts[0]))

        return UnitTerms(summed(hc3), summed(hc2))

    def is_unknown(self, loadings: Loadings) -> Bool[Array, " k"]:
        """Whether the data cannot show how much each contrast's estimate varies."""
        return loadings.is_unknown

    def df(self, variances_of: Callable[[RowTerms], ByRow], rank: Scalar | int = 1) -> PerContrast:
        """The degrees of freedom of the variances, from their rows' parts under even noise.

        For `rank` orthonormal contrasts, whose parts are summed, they are those of Hotelling's T²,
        after J. Pustejovsky and E. Tipton, J. Business & Economic Statistics 36 (2018).
        """
        return bell_mccaffrey(self.terms, variances_of) * ((rank + 1) / (2 * rank))


@dataclasses.dataclass(frozen=True)
class _Together(Independent):
    """A kind whose units span rows, so that it takes all rows as one block."""

    rows: RowTerms

    def reduce(self, function: Callable[[RowTerms], T]) -> T:
        return function(self.rows)


@dataclasses.dataclass(frozen=True)
class Serial(_Together):
    """Each run of L + 1 consecutive rows is a unit, which counts 1/(L + 1) times.

    That weighs the products at lag l by Bartlett's 1 − l/(L + 1), as in W. Newey and K. West,
    Econometrica 55 (1987), and costs the same at any L.
    """

    lags: Scalar
    starts: Int[Array, " units"]
    stops: Int[Array, " units"]

    @staticmethod
    def of(terms: Terms, lags: Scalar | None) -> "Serial":
        """Without `lags`, their number is Newey and West's ⌊4(n/100)^(2/9)⌋."""
        rows, xp = terms.of_all_rows(), terms.fitted.xp
        if lags is None:
            lags = xp.floor(4 * (terms.n / 100) ** (2 / 9) + 1e-4)  # It is whole at n = 100.
        lags = xp.minimum(lags, terms.n - 1)
        # Runs start before the first row and end after the last. They skip the omitted rows.
        seen = xp.cumsum(rows.counts > 0, dtype=np.int32)
        ends = xp.arange(1, 2 * len(seen), dtype=np.int32)
        starts, stops = (
            xp.searchsorted(seen, place, side="right")
            for place in (ends - 1 - lags.astype(np.int32), ends)
        )
        return Serial(terms, rows, lags, starts, stops)

    def pooled(self, values: ByRow) -> ByUnit:
        sums = self.xp.pad(
            self.xp.cumsum(values * self.rows.counts[None, :], axis=1), ((0, 0), (1, 0))
        )
        return sums[:, self.stops] - sums[:, self.starts]

    def counts(self, rows: RowTerms) -> Float[Array, " units"]:
        return self.xp.full(len(self.stops), 1 / (self.lags + 1))

    def df(self, variances_of: Callable[[RowTerms], ByRow], rank: Scalar | int = 1) -> PerContrast:
        """Fewer than for independent rows, as far as the rows that carry the variance are near.

        With v their parts of it and k Bartlett's weights, the divisor is Σ k²ᵢⱼvᵢvⱼ / Σ v². Off the
        diagonal, k² is taken as its average multiple of k.
        """
        v, xp = variances_of(self.rows), self.xp
        nearness = dot(self.pooled(v) ** 2, self.counts(self.rows)) / dot(v * v, self.rows.counts)
        divisor = 1 + (nearness - 1) * (2 * self.lags + 1) / (3 * (self.lags + 1))
        return xp.maximum(super().df(variances_of, rank) / xp.fmax(divisor, 1), 1)


@dataclasses.dataclass(frozen=True)
class Clustered(_Together):
    """Each cluster is a unit, whose term is the change in the fit if it were left out.

    That is the jackknife, or CR3, of J. MacKinnon, M. Nielsen and M. Webb, J. Applied
    Econometrics 38 (2023). With one row in each cluster it is HC3.

    Attributes:
        changes: for each step, in whitened coordinates.
        unseen: for each cluster, a direction that no other cluster determines, or 0.
    """

    codes: Int[Array, " n"]
    n_clusters: Scalar
    changes: tuple[ByCluster, ...]
    unseen: ByCluster

    @staticmethod
    def of(terms: Terms, slots: int) -> "Clustered":
        """The problem's `cluster` holds codes below `slots`."""
        rows, codes = terms.of_all_rows(), terms.fitted.problem.cluster.astype(np.int32)
        xp = terms.fitted.xp

        def pooled(values: ByRow) -> ByUnit:
            return _cluster_sums(values * rows.counts[None, :], codes, slots)

        def without_own(step: StepTerms) -> Callable[[ByCluster], ByCluster]:
            """Multiplies each cluster's vector by the whitened Hessian of all other clusters."""

            def product(vectors: ByCluster) -> ByCluster:
                fitted = xp.sum(step.whitened * vectors[:, codes], axis=0)
                return vectors - pooled(step.whitened * (step.curvature * fitted)[None, :])

            return product

        n, first = terms.n, rows.steps[0]
        count = total((pooled(xp.ones_like(first.score)[None, :])[0] > 0).astype(n.dtype))
        # The jackknife's (G − 1)/G, over the (n − 1)/n that HC3 leaves out.
        factor = xp.sqrt((count - 1) / count * n / (n - 1))
        changes = tuple(
            factor * _solve(without_own(s), pooled(s.whitened * s.score[None, :]))
            for s in rows.steps
        )
        # A mixture of a cluster's own rows has a part along whatever it alone determines.
        mixture = 1 + 2 * xp.cos(xp.arange(len(codes), dtype=n.dtype))
        probe = pooled(first.whitened * (first.curvature * mixture)[None, :])
        probe /= xp.maximum(xp.linalg.norm(probe, axis=0, keepdims=True), np.finfo(n.dtype).tiny)
        unseen = probe - _solve(without_own(first), without_own(first)(probe))
        return Clustered(terms, rows, codes, count, changes, unseen)

    def pooled(self, values: ByRow) -> ByUnit:
        return _cluster_sums(values * self.rows.counts[None, :], self.codes, self.unseen.shape[1])

    def counts(self, rows: RowTerms) -> Float[Array, " units"]:
        return self.xp.ones_like(self.unseen[0])

    def whitened_terms(self, rows: RowTerms) -> list[Float[Array, "p units"]]:
        return list(self.changes)

    def unit_terms(self, loadings: Loadings, pulls: list[ByRow], rows: RowTerms) -> UnitTerms:
        changes = dot(self.xp.hstack(loadings.steps), self.xp.vstack(self.changes))
        return UnitTerms(changes, changes)

    def is_unknown(self, loadings: Loadings) -> Bool[Array, " k"]:
        along = abs(dot(loadings.steps[0], self.unseen)).max(axis=1)
        rounding = (
            _UNSEEN * _tolerance(along.dtype) * self.xp.linalg.norm(loadings.steps[0], axis=1)
        )
        return loadings.is_unknown | (along > rounding) | (self.n_clusters < 2)

    def df(self, variances_of: Callable[[RowTerms], ByRow], rank: Scalar | int = 1) -> PerContrast:
        """G − 1, or fewer where a few clusters carry most of the variance.

        With 15 unequal clusters, G − 1 alone covered as little as 91%, and this 94% to 97.5%.
        """
        parts, xp = self.pooled(variances_of(self.rows)), self.xp
        effective = xp.sum(parts, axis=1) ** 2 / xp.sum(parts * parts, axis=1)
        return xp.maximum(xp.fmin(1.5 * (effective - 1), self.n_clusters - 1), 1)


def _cluster_sums(values: ByRow, codes: Int[Array, " n"], slots: int) -> ByUnit:
    if (xp := namespace(values)) is np:
        return xp.array([xp.bincount(codes, row, slots) for row in values], values.dtype)
    return jax.ops.segment_sum(values.T, codes, slots).T


_UNSEEN = 30  # How many times its tolerance the error of `_solve` may be.


def _tolerance(dtype: np.dtype) -> float:
    return float(np.finfo(dtype).eps) ** 0.5


class _Descent(NamedTuple):
    solution: ByCluster
    residual: ByCluster
    direction: ByCluster
    is_open: Bool[Array, " clusters"]
    steps: Int[Array, ""]


def _solve(product: Callable[[ByCluster], ByCluster], sides: ByCluster) -> ByCluster:
    """Conjugate gradients for every cluster at once, which needs no matrix for any of them.

    The matrices have eigenvalues in [0, 1], nearly all close to 1, so few steps are needed. A
    direction of eigenvalue 0, such as that of a cluster's own dummy, is left alone.
    """
    xp = namespace(sides)

    def inner(a: ByCluster, b: ByCluster) -> Float[Array, " clusters"]:
        return xp.sum(a * b, axis=0)

    goal, flat = _tolerance(sides.dtype) ** 2 * inner(sides, sides), _tolerance(sides.dtype) ** 0.8

    def step(s: _Descent) -> _Descent:
        moved, before = product(s.direction), inner(s.residual, s.residual)
        curvature = inner(s.direction, moved)
        goes = s.is_open & (curvature > flat * inner(s.direction, s.direction))
        length = xp.where(goes, before / curvature, 0)[None, :]
        residual = s.residual - length * moved
        after = inner(residual, residual)
        direction = residual + xp.where(goes, after / before, 0)[None, :] * s.direction
        solution = s.solution + length * s.direction
        return _Descent(solution, residual, direction, goes & (after > goal), s.steps + 1)

    start = _Descent(xp.zeros_like(sides), sides, sides, goal > 0, xp.int32(0))
    limit = 2 * len(sides)  # Half as many would do without rounding.
    return loop_while(lambda s: s.is_open.any() & (s.steps < limit), step, start).solution


class Dependence(NamedTuple):
    """Which kind a program is compiled for.

    Attributes:
        cluster_slots: a bound on the number of clusters, or 0 if there are none.
    """

    is_serial: bool = False
    cluster_slots: int = 0

    def units(self, terms: Terms, lags: Scalar | None) -> Independent:
        if self.cluster_slots:
            return Clustered.of(terms, self.cluster_slots)
        return Serial.of(terms, lags) if self.is_serial else Independent(terms)
