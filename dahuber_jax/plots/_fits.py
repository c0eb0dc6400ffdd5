"""Pictures of losses and of residuals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._inference.pairing import Pair, SingleFit
from .._inference.residuals import Residuals
from .._inputs.kinds import Data, Numbers
from .._inputs.options import as_loss, check_choice
from .._model.losses import LOSSES, Loss
from ._style import GUIDE, add_legend, labelled_axes


def losses(
    family: Sequence[Loss | str] = tuple(LOSSES), *, part: str = "loss", ax: Axes | None = None
) -> Axes:
    """Each loss at τ = 1, beside squared error. `part` is "loss", "score" or "curvature"."""
    check_choice("part", part, ("loss", "score", "curvature"))
    ax, u, lines = labelled_axes(ax, "r / τ", part), np.linspace(-3, 3, 601), {}
    for loss in map(as_loss, family):
        function = loss if part == "loss" else getattr(loss, part)
        lines[loss.name] = ax.plot(u, function(u, 1.0))[0]
    ax.set_ylim(1.15 * np.array(ax.get_ylim()))
    square = {"loss": u**2 / 2, "score": u, "curvature": np.ones_like(u)}[part]
    add_legend(ax, lines | {"squared error": ax.plot(u, square, **GUIDE)[0]})
    return ax


def residuals(
    fit: SingleFit,
    X: Data,
    y: Data | None = None,
    *,
    weights: Numbers | None = None,
    counts: Numbers | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The residuals of one fit against ±τ. If some are far out, the axis turns logarithmic.

    Where relative weights scale the residuals that τ clips, these are the weighted ones.
    """
    pair = Pair.of(fit, X, y, None, weights, counts)
    shown = Residuals.of(pair)
    pair.check()
    r, clipped, tau = shown.values, shown.is_clipped, float(fit.tau)
    across = np.arange(len(r)) if pair.is_mean else shown.fitted
    up = "weighted residual" if shown.is_weighted else "residual"
    ax = labelled_axes(ax, "observation" if pair.is_mean else "fitted value", up)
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
        ax.axhline(-tau, **GUIDE)
        lines[f"±τ, at {tau:.4g}"] = ax.axhline(tau, **GUIDE)
    add_legend(ax, lines)
    return ax
