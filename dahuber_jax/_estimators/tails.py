"""Regressions for the tails: expectiles, quantiles and expected shortfall."""

import dataclasses
import warnings
from dataclasses import field
from typing import Any, Self

import jax
import numpy as np

from .._inputs.data import tail_problem, with_groups, with_options
from .._inputs.frames import column_names
from .._inputs.kinds import Data, Numbers, RowLabels
from .._inputs.options import as_loss, check_choice
from .._inputs.weights import observation_count
from .._model.equations import quantile_step
from .._model.losses import Loss, huber
from .._model.problem import Problem, Settings, Solution, Status
from .._model.tails import CHECK_LOSS, excesses, leaves_enough, tail_rows, tail_share
from .._runtime.precision import AnyArray, is_traced, namespace
from .._solvers.catalog import linear_task
from .dispatch import solve
from .regression import Names, RegressionFit
from .reporting import frames_to_caller, warn_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TailFit(RegressionFit):
    """An expectile or a quantile. With no X, `intercept` is the estimate.

    Attributes:
        tail_level: the caller's `level`.
        tau, z: for a quantile, the bandwidth and about how many rows lie well within it.
    """

    tail_level: AnyArray

    @classmethod
    def solved(cls, s: Solution, problem: Problem, settings: Settings, names: Names) -> "TailFit":
        tau, xp = s.first.tau, namespace(s.first.tau)
        level = xp.broadcast_to(xp.asarray(problem.level, tau.dtype), tau.shape)
        if settings.method == "quantile":  # Zero scale is harmless here, so it hides no warning.
            p, status = problem.size[1] + settings.fit_intercept, s.first.status
            is_deficient = (status == int(Status.ZERO_SCALE)) & (s.first.size < p)
            status = xp.where(is_deficient, int(Status.RANK_DEFICIENT), status)
            s = s._replace(first=s.first._replace(status=status))
        if s.quantile is None:
            return TailFit.of(s, problem, settings, names, tail_level=level)
        alone = Solution(s.quantile, center=s.center)
        quantile: Any = cls.solved(alone, *quantile_step(problem, settings), names)
        return ShortfallFit.of(s, problem, settings, names, tail_level=level, quantile=quantile)

    def residuals(self, problem: Problem) -> AnyArray:
        X = self.center[..., None, :] if problem.X is None else problem.X
        return super().residuals(problem._replace(X=X))

    @property
    def title(self) -> str:
        """What is estimated, in words."""
        name = f"{self.method.replace('_', ' ')}{' regression' * bool(self.coef.shape[-1])}"
        levels = ", ".join(f"{level:.6g}" for level in np.unique(self.tail_level))
        return f"{name.capitalize()} at level {levels}"

    def posed(self, problem: Problem) -> Problem:
        return super().posed(problem)._replace(level=self.tail_level)

    def refit(self, problem: Problem) -> "TailFit":
        return fit_tail(self.posed(problem), self.settings, self.feature_names)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ShortfallFit(TailFit):
    """An expected shortfall. With no X, `intercept` is the estimate.

    Attributes:
        quantile: the first step, which is the value at risk.
    """

    quantile: TailFit = field(repr=False)

    @property
    def tail(self) -> str:
        return self.method.removesuffix("_shortfall")

    def residuals(self, problem: Problem) -> AnyArray:
        r, level = self.quantile.residuals(problem), self.tail_level[..., None]
        return super().residuals(problem) - r + excesses(r, level, self.settings.shortfall_sign)

    def unlabelled(self) -> Self:
        return dataclasses.replace(super().unlabelled(), quantile=self.quantile.unlabelled())


def fit_tail(problem: Problem, settings: Settings, names: Names = None) -> TailFit:
    task = linear_task(problem.X is not None, settings.shortfall_sign != 0)
    return solve(task, settings, problem, lambda s: TailFit.solved(s, problem, settings, names))


def _check_tail(problem: Problem, settings: Settings) -> None:
    """Refuse a level that is too extreme for every replication. A short one fails by itself."""
    n, p = observation_count(problem), problem.size[1] + settings.fit_intercept
    if not p:
        raise ValueError(
            "With no `X` the intercept is the estimate, so `fit_intercept` must be on."
        )
    if is_traced(problem.level) or n is None:
        return
    levels = np.asarray(problem.level, float).ravel()
    if len(short := levels[~leaves_enough(np.asarray(n), levels, p, settings.method)]):
        least = (p + 1) / n
        remedy = f"a level from {least:.3g} to {1 - least:.3g}, " if least < 0.5 else ""
        raise ValueError(
            f"`level`={short[0]:g} leaves {tail_rows(np.asarray(n), short[0]):.3g} of the {n:g} "
            f"rows in the tail, but {p} coefficient{'s need' if p > 1 else ' needs'} at least "
            f"{p + 1} there. Use {remedy}more rows or fewer columns."
        )


def _check_band(problem: Problem) -> None:
    """As a band outgrows the data, the smoothed quantile runs off to infinity."""
    z, tau, n = problem.z, problem.tau, observation_count(problem)
    if tau is not None and not is_traced(tau) and np.isinf(np.asarray(tau)).any():
        raise ValueError("A quantile's `tau` is a bandwidth, so it must be finite.")
    if z is None or n is None or is_traced(z, problem.level):
        return
    if np.any(np.asarray(z) > 2 * tail_rows(np.asarray(n), np.asarray(problem.level))):
        raise ValueError("A quantile's `z` must be at most twice the number of rows in the tail.")


