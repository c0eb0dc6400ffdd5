"""One fit beside its data, inside a program: residuals and scores, a block of rows at a time.

A mean is treated as a regression with no predictors.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._model.losses import Loss, clip, huber
from .._model.problem import PerRow, Problem, Scalar
from .._model.tails import SHORTFALL_SIGNS, side_scales, tail_share
from .._numerics.rows import dot, reduce_rows, weigh
from .._runtime.control import constant
from .._runtime.policy import LARGE, PORTABLE, Policy
from .._runtime.precision import namespace
from .layout import centered_columns, in_memory
from .skewness import RESTORED
from .tails import Tail, Window

T = TypeVar("T")

_TEMPORARIES = 4  # A pass holds about this many arrays of the design's size.


def is_small(n: int, p: int) -> bool:
    """Whether all n rows of p coefficients can be worked on at once."""
    return n * p * _TEMPORARIES <= LARGE


class Model(NamedTuple):
    """What a program must know of a fit when it is compiled.

    Attributes:
        eps: the precision that the fit was made in.
        is_quick: whether the program gives up on a design that is ill-conditioned, or whose
            squares leave the range of floats. Then it fits a kernel.
    """

    loss: Loss
    intercept: bool
    two_step: bool
    tau_is_fixed: bool
    penalized: bool
    truncated: bool
    eps: float
    method: str
    is_quick: bool = False
    policy: Policy = PORTABLE

    @property
    def is_shrunk(self) -> bool:
        return self.penalized or self.truncated

    def solves_for_z(self, step: int) -> bool:
        """Whether this step's τ solves C(τ) = z. Then it clips the weighted residuals."""
        return step == 1 or not (self.tau_is_fixed or self.two_step or self.method == "quantile")


class Line(NamedTuple):
    """A fit's numbers. `levels` and `taus` have an entry for each step.

    Attributes:
        levels: the fitted value at `center`.
        origins: what was taken off X and off y, to keep their digits.
    """

    estimates: Float[Array, " p"]
    coef: Float[Array, " d"]
    center: Float[Array, " d"]
    levels: tuple[Scalar, ...]
    taus: tuple[Scalar, ...]
    z: Scalar
    status: Scalar
    tol: Scalar | None
    origins: tuple[Float[Array, " d"] | None, Scalar | None] = (None, None)
    tail: Tail | None = None

    def from_origins(self) -> tuple[Float[Array, " d"], tuple[Scalar, ...]]:
        """`center` and `levels`, as the data that the program holds has them."""
        X_origin, y_origin = (0 if origin is None else origin for origin in self.origins)
        return self.center - X_origin, tuple(level - y_origin for level in self.levels)

    def values(self, contrasts: Float[Array, "k p"]) -> Float[Array, " k"]:
        """Those of contrasts that act on the level at `center`, if any, and on the slopes."""
        coefficients = namespace(self.coef).concatenate([self.levels[-1][None], self.coef])
        return dot(contrasts, coefficients[-contrasts.shape[1] :])

    def change_to(self, other: "Line") -> Float[Array, " 1+d"]:
        """How a fit to the program's data differs: in its level at `center`, and in its slopes."""
        (center, levels), xp = self.from_origins(), namespace(other.coef)
        level = (other.levels[-1] - levels[-1]) + xp.sum((center - other.center) * other.coef)
        return xp.concatenate([level[None], other.coef - self.coef])


class Scores(NamedTuple):
    """One step's weighted residuals, split at ±τ.

    At zero scale nothing is kept, so the whole residuals stand in, as in least squares.
    """

    kept: PerRow  # The score ψ.
    restored: PerRow  # The residual itself, up to `RESTORED` times τ.
    curvature: PerRow  # The slope of `kept` in the residual.


class Rows(NamedTuple):
    """A block of rows. Those that were not observed hold zeros, and have a count of 0.

    Attributes:
        design: a row of ones if there is an intercept, and then the columns of X − center.
        residuals, scores: of each step.
    """

    design: Float[Array, "p n"]
    residuals: tuple[PerRow, ...]
    scores: tuple[Scores, ...]
    counts: PerRow
    weights: PerRow | None


