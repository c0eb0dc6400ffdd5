"""Tuning-free Huber estimation in JAX: means, regressions and Lasso fits for heavy tails."""

from . import _comparisons, _inference, _pickles, _simulation, _training, baselines, distributions
from ._comparisons import *  # noqa: F403
from ._estimators.covariance import CovarianceFit, huber_cov
from ._estimators.cross_validation import LassoCV, huber_lasso_cv
from ._estimators.fits import Fit
from ._estimators.lasso import LassoFit, LassoPath, huber_lasso, huber_lasso_path
from ._estimators.mean import MeanFit, huber_mean, solve_tau, truncated_mean
from ._estimators.regression import RegressionFit, huber_regression
from ._estimators.reporting import FitWarning
from ._estimators.tails import (
    ShortfallFit,
    TailFit,
    expectile_regression,
    quantile_regression,
    shortfall_regression,
)
from ._inference import *  # noqa: F403
from ._model.losses import (
    Loss,
    huber,
    pseudo_huber_1,
    pseudo_huber_2,
    smoothed_huber_1,
    smoothed_huber_2,
)
from ._model.problem import Status
from ._simulation import *  # noqa: F403
from ._training import *  # noqa: F403

__all__ = [
    "CovarianceFit",
    "Fit",
    "FitWarning",
    "LassoCV",
    "LassoFit",
    "LassoPath",
    "Loss",
    "MeanFit",
    "RegressionFit",
    "ShortfallFit",
    "Status",
    "TailFit",
    "baselines",
    "distributions",
    "expectile_regression",
    "huber",
    "huber_cov",
    "huber_lasso",
    "huber_lasso_cv",
    "huber_lasso_path",
    "huber_mean",
    "huber_regression",
    "pseudo_huber_1",
    "pseudo_huber_2",
    "quantile_regression",
    "shortfall_regression",
    "smoothed_huber_1",
    "smoothed_huber_2",
    "solve_tau",
    "truncated_mean",
]
__all__ += _comparisons.__all__
__all__ += _inference.__all__
__all__ += _simulation.__all__
__all__ += _training.__all__

__version__ = "0.2.0"

_pickles.install(globals())
