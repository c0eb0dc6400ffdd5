"""Tuning-free Huber estimation in JAX: means, regressions and Lasso fits for heavy tails."""

from ._front.estimators import huber_mean, huber_regression, solve_tau, truncated_mean
from ._front.fits import LassoFit, LassoPath, MeanFit, RegressionFit
from ._front.penalized import huber_lasso, huber_lasso_path
from ._front.reporting import FitWarning
from ._math.losses import (
    Loss,
    huber,
    pseudo_huber_1,
    pseudo_huber_2,
    smoothed_huber_1,
    smoothed_huber_2,
)
from ._solvers.problem import Status

__all__ = [
    "FitWarning",
    "LassoFit",
    "LassoPath",
    "Loss",
    "MeanFit",
    "RegressionFit",
    "Status",
    "huber",
    "huber_lasso",
    "huber_lasso_path",
    "huber_mean",
    "huber_regression",
    "pseudo_huber_1",
    "pseudo_huber_2",
    "smoothed_huber_1",
    "smoothed_huber_2",
    "solve_tau",
    "truncated_mean",
]
