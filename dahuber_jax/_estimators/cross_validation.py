"""Choosing the Lasso's penalty by cross-validation."""

import dataclasses
from typing import Any

import jax
import numpy as np

from .._inputs.arrays import aligned, as_array, column_names, is_pandas
from .._inputs.data import regression_problem
from .._inputs.options import check_choice
from .._model.problem import AXES, Status
from .._runtime.pieces import over_batch, piece_length
from .._runtime.precision import is_traced, namespace
from .._solvers.path import prediction_losses
from .lasso import DEFAULT_GRID_SIZE, LassoFit, huber_lasso_path
from .mean import solve_tau
from .reporting import quietly, warn_of

_NORMAL_SHARE = 0.39  # C(τ)/n for normal residuals at the two-step τ.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LassoCV:
    """A cross-validated Lasso.

    Attributes:
        fit: the fit to all rows at the chosen penalty.
        penalties: the falling grid, of shape (..., k).
        scores: the mean loss on held-out rows at each penalty.
        stderr: the standard error of each score, over the folds.
    """

    fit: LassoFit
    penalties: Any
    scores: Any
    stderr: Any

    @property
    def status(self) -> Any:
        return self.fit.status

    @property
    def converged(self) -> Any:
        return self.fit.converged

    @property
    def n_iter(self) -> Any:
        return self.fit.n_iter

    def predict(self, X: Any) -> Any:
        return self.fit.predict(X)


def _frozen(value: Any) -> Any:
    return jax.tree.map(lambda v: jax.lax.stop_gradient(v) if is_traced(v) else v, value)


def _shuffled_folds(count: int, weights: Any, n: int, seed: int) -> Any:
    """A fold for each row. It is the same as if the rows of weight 0 were not there."""
    xp = namespace(weights)
    observed = np.ones(n, bool) if weights is None else weights != 0
    most = n if is_traced(observed) else int(np.max(np.sum(np.asarray(observed), axis=-1)))
    if not 2 <= count <= most:
        raise ValueError(f"`folds` must be from 2 to the number of rows, {most}, not {count}.")
    lots = xp.asarray(np.random.default_rng(seed).random(n))[xp.cumsum(observed, axis=-1) - 1]
    return xp.argsort(xp.argsort(xp.where(observed, lots, 2), axis=-1), axis=-1) % count


def _splits(folds: Any, weights: Any, n: int, seed: int) -> tuple[Any, Any]:
    """Which rows each fold trains on and is scored on, each of shape (..., folds, n)."""
    if isinstance(folds, int | np.integer):
        labels = _shuffled_folds(int(folds), weights, n, seed)[..., None, :]
        held_out = labels == np.arange(folds).reshape((1,) * (labels.ndim - 2) + (-1, 1))
        return ~held_out, held_out
    try:
        items = list(folds if not hasattr(folds, "shape") else np.asarray(folds))
    except TypeError:
        items = []
    if items and isinstance(items[0], tuple | list) and len(items[0]) == 2:
        masks = np.zeros((2, len(items), n), bool)
        for fold, (train, test) in enumerate(items):
            masks[0, fold, np.asarray(train)] = masks[1, fold, np.asarray(test)] = True
        return masks[0], masks[1]
    if np.shape(items) != (n,) or len(set(items)) < 2:
        raise ValueError(
            "`folds` must be a number of folds, a list of (train, test) row indices, or a fold "
            f"label for each of the {n} rows, with at least two different labels."
        )
    held_out = np.unique(items)[:, None] == np.asarray(items)
    return ~held_out, held_out


def _scores(r: Any, weights: Any, fit: Any) -> tuple[Any, Any, Any]:
    """Scores and their standard errors in units of τ², and that τ.

    `r` has shape (..., penalties, folds, n), and `weights` counts the held-out rows.
    """
    xp = namespace(r)
    weights = xp.broadcast_to(xp.asarray(weights, r.dtype)[..., None, :, :], r.shape)
    r, counts = xp.where(weights > 0, r, 0), weights.sum(axis=-1)
    n = counts.sum(axis=-1)
    # The τ of the penalty that predicts best serves all, so that scores can be compared.
    z = _NORMAL_SHARE * n if fit.method == "two_step" else xp.log(n * fit.coef.shape[-1])
    z = xp.nan_to_num(xp.clip(z, 0.1, xp.maximum(n / 2, 0.1)), nan=0.1)
    taus = solve_tau(r, z, axis=(-2, -1), counts=weights)
    largest = xp.abs(r).max(axis=(-3, -2, -1))
    tau = xp.where(taus > 0, taus, xp.inf).min(axis=-1)
    tau = xp.where(tau < xp.inf, tau, xp.where(largest > 0, largest, 1))

    unit = tau[..., None, None, None]
    scores = (weights * prediction_losses(fit.loss, r, unit)).sum(axis=(-2, -1)) / n
    # A wild row adds about the same to every score, so it must not widen their standard error.
    bounded = (weights * fit.loss(xp.clip(r / unit, -1, 1), 1.0)).sum(axis=-1)
    spread = bounded - counts * (bounded.sum(axis=-1) / n)[..., None]
    folds = r.shape[-2]
    return scores, xp.sqrt((spread**2).sum(axis=-1) * (folds / max(folds - 1, 1))) / n, tau