def _fitted(
    X: Any, y: Any, settings: Settings, rows: tuple[Any, ...], groups: Any, **options: Any
) -> TailFit:
    if options["level"] is None:
        raise ValueError("`level` must be between 0 and 1, not None.")
    problem = with_options(tail_problem(X, y, *rows), **options)
    _check_tail(problem, settings)
    if settings.method == "quantile":
        _check_band(problem)
    fit = fit_tail(with_groups(problem, groups, X, y), settings, column_names(X))
    # At zero scale a quantile is the exact one, which needs no warning.
    warn_of(fit.status, besides=Status.ZERO_SCALE if settings.method == "quantile" else None)
    return fit


def expectile_regression(
    X: Data | None,
    y: Data,
    level: Numbers,
    *,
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
) -> TailFit:
    """A conditional expectile: `huber_regression` with residuals scaled by 2|level − 1(r < 0)|.

    Args:
        X: the predictors, of shape (..., n, d); or `None`, for the expectile of y alone.
        y: the response, of shape (..., n).
        level: between 0 and 1, where ½ gives the mean. An array broadcasts over the batch. The
            tail must have more rows than there are coefficients.
        z: the default is that of `huber_regression`; away from ½, at most a quarter of the tail's
            n·min(level, 1 − level) rows.
        tau: a fixed threshold. Infinity gives asymmetric least squares.
        fit_intercept, loss, weights, counts, groups, nan_policy, tol, max_iter: as in
            `huber_regression`.

    >>> import numpy as np, dahuber_jax as dh
    >>> y = np.random.default_rng(0).normal(size=20_000)
    >>> print(dh.expectile_regression(None, y, [0.1, 0.9]).intercept.round(1))
    [-0.9  0.9]
    """
    settings = Settings(as_loss(loss), "expectile", bool(fit_intercept))
    options = {"level": level, "z": z, "tau": tau, "tol": tol, "max_iter": max_iter}
    return _fitted(X, y, settings, (weights, counts, nan_policy), groups, **options)


def quantile_regression(
    X: Data | None,
    y: Data,
    level: Numbers,
    *,
    fit_intercept: bool = True,
    z: Numbers | None = None,
    tau: Numbers | None = None,
    weights: Numbers | None = None,
    counts: Numbers | None = None,
    groups: RowLabels | None = None,
    nan_policy: str = "propagate",
    tol: Numbers | None = None,
    max_iter: Numbers | None = None,
) -> TailFit:
    """A conditional quantile, by the check loss smoothed over a bandwidth τ.

    τ solves Σ max(1 − r²/τ², 0) = z. Where ties leave no such τ, the status is `ZERO_SCALE` and
    the fit is the exact one.

    Args:
        z: about how many rows the smoothing spans. Fewer bring the fit nearer to the exact one.
        tau: a fixed bandwidth, in the units of y.
        X, y, level and the rest: as in `expectile_regression`.

    >>> import numpy as np, dahuber_jax as dh
    >>> rng = np.random.default_rng(0)
    >>> x = rng.uniform(1, 2, 20_000)
    >>> print(dh.quantile_regression(x, x * rng.uniform(size=20_000), 0.9).coef.round(1))
    [0.9]
    """
    settings = Settings(CHECK_LOSS, "quantile", bool(fit_intercept))
    options = {"level": level, "z": z, "tau": tau, "tol": tol, "max_iter": max_iter}
    return _fitted(X, y, settings, (weights, counts, nan_policy), groups, **options)


def shortfall_regression(
    X: Data | None,
    y: Data,
    level: Numbers,
    *,
    tail: str = "lower",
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
) -> ShortfallFit:
    """The conditional mean of y beyond a quantile, by He, Tan and Zhou's two steps.

    With q the fitted quantile, it is `huber_regression` of q + min(y − q, 0)/level on X; for the
    upper tail, of q + max(y − q, 0)/(1 − level).

    Args:
        level: that of the quantile, for either tail. The top 5% is `0.95, tail="upper"`.
        tail: "lower" or "upper".
        z: for the second step. The default is at most a quarter of the rows beyond q.
        tau: a fixed threshold for the second step. Infinity gives least squares.
        X, y and the rest: as in `expectile_regression`.

    >>> import numpy as np, dahuber_jax as dh
    >>> y = np.random.default_rng(0).exponential(size=200_000)
    >>> fit = dh.shortfall_regression(None, y, 0.95, tail="upper")
    >>> print(round(fit.quantile.intercept, 1), round(fit.intercept, 1))
    3.0 4.0
    """
    check_choice("tail", tail, ("lower", "upper"))
    settings = Settings(as_loss(loss), f"{tail}_shortfall", bool(fit_intercept))
    options = {"level": level, "z": z, "tau": tau, "tol": tol, "max_iter": max_iter}
    fit = _fitted(X, y, settings, (weights, counts, nan_policy), groups, **options)
    if not is_traced(level):
        shares = tail_share(np.asarray(level, float), settings.shortfall_sign)
        if shares.min() > 0.5:
            warnings.warn(
                f"This is the mean of the {tail} {100 * shares.min():.4g}% of y. `level` is that "
                "of the quantile: the bottom 5% is 0.05, and the top 5% is 0.95 with tail='upper'.",
                stacklevel=frames_to_caller(),
            )
    assert isinstance(fit, ShortfallFit)
    return fit
