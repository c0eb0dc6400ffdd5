"""Pairing a fit with its data again, and fitting the same model under other weights."""

from typing import Any

import numpy as np

from .._estimators.lasso import LassoPath
from .._estimators.mean import MeanFit
from .._estimators.regression import RegressionFit
from .._inputs.arrays import in_column_order
from .._inputs.data import Axis, regression_problem, sample_problem
from .._model.problem import Problem


def problem_of(fit: Any, X: Any, y: Any, axis: Axis, weights: Any) -> Problem:
    """The data that `fit` was made on. Rows with NaN were omitted, or the fit is NaN itself."""
    if isinstance(fit, LassoPath) or not isinstance(fit, MeanFit | RegressionFit):
        raise ValueError(
            f"`fit` must be a single mean, regression or Lasso fit, not a {type(fit).__name__}. "
            "Take `.at(index)` of a path, or `.fit` of a cross-validation."
        )
    if isinstance(fit, MeanFit) != (y is None):
        raise ValueError(
            "Pass the data that was fitted: x for a mean, or X and y for a regression."
        )
    if isinstance(fit, MeanFit):
        problem = sample_problem(X, axis, None, weights, "omit")
    else:
        problem = regression_problem(
            in_column_order(X, fit.feature_names), y, None, weights, "omit"
        )
        if problem.X.shape[-1] != fit.coef.shape[-1]:
            raise ValueError(
                f"`X` has {problem.X.shape[-1]} columns, but the fit has {fit.coef.shape[-1]}."
            )
    batch, own = np.shape(fit.tau), problem.y.shape[:-1]
    spread = (1,) * (len(batch) - len(own)) + own
    if len(own) > len(batch) or any(a not in (1, b) for a, b in zip(spread, batch, strict=True)):
        raise ValueError(f"The data has batch shape {own}, but the fit has {batch}. Check `axis`.")
    if isinstance(fit, MeanFit) and axis is None and batch and np.ndim(X) > 1 and weights is None:
        raise ValueError(f"The fit is a batch of shape {batch}: pass the `axis` that made it.")
    return problem


def refit(fit: Any, problem: Problem, counts: Any, z: Any) -> Any:
    return fit.refit(problem._replace(counts=counts))


def estimates(fit: Any, xp: Any) -> Any:
    return xp.asarray(fit.estimates)
