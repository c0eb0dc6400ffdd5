"""What a simulation study reports, each measure with its Monte Carlo standard error."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from .outcomes import Outcome, by_estimator, outcomes
from .tables import ErrorTable, Row

Measure = tuple[str, float, float]  # A name, a value and its Monte Carlo standard error.

QUANTILES = (0.5, 0.9, 0.99)


def is_measure(name: str) -> bool:
    """Whether a summary may have a column of this name, apart from its labels."""
    measures = r"bias|mean_error|rmse|q\d\d[\d.]*|coverage|length|rejection|tpr|fdr"
    return bool(re.fullmatch(f"n_reps|n_failed|({measures})(_se)?", name))


def _mean(name: str, values: Float[np.ndarray, " reps"]) -> Measure:
    return name, values.mean(), values.std(ddof=1) / np.sqrt(len(values))


def _quantile(name: str, values: Float[np.ndarray, " reps"], level: float) -> Measure:
    # The error is half the gap between the order statistics one binomial deviation to each side.
    reach = np.sqrt(level * (1 - level) / len(values))
    low, value, high = np.quantile(values, np.clip([level - reach, level, level + reach], 0, 1))
    return name, value, (high - low) / 2


def _bias(errors: Float[np.ndarray, "reps k"]) -> Measure:
    """The mean error; for a vector, an estimate of the length of its expected error b."""
    if errors.shape[1] == 1:
        return _mean("bias", errors[:, 0])
    n, mean = len(errors), errors.mean(axis=0)
    centered = errors - mean
    # With Σ the errors' covariance, |mean|² overstates |b|² by tr(Σ)/n. What is left has the
    # variance 4bᵀΣb/n + 2tr(Σ²)/n², and tr(Σ²) is the mean squared product of two replications.
    bias = np.sqrt(np.maximum(mean @ mean - errors.var(axis=0, ddof=1).sum() / n, 0))
    products = np.sum(centered[1:] * centered[:-1], axis=1)
    spread = np.sqrt(4 * np.mean((centered @ mean) ** 2) / n + 2 * np.mean(products**2) / n**2)
    # The delta method divides by 2|b|, which is known only to within the root of that spread.
    return "bias", bias, spread and spread / (2 * max(bias, np.sqrt(spread)))


def _of_errors(
    errors: Float[np.ndarray, "reps k"], quantiles: Sequence[float]
) -> Iterator[Measure]:
    sizes = np.linalg.norm(errors, axis=1)
    yield _bias(errors)
    yield _mean("mean_error", sizes)
    _, square, square_se = _mean("", sizes**2)
    yield "rmse", np.sqrt(square), square_se / (2 * np.sqrt(square) or 1)
    for level in quantiles:
        yield _quantile(f"q{100 * level:g}", sizes, level)


def _of_intervals(lower: np.ndarray, upper: np.ndarray, truth: np.ndarray) -> Iterator[Measure]:
    yield _mean("coverage", np.mean((lower <= truth) & (truth <= upper), axis=1))
    yield _mean("length", np.mean(upper - lower, axis=1))
    yield _mean("rejection", np.mean((lower > 0) | (upper < 0), axis=1))


def _of_selection(
    selected: Bool[np.ndarray, "reps k"], nonzero: Bool[np.ndarray, "reps k"]
) -> Iterator[Measure]:
    found, false = np.sum(selected & nonzero, axis=1), np.sum(selected & ~nonzero, axis=1)
    yield _mean("tpr", found / nonzero.sum(axis=1))
    yield _mean("fdr", false / np.maximum(found + false, 1))


def _measures(outcome: Outcome, quantiles: Sequence[float]) -> Iterator[Measure]:
    if outcome.estimate is not None:
        yield from _of_errors(outcome.estimate - outcome.truth, quantiles)
    if outcome.lower is not None and outcome.upper is not None:
        yield from _of_intervals(outcome.lower, outcome.upper, outcome.truth)
    if outcome.selected is not None:
        yield from _of_selection(outcome.selected, outcome.truth != 0)


def _row(outcome: Outcome, quantiles: Sequence[float]) -> Row:
    n_sound = len(outcome.truth)
    row: Row = {"n_reps": outcome.n_reps, "n_failed": outcome.n_reps - n_sound}
    if n_sound < 2:  # The same columns, all NaN.
        outcome = jax.tree.map(lambda v: np.zeros((2, 1), np.result_type(v)), outcome)
    with np.errstate(invalid="ignore"):  # An infinite length, or no nonzero truth to find.
        for name, value, error in _measures(outcome, quantiles):
            pair = (float(value), float(error)) if n_sound >= 2 else (np.nan, np.nan)
            row[name], row[f"{name}_se"] = pair
    return row


def _flattened(truths: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
    flat: dict[Hashable, Any] = {}
    for name, truth in truths.items():
        if isinstance(truth, Mapping):
            flat |= {f"{name}/{inner}": value for inner, value in _flattened(truth).items()}
        else:
            flat[name] = truth
    return flat


def truth_for(name: Hashable, truth: Any) -> Any:
    """One estimator's truth, from a dict by name or from one that all share."""
    if not isinstance(truth, Mapping):
        return truth
    truths = _flattened(truth)
    while name not in truths and isinstance(name, str) and "/" in name:
        name = name.rpartition("/")[0]
    if name not in truths:
        raise ValueError(f"`truth` has no entry for {name!r}, only for {list(truths)}.")
    return truths[name]


def error_rows(
    results: Any, truth: Any, axis: int, quantiles: Sequence[float], is_stacked: bool = False
) -> Iterator[Row]:
    if axis not in (0, 1):
        raise ValueError(f"`axis` must be 0, or 1 for results on a grid, not {axis!r}.")
    if not all(0 <= level <= 1 for level in quantiles):
        raise ValueError(f"`quantiles` must be between 0 and 1, not {quantiles}.")
    for name, result in by_estimator(results, is_stacked=is_stacked):
        for point, outcome in enumerate(outcomes(result, truth_for(name, truth), axis)):
            labels = {"estimator": name, "point": point if axis else None}
            yield {k: v for k, v in labels.items() if v is not None} | _row(outcome, quantiles)


def summarize_errors(
    estimates: Any, truth: Any = 0.0, *, axis: int = 0, quantiles: Sequence[float] = QUANTILES
) -> ErrorTable:
    """A study's errors, as a list of rows with `to_frame()`.

    Each row has `n_reps`, `n_failed` and the measures below, each with a Monte Carlo standard error
    such as `rmse_se`. Failed fits, NaN and masked values are counted and left out.

    - Estimates: `bias`, `mean_error`, `rmse` and quantiles such as `q90`. A vector's error is its
      Euclidean length, and its bias is the length of its expected error.
    - Intervals, from `inference` or as a dict with `lower` and `upper`: `coverage`, mean `length`,
      and `rejection`, the share that leave out 0. A vector's entries are averaged.
    - Sparse fits and multiple tests: the true-positive rate `tpr` and false-discovery rate `fdr`.

    Args:
        estimates: an array or a batch of results; or a dict of them, whose keys fill `estimator`.
            Nested keys are joined, as in "outer/inner".
        truth: what they estimate, or a dict of that by estimator. For a linear fit, the slopes.
        axis: that of the replications: 0, or 1 after a grid, whose index fills `point`.
        quantiles: levels of the absolute error.

    >>> import dahuber_jax as dh
    >>> row, = dh.summarize_errors([1.0, 3.0, float("nan")], truth=1.0)
    >>> row["bias"], row["n_failed"]
    (1.0, 1)
    """
    return ErrorTable(error_rows(estimates, truth, axis, quantiles))
