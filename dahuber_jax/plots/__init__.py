"""Pictures of losses, fits and studies. They need the `plots` extra.

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

from ._fits import losses, residuals
from ._lasso import cv_curve, lasso_path
from ._studies import error_quantiles, study_measure

__all__ = ["cv_curve", "error_quantiles", "lasso_path", "losses", "residuals", "study_measure"]
