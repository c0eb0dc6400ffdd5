"""The public estimators with a penalty."""

import dataclasses
from dataclasses import field
from typing import Any, TypeVar

import jax
import numpy as np

from .._inputs.arrays import for_reading
from .._inputs.data import regression_problem, with_options
from .._inputs.frames import column_names
from .._inputs.kinds import Data, Numbers
from .._inputs.options import check_choice, linear_settings
from .._inputs.pairing import per_column
from .._model.losses import Loss, huber
from .._model.penalty import KINDS
from .._model.problem import Problem, Settings, Solution
from .._runtime.precision import is_traced, namespace
from .._runtime.tasks import Task
from .._solvers.catalog import AUTOMATIC_LASSO, LASSO, LASSO_PATH, REGRESSION
from .._solvers.condensed import condensed
from .dispatch import solve
from .fits import STATIC
from .regression import Names, RegressionFit, linear_values
from .reporting import reported

DEFAULT_GRID_SIZE = 50


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LassoFit(RegressionFit):
    """A linear fit with a `penalty`, given or chosen. The other fields repeat the call's."""

    penalty: Any
    penalty_factor: Any = field(repr=False)
    ridge: Any = field(repr=False)
    standardize: bool = field(metadata=STATIC, repr=False)
    kind: str = field(default="l1", metadata=STATIC, repr=False)

    @property
    def settings(self) -> Settings:
        return super().settings._replace(standardize=self.standardize, kind=self.kind)

    def posed(self, problem: Problem) -> Problem:
        options = {name: getattr(self, name) for name in ("penalty", "penalty_factor", "ridge")}
        return super().posed(problem)._replace(**options)

    def refit(self, problem: Problem) -> "LassoFit":
        return fit_lasso(self.posed(problem), self.settings, self.feature_names)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LassoPath(LassoFit):
    """Lasso fits at falling penalties, which are the last batch axis.

    `coef` has shape (..., penalties, d), and `predict` gives (..., penalties, m).

    Attributes:
        deviation: the columns' standard deviations, shaped like `coef`. Derivatives ignore it.
    """

    deviation: Any = field(default=None, repr=False)

    @property
    def penalties(self) -> Any:
        return self.penalty

    def at(self, index: Any) -> LassoFit:
        """The fit at one position of the grid, which may differ between replications."""
        xp, axis = namespace(self.penalty, index), self.penalty.ndim - 1
        index = xp.broadcast_to(index, self.penalty.shape[:-1])

        def pick(leaf: Any) -> Any:
            at = index.reshape(index.shape + (1,) * (leaf.ndim - axis))
            return xp.take_along_axis(leaf, at, axis).squeeze(axis)[()]

        own = {f.name: getattr(self, f.name) for f in dataclasses.fields(LassoFit)}
        return jax.tree.map(pick, LassoFit(**own))

    def _predict(self, X: Any) -> Any:
        center, coef = self.center[..., 0, :], self.coef.swapaxes(-1, -2)
        return linear_values(X, center, coef, self.level[..., None, :]).swapaxes(-1, -2)


F = TypeVar("F", bound=LassoFit)


def _read(
    X: Any,
    y: Any,
    *,
    kind: str = "l1",
    method: str = "one_step",
    fit_intercept: bool = True,
    penalty_factor: Any = None,
    standardize: bool = True,
    loss: Loss | str = huber,
    weights: Any = None,
    counts: Any = None,
    nan_policy: str = "propagate",
    **numeric: Any,
) -> tuple[Problem, Settings]:
    check_choice("kind", kind, KINDS)
    settings = linear_settings(
        loss, method, fit_intercept, standardize=bool(standardize), kind=kind
    )
    problem = regression_problem(X, y, weights, counts, nan_policy)
    factor = per_column(penalty_factor, "penalty_factor", X)
    problem = with_options(problem, penalty_factor=factor, **numeric)
    d = problem.X.shape[-1]
    if factor is not None and problem.penalty_factor.shape[-1:] != (d,):
        raise ValueError(
            f"`penalty_factor` must have one value for each of the {d} columns of `X`, but its "
            f"shape is {problem.penalty_factor.shape}."
        )
    return problem, settings


def read_path(
    X: Any, y: Any, penalties: Any, n_penalties: int = DEFAULT_GRID_SIZE, **options: Any
) -> tuple[Problem, Settings]:
    """What the arguments of `huber_lasso_path` ask for."""
    problem, settings = _read(X, y, penalties=penalties, **options)
    if penalties is not None:
        grid = for_reading(problem.penalties)
        if grid.ndim == 0 or grid.size == 0:
            raise ValueError(f"`penalties` must be a list of penalties, not of shape {grid.shape}.")
        problem = problem._replace(penalties=namespace(grid).sort(grid, axis=-1)[..., ::-1])
        n_penalties = grid.shape[-1]
    elif not isinstance(n_penalties, int | np.integer) or n_penalties < 1:
        raise ValueError(f"`n_penalties` must be a whole number, 1 or more, not {n_penalties!r}.")
    return problem, settings._replace(grid_size=int(n_penalties))


def _is_unpenalized(problem: Problem) -> bool:
    """Whether this is plainly a regression, whose solver also certifies dependent columns."""
    terms = [value for value in (problem.penalty, problem.ridge) if value is not None]
    n, d = problem.X.shape[-2:]
    if n <= d + 1 or problem.penalty_factor is not None or is_traced(*terms):
        return False
    return not any(np.any(np.asarray(term)) for term in terms)


