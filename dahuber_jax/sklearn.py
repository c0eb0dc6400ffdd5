"""scikit-learn estimators, each a thin wrapper. They need the `sklearn` extra.

Parameters are those of the functions that they wrap, and `result_` is that function's result.
`sample_weight` is relative, as the functions' `weights`; with `weight_type="counts"` it repeats
rows, as their `counts`.
"""

from typing import Any, Self

import numpy as np
import scipy.linalg
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.covariance import EmpiricalCovariance
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, check_cv
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y, validate_data

import dahuber_jax as dh

from ._inputs.arrays import filled, mask_of
from ._inputs.data import regression_problem
from ._inputs.frames import as_frame, row_labels
from ._inputs.labels import read_labels
from ._inputs.options import check_choice
from ._inputs.pairing import aligned
from ._inputs.weights import read_weights

__all__ = ["DAHuberCovariance", "DAHuberLasso", "DAHuberLassoCV", "DAHuberRegressor"]

_ACCEPTED: dict[str, Any] = {"dtype": [np.float64, np.float32], "accept_sparse": "csr"}


def _has_labels_or_mask(value: Any) -> bool:
    return as_frame(value) is not None or mask_of(value) is not None


def _for_checking(value: Any, name: str) -> Any:
    """What scikit-learn's checks should see: numbers as the functions read them."""
    return filled(value, name, 0) if _has_labels_or_mask(value) else value


def _for_fitting(value: Any, checked: Any) -> Any:
    """The checked array, unless the caller's own holds more than numbers."""
    return value if _has_labels_or_mask(value) else checked


class _Wrapper(BaseEstimator):
    weight_type: str

    def _options(self, sample_weight: Any, n: int, *data: Any) -> dict[str, Any]:
        """The parameters and the weights, as the function's keywords."""
        options = self.get_params(deep=False)
        check_choice("weight_type", options.pop("weight_type"), ("relative", "counts"))
        if sample_weight is None:
            return options
        given = aligned(sample_weight, "sample_weight", row_labels(*data))
        weights = np.asarray(read_weights(given, "sample_weight"))
        if weights.shape not in ((), (n,)) or not np.isfinite(weights).all() or not weights.any():
            raise ValueError(
                f"`sample_weight` must be a finite number for each of the {n} rows, and must not "
                f"be all zero weights. Its shape is {weights.shape}."
            )
        return options | {"counts" if self.weight_type == "counts" else "weights": weights}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A parameter that is newer than the pickle takes its default, but weights were counts."""
        super().__setstate__(type(self)().get_params() | {"weight_type": "counts"} | state)


class _Linear(RegressorMixin, _Wrapper):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model."""
        X, y, options = self._arguments(X, y, sample_weight)
        return self._keep(self._solve(X, y, options))

    def _arguments(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, dict[str, Any]]:
        numbers = _for_checking(X, "X"), _for_checking(y, "y")
        rows, targets = check_X_y(
            *numbers, y_numeric=True, ensure_min_samples=2, estimator=self, **_ACCEPTED
        )
        validate_data(self, X, skip_check_array=True)
        options = self._options(sample_weight, len(targets), X, y)
        # scikit-learn expects counts and repeated rows to agree to 1e-7 in each prediction.
        if self.weight_type == "counts" and options["tol"] is None and rows.dtype == np.float64:
            options["tol"] = 1e-10
        return _for_fitting(X, rows), _for_fitting(y, targets), options

    def _solve(self, X: Any, y: Any, options: dict[str, Any]) -> dh.RegressionFit:
        raise NotImplementedError

    def _keep(self, fit: dh.RegressionFit) -> Self:
        self.result_, self.coef_, self.intercept_ = fit, fit.coef, fit.intercept
        self.tau_, self.status_, self.n_iter_ = fit.tau, dh.Status(fit.status), int(fit.n_iter)
        return self

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        rows = check_array(_for_checking(X, "X"), input_name="X", estimator=self, **_ACCEPTED)
        validate_data(self, X, skip_check_array=True, reset=False)
        return self.result_.predict(_for_fitting(X, rows))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², with the rows paired and omitted as in `fit`."""
        predictions = self.predict(X)
        problem = regression_problem(X, y, sample_weight)
        weights = problem.counts if sample_weight is None else problem.weights
        kept = slice(None) if weights is None else np.asarray(weights) != 0
        weights = None if weights is None else np.asarray(weights, float)[kept]
        return r2_score(np.asarray(problem.y)[kept], predictions[kept], sample_weight=weights)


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
        weight_type: str = "relative",
    ) -> None:
        self.method, self.fit_intercept, self.z, self.tau = method, fit_intercept, z, tau
        self.loss, self.tol, self.max_iter, self.weight_type = loss, tol, max_iter, weight_type

    def _solve(self, X: Any, y: Any, options: dict[str, Any]) -> dh.RegressionFit:
        return dh.huber_regression(X, y, **options)


class DAHuberLasso(_Linear):
    """`huber_lasso`. Fitted: as `DAHuberRegressor`, and `penalty_`."""

    def __init__(
        self,
        penalty: float | None = None,
        *,
        kind: str = "l1",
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
        weight_type: str = "relative",
    ) -> None:
        self.penalty, self.method, self.fit_intercept = penalty, method, fit_intercept
        self.penalty_factor, self.ridge, self.standardize = penalty_factor, ridge, standardize
        self.z, self.tau, self.loss, self.tol, self.max_iter = z, tau, loss, tol, max_iter
        self.kind, self.weight_type = kind, weight_type

    def _solve(self, X: Any, y: Any, options: dict[str, Any]) -> dh.RegressionFit:
        fit = dh.huber_lasso(X, y, **options)
        self.penalty_ = fit.penalty
        return fit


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
        kind: str = "l1",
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
        weight_type: str = "relative",
    ) -> None:
        self.penalties, self.n_penalties, self.cv, self.rule = penalties, n_penalties, cv, rule
        self.random_state, self.method, self.fit_intercept = random_state, method, fit_intercept
        self.penalty_factor, self.ridge, self.standardize = penalty_factor, ridge, standardize
        self.z, self.tau, self.loss, self.tol, self.max_iter = z, tau, loss, tol, max_iter
        self.kind, self.weight_type = kind, weight_type

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the model. `groups` go to the splitter; a number of folds keeps each group whole."""
        X, y, options = self._arguments(X, y, sample_weight)
        folds, seed, n = options.pop("cv"), options.pop("random_state"), len(y)
        if groups is not None:
            groups = read_labels(groups, "groups", n, X, y).codes
            folds = GroupKFold(folds) if isinstance(folds, int | np.integer) else folds
        if not isinstance(folds, int | np.integer):
            folds = list(check_cv(folds).split(X, aligned(y, "y", row_labels(X)), groups))
        result = dh.huber_lasso_cv(X, y, folds=folds, seed=seed, **options)
        self.penalty_ = result.fit.penalty
        self.penalties_, self.scores_ = result.penalties, result.scores
        return self._keep(result.fit)