def huber_lasso_cv(
    X: Any,
    y: Any,
    penalties: Any = None,
    *,
    folds: Any = 5,
    rule: str = "min",
    seed: int = 0,
    weights: Any = None,
    nan_policy: str = "propagate",
    **options: Any,
) -> LassoCV:
    """The Lasso at the penalty that predicts held-out rows best, by a robust score.

    Each fold is standardised, and finds its τ, from its training rows alone.

    Args:
        X, y, penalties, weights, nan_policy, options: as in `huber_lasso_path`.
        folds: a number of shuffled folds, a fold label for each row, or a list of (train, test)
            row indices such as a scikit-learn splitter gives.
        rule: "min" takes the lowest score; "1se" takes the largest penalty whose score is within
            one standard error of it.
        seed: of the shuffle.

    >>> import numpy as np, dahuber_jax as dh
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(100, 50))
    >>> cv = dh.huber_lasso_cv(X, 5 * X[:, 7] + rng.standard_t(3, 100), rule="1se")
    >>> print(np.flatnonzero(cv.fit.coef))
    [7]
    """
    check_choice("rule", rule, ("min", "1se"))
    problem = regression_problem(X, y, None, weights, nan_policy)
    n, d = problem.X.shape[-2:]
    if is_pandas(X):
        folds = aligned(folds, "folds", X.index, "that of `X`")
        if X.ndim == 2 and "penalty_factor" in options:
            factor = options["penalty_factor"]
            options["penalty_factor"] = aligned(
                factor, "penalty_factor", X.columns, "`X`'s columns"
            )
    trains, tests = _splits(folds, problem.counts, n, seed)
    numeric = {"penalties": penalties} | {k: options.pop(k) for k in AXES if k in options}
    numeric = {name: as_array(value, name) for name, value in numeric.items() if value is not None}
    xp = namespace(problem.X, problem.y, problem.counts, *filter(is_traced, numeric.values()))

    def validate(X: Any, y: Any, weights: Any, trains: Any, tests: Any, *values: Any) -> LassoCV:
        given = dict(zip(numeric, values, strict=True))
        path = huber_lasso_path(X, y, counts=weights, **given, **options)
        X, y, weights, given = _frozen((X, y, weights, given | {"penalties": path.penalty}))

        def per_fold(name: str, value: Any) -> Any:
            core = len(AXES[name])
            return value if value.ndim == core else namespace(value).expand_dims(value, -1 - core)

        def counted(rows: Any) -> Any:
            return rows if weights is None else xp.where(rows, weights[..., None, :], 0)

        X, y = per_fold("X", X), per_fold("y", y)
        given["penalties"] = xp.nan_to_num(given["penalties"])  # A failed data set fails alone.
        given = {name: per_fold(name, value) for name, value in given.items()}
        fits = huber_lasso_path(X, y, counts=counted(trains), **given, **options)
        # Two steps are judged on their slopes, by the residuals that those were fitted to.
        fitted = dataclasses.replace(fits, level=fits.first_level).predict(X)
        r = namespace(y).broadcast_to(y[..., None, :], fitted.shape) - fitted
        scores, stderr, tau = _scores(r.swapaxes(-3, -2), counted(tests), fits)

        best = xp.argmin(scores, axis=-1, keepdims=True)
        if rule == "1se":
            bar = xp.take_along_axis(scores + stderr, best, axis=-1)
            best = xp.argmax(scores <= bar, axis=-1, keepdims=True)
        fit = path.at(best[..., 0])
        worst = fits.status.max(axis=(-2, -1))
        status = xp.where(worst >= Status.MAX_ITER, xp.maximum(worst, fit.status), fit.status)[()]
        squared = tau[..., None] ** 2
        fit = dataclasses.replace(fit, status=status)
        return LassoCV(fit, path.penalty, scores * squared, stderr * squared)

    fields = [(problem.X, 2), (problem.y, 1), (problem.counts, 1), (trains, 2), (tests, 2)]
    fields += [(value, min(value.ndim, len(AXES[k]))) for k, value in numeric.items()]
    length = piece_length(8 * (n + d) * DEFAULT_GRID_SIZE * trains.shape[-2], cpu_bytes=2**26)
    with quietly(), np.errstate(all="ignore"):
        result = over_batch(validate, fields, length, xp)
    warn_of(result.status)
    named = dataclasses.replace(result.fit, feature_names=column_names(X))
    return dataclasses.replace(result, fit=named)
