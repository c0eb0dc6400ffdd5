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
from .._runtime.policy import policy_for
from .skewness import RESTORED

T = TypeVar("T")


class Model(NamedTuple):
    """What a program must know of a fit when it is compiled.

    Attributes:
        eps: the precision that the fit was made in.
    """

    loss: Loss
    intercept: bool
    two_step: bool
    tau_is_fixed: bool
    penalized: bool
    truncated: bool
    eps: float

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


class Rows(NamedTuple):
    """A block of rows. Those that were not observed hold zeros, and have a count of 0."""

    columns: Float[Array, "d n"]  # Of X − center.
    residuals: tuple[PerRow, ...]  # Of each step.
    counts: PerRow
    weights: PerRow | None


class Scores(NamedTuple):
    """One step's weighted residuals, split at ±τ.

    At zero scale nothing is kept, so the whole residuals stand in, as in least squares.
    """

    kept: PerRow  # The score ψ.
    restored: PerRow  # The residual itself, up to `RESTORED` times τ.
    curvature: PerRow  # The slope of `kept` in the residual.


@dataclasses.dataclass(frozen=True)
class Fitted:
    """A fit and its data, for one replication. Only the `live` ones carry derivatives."""

    model: Model
    line: Line
    problem: Problem
    live_line: Line
    live_problem: Problem
    column_scales: Float[Array, " d"]  # The largest |X − center|, or 1 if that is 0.
    unit: Scalar  # The largest restored residual. Sums use these two units, to stay in range.

    @staticmethod
    def of(model: Model, line: Line, problem: Problem) -> "Fitted":
        frozen, ones = lax.stop_gradient((line, problem)), map(jnp.ones_like, (line.coef, line.z))
        raw = Fitted(model, *frozen, line, problem, *ones)

        def largest(rows: Rows) -> tuple[Array, Scalar]:
            sizes = [jnp.abs(scores.restored).max() for scores in raw.scores(rows)]
            return jnp.abs(rows.columns).max(axis=1), jnp.stack(sizes).max()

        sizes = raw.reduce(largest, combine=jnp.maximum)
        scales, unit = (jnp.where(size > jnp.finfo(size.dtype).tiny, size, 1) for size in sizes)
        return dataclasses.replace(raw, column_scales=scales, unit=unit)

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

    def rows(self, part: Problem) -> Rows:
        """The rows of `problem`, or of a block of it."""
        center, levels = self.line.from_origins()
        counts = weigh(jnp.ones_like(part.y), part.observed_counts)
        columns, slopes_part = jnp.zeros((0, len(counts)), counts.dtype), jnp.zeros_like(counts)
        if part.X is not None:
            columns = jnp.where(counts[None, :] > 0, part.X.T - center[:, None], 0)
            slopes_part = dot(self.line.coef, columns)
        residuals = [jnp.where(counts > 0, part.y - level, 0) - slopes_part for level in levels]
        return Rows(columns, tuple(residuals), counts, part.weights)

    def reduce(self, function: Callable[[Rows], T], combine: Callable[..., Array] = jnp.add) -> T:
        """Combine `function` over blocks of rows, so that no temporary is as large as X."""
        y, X = self.problem.y, self.problem.X
        return reduce_rows(
            lambda _, part: function(self.rows(part)),
            y if X is None else X,  # Its size sets the length of a block.
            Problem(y, X, self.problem.counts, self.problem.weights),
            policy=policy_for(),
            combine=combine,
            least=1024,
        )

    def design(self, rows: Rows) -> Float[Array, "p n"]:
        """The columns in their own units, after a row of ones if there is an intercept."""
        ones = jnp.ones((int(self.model.intercept), len(rows.counts)), rows.counts.dtype)
        return jnp.concatenate([ones, rows.columns * (1 / self.column_scales)[:, None]])

    def solves_for_z(self, step: int) -> bool:
        """Whether this step's τ solves C(τ) = z. Then it clips the weighted residuals."""
        return step == 1 or not (self.model.tau_is_fixed or self.model.two_step)

    def scores(self, rows: Rows) -> tuple[Scores, ...]:
        """Each step's scores, in multiples of `unit`."""
        return tuple(self._scores(rows, step) for step in range(len(rows.residuals)))

    def _scores(self, rows: Rows, step: int) -> Scores:
        inner, outer = (rows.weights, None) if self.solves_for_z(step) else (None, rows.weights)
        r, loss, tau = weigh(rows.residuals[step], inner), self.model.loss, self.line.taus[step]
        tau = jnp.where(tau == 0, jnp.inf, tau)
        u = r / tau
        # Where u is too small to hold its digits, every loss is quadratic.
        kept = jnp.where(jnp.abs(u) < jnp.finfo(u.dtype).eps, r, tau * loss.unit_score(u))
        return Scores(
            weigh(kept * (1 / self.unit), outer),
            weigh(clip(r, RESTORED * tau) * (1 / self.unit), outer),
            weigh(loss.unit_curvature(u), rows.weights),
        )
