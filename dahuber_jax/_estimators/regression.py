"""Linear regression, in one step or two."""

import dataclasses
from collections.abc import Hashable
from dataclasses import field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from .._inputs.data import observation_count, regression_problem, with_groups, with_options
from .._inputs.frames import column_names
from .._inputs.kinds import Data, Numbers, RowLabels
from .._inputs.narrowing import offsets
from .._inputs.options import linear_settings
from .._inputs.pairing import new_rows
from .._model.losses import Loss, huber
from .._model.problem import Problem, Settings, Solution
from .._numerics.rows import dot
from .._runtime.precision import AnyArray, namespace
from .._solvers.catalog import REGRESSION
from .dispatch import solve
from .fits import STATIC, Fit
from .reporting import reported

Names = tuple[Hashable, ...] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RegressionFit(Fit):
    """A linear fit.

    Attributes:
        coef: the slopes, in the caller's units, of shape (..., d).
        intercept: 0 without `fit_intercept`.
        intercept_tau: the threshold of the intercept; with one step, `tau`.
        center: a point among the rows of X. Predictions from there lose no digits to an offset.
        level: the fitted value at `center`.
        first_level: the same for the first of two steps, whose residuals give the slopes.
        feature_names: the columns' names, if X was a DataFrame.
    """

    coef: AnyArray
    intercept: AnyArray
    intercept_tau: AnyArray
    center: AnyArray = field(repr=False)
    level: AnyArray = field(repr=False)
    first_level: AnyArray = field(repr=False)
    loss: Loss = field(metadata=STATIC, repr=False)
    method: str = field(metadata=STATIC, repr=False)
    fit_intercept: bool = field(metadata=STATIC, repr=False)
    feature_names: Names = field(metadata=STATIC, repr=False)

    @classmethod
    def of(
        cls,
        solution: Solution,
        problem: Problem,
        settings: Settings,
        names: Names,
        **rest: AnyArray,
    ) -> Self:
        first, last = solution.first, solution.second or solution.first
        center: Any = solution.center
        coef, level = first.theta[..., 1:], last.theta[..., 0]
        return cls(
            coef=coef,
            intercept=level - (center * coef).sum(axis=-1),
            intercept_tau=last.tau,
            center=center,
            level=level,
            first_level=first.theta[..., 0],
            loss=settings.loss,
            method=settings.method,
            fit_intercept=settings.fit_intercept,
            feature_names=names,
            **cls.shared_fields(solution, problem, is_path=settings.grid_size > 0),
            **rest,
        )

    @property
    def first_intercept(self) -> Any:
        """The intercept of the first of two steps; with one step, `intercept`."""
        return self.first_level - (self.center * self.coef).sum(axis=-1)

    @property
    def estimates(self) -> AnyArray:
        parts = [self.intercept[..., None]] * self.fit_intercept + [self.coef]
        return namespace(self.coef).concatenate(parts, axis=-1)

    @property
    def settings(self) -> Settings:
        return Settings(self.loss, self.method, self.fit_intercept)

    def residuals(self, problem: Problem) -> AnyArray:
        # The level comes off y first, so that an offset in y costs no digits.
        y = offsets(problem.y[..., None], self.first_level[..., None])[..., 0]
        slopes_part = dataclasses.replace(self, level=0 * self.level)._predict(problem.X)
        return namespace(y, slopes_part).asarray(y, slopes_part.dtype) - slopes_part

    def unlabelled(self) -> Self:
        return dataclasses.replace(self, group_labels=None, feature_names=None)

    def refit(self, problem: Problem) -> "RegressionFit":
        return fit_regression(self.posed(problem), self.settings, self.feature_names)

    def predict(self, X: Data) -> Any:
        """The fitted values at the rows of X, of shape (..., m, d). Batch axes broadcast.

        A DataFrame's columns are matched by name. A 1-D X is one predictor, or one row if the fit
        has several.
        """
        rows, d = new_rows(X, self.feature_names), self.coef.shape[-1]
        if rows.ndim == 1 and (d == 1 or len(rows) == d):
            return self._predict(rows[:, None]) if d == 1 else self._predict(rows[None])[..., 0]
        if rows.ndim < 2 or rows.shape[-1] != d:
            raise ValueError(f"`X` must have the fit's {d} columns, but its shape is {rows.shape}.")
        return self._predict(rows)

    def _predict(self, X: Any) -> Any:
        return linear_values(X, self.center, self.coef[..., None], self.level[..., None, None])[
            ..., 0
        ]


def linear_values(X: Any, center: Any, coef: Any, level: Any) -> Any:
    """level + (X − center) @ coef."""
    if namespace(X, coef) is np:
        if X.ndim == 2 and center.ndim > 1:
            # One X for many fits: centre it once.
            origin = np.nan_to_num(center.reshape(-1, center.shape[-1])[0])
            return level + (origin - center)[..., None, :] @ coef + (X - origin) @ coef
        return level + offsets(X, center) @ coef
    rows = offsets(X, center)
    return jnp.asarray(level, rows.dtype) + dot(rows, jnp.asarray(coef, rows.dtype))


def fit_regression(problem: Problem, settings: Settings, names: Names = None) -> RegressionFit:
    return solve(
        REGRESSION, settings, problem, lambda s: RegressionFit.of(s, problem, settings, names)
    )


def huber_regression(
    X: Data,
    y: Data,
    *,
    method: str = "one_step",
    fit_intercept: bool = True,
    z: Numbers | None = None,
    tau: Numbers | None = None,
    loss: Loss | str = huber,
    weights: Numbers | None = None,
    counts: Numbers | None = None,
    groups: RowLabels | None = None,
    nan_policy: str = "propagate",
    tol: Numbers | None = None,
    max_iter: Numbers | None = None,
) -> RegressionFit:
    """Linear regression with a threshold τ that comes from the residuals.

    Args:
        X: the predictors, of shape (..., n, d), without a column of ones.
        y: the response, of shape (..., n). The leading axes broadcast against X's.
        method: "one_step" estimates the conditional mean under any noise. "two_step" fits the
            slopes at τ = 1.345 robust standard deviations and then the intercept; it is more
            accurate if the noise is independent of X, and biased if not.
        fit_intercept: whether the model has an intercept.
        z: the right side of the τ equation. With one step the default is
            min(p + log n, (n − p)/2), for a design of rank p; with two, log n for the intercept.
        tau: a fixed threshold; with two steps, that of the slopes.
        loss, weights, counts, groups, nan_policy, tol, max_iter: as in `huber_mean`.

    >>> import numpy as np, dahuber_jax as dh
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(2000, 2))
    >>> y = 1 + X @ [2, -1] + rng.standard_t(2, 2000)
    >>> print(dh.huber_regression(X, y).coef.round())
    [ 2. -1.]
    """
    settings = linear_settings(loss, method, fit_intercept)
    problem = regression_problem(X, y, weights, counts, nan_policy)
    n, p = observation_count(problem), problem.X.shape[-1] + settings.fit_intercept
    most = n.max() if isinstance(n, np.ndarray | np.generic) else problem.y.shape[-1]
    if most <= p:
        raise ValueError(
            f"`X` has {most:g} rows for {p} coefficients, which any data would fit exactly. "
            "Use `huber_lasso`, or fewer columns."
        )
    problem = with_options(problem, z=z, tau=tau, tol=tol, max_iter=max_iter)
    problem = with_groups(problem, groups, X, y)
    return reported(fit_regression(problem, settings, column_names(X)))
