"""Pictures of Monte Carlo studies."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from .._simulation.errors import truth_for
from .._simulation.outcomes import by_estimator, outcomes
from .._simulation.tables import ErrorTable, Row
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


def _grouped(rows: Sequence[Row], names: Sequence[str]) -> dict[str, list[Row]]:
    """The rows by their levels of these columns, under a label that says which."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        levels = [row[n] if isinstance(row[n], str) else f"{n} = {row[n]}" for n in names]
        groups.setdefault(", ".join(levels), []).append(row)
    return groups


def _is_wide(values: Sequence[float]) -> bool:
    """Whether a logarithmic axis suits the values."""
    return min(values) > 0 and max(values) >= 8 * min(values)


def _draw_measure(
    ax: Axes, lines: dict[str, list[Row]], measure: str, against: str, colors: dict[str, str]
) -> dict[str, Any]:
    levels = list(dict.fromkeys(row[against] for rows in lines.values() for row in rows))
    is_numeric = all(isinstance(v, int | float) and np.isfinite(v) for v in levels)
    drawn = {}
    for number, (label, rows) in enumerate(lines.items()):
        if is_numeric:
            rows = sorted(rows, key=lambda row: row[against])
        shift = 0.6 * ((number + 0.5) / len(lines) - 0.5)  # So that points at one name stand apart.
        drawn[label] = ax.errorbar(
            [row[against] if is_numeric else levels.index(row[against]) + shift for row in rows],
            [row[measure] for row in rows],
            [2 * row.get(f"{measure}_se", 0) for row in rows],
            fmt="o-" if is_numeric else "o",
            markersize=4,
            color=colors[label],
        )
    if is_numeric and _is_wide(levels):
        ax.set_xscale("log")
        ax.set_xticks([], minor=True)
    if not is_numeric or len(levels) <= 6:
        ticks = levels if is_numeric else range(len(levels))
        ax.set_xticks(ticks, list(map(str, levels)), parse_math=False)
    ax.set_xlabel(against, parse_math=False)
    return drawn


def study_measure(
    summary: Sequence[Row], measure: str, against: str, *, ax: Axes | None = None
) -> Any:
    """A measure against a factor, for each estimator, with bars of two Monte Carlo errors.

    Each combination of the other factors gets a panel, and the result is then an array of axes.
    On a given `ax` each gets its own line instead.

    Args:
        summary: the rows of `Study.summary`, or some of them.
    """
    table = ErrorTable(summary)
    if against not in table.labels:
        raise ValueError(f"`against` must be one of {table.labels}, not {against!r}.")
    measures = [name for name in table[0] if name not in table.labels]
    rows = [row for row in table if measure in measures and not np.isnan(row[measure])]
    if not rows:
        raise ValueError(f"No row has a value of {measure!r}. The measures are {measures}.")
    varying = [n for n in table.labels if n != against and len({row[n] for row in rows}) > 1]
    by_line = varying if ax else [name for name in varying if name == "estimator"]
    panels = _grouped(rows, [name for name in varying if name not in by_line])
    colors = {label: f"C{number}" for number, label in enumerate(_grouped(table, by_line))}
    is_rate = measure in ("coverage", "rejection", "tpr", "fdr")
    axes: list[Any] = [ax] if ax else _panels(len(panels), shares_y=is_rate)
    legend: dict[str, Any] = {}
    for panel, (title, part) in zip(axes, panels.items(), strict=True):
        legend |= _draw_measure(panel, _grouped(part, by_line), measure, against, colors)
        panel.set_title(title, parse_math=False, fontsize="medium")
        if ax or panel.get_subplotspec().is_first_col():
            panel.set_ylabel(measure)
    if by_line:
        first_row = [panel for panel in axes if ax or panel.get_subplotspec().is_first_row()]
        add_legend(first_row[-1], legend)
    return axes[0] if len(axes) == 1 else np.array(axes)


def _panels(count: int, shares_y: bool) -> list[Any]:
    if count == 1:
        return [labelled_axes(None, "", "")]
    n_rows = -(-count // 4)
    n_columns = -(-count // n_rows)
    size = (3.2 * n_columns, 3 * n_rows)
    grid = plt.subplots(n_rows, n_columns, figsize=size, sharey=shares_y, layout="constrained")[1]
    for spare in grid.flat[count:]:
        spare.remove()
    return list(grid.flat[:count])
