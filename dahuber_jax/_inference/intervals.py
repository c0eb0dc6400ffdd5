"""Standard errors, intervals and p-values for means and regressions."""

from typing import Any, NamedTuple

import jax

from .._inputs.data import Axis
from .._inputs.options import check_choice
from .bootstrap import Plan, Source, bootstrap, seed_numbers
from .ends import intervals
from .fitted import Fitted
from .pairing import Pair, SingleFit
from .results import Inference
from .sandwich import correlation, spread
from .student import CriticalValue, critical_value
from .terms import Terms


class _Arrays(NamedTuple):
    critical: CriticalValue
    source: Source | None


def _inference(plan: Plan | None, fitted: Fitted, arrays: _Arrays) -> Inference:
    terms, contrasts = Terms.of(fitted), fitted.coefficients
    loadings = terms.loadings(contrasts)
    s = spread(terms, loadings)
    result = intervals(fitted.live_line.estimates, s, arrays.critical)
    cov = s.stderr[:, None] * correlation(terms, loadings) * s.stderr[None, :]
    result = result._replace(cov=cov)
    if plan is not None and arrays.source is not None:
        result = bootstrap(plan, fitted, arrays.source, contrasts, result, s, arrays.critical)
    if fitted.problem.X is None:
        return jax.tree.map(lambda leaf: leaf.reshape(()), result)
    return result


def check_unshrunk(pair: Pair) -> None:
    if pair.model.is_shrunk:
        raise ValueError(
            "`fit` is shrunk toward 0, so these intervals would not cover. Use a fit from "
            "`huber_mean` or `huber_regression`."
        )


def inference_on(
    pair: Pair, level: float = 0.95, method: str = "sandwich", n_boot: int = 1000, seed: int = 0
) -> Inference:
    check_choice("method", method, ("sandwich", "bootstrap"))
    check_unshrunk(pair)
    critical = CriticalValue(pair.for_each(critical_value(float(level)).series))
    plan = source = None
    if method == "bootstrap":
        counts = pair.problem.counts
        plan = Plan.of(n_boot, level, has_repeats=counts is not None and counts.dtype != bool)
        source = Source(pair.unlabelled_fit, pair.for_each(seed_numbers(seed)))
    return pair.run(_inference, plan, _Arrays(critical, source))._replace(names=pair.names)


def inference(
    fit: SingleFit,
    X: Any,
    y: Any = None,
    *,
    axis: Axis = None,
    weights: Any = None,
    counts: Any = None,
    level: float = 0.95,
    method: str = "sandwich",
    n_boot: int = 1000,
    seed: int = 0,
) -> Inference:
    """Standard errors, intervals and p-values that allow for skewness and the bias of clipping.

    The standard errors are constants under `jax.grad`.

    Args:
        fit: from `huber_mean` or `huber_regression`.
        X, y, axis, weights, counts: the data that it was made on; for a mean, X alone. Other data
            is refused.
        level: the intervals' coverage.
        method: "sandwich", or "bootstrap" to refit under `n_boot` sets of exponential counts.
        seed: of those counts.

    >>> import numpy as np, dahuber_jax as dh
    >>> x = np.random.default_rng(0).lognormal(size=200)
    >>> result = dh.inference(dh.huber_mean(x), x)
    >>> print(result.lower < np.exp(0.5) < result.upper)
    True
    """
    return inference_on(Pair.of(fit, X, y, axis, weights, counts), level, method, n_boot, seed)
