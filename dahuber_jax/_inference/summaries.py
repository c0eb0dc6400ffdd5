"""A fit as a table, for a terminal or a notebook."""

import collections
import dataclasses
import html
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from .._estimators.lasso import LassoFit
from .._estimators.regression import RegressionFit
from .._estimators.tails import TailFit
from .._inputs.data import Axis
from .._inputs.kinds import Data, Numbers, RowLabels
from .._model.problem import Status
from .intervals import inference_on
from .noise import even_noise_pvalue
from .pairing import Pair, SingleFit, slope_names
from .residuals import Residuals
from .results import Labels, labelled_frame

if TYPE_CHECKING:
    import pandas

_SMALLEST_P = 1e-16  # No approximation says more of a p-value than that it is below this.
_UNEVEN_NOISE = (
    "The noise depends on X, which two steps assume it does not. Unless it is symmetric, these "
    "slopes are not those of the mean of y, and their intervals may miss those by far. Use "
    "method='one_step'."
)
_EVEN_NOISE = (
    "Two steps assume that the noise does not depend on X. The test found no sign of that."
)
_UNTESTED_NOISE = "Two steps assume that the noise does not depend on X."


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A table that prints as text, and shows as HTML in a notebook.

    Attributes:
        columns, rows: the table as text.
        numbers: its columns as arrays, which `names` and `groups` label.
    """

    title: str
    facts: dict[str, str]
    columns: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    note: str = ""
    numbers: dict[str, np.ndarray] | None = dataclasses.field(default=None, compare=False)
    names: Labels | None = None
    groups: Labels | None = None

    def to_frame(self) -> "pandas.DataFrame":
        """A pandas table of numbers, with a row for each estimate. `attrs` holds the facts."""
        if self.numbers is None:
            raise ValueError("This summary holds only text. Make it again with `summary`.")
        frame = labelled_frame(self.numbers, self.names, self.groups)
        frame.attrs.update(self.facts)
        return frame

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
        note = ["", textwrap.fill(self.note, 100)] if self.note else []
        return "\n".join([self.title, self._facts_line(), "", *lines, *note])

    def _repr_html_(self) -> str:
        def cells(row: tuple[str, ...], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"

        caption = f"<b>{html.escape(self.title)}</b><br>{html.escape(self._facts_line())}"
        head, body = cells(self.columns, "th"), "".join(cells(row, "td") for row in self.rows)
        note = f"<p>{html.escape(self.note)}</p>" if self.note else ""
        # The classes keep a notebook from reading $…$ in a name as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{caption}</p>'
            f"<table><thead>{head}</thead><tbody>{body}</tbody></table>{note}</div>"
        )

    def _facts_line(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.facts.items())


def coefficient_names(fit: RegressionFit) -> list[str]:
    return [str(name) for name in slope_names(fit)]


def _p_text(pvalue: float) -> str:
    return f"<{_SMALLEST_P:g}" if pvalue < _SMALLEST_P else f"{pvalue:.4g}"


def _facts(pair: Pair, residuals: Residuals) -> dict[str, str]:
    fit, groups = pair.fit, pair.group_labels
    statuses = collections.Counter(Status(int(code)).name for code in np.ravel(fit.status))
    clipped = np.average(residuals.is_clipped, weights=residuals.counts)
    facts = {
        "n": f"{residuals.counts.sum():.10g}",
        "loss": fit.loss.name if fit.loss else "truncation",
        **({"τ": f"{fit.tau:.4g}"} if groups is None else {"groups": str(len(groups))}),
        "clipped rows": "<0.1%" if 0 < clipped < 0.001 else f"{clipped:.1%}",
        "status": " and ".join(f"{k} " * bool(groups) + name for name, k in statuses.items()),
    }
    if pair.model.method == "quantile":  # Its τ is a bandwidth, which clips nothing.
        del facts["loss"], facts["clipped rows"]
    if isinstance(fit, LassoFit):
        facts["penalty"] = f"{fit.penalty:.4g}"
        facts["nonzero slopes"] = str(np.count_nonzero(fit.coef))
    if pair.problem.cluster is not None and groups is None:
        facts["clusters"] = str(len(np.unique(pair.problem.cluster[residuals.rows])))
    if pair.dependence.is_serial:
        facts["lags"] = "auto" if pair.lags is None else f"{pair.lags:g}"
    return facts


def _numbers(pair: Pair, options: dict[str, Any]) -> tuple[dict[str, np.ndarray], Labels]:
    """The table's columns, with the terms on their last axis; and the names of those."""
    if pair.model.is_shrunk:
        pair.check()
        estimates = np.asarray(pair.fit.estimates)
        shown = np.flatnonzero((estimates != 0) | pair.model.truncated)
        return {"estimate": estimates[shown]}, tuple(pair.names[j] for j in shown)
    result = inference_on(pair, **options)
    shape = (*np.shape(pair.fit.tau), -1)
    columns = result._asdict() | {"df": result.df}
    return {k: np.asarray(v).reshape(shape) for k, v in columns.items()}, result.names or ()


