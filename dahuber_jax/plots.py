"""Pictures of losses, fits and studies. They need the `plots` extra.

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from ._front.fits import LassoPath, MeanFit
from ._front.options import as_loss, check_choice
from ._math.losses import LOSSES, Loss
from ._tools.cross_validation import LassoCV
from ._tools.errors import errors_of, successful
from ._tools.refitting import problem_of
from ._tools.summary import coefficient_names, first_step_residuals

__all__ = ["cv_curve", "error_quantiles", "lasso_path", "losses", "residuals"]

_GUIDE: dict[str, Any] = {"color": "0.4", "linestyle": "--", "linewidth": 1}


def _axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    ax = ax or plt.subplots(layout="constrained")[1]
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def _legend(ax: Axes, lines: Mapping[Any, Any]) -> None:
    """A legend whose labels show as typed, even with $ or a leading underscore."""
    legend = ax.legend(list(lines.values()), [""] * len(lines), frameon=False, fontsize="small")
    for text, label in zip(legend.get_texts(), lines, strict=True):
        text.set(text=str(label), parse_math=False)


def _grid_axes(ax: Axes | None, penalties: Any, ylabel: str) -> Axes:
    if np.ndim(penalties) != 1:
        raise ValueError(
            "This is a batch. Pick one data set: jax.tree.map(lambda a: a[i], result)."
        )
    ax = _axes(ax, "penalty", ylabel)
    ax.set_xscale("log")
    ax.xaxis.set_inverted(True)
    return ax


def losses(
    family: Sequence[Loss | str] = tuple(LOSSES), *, part: str = "loss", ax: Axes | None = None
) -> Axes:
    """Each loss at τ = 1, beside squared error. `part` is "loss", "score" or "curvature"."""
    check_choice("part", part, ("loss", "score", "curvature"))
    ax, u, lines = _axes(ax, "r / τ", part), np.linspace(-3, 3, 601), {}
    for loss in map(as_loss, family):
        function = loss if part == "loss" else getattr(loss, part)
        lines[loss.name] = ax.plot(u, function(u, 1.0))[0]
    ax.set_ylim(1.15 * np.array(ax.get_ylim()))
    square = {"loss": u**2 / 2, "score": u, "curvature": np.ones_like(u)}[part]
    _legend(ax, lines | {"squared error": ax.plot(u, square, **_GUIDE)[0]})
    return ax


def residuals(
    fit: Any, X: Any, y: Any = None, *, weights: Any = None, ax: Axes | None = None
) -> Axes:
    """The residuals of one fit against ±τ. If some are far out, the axis turns logarithmic."""
    r, fitted, _ = first_step_residuals(fit, problem_of(fit, X, y, None, weights))
    is_mean, tau = isinstance(fit, MeanFit), float(fit.tau)
    ax = _axes(ax, "observation" if is_mean else "fitted value", "residual")
    across, clipped = np.arange(len(r)) if is_mean else fitted, np.abs(r) > tau
    if 0 < 10 * tau < np.abs(r).max():
        ax.set_yscale("symlog", linthresh=tau, linscale=1.5)
        decades = 10.0 ** np.arange(np.ceil(np.log10(tau)), np.log10(np.abs(r).max()))
        decades = decades[:: len(decades) // 5 + 1]
        ax.set_yticks([*-decades, 0, *decades])
        ax.autoscale(axis="y")
    lines: dict[str, Any] = {
        f"{name} ({rows.sum()})": ax.scatter(across[rows], r[rows], s=12, alpha=0.7, color=color)
        for name, rows, color in (("inside", ~clipped, "C0"), ("clipped", clipped, "C3"))
    }
    if 0 < tau < np.inf:
        ax.axhline(-tau, **_GUIDE)
        lines[f"±τ, at {tau:.4g}"] = ax.axhline(tau, **_GUIDE)
    _legend(ax, lines)
    return ax


def lasso_path(path: LassoPath, *, n_labels: int = 8, ax: Axes | None = None) -> Axes:
    """Each slope as the penalty falls. The first `n_labels` to enter are named."""
    ax = _grid_axes(ax, path.penalties, "slope")
    coef, names = np.asarray(path.coef), coefficient_names(path)
    active = np.flatnonzero(coef.any(axis=0))
    order = active[np.argsort((coef[:, active] != 0).argmax(axis=0), kind="stable")]
    ax.plot(path.penalties, coef[:, order[n_labels:]], color="0.75", linewidth=0.6)
    _legend(ax, {names[j]: ax.plot(path.penalties, coef[:, j])[0] for j in order[:n_labels]})
    return ax


def cv_curve(cv: LassoCV, *, ax: Axes | None = None) -> Axes:
    """The held-out score at each penalty, with one standard error to each side."""
    ax = _grid_axes(ax, cv.penalties, "held-out loss")

    ax.fill_between(cv.penalties, cv.scores - cv.stderr, cv.scores + cv.stderr, alpha=0.25)
    lines = {"score ± standard error": ax.plot(cv.penalties, cv.scores, marker=".")[0]}
    chosen = f"chosen: {cv.fit.penalty:.3g}, with {np.count_nonzero(cv.fit.coef)} slopes"
    _legend(ax, lines | {chosen: ax.axvline(float(cv.fit.penalty), **_GUIDE)})
    return ax


def error_quantiles(
    estimates: Mapping[str, Any], truth: Any = 0.0, *, ax: Axes | None = None
) -> Axes:
    """Quantiles of each estimator's error, from the median far into the tail.

    The arguments are as in `summarize_errors`.
    """
    ax, lines = _axes(ax, "quantile level", "absolute error"), {}
    for name, values in estimates.items():
        sizes = np.linalg.norm(successful(errors_of(values, truth)), axis=1)
        levels = 1 - np.geomspace(0.5, min(0.1, 2 / len(sizes)), 200)
        lines[name] = ax.plot(levels, np.quantile(sizes, levels))[0]
    ax.set_xscale("logit")
    ticks = [level for level in (0.5, 0.9, 0.99, 0.999, 0.9999) if level <= ax.get_xlim()[1]]
    ax.set_xticks(ticks, [f"{level:g}" for level in ticks])
    ax.set_xticks([], minor=True)
    _legend(ax, lines)
    return ax
