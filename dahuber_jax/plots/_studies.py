"""Pictures of Monte Carlo studies."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._simulation.errors import truth_for
from .._simulation.outcomes import by_estimator, outcomes
from ._style import add_legend, labelled_axes


def error_quantiles(
    estimates: Mapping[str, Any], truth: Any = 0.0, *, ax: Axes | None = None
) -> Axes:
    """Quantiles of each estimator's error, from the median far into the tail.

    The arguments are as in `summarize_errors`.
    """
    ax, lines = labelled_axes(ax, "quantile level", "absolute error"), {}
    for name, values in by_estimator(estimates):
        (outcome,) = outcomes(values, truth_for(name, truth))
        if outcome.estimate is None or not len(outcome.estimate):
            raise ValueError(f"{name!r} has no estimate that did not fail.")
        sizes = np.linalg.norm(outcome.estimate - outcome.truth, axis=1)
        levels = 1 - np.geomspace(0.5, min(0.1, 2 / len(sizes)), 200)
        lines[name] = ax.plot(levels, np.quantile(sizes, levels))[0]
    ax.set_xscale("logit")
    ticks = [level for level in (0.5, 0.9, 0.99, 0.999, 0.9999) if level <= ax.get_xlim()[1]]
    ax.set_xticks(ticks, [f"{level:g}" for level in ticks])
    ax.set_xticks([], minor=True)
    add_legend(ax, lines)
    return ax