def _as_text(
    numbers: dict[str, np.ndarray], names: Labels, groups: Labels | None, level: float
) -> tuple[tuple[str, ...], tuple[tuple[str, ...], ...]]:
    """The headings and the rows."""
    percent = f"{100 * level:g}%"
    renamed = {"stderr": "std. error", "pvalue": "p-value", "tau": "τ"}
    renamed |= {"lower": f"lower {percent}", "upper": f"upper {percent}"}
    formats = {"pvalue": _p_text, "n": "{:.10g}".format}
    columns = {"": [str(name) for name in names]}
    if groups is not None:
        columns = {"group": [str(g) for g in groups for _ in names], "": columns[""] * len(groups)}
    for key, values in numbers.items():
        if key != "df":
            text = formats.get(key, "{:.4g}".format)
            columns[renamed.get(key, key)] = list(map(text, values.ravel().tolist()))
    return tuple(columns), tuple(zip(*columns.values(), strict=True))


def summary(
    fit: SingleFit,
    X: Data,
    y: Data | None = None,
    *,
    axis: Axis = None,
    weights: Numbers | None = None,
    counts: Numbers | None = None,
    groups: RowLabels | None = None,
    cluster: RowLabels | None = None,
    lags: int | str | None = None,
    **options: Any,
) -> Summary:
    """A table of one fit: its estimates and intervals, τ, the share of clipped rows and its status.

    A Lasso's table lists the nonzero coefficients, without intervals. That of two steps tests
    whether the noise depends on X. That of grouped fits has each group's n and τ.

    Args:
        fit, X, y, axis, weights, counts, groups, cluster, lags, options: as in `inference`.

    >>> import dahuber_jax as dh
    >>> x = [0, 1, 2, 3, 100]
    >>> print(dh.summary(dh.huber_mean(x), x).facts)
    {'n': '5', 'loss': 'huber', 'τ': '3.73', 'clipped rows': '20.0%', 'status': 'CONVERGED'}
    """
    pair = Pair.of(fit, X, y, axis, weights, counts, groups, cluster, lags)
    residuals, settings, labels = Residuals.of(pair), fit.settings, pair.group_labels
    (numbers, names), facts, note = _numbers(pair, options), _facts(pair, residuals), ""
    if (split := pair.problem.groups) is not None:
        sizes = np.bincount(split.codes[residuals.rows], residuals.counts, len(split.labels))
        for key, values in {"n": sizes, "tau": np.asarray(fit.tau)}.items():
            numbers[key] = np.repeat(values[:, None], len(names), axis=1)

    title = "Tuning-free mean"
    if isinstance(fit, TailFit):
        title = fit.title
    elif not pair.is_mean:
        kind = {None: "regression", "l1": "Lasso"}.get(settings.kind, str(settings.kind).upper())
        title = f"Tuning-free Huber {kind}, {settings.method.replace('_', '-')}"
    if settings.two_step:
        note = _UNTESTED_NOISE
        if labels is None and not settings.penalized and fit.converged:
            pvalue = even_noise_pvalue(pair, residuals)
            facts["p-value of noise independent of X"] = _p_text(pvalue)
            note = _UNEVEN_NOISE if pvalue < 0.05 else _EVEN_NOISE
    text = _as_text(numbers, names, labels, options.get("level", 0.95))
    return Summary(title, facts, *text, note, numbers, names, labels)
