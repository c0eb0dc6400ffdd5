"""A fit as a table, for a terminal or a notebook."""

import dataclasses
import html
from typing import Any

import numpy as np

from .._estimators.lasso import LassoFit
from .._estimators.mean import MeanFit
from .._inputs.data import Axis
from .._model.problem import Problem, Status
from .intervals import inference
from .refitting import estimates, problem_of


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


def first_step_residuals(fit: Any, problem: Problem) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For the observed rows of one fit: the residuals that ±τ clips, fitted values and weights."""
    if np.ndim(fit.tau):
        raise ValueError(
            f"`fit` is a batch of shape {np.shape(fit.tau)}. Pick one replication, with "
            "jax.tree.map(lambda leaf: leaf[i], fit), and pass its data."
        )
    y = np.asarray(problem.y, np.float64)
    if isinstance(fit, MeanFit):
        fitted = np.full_like(y, 0 if fit.loss is None else fit.mean)
    else:
        fitted = np.asarray(dataclasses.replace(fit, level=fit.first_level).predict(problem.X))
    weights = np.ones_like(y) if problem.counts is None else np.asarray(problem.counts, np.float64)
    observed = weights != 0
    return (y - fitted)[observed], fitted[observed], weights[observed]


def coefficient_names(fit: Any) -> list[str]:
    return [str(name) for name in fit.feature_names or (f"x{j}" for j in range(fit.coef.shape[-1]))]


def summary(
    fit: Any, X: Any, y: Any = None, *, axis: Axis = None, weights: Any = None, **options: Any
) -> Summary:
    """A table of one fit: its estimates and intervals, τ, the share of clipped rows and its status.

    A Lasso's table lists the nonzero coefficients, without intervals.

    Args:
        fit, X, y, axis, weights, options: as in `inference`.

    >>> import dahuber_jax as dh
    >>> x = [0, 1, 2, 3, 100]
    >>> print(dh.summary(dh.huber_mean(x), x).facts)
    {'n': '5', 'loss': 'huber', 'τ': '3.73', 'clipped rows': '20.0%', 'status': 'CONVERGED'}
    """
    problem = problem_of(fit, X, y, axis, weights)
    r, fitted, counts = first_step_residuals(fit, problem)
    rounding = 64 * np.finfo(fit.tau.dtype).eps * np.max(np.abs(fitted)) * (fit.tau == 0)
    facts = {
        "n": f"{counts.sum():.10g}",
        "loss": fit.loss.name if fit.loss else "truncation",
        "τ": f"{fit.tau:.4g}",
        "clipped rows": f"{np.average(np.abs(r) > fit.tau + rounding, weights=counts):.1%}",
        "status": Status(int(fit.status)).name,
    }
    title, names = "Tuning-free mean", ["mean"]
    if not isinstance(fit, MeanFit):
        kind = "Lasso" if isinstance(fit, LassoFit) else "regression"
        title = f"Tuning-free Huber {kind}, {fit.method.replace('_', '-')}"
        names = ["intercept"] * fit.fit_intercept + coefficient_names(fit)

    if isinstance(fit, LassoFit) or fit.loss is None:
        columns = {"estimate": np.asarray(estimates(fit, np))}
    else:
        result = inference(fit, X, y, axis=axis, weights=weights, **options)
        level = f"{100 * options.get('level', 0.95):g}%"
        headings = ["estimate", "std. error", f"lower {level}", f"upper {level}", "p-value"]
        columns = dict(zip(headings, map(np.atleast_1d, result), strict=True))
    shown = list(range(len(names)))
    if isinstance(fit, LassoFit):
        facts |= {
            "penalty": f"{fit.penalty:.4g}",
            "nonzero slopes": str(np.count_nonzero(fit.coef)),
        }
        shown = np.flatnonzero(columns["estimate"]).tolist()
    rows = tuple((names[j], *(f"{values[j]:.4g}" for values in columns.values())) for j in shown)
    return Summary(title, facts, ("", *columns), rows)
