"""One fit beside its data, inside a program: residuals and scores, a block of rows at a time.

A mean is treated as a regression with no predictors.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._model.losses import Loss, clip
from .._model.problem import PerRow, Problem, Scalar
from .._numerics.rows import dot, reduce_rows, weigh
from .._runtime.policy import LARGE, PORTABLE, Policy
from .layout import by_column, in_memory
from .skewness import RESTORED

T = TypeVar("T")


class Model(NamedTuple):
    """What a program must know of a fit when it is compiled.

    Attributes:
        eps: the precision that the fit was made in.
        is_quick: whether the program gives up on an ill-conditioned design, and so fits a kernel.
    """

    loss: Loss
    intercept: bool
    two_step: bool
    tau_is_fixed: bool
    penalized: bool
    truncated: bool
    eps: float
    is_quick: bool = False
    policy: Policy = PORTABLE

    @property
    def is_shrunk(self) -> bool:
        return self.penalized or self.truncated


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

    def from_origins(self) -> tuple[Float[Array, " d"], tuple[Scalar, ...]]:
        """`center` and `levels`, as the data that the program holds has them."""
        X_origin, y_origin = (0 if origin is None else origin for origin in self.origins)
        return self.center - X_origin, tuple(level - y_origin for level in self.levels)

    def values(self, contrasts: Float[Array, "k p"]) -> Float[Array, " k"]:
        """Those of contrasts that act on the level at `center`, if any, and on the slopes."""
        coefficients = jnp.concatenate([self.levels[-1][None], self.coef])
        return dot(contrasts, coefficients[-contrasts.shape[1] :])

    def change_to(self, other: "Line") -> Float[Array, " 1+d"]:
        """How a fit to the program's data differs: in its level at `center`, and in its slopes."""
        center, levels = self.from_origins()
        level = (other.levels[-1] - levels[-1]) + jnp.sum((center - other.center) * other.coef)
        return jnp.concatenate([level[None], other.coef - self.coef])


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
    """

    model: Model
    line: Line
    problem: Problem
    live_line: Line
    live_problem: Problem
    scales: Float[Array, " p"]
    unit: Scalar
    whole: Rows | None = None

    @staticmethod
    def of(model: Model, line: Line, problem: Problem) -> "Fitted":
        ones = jnp.ones_like(line.estimates), jnp.ones_like(line.z)
        raw = Fitted(model, *lax.stop_gradient((line, problem)), line, problem, *ones)
        if model.policy.in_kernel or raw._temporaries.size <= LARGE:
            raw = dataclasses.replace(raw, whole=raw._rows(raw.problem))

        def largest(rows: Rows) -> tuple[Array, Scalar]:
            sizes = [jnp.abs(scores.restored).max() for scores in rows.scores]
            return jnp.abs(rows.design).max(axis=1), jnp.stack(sizes).max()

        sizes = raw.reduce(largest, combine=jnp.maximum)
        scales, unit = (jnp.where(size > jnp.finfo(size.dtype).tiny, size, 1) for size in sizes)
        scaled = dataclasses.replace(raw, scales=scales, unit=unit)
        return dataclasses.replace(scaled, whole=raw.whole and scaled._in_units(raw.whole))

    @property
    def width(self) -> int:
        """The number of coefficients."""
        return len(self.line.estimates)

    @property
    def coefficients(self) -> Float[Array, "p p"]:
        """The estimates as contrasts, which act on the level at the centre and on the slopes."""
        identity = jnp.eye(self.width, dtype=self.line.z.dtype)
        if not self.model.intercept:
            return identity
        return jnp.vstack([jnp.pad(-self.line.center, (1, 0), constant_values=1), identity[1:]])

    def solves_for_z(self, step: int) -> bool:
        """Whether this step's τ solves C(τ) = z. Then it clips the weighted residuals."""
        return step == 1 or not (self.model.tau_is_fixed or self.model.two_step)

    def all_rows(self) -> Rows:
        return self.whole or self._in_units(self._rows(self.problem))

    def reduce(self, function: Callable[[Rows], T], combine: Callable[..., Array] = jnp.add) -> T:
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
        return jnp.zeros((len(self.problem.y), 4 * self.width), bool)

    def _rows(self, part: Problem) -> Rows:
        """The rows of `problem`, or of a block of it, in the data's own units."""
        (center, levels), policy = self.line.from_origins(), self.model.policy
        counts = part.observed_counts
        if counts is None:  # XLA would spend seconds on summing a constant while it compiles.
            counts = lax.optimization_barrier(jnp.ones_like(part.y))
        columns, slopes_part = jnp.zeros((0, len(counts)), counts.dtype), jnp.zeros_like(counts)
        if part.X is not None:
            columns = by_column(part.X, policy) - center[:, None]
            columns = jnp.where(counts[None, :] > 0, columns, 0)
            slopes_part = dot(self.line.coef, columns)
        ones = (counts > 0).astype(counts.dtype)[None][: self.model.intercept]
        residuals = [jnp.where(counts > 0, part.y - level, 0) - slopes_part for level in levels]
        design, residuals, counts = in_memory(
            (jnp.vstack([ones, columns]), residuals, counts), policy
        )
        scores = tuple(self._scores(r, part.weights, step) for step, r in enumerate(residuals))
        return Rows(design, tuple(residuals), scores, counts, part.weights)

    def _scores(self, r: PerRow, weights: PerRow | None, step: int) -> Scores:
        inner, outer = (weights, None) if self.solves_for_z(step) else (None, weights)
        r, loss, tau = weigh(r, inner), self.model.loss, self.line.taus[step]
        tau = jnp.where(tau == 0, jnp.inf, tau)
        u = r * (1 / tau)
        # Where u is too small to hold its digits, every loss is quadratic.
        kept = jnp.where(jnp.abs(u) < jnp.finfo(u.dtype).eps, r, tau * loss.unit_score(u))
        restored = clip(r, RESTORED * tau)
        return Scores(
            weigh(kept, outer), weigh(restored, outer), weigh(loss.unit_curvature(u), weights)
        )

    def _in_units(self, rows: Rows) -> Rows:
        inverse = 1 / self.unit
        scores = [Scores(inverse * s.kept, inverse * s.restored, s.curvature) for s in rows.scores]
        design, scores = in_memory(
            (rows.design * (1 / self.scales)[:, None], scores), self.model.policy
        )
        return rows._replace(design=design, scores=tuple(scores))
