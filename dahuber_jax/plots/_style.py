"""The axes, legends and guide lines that all plots share."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

GUIDE: dict[str, Any] = {"color": "0.4", "linestyle": "--", "linewidth": 1}


def labelled_axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    ax = ax or plt.subplots(layout="constrained")[1]
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def add_legend(ax: Axes, lines: Mapping[Any, Any]) -> None:
    """A legend beside the axes, whose labels show as typed, even with $ or a leading underscore."""
    legend = ax.legend(
        list(lines.values()),
        [""] * len(lines),
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize="small",
    )
    for text, label in zip(legend.get_texts(), lines, strict=True):
        text.set(text=str(label), parse_math=False)