@dataclasses.dataclass(frozen=True)
class Fitted:
    """A fit and its data, for one replication. Only the `live` ones carry derivatives.

    Attributes:
        scales, unit: the largest entry of each row of the design, and the largest restored
            residual. `Rows` has the design and the scores in these units, so sums stay in range.
        whole: all the rows, unless they are so many that each pass works them out block by block.
        window: for a quantile.
    """

    model: Model
    line: Line
    problem: Problem
    live_line: Line
    live_problem: Problem
    scales: Float[Array, " p"]
    unit: Scalar
    whole: Rows | None = None
    window: Window | None = None

    @staticmethod
    def of(model: Model, line: Line, problem: Problem) -> "Fitted":
        xp = namespace(problem.y)
        ones = xp.ones_like(line.estimates), xp.ones_like(line.z)
        raw = Fitted(model, *constant((line, problem)), line, problem, *ones)
        if model.method == "quantile":
            raw = dataclasses.replace(raw, window=raw._window())
        if model.policy.in_kernel or is_small(len(problem.y), raw.width):
            raw = dataclasses.replace(raw, whole=raw._rows(raw.problem))

        def largest(rows: Rows) -> tuple[Array, Scalar]:
            sizes = [xp.abs(scores.restored).max() for scores in rows.scores]
            scales = ones[0] if model.is_quick else xp.abs(rows.design).max(axis=1)
            return scales, xp.stack(sizes).max()

        sizes = raw.reduce(largest, combine=xp.maximum)
        scales, unit = (xp.where(size > np.finfo(size.dtype).tiny, size, 1) for size in sizes)
        scaled = dataclasses.replace(raw, scales=scales, unit=unit)
        return dataclasses.replace(scaled, whole=raw.whole and scaled._in_units(raw.whole))

    @property
    def xp(self) -> Any:
        """NumPy or `jax.numpy`."""
        return namespace(self.problem.y)

    @property
    def width(self) -> int:
        """The number of coefficients."""
        return len(self.line.estimates)

    @property
    def coefficients(self) -> Float[Array, "p p"]:
        """The estimates as contrasts, which act on the level at the centre and on the slopes."""
        identity = self.xp.eye(self.width, dtype=self.line.z.dtype)
        if not self.model.intercept:
            return identity
        return self.xp.vstack([identity[0] - self.for_columns(self.line.center), identity[1:]])

    @property
    def telling_share(self) -> Scalar | None:
        """The share of the rows that a variance is in effect estimated from, unless it is all."""
        if (sign := SHORTFALL_SIGNS.get(self.model.method)) and self.line.tail:
            return tail_share(self.line.tail.level, sign)
        return self.window.share if self.window else None

    def for_columns(self, values: Float[Array, " d"]) -> Float[Array, " p"]:
        """A value for each column of X, after a 0 for any intercept."""
        return self.xp.concatenate([np.zeros(int(self.model.intercept), values.dtype), values])

    def solves_for_z(self, step: int) -> bool:
        return self.model.solves_for_z(step)

    def all_rows(self) -> Rows:
        return self.whole or self._in_units(self._rows(self.problem))

    def reduce(
        self, function: Callable[[Rows], T], combine: Callable[..., Array] = operator.add
    ) -> T:
        """Combine `function` over blocks of rows, so that no temporary is as large as a large X."""
        if self.whole is not None:
            return function(self.whole)
        problem = self.problem
        return reduce_rows(
            lambda _, part: function(self._in_units(self._rows(part))),
            self._temporaries,
            Problem(problem.y, problem.X, problem.counts, problem.weights),
            policy=self.model.policy,
            combine=combine,
            least=1024,
        )

    @property
    def _temporaries(self) -> Array:
        """Never read: its size, about that of a pass's temporaries, sets the length of a block."""
        return jnp.zeros((len(self.problem.y), _TEMPORARIES * self.width), bool)

    def _unscored(self, part: Problem) -> Rows:
        (center, levels), policy = self.line.from_origins(), self.model.policy
        counts, xp = part.observed_counts, self.xp
        if counts is None:  # XLA would spend seconds on summing a constant while it compiles.
            counts = xp.ones_like(part.y)
            counts = counts if xp is np else lax.optimization_barrier(counts)
        columns, slopes_part = xp.zeros((0, len(counts)), counts.dtype), xp.zeros_like(counts)
        if part.X is not None:
            columns = centered_columns(part.X, center, counts, policy)
            slopes_part = dot(self.line.coef, columns)
        ones = (counts > 0).astype(counts.dtype)[None][: self.model.intercept]
        residuals = [xp.where(counts > 0, part.y - level, 0) - slopes_part for level in levels]
        if (sign := SHORTFALL_SIGNS.get(self.model.method)) and self.line.tail:
            excess = self.line.tail.excess_residuals(residuals[0], columns, sign)
            residuals = [xp.where(counts > 0, excess, 0)]
        design, residuals, counts = in_memory(
            (xp.vstack([ones, columns]), residuals, counts), policy
        )
        return Rows(design, tuple(residuals), (), counts, part.weights)

    def _window(self) -> Window:
        rows, line = self._unscored(self.problem), self.line
        assert line.tail is not None
        sizes = abs(line.levels[0]) + dot(self.for_columns(abs(line.coef)), abs(rows.design))
        mass, eps = weigh(rows.counts, rows.weights), self.model.eps
        return Window.of(
            rows.design, rows.residuals[0], mass, sizes, line.taus[0], line.tail.level, eps
        )

    def _rows(self, part: Problem) -> Rows:
        """The rows of `problem`, or of a block of it, in the data's own units."""
        rows, tail, sides = self._unscored(part), self.line.tail, None
        r, weights = rows.residuals[0], rows.weights
        if tail and self.window:
            kept = weigh(self.window.scores(r, self.line.taus[0], tail.level), weights)
            curvature = weigh(self.window.densities(r, rows.design), weights)
            return rows._replace(scores=(Scores(kept, kept, curvature),))
        if tail and self.model.method == "expectile":
            sides = side_scales(r, tail.level)
            rows = rows._replace(weights=weigh(sides, weights))
        scores = (self._scores(r, weights, sides, step) for step, r in enumerate(rows.residuals))
        return rows._replace(scores=tuple(scores))

    def _scores(self, r: PerRow, weights: PerRow | None, sides: PerRow | None, step: int) -> Scores:
        inner, outer = (weights, None) if self.solves_for_z(step) else (None, weights)
        if sides is not None:
            inner, weights = weigh(sides, inner), weigh(sides, weights)
        r, loss, tau = weigh(r, inner), self.model.loss, self.line.taus[step]
        xp = self.xp
        tau = xp.where(tau == 0, np.inf, tau)
        u = r * (1 / tau)
        score, curvature = _score_and_curvature(loss, u)
        # Where u is too small to hold its digits, every loss is quadratic.
        kept = xp.where(xp.abs(u) < np.finfo(u.dtype).eps, r, tau * score)
        restored = clip(r, RESTORED * tau)
        return Scores(weigh(kept, outer), weigh(restored, outer), weigh(curvature, weights))

    def _in_units(self, rows: Rows) -> Rows:
        inverse = 1 / self.unit
        scores = [Scores(inverse * s.kept, inverse * s.restored, s.curvature) for s in rows.scores]
        if not self.model.is_quick:
            rows = rows._replace(design=rows.design * (1 / self.scales)[:, None])
        return rows._replace(scores=in_memory(tuple(scores), self.model.policy))


def _score_and_curvature(loss: Loss, u: PerRow) -> tuple[PerRow, PerRow]:
    if namespace(u) is jnp:
        return loss.unit_score(u), loss.unit_curvature(u)
    if loss is huber:  # A loss's own formulas are JAX's, and take 0.1 s to compile.
        return clip(u, 1.0), (abs(u) <= 1).astype(u.dtype)
    return loss.score(u, 1.0), loss.curvature(u, 1.0)