class DAHuberCovariance(_Wrapper, EmpiricalCovariance):
    """`huber_cov`. Fitted: `location_`, `covariance_`, `shrinkage_`, and `precision_` if stored."""

    def __init__(
        self,
        *,
        method: str = "centered",
        shrinkage: float | str = 0,
        psd: bool = True,
        loss: dh.Loss | str = "huber",
        store_precision: bool = True,
        weight_type: str = "relative",
    ) -> None:
        self.method, self.shrinkage, self.psd, self.loss = method, shrinkage, psd, loss
        self.store_precision, self.weight_type = store_precision, weight_type

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the matrix. `y` is ignored."""
        rows = check_array(_for_checking(X, "X"), input_name="X", estimator=self, **_ACCEPTED)
        validate_data(self, X, skip_check_array=True)
        options = self._options(sample_weight, rows.shape[0], X)
        is_stored = options.pop("store_precision")
        self.result_ = dh.huber_cov(_for_fitting(X, rows), **options)
        self.location_, self.covariance_ = self.result_.mean, self.result_.cov
        self.shrinkage_ = self.result_.shrinkage
        self.precision_ = _inverse(self.covariance_) if is_stored else None
        return self

    def get_precision(self) -> np.ndarray:
        """The inverse of the covariance; a generalised one, if that is singular."""
        return _inverse(self.covariance_) if self.precision_ is None else self.precision_


def _inverse(covariance: np.ndarray) -> np.ndarray:
    """By way of the correlations, so that a column in small units is not taken for a constant."""
    deviations = np.sqrt(np.abs(covariance.diagonal()))
    deviations = np.where(deviations > 0, deviations, 1)
    scales = np.outer(deviations, deviations)
    return scipy.linalg.pinvh(covariance / scales) / scales
