"""scikit-learn estimators, each a thin wrapper. They need the `sklearn` extra.

Parameters are those of the functions that they wrap, and `result_` is that function's result.
"""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.covariance import EmpiricalCovariance
from sklearn.model_selection import check_cv
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

import dahuber_jax as dh

__all__ = ["DAHuberCovariance", "DAHuberLasso", "DAHuberLassoCV", "DAHuberRegressor"]

_FLOATS = [np.float64, np.float32]


def _roomy(size: int, least: int) -> int:
    """`size` rounded up by at most a quarter, so that similar sizes share a compilation."""
    step = 1 << max(0, size.bit_length() - 3)
    return max(least, -(-size // step) * step)


def _padded(X: np.ndarray, sample_weight: Any, columns: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """X and its weights, with rows of weight 0 added, and any columns of zeros."""
    weights = _check_sample_weight(sample_weight, X, dtype=X.dtype, ensure_non_negative=True)
    rows = _roomy(len(X), 128) - len(X)
    return np.pad(X, ((0, rows), (0, columns))), np.pad(weights, (0, rows))


class _Linear(RegressorMixin, BaseEstimator):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. `sample_weight` counts observations."""
        X, y = validate_data(self, X, y, dtype=_FLOATS, y_numeric=True, ensure_min_samples=2)
        self.result_ = fit = self._solve(X, y, sample_weight, self.get_params())
        self.coef_, self.intercept_ = fit.coef[: X.shape[1]], fit.intercept
        self.tau_, self.status_, self.n_iter_ = fit.tau, dh.Status(fit.status), int(fit.n_iter)
        return self

    def _solve(self, X: np.ndarray, y: np.ndarray, sample_weight: Any, options: dict) -> Any:
        raise NotImplementedError

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=_FLOATS, reset=False)
        return self.result_.level + (X - self.result_.center) @ self.coef_


class DAHuberRegressor(_Linear):
    """`huber_regression`. Fitted: `coef_`, `intercept_`, `tau_`, `status_`, `n_iter_`.

    >>> import numpy as np
    >>> from dahuber_jax.sklearn import DAHuberRegressor
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> print(DAHuberRegressor().fit(X[:, :2], X @ [2, -1, 0.1]).coef_.round(1))
    [ 2. -1.]
    """

    def __init__(
        self,
        *,
        method: str = "one_step",
        fit_intercept: bool = True,
        z: float | None = None,
        tau: float | None = None,
        loss: dh.Loss | str = "huber",
        tol: float | None = None,
        max_iter: int | None = None,
    ) -> None:
        self.method, self.fit_intercept, self.z, self.tau = method, fit_intercept, z, tau
        self.loss, self.tol, self.max_iter = loss, tol, max_iter

    def _solve(self, X: np.ndarray, y: np.ndarray, sample_weight: Any, options: dict) -> Any:
        X, weights = _padded(X, sample_weight)
        return dh.huber_regression(X, np.pad(y, (0, len(X) - len(y))), counts=weights, **options)


def _lasso_arguments(X: np.ndarray, y: np.ndarray, sample_weight: Any, options: dict) -> dict:
    """The Lasso ignores a column of zeros, so similar widths can share a compilation too."""
    d, factor = X.shape[1], options["penalty_factor"]
    if factor is not None and np.shape(factor) != (d,):
        raise ValueError(f"`penalty_factor` must have one value for each of the {d} features.")
    X, weights = _padded(X, sample_weight, _roomy(d, 32) - d)
    factor = None if factor is None else np.pad(factor, (0, X.shape[1] - d))
    y = np.pad(y, (0, len(X) - len(y)))
    # scikit-learn expects weights and repeated rows to agree to 1e-7 in each prediction.
    if options["tol"] is None and X.dtype == np.float64:
        options = options | {"tol": 1e-10}
    return options | {"X": X, "y": y, "counts": weights, "penalty_factor": factor}


def _without_padding(fit: dh.LassoFit, d: int) -> dh.LassoFit:
    by_column = ("coef", "center", "penalty_factor")
    cut = {k: v[:d] for k, v in vars(fit).items() if k in by_column and v is not None}
    return dh.LassoFit(**vars(fit) | cut)


class DAHuberLasso(_Linear):
    """`huber_lasso`. Fitted: as `DAHuberRegressor`, and `penalty_`."""

    def __init__(
        self,
        penalty: float | None = None,
        *,
        method: str = "one_step",
        fit_intercept: bool = True,
        penalty_factor: Any = None,
        ridge: float | None = None,
        standardize: bool = True,
        z: float | None = None,
        tau: float | None = None,
        loss: dh.Loss | str = "huber",
        tol: float | None = None,
        max_iter: int | None = None,
    ) -> None:
        self.penalty, self.method, self.fit_intercept = penalty, method, fit_intercept
        self.penalty_factor, self.ridge, self.standardize = penalty_factor, ridge, standardize
        self.z, self.tau, self.loss, self.tol, self.max_iter = z, tau, loss, tol, max_iter

    def _solve(self, X: np.ndarray, y: np.ndarray, sample_weight: Any, options: dict) -> Any:
        fit = dh.huber_lasso(**_lasso_arguments(X, y, sample_weight, options))
        self.penalty_ = fit.penalty
        return _without_padding(fit, X.shape[1])


class DAHuberLassoCV(_Linear):
    """`huber_lasso_cv`. Fitted: as `DAHuberLasso`, and `penalties_` and `scores_`.

    `cv` is a number of folds, shuffled by `random_state`; or a splitter; or a list of splits.
    """

    def __init__(
        self,
        penalties: Any = None,
        *,
        n_penalties: int = 50,
        cv: Any = 5,
        rule: str = "min",
        random_state: int = 0,
        method: str = "one_step",
        fit_intercept: bool = True,
        penalty_factor: Any = None,
        ridge: float | None = None,
        standardize: bool = True,
        z: float | None = None,
        tau: float | None = None,
        loss: dh.Loss | str = "huber",
        tol: float | None = None,
        max_iter: int | None = None,
    ) -> None:
        self.penalties, self.n_penalties, self.cv, self.rule = penalties, n_penalties, cv, rule
        self.random_state, self.method, self.fit_intercept = random_state, method, fit_intercept
        self.penalty_factor, self.ridge, self.standardize = penalty_factor, ridge, standardize
        self.z, self.tau, self.loss, self.tol, self.max_iter = z, tau, loss, tol, max_iter

    def _solve(self, X: np.ndarray, y: np.ndarray, sample_weight: Any, options: dict) -> Any:
        folds, seed = options.pop("cv"), options.pop("random_state")
        if not isinstance(folds, int | np.integer):
            folds = list(check_cv(folds).split(X, y))
        arguments = _lasso_arguments(X, y, sample_weight, options)
        result = dh.huber_lasso_cv(
            weights=arguments.pop("counts"), **arguments, folds=folds, seed=seed
        )
        self.penalty_ = result.fit.penalty
        self.penalties_, self.scores_ = result.penalties, result.scores
        return _without_padding(result.fit, X.shape[1])


class DAHuberCovariance(EmpiricalCovariance):
    """`huber_cov`. Fitted: `location_`, `covariance_` and, if stored, `precision_`."""

    def __init__(
        self,
        *,
        method: str = "centered",
        psd: bool = True,
        loss: dh.Loss | str = "huber",
        store_precision: bool = True,
    ) -> None:
        self.method, self.psd, self.loss, self.store_precision = method, psd, loss, store_precision

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the matrix. `y` is ignored, and `sample_weight` counts observations."""
        X, weights = _padded(validate_data(self, X, dtype=_FLOATS), sample_weight)
        self.result_ = dh.huber_cov(
            X, method=self.method, psd=self.psd, loss=self.loss, weights=weights
        )
        self.location_ = self.result_.mean
        self._set_covariance(self.result_.cov)
        return self