def _fit(result: type[F], solver: Task, settings: Settings, problem: Problem, names: Names) -> F:
    def build(solution: Solution) -> F:
        penalty: Any = solution.penalty
        xp = namespace(penalty)

        def for_each_fit(option: Any, *core: int) -> Any:
            if option is None:
                return None
            option = xp.asarray(option, penalty.dtype)
            option = xp.expand_dims(option, -1 - len(core)) if result is LassoPath else option
            return xp.broadcast_to(option, penalty.shape + core)

        return result.of(
            solution,
            problem,
            settings,
            names,
            penalty=penalty,
            penalty_factor=for_each_fit(problem.penalty_factor, problem.X.shape[-1]),
            ridge=for_each_fit(problem.ridge),
            standardize=settings.standardize,
            kind=settings.kind,
            **({"deviation": solution.deviation} if result is LassoPath else {}),
        )

    # Only a walk down many penalties repays the pass that condenses the rows.
    short = condensed(problem, settings) if problem.penalty is None else None
    if short is None:
        return solve(solver, settings, problem, build)
    return solve(solver, settings, short.problem, lambda found: build(short.restored(found)))


def fit_lasso(problem: Problem, settings: Settings, names: Names = None) -> LassoFit:
    if problem.penalty is None:
        return _fit(LassoFit, AUTOMATIC_LASSO, settings, problem, names)
    return _fit(
        LassoFit, REGRESSION if _is_unpenalized(problem) else LASSO, settings, problem, names
    )


def fit_path(problem: Problem, settings: Settings, names: Names = None) -> LassoPath:
    return _fit(LassoPath, LASSO_PATH, settings, problem, names)


def huber_lasso(
    X: Data,
    y: Data,
    penalty: Numbers | None = None,
    *,
    kind: str = "l1",
    method: str = "one_step",
    fit_intercept: bool = True,
    penalty_factor: Any = None,
    ridge: Numbers | None = None,
    standardize: bool = True,
    z: Numbers | None = None,
    tau: Numbers | None = None,
    loss: Loss | str = huber,
    weights: Numbers | None = None,
    counts: Numbers | None = None,
    nan_policy: str = "propagate",
    tol: Numbers | None = None,
    max_iter: Numbers | None = None,
) -> LassoFit:
    """Sparse regression: minimise mean ℓ_τ(r) + penalty · Σ f s |β| + ridge/2 · Σ (s β)².

    τ comes from the fit's own residuals, and the intercept is free.

    Args:
        X, y, method, fit_intercept, tau: as in `huber_regression`. X may be wider than tall.
        penalty: λ, in the units of y. By default it is chosen to predict best for "l1", and to
            recover the true columns for the other kinds.
        kind: "l1" is the Lasso. "scad" and "mcp" level off, so they leave large slopes unshrunk
            and select far fewer false ones. Their fit is the stationary point that descent
            reaches from the Lasso.
        penalty_factor: f, one for each column. 0 leaves a coefficient free, and inf bars it.
        ridge: the weight of the squared penalty, which has no units.
        standardize: whether s is each column's standard deviation, or 1.
        z: with one step the default is log(nd), for d columns that vary.
        max_iter: the most proximal steps to take at one penalty.
        loss, weights, counts, nan_policy, tol: as in `huber_mean`.

    >>> import numpy as np, dahuber_jax as dh
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(100, 50))
    >>> y = 5 * X[:, 7] + rng.standard_t(3, 100)
    >>> print(np.flatnonzero(dh.huber_lasso(X, y, 0.8).coef))
    [7]
    >>> print(np.flatnonzero(dh.huber_lasso(X, y, kind="mcp").coef))
    [7]
    """
    problem, settings = _read(
        X,
        y,
        penalty=penalty,
        kind=kind,
        method=method,
        fit_intercept=fit_intercept,
        penalty_factor=penalty_factor,
        ridge=ridge,
        standardize=standardize,
        z=z,
        tau=tau,
        loss=loss,
        weights=weights,
        counts=counts,
        nan_policy=nan_policy,
        tol=tol,
        max_iter=max_iter,
    )
    return reported(fit_lasso(problem, settings, column_names(X)))


def huber_lasso_path(
    X: Data,
    y: Data,
    penalties: Numbers | None = None,
    *,
    n_penalties: int = DEFAULT_GRID_SIZE,
    kind: str = "l1",
    method: str = "one_step",
    fit_intercept: bool = True,
    penalty_factor: Any = None,
    ridge: Numbers | None = None,
    standardize: bool = True,
    z: Numbers | None = None,
    tau: Numbers | None = None,
    loss: Loss | str = huber,
    weights: Numbers | None = None,
    counts: Numbers | None = None,
    nan_policy: str = "propagate",
    tol: Numbers | None = None,
    max_iter: Numbers | None = None,
) -> LassoPath:
    """`huber_lasso` at falling penalties, each started from the one before.

    Args:
        penalties: a grid of shape (..., k), which is sorted to fall. The default starts where the
            first slope is about to leave zero, and ends past the penalty that predicts best.
        n_penalties: the length of the default grid.

    >>> import numpy as np, dahuber_jax as dh
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(100, 50))
    >>> path = dh.huber_lasso_path(X, 5 * X[:, 7] + rng.standard_t(3, 100))
    >>> print(path.coef.shape, np.count_nonzero(path.coef, axis=1)[:3])
    (50, 50) [0 1 1]
    """
    problem, settings = read_path(
        X,
        y,
        penalties,
        n_penalties,
        kind=kind,
        method=method,
        fit_intercept=fit_intercept,
        penalty_factor=penalty_factor,
        ridge=ridge,
        standardize=standardize,
        z=z,
        tau=tau,
        loss=loss,
        weights=weights,
        counts=counts,
        nan_policy=nan_policy,
        tol=tol,
        max_iter=max_iter,
    )
    return reported(fit_path(problem, settings, column_names(X)))
