"""Tuning-free Huber estimation in JAX: means, regressions and Lasso fits for heavy tails."""

from . import distributions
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
from ._tools.covariance import CovarianceFit, huber_cov
from ._tools.cross_validation import LassoCV, huber_lasso_cv
from ._tools.errors import summarize_errors
from ._tools.inference import Inference, inference
from ._tools.influence import Influence, influence
from ._tools.simulation import Chunk, simulate, simulate_chunks
from ._tools.summary import Summary, summary
from ._tools.training import adaptive_huber_loss, robust_aggregate

__all__ = [
    "Chunk",
    "CovarianceFit",
    "FitWarning",
    "Inference",
    "Influence",
    "LassoCV",
    "LassoFit",
    "LassoPath",
    "Loss",
    "MeanFit",
    "RegressionFit",
    "Status",
    "Summary",
    "adaptive_huber_loss",
    "distributions",
    "huber",
    "huber_cov",
    "huber_lasso",
    "huber_lasso_cv",
    "huber_lasso_path",
    "huber_mean",
    "huber_regression",
    "inference",
    "influence",
    "pseudo_huber_1",
    "pseudo_huber_2",
    "robust_aggregate",
    "simulate",
    "simulate_chunks",
    "smoothed_huber_1",
    "smoothed_huber_2",
    "solve_tau",
    "summarize_errors",
    "summary",
    "truncated_mean",
]
