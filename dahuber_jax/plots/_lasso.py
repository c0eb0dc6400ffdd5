"""Pictures of a path of penalties."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._estimators.cross_validation import LassoCV
from .._estimators.lasso import LassoPath
from .._inference.summaries import coefficient_names
from ._style import GUIDE, add_legend, labelled_axes


def _grid_axes(ax: Axes | None, penalties: Any, ylabel: str) -> Axes:
    if np.ndim(penalties) != 1:
        raise ValueError(
            "This is a batch. Pick one data set: jax.tree.map(lambda a: a[i], result)."
        )
    ax = labelled_axes(ax, "penalty", ylabel)
    ax.set_xscale("log")
    ax.xaxis.set_inverted(True)
    return ax


def lasso_path(path: LassoPath, *, n_labels: int = 8, ax: Axes | None = None) -> Axes:
    """Each slope times its column's standard deviation. The first `n_labels` to enter are named."""
    # A path that was pickled before it kept the deviations shows its slopes as they are.
    is_scaled = path.deviation is not None
    ax = _grid_axes(ax, path.penalties, "standardised slope" if is_scaled else "slope")
    coef = np.asarray(path.coef) * np.asarray(path.deviation if is_scaled else 1)
    names = coefficient_names(path)
    active = np.flatnonzero(coef.any(axis=0))
    order = active[np.argsort((coef[:, active] != 0).argmax(axis=0), kind="stable")]
    ax.plot(path.penalties, coef[:, order[n_labels:]], color="0.75", linewidth=0.6)
    add_legend(ax, {names[j]: ax.plot(path.penalties, coef[:, j])[0] for j in order[:n_labels]})
    return ax


def cv_curve(cv: LassoCV, *, ax: Axes | None = None) -> Axes:
    """The held-out score at each penalty, with one standard error to each side."""
    ax = _grid_axes(ax, cv.penalties, "held-out loss")

    ax.fill_between(cv.penalties, cv.scores - cv.stderr, cv.scores + cv.stderr, alpha=0.25)
    lines = {"score ± standard error": ax.plot(cv.penalties, cv.scores, marker=".")[0]}
    chosen = f"chosen: {cv.fit.penalty:.3g}, with {np.count_nonzero(cv.fit.coef)} slopes"
    add_legend(ax, lines | {chosen: ax.axvline(float(cv.fit.penalty), **GUIDE)})
    return ax
