"""What a simulation study reports: bias, RMSE and error quantiles, each with its uncertainty."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._estimators.cross_validation import LassoCV
from .._estimators.fits import MeanFit, RegressionFit


def errors_of(estimates: Any, truth: Any) -> np.ndarray:
    """Estimates less the truth, as NaN where a fit failed. A linear fit gives its slopes."""
    fit = estimates.fit if isinstance(estimates, LassoCV) else estimates
    if isinstance(fit, MeanFit | RegressionFit):
        values = np.array(fit.mean if isinstance(fit, MeanFit) else fit.coef, np.float64)
        values[~np.asarray(fit.converged)] = np.nan
    else:
        values = np.asarray(estimates, np.float64)
    try:
        return values - np.broadcast_to(np.asarray(truth, np.float64), values.shape)
    except ValueError:
        raise ValueError(
            f"`truth` of shape {np.shape(truth)} does not suit estimates of shape {values.shape}."
        ) from None


def successful(errors: np.ndarray) -> np.ndarray:
    """The replications that did not fail, each as a row."""
    rows = errors.reshape(len(errors), -1)
    return rows[np.isfinite(rows).all(axis=1)]


def _row(errors: np.ndarray, quantiles: Sequence[float]) -> dict[str, Any]:
    rows = successful(errors)
    row: dict[str, Any] = {"n_reps": len(errors), "n_failed": len(errors) - len(rows)}
    if len(rows) < 2:
        rows = np.full((2, 1), np.nan)
    count, sizes, mean = len(rows), np.linalg.norm(rows, axis=1), rows.mean(axis=0)

    def with_error(name: str, value: Any, terms: np.ndarray) -> None:
        row[name], row[f"{name}_se"] = float(value), float(terms.std(ddof=1) / np.sqrt(count))

    along = rows[:, 0] if rows.shape[1] == 1 else rows @ mean / (np.linalg.norm(mean) or 1)
    with_error("bias", along.mean(), along)
    with_error("mean_error", sizes.mean(), sizes)
    rmse = np.sqrt(np.mean(sizes**2))
    with_error("rmse", rmse, sizes**2 / (2 * rmse or 1))
    for level in quantiles:
        # Half the gap between the order statistics one binomial deviation to each side.
        reach = np.sqrt(level * (1 - level) / count)
        low, value, high = np.quantile(sizes, np.clip([level - reach, level, level + reach], 0, 1))
        row[f"q{100 * level:g}"], row[f"q{100 * level:g}_se"] = float(value), float(high - low) / 2
    return row


def summarize_errors(
    estimates: Any,
    truth: Any = 0.0,
    *,
    axis: int = 0,
    quantiles: Sequence[float] = (0.5, 0.9, 0.99),
) -> list[dict[str, Any]]:
    """A study's errors, as rows that `pandas.DataFrame` takes.

    Each row has `n_reps`, `n_failed`, `bias`, `mean_error`, `rmse` and quantiles such as `q90`, and
    a Monte Carlo standard error for each, such as `rmse_se`. Failed fits are counted and left out.
    A vector's error is its Euclidean length, and its bias is the length of its mean error.

    Args:
        estimates: an array or a batch of fits; or a dict of them, whose keys fill `estimator`.
        truth: what they estimate: for a linear fit, the slopes.
        axis: that of the replications: 0, or 1 after a grid, whose index fills `point`.
        quantiles: levels of the absolute error.

    >>> import dahuber_jax as dh
    >>> row, = dh.summarize_errors([1.0, 3.0, float("nan")], truth=1.0)
    >>> row["bias"], row["n_failed"]
    (1.0, 1)
    """
    if axis not in (0, 1):
        raise ValueError(f"`axis` must be 0, or 1 for results on a grid, not {axis!r}.")
    if not all(0 <= level <= 1 for level in quantiles):
        raise ValueError(f"`quantiles` must be between 0 and 1, not {quantiles}.")
    if isinstance(estimates, Mapping):
        return [
            {"estimator": name} | row
            for name, values in estimates.items()
            for row in summarize_errors(values, truth, axis=axis, quantiles=quantiles)
        ]
    errors = errors_of(estimates, truth)
    if errors.ndim <= axis:
        raise ValueError(
            f"`estimates` of shape {errors.shape} have no replications on axis {axis}."
        )
    if axis == 0:
        return [_row(errors, quantiles)]
    return [{"point": index} | _row(part, quantiles) for index, part in enumerate(errors)]
