"""A fit as a table, for a terminal or a notebook."""

import dataclasses
import html
from typing import Any

import numpy as np

from .._estimators.regression import RegressionFit
from .._inputs.data import Axis
from .._model.problem import Status
from .intervals import inference_on
from .pairing import Pair, SingleFit, slope_names
from .residuals import Residuals


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A table that prints as text, and shows as HTML in a notebook."""

    title: str
    facts: dict[str, str]
    columns: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]

    def __repr__(self) -> str:
        table = [
            [cell if cell.isprintable() else repr(cell) for cell in row]
            for row in (self.columns, *self.rows)
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in table
        ]
        return "\n".join([self.title, self._facts_line(), "", *lines])

    def _repr_html_(self) -> str:
        def cells(row: tuple[str, ...], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"

        caption = f"<b>{html.escape(self.title)}</b><br>{html.escape(self._facts_line())}"
        head, body = cells(self.columns, "th"), "".join(cells(row, "td") for row in self.rows)
        # The classes keep a notebook from reading $…$ in a name as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{caption}</p>'
            f"<table><thead>{head}</thead><tbody>{body}</tbody></table></div>"
        )

    def _facts_line(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.facts.items())


def coefficient_names(fit: RegressionFit) -> list[str]:
    return [str(name) for name in slope_names(fit)]


def summary(
    fit: SingleFit,
    X: Any,
    y: Any = None,
    *,
    axis: Axis = None,
    weights: Any = None,
    counts: Any = None,
    **options: Any,
) -> Summary:
    """A table of one fit: its estimates and intervals, τ, the share of clipped rows and its status.

    A Lasso's table lists the nonzero coefficients, without intervals.

    Args:
        fit, X, y, axis, weights, counts, options: as in `inference`.

    >>> import dahuber_jax as dh
    >>> x = [0, 1, 2, 3, 100]
    >>> print(dh.summary(dh.huber_mean(x), x).facts)
    {'n': '5', 'loss': 'huber', 'τ': '3.73', 'clipped rows': '20.0%', 'status': 'CONVERGED'}
    """
    pair = Pair.of(fit, X, y, axis, weights, counts)
    residuals, settings = Residuals.of(pair), fit.settings
    facts = {
        "n": f"{residuals.counts.sum():.10g}",
        "loss": fit.loss.name if fit.loss else "truncation",
        "τ": f"{fit.tau:.4g}",
        "clipped rows": f"{np.average(residuals.is_clipped, weights=residuals.counts):.1%}",
        "status": Status(int(fit.status)).name,
    }
    title, names = "Tuning-free mean", pair.names
    if not pair.is_mean:
        kind = "Lasso" if settings.penalized else "regression"
        title = f"Tuning-free Huber {kind}, {settings.method.replace('_', '-')}"

    if pair.model.is_shrunk:
        pair.check()
        columns = {"estimate": np.asarray(fit.estimates)}
    else:
        level = f"{100 * options.get('level', 0.95):g}%"
        headings = ["estimate", "std. error", f"lower {level}", f"upper {level}", "p-value"]
        columns = dict(
            zip(headings, map(np.atleast_1d, inference_on(pair, **options)), strict=True)
        )
    shown = list(range(len(names)))
    if settings.penalized:
        facts |= {
            "penalty": f"{fit.penalty:.4g}",
            "nonzero slopes": str(np.count_nonzero(fit.coef)),
        }
        shown = np.flatnonzero(columns["estimate"]).tolist()
    rows = tuple(
        (str(names[j]), *(f"{values[j]:.4g}" for values in columns.values())) for j in shown
    )
    return Summary(title, facts, ("", *columns), rows)
